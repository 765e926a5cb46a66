"""Programs whose checkpoints at step 3 are fixtures, as the releases stored them.

All their numbers are small multiples of powers of two, so every machine computes the same bits. To add a release, call
`store` on two ranks, with that release's dt_ckpt on the path.
"""

import collections
import dataclasses
import enum
import functools
import itertools
import random
import threading
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.data import DataLoader

import dt_ckpt
import dt_rand


@dataclasses.dataclass
class Progress:
    tokens: int = 0


class Transition(NamedTuple):
    observation: np.ndarray
    reward: float


class Average:
    """It starts on the model's memory, and copies as it loads."""

    def __init__(self, tensor):
        self.shadow = tensor.detach()

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow.copy_(state["shadow"])


def _model():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.5)
    model.register_buffer("calls", torch.zeros((), dtype=torch.int64))
    return model


def _descend(model, optimizer, amount):
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, amount)
    optimizer.step()
    optimizer.zero_grad()
    model.calls += 1


def _values(*tensors):
    return [tensor.tolist() for tensor in tensors]


def basic(rank, folder, stop):
    """Only what the first release could store."""
    model = _model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    ema = {name: parameter.detach() for name, parameter in model.named_parameters()}
    total, own = torch.zeros(2), {"seen": rank}
    loop = {"total": total, "history": [], "weights": dict(model.named_parameters())}
    state = {"ema": ema, "model": model, "optimizer": optimizer, "schedule": schedule, "loop": loop}
    with dt_ckpt.Checkpointer(folder, state, per_rank={"own": own}, config={"lr": 0.5}) as ckpt:
        start = ckpt.resume()
        for step in range(start, stop):
            _descend(model, optimizer, step)
            schedule.step()
            for name, weight in loop["weights"].items():
                ema[name] = (ema[name] + weight.detach()) / 2
            total += step
            own["seen"] += 1 + rank
            loop["history"].append(model[0].bias.detach().clone())
            if step + 1 == stop:
                ckpt.save(stop)
    return start, _values(*model.state_dict().values(), *ema.values(), total, *loop["history"]), own


def nested(rank, folder, stop):
    """Objects, generators and records at any depth, some of them shared, and ZeRO."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own deprecations
        from torch.distributed.optim import ZeroRedundancyOptimizer

    model = _model()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.5, momentum=0.5)
    average, progress, replay = Average(model[0].bias), Progress(), collections.deque(maxlen=4)
    generators = [random.Random(rank), np.random.RandomState(rank)]
    counts = collections.defaultdict(lambda: 10)
    loop = {"progress": progress, "counts": counts, "ids": torch.zeros(0), "first": None, "again": None}
    state = {"nets": {"model": model, "average": average}, "optimizer": optimizer, "loop": loop}
    with dt_ckpt.Checkpointer(folder, state, per_rank={"generators": generators, "replay": replay}) as ckpt:
        start = ckpt.resume()
        for step in range(start, stop):
            _descend(model, optimizer, step)
            average.shadow = (average.shadow + model[0].bias.detach()) / 2
            progress.tokens += 7
            counts[step % 2] += 1
            loop["ids"] = torch.cat([loop["ids"], torch.ones(1)])
            if step == 1:
                loop["first"] = loop["again"] = []
            if step >= 1:
                loop["first"].append(step)
            replay.append(Transition(generators[1].randint(9, size=2), generators[0].random()))
            if step + 1 == stop:
                ckpt.save(stop)
    transitions = [(item.observation.tolist(), item.reward) for item in replay]
    tensors = _values(*model.state_dict().values(), average.shadow, loop["ids"])
    return start, tensors, progress.tokens, dict(counts), loop["again"], transitions


def sharded(rank, folder, stop):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = nn.Module()
    model.weight = nn.Parameter(DTensor.from_local(torch.full((2,), float(rank)), mesh, [Shard(0)]))
    model.register_buffer("calls", torch.zeros((), dtype=torch.int64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    own = {"seen": rank}
    with dt_ckpt.Checkpointer(folder, {"model": model, "optimizer": optimizer}, per_rank={"own": own}) as ckpt:
        start = ckpt.resume()
        for step in range(start, stop):
            _descend(model, optimizer, step)
            own["seen"] += 1 + rank
            if step + 1 == stop:
                ckpt.save(stop)
    return start, _values(model.weight.to_local(), model.calls), own


class _Backwards:
    """A sampler that counts its own epochs."""

    def __init__(self):
        self.epochs = 0

    def __iter__(self):
        self.epochs += 1
        return iter(range(10 * self.epochs + 7, 10 * self.epochs - 1, -1))


def loaders(rank, folder, stop):
    """It stops within an epoch of four batches."""
    data = range(100 * rank, 100 * rank + 50)
    plain = dt_rand.ResumableLoader(DataLoader(data, 2, sampler=_Backwards()))
    seeded = dt_rand.ResumableLoader(DataLoader(data[:8], 2), seed=0)
    steps, seen = dt_rand.step_loader(range(50), 4, seed=0), []
    with dt_ckpt.Checkpointer(folder, {"plain": plain, "seeded": seeded, "steps": steps, "seen": seen}) as ckpt:
        start = ckpt.resume()
        endless = [itertools.chain.from_iterable(itertools.repeat(loader)) for loader in (plain, seeded, steps)]
        for _, *batches in zip(range(start, stop), *endless, strict=False):
            seen.append(torch.cat(batches).tolist())
        ckpt.save(stop)
    return start, seen


class Phase(enum.Enum):
    WARMUP = 1
    MAIN = 2


@dataclasses.dataclass(frozen=True)
class Best:
    step: int


class Counts(dict):
    updates = 0


class Meter:
    def __init__(self):
        self.total, self.scale = 0, functools.partial(int.__mul__, 2)


class Trainer:
    """It holds all that it trains with, and its model refers back to it."""

    def __init__(self, rank):
        self.model = _model()
        self.model.trainer, self.model.history, self.model.scratch = self, [], 0
        self.model.register_buffer("drift", torch.zeros(2), persistent=False)
        self.model.register_buffer("bank", torch.zeros(0))
        self.model.register_buffer("anchor", torch.ones(1))
        self.model.register_buffer("late", None)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=0.5)
        self.schedule = self.new_schedule()
        self.loader = DataLoader(range(4), 4, shuffle=True, generator=torch.Generator().manual_seed(rank))
        self.meter, self.rng, self.lock, self.counts = Meter(), random.Random(rank), threading.Lock(), Counts()
        self.phase, self.best, self.seen, self.pending = Phase.WARMUP, Best(-1), set(), None
        self.rules = [abs, round]

    def new_schedule(self, factor=0.5):
        return torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: factor)

    def step(self, step):
        model = self.model
        _descend(model, self.optimizer, step)
        self.schedule.step()
        model.history.append(self.rng.random())
        model.drift += 1
        model.bank = torch.cat([model.bank, torch.ones(1)])
        self.meter.total += self.meter.scale(next(iter(self.loader))[0].item())
        self.counts[self.phase], self.counts.updates = step, self.counts.updates + 1
        self.seen.add(step)
        self.rules.reverse()
        if step == 1:
            self.phase, self.best, self.schedule = Phase.MAIN, Best(step), self.new_schedule()
            model.anchor, model.late = None, torch.ones(3)
            model.register_buffer("extra", torch.ones(1), persistent=False)
            model[0].eval()
            scale, self.meter = self.meter.scale, Meter()
            self.meter.scale = scale
            del self.pending, model.scratch


def objects(rank, folder, stop):
    """Plain objects, and all that a run can change in a module."""
    trainer = Trainer(rank)
    model, config = trainer.model, {"hf_token": "old token", "lr": 0.5}
    with dt_ckpt.Checkpointer(folder, {"trainer": trainer, "model": model}, config=config) as ckpt:
        start = ckpt.resume()
        for step in range(start, stop):
            trainer.step(step)
        ckpt.save(stop)
    of_model = _values(*model.state_dict().values(), *model.buffers()), model.history, model[0].training, model.anchor
    values = trainer.meter.total, trainer.phase, trainer.best, trainer.seen, dict(trainer.counts), trainer.rules
    return start, of_model, values, trainer.counts.updates, sorted(vars(trainer)), hasattr(model, "scratch")


def store(folder, *programs):
    dist.init_process_group("gloo")
    for program in programs:
        program(dist.get_rank(), Path(folder, program.__name__), 3)
    dist.destroy_process_group()

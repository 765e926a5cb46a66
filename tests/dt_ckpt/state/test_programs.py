"""Random small programs: one with no dt, an unbroken one and one that is stopped at a save all end alike.

The user edits the stopped one before each start, and the others get the same edits at the same steps.
"""

import collections
import contextlib
import dataclasses
import hashlib
import io
import pathlib
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from dt_ckpt import Checkpointer

from ...ranks import device
from .test_kinds import bytes_in

STEPS = 9
MARKER = "do-not-store"
EASY, HARD = [0.5, 1.0], [2.0, 3.0, 4.0]  # constants that the loop assigns, and that must stay as they are


class Meter:
    def __init__(self):
        self.total, self.recent = 0.0, collections.deque(maxlen=3)

    def update(self, value):
        self.total += value
        self.recent.append(value)


@dataclasses.dataclass(slots=True)
class Progress:
    tokens: int = 0
    best: float | None = None


class Replay:
    def __init__(self, seed):
        self.rows, self.rng, self.transform = [], np.random.default_rng(seed), np.tanh
        self.weights = {"new": 1.0, "seen": 0}

    def exchange(self, row):
        self.rows.append(Progress(len(self.rows), float(row.sum())))
        self.weights["seen"] += 1
        return self.transform(self.rows[self.rng.integers(len(self.rows))].best) + sum(self.weights.values()) / 17


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.dropout = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2)
        self.register_buffer("drift", torch.zeros(4), persistent=False)
        self.register_buffer("bank", torch.zeros(0))
        self.register_buffer("anchor", None)
        self.calls, self.mask, self.history = 0, None, []

    def forward(self, x):
        y = self.dropout(self.norm(self.linear(x))) + self.drift + self.bank.sum() / 9 + self.calls / 7
        y = y * self.gain + sum(self.history) / 11 + (0 if self.anchor is None else self.anchor)
        return torch.tanh(y if self.mask is None else y * self.mask)


class Program:
    """What it is made of and what it does at each step follow from its seed alone."""

    def __init__(self, seed, rank, size, sharded, edition=0):
        plan = random.Random(seed)
        self.rank, self.size = rank, size
        torch.manual_seed(seed)
        self.net = nn.Sequential(Block(), Block(), nn.Linear(4, 1)).to(device())
        self.uses_ddp = size > 1 and plan.random() < 0.5
        self.model = nn.parallel.DistributedDataParallel(self.net) if self.uses_ddp else self.net
        kind = plan.choice([torch.optim.AdamW, lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.9)])
        self.optimizer = kind(self.net.parameters(), lr=0.05)
        self.group = self.optimizer.param_groups[0]
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.microbatches, self.sets_to_none = plan.choice([1, 2, 3]), plan.random() < 0.5
        self.zeroes_first = plan.random() < 0.5
        self.meter, self.progress, self.replay = Meter(), Progress(), Replay(seed + rank)
        self.loop = {"tasks": EASY, "carry": torch.zeros(4, device=device()), "meters": {"loss": self.meter}}
        entries = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule, "loop": self.loop}
        entries |= {"progress": self.progress, "replay": self.replay}
        if sharded:
            local = torch.full((2,), float(rank), device=device())
            entries["shard"] = DTensor.from_local(local, init_device_mesh(device().type, (size,)), [Shard(0)])
        self.state = dict(plan.sample(list(entries.items()), len(entries)))
        actions = [action for action in ACTIONS if not (self.uses_ddp and action in NOT_UNDER_DDP)]
        self.actions = [[(plan.choice(actions), plan.randrange(2)) for _ in range(3)] for _ in range(STEPS)]
        for number in range(edition + 1):
            self.edit(number)
        for seed_one in (random.seed, np.random.seed, torch.manual_seed):
            seed_one(seed + plan.choice([0, rank]))

    def edit(self, edition):
        """Constants, paths and keys that the run never changes."""
        self.net[0].gain = self.net[1].gain = 1 + edition / 8
        self.net[0].source = pathlib.Path(f"/{MARKER}/{edition}")
        self.optimizer.token = self.replay.token = f"{MARKER} {edition}"
        self.replay.weights[f"task {edition}"] = edition / 4

    def step(self, step):
        is_first, is_last = step % self.microbatches == 0, (step + 1) % self.microbatches == 0
        if is_first and self.zeroes_first:
            self.optimizer.zero_grad(self.sets_to_none)
        x = torch.randn(5, 4).to(device()) + np.random.rand() + random.choice(self.loop["tasks"]) + self.rank
        x = x + self.loop["carry"] + self.replay.exchange(x.cpu().numpy()) + self.meter.total / 13
        with self.model.no_sync() if self.uses_ddp and not is_last else contextlib.nullcontext():
            loss = self.model(x).square().mean()
            loss.backward()
        self.meter.update(loss.item())
        self.progress.tokens += random.randrange(9)
        if is_last:
            self.optimizer.step()
            self.schedule.step()
            if not self.zeroes_first:
                self.optimizer.zero_grad(self.sets_to_none)
        if "shard" in self.state:
            self.state["shard"].to_local().add_(loss.detach())
        for action, block in self.actions[step]:
            action(self, self.net[block])

    def result(self):
        parts = [{key: value.tolist() for key, value in self.net.state_dict().items()}, self.group["lr"]]
        parts += [vars(self.meter), self.progress, self.replay.rows, self.loop["tasks"], self.loop["carry"].tolist()]
        parts += [random.random(), np.random.rand(), torch.rand(()).item(), EASY, HARD]
        parts += [self.state["shard"].to_local().tolist()] if "shard" in self.state else []
        parts += [self.net[0].source, self.optimizer.token, self.replay.token, self.replay.weights]
        assert "nan" not in repr(parts)
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def freeze_or_unfreeze(program, block):
    block.linear.weight.requires_grad_(not block.linear.weight.requires_grad)


def switch_a_mode(program, block):
    layer = random.choice([block.norm, block.dropout])
    layer.train(not layer.training)


def change_the_dropout(program, block):
    block.dropout.p = random.random() / 2


def count(program, block):
    block.calls += 1 + program.rank


def drift_in_place(program, block):
    block.drift += torch.rand(4).to(device())


def replace_the_drift(program, block):
    block.drift = block.drift / 2 + 0.1


def grow_a_buffer(program, block):
    block.bank = torch.cat([block.bank, torch.rand(1).to(device())])


def set_or_clear_a_buffer(program, block):
    block.anchor = torch.rand(4).to(device()) if block.anchor is None else None


def prune(program, block):
    block.mask = (torch.rand(4) > 0.3).to(device())


def remember(program, block):
    block.history.append(np.random.rand())


def switch_the_tasks(program, block):
    program.loop["tasks"] = HARD if program.loop["tasks"] == EASY else list(EASY)


def replace_the_carry(program, block):
    program.loop["carry"] = program.loop["carry"] / 2 + block.linear.bias.detach()


def set_the_learning_rate(program, block):
    program.group["lr"] *= 1.5


def note_the_best(program, block):
    program.progress.best = program.meter.recent[0]


def validate(program, block):
    modes = {layer: layer.training for layer in program.model.modules()}
    with torch.no_grad():
        program.meter.update(program.model.eval()(torch.ones(2, 4, device=device())).sum().item())
    for layer, mode in modes.items():
        layer.training = mode


NOT_UNDER_DDP = [freeze_or_unfreeze, grow_a_buffer, set_or_clear_a_buffer]  # which DDP itself does not support
ACTIONS = [*NOT_UNDER_DDP, switch_a_mode, change_the_dropout, count, drift_in_place, replace_the_drift, prune]
ACTIONS += [remember, switch_the_tasks, replace_the_carry, set_the_learning_rate, note_the_best, validate]


def _step(program, step, edits_at):
    if step in edits_at:
        program.edit(edits_at.index(step) + 1)
    program.step(step)


def _run(folder, stop, background, program, edits_at=()):
    with Checkpointer(folder, program.state, background=background) as ckpt:
        for step in range(ckpt.resume(), stop):
            _step(program, step, edits_at)
            if step + 1 == stop or step % 4 == 1:
                ckpt.save(step + 1)
    return program.result()


def _compare(rank, root, seeds, background, sharded):
    for seed in seeds:
        arguments = seed, rank, dist.get_world_size(), sharded
        bare, stops = Program(*arguments), sorted(random.Random(seed).sample(range(1, STEPS), 2))
        for step in range(STEPS):
            _step(bare, step, stops)
        expected = bare.result()
        if seed % 4 == 0:
            assert _run(root / f"unbroken {seed}", STEPS, background, Program(*arguments), stops) == expected, seed
        with contextlib.redirect_stderr(io.StringIO()) as said:
            for edition, stop in enumerate([*stops, STEPS]):
                result = _run(root / str(seed), stop, background, Program(*arguments, edition))
        assert result == expected, seed
        assert MARKER not in said.getvalue() and (rank > 0 or "replay.token" in said.getvalue()), seed
        assert rank or MARKER.encode() not in bytes_in(root / str(seed)), seed  # rank 0 may still be closing


@pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])
@pytest.mark.parametrize("sharded", [False, True], ids=["file", "sharded"])
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("count", [6, pytest.param(200, marks=[pytest.mark.optin("chaos"), pytest.mark.timeout(900)])])
def test_a_stopped_program_ends_like_one_with_no_dt(ranks, tmp_path, size, sharded, background, count):
    first = count * (4 * size + 2 * sharded + background)
    seeds = range(first, first + count)
    ranks.run(ranks.fit(size), _compare, tmp_path, seeds, background, sharded, deadline=90 + 4 * count)

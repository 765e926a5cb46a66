"""The README's loop with everything on, against a bare DDP loop and the same loop in Accelerate and Fabric.

A block is 500 steps with five log lines and one save. Blocks of all kinds take turns in the same two processes, in
slices of 50 steps, so that the machine's drift reaches all alike. A single part costs less than the noise between
slices, so the loops that each lack one part take turns step by step.
"""

import contextlib
import logging
import os
import random
import tempfile
import time
import warnings
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import dt_ckpt
import dt_dist
import dt_log
import dt_rand

from .measure import backend_for, since
from .report import Row, compare

BATCH, BLOCK, SLICE, BLOCKS = 32, 500, 50, 5
SAVE_AT = 5  # early in a slice, so that the background write ends within it
PARTS = LOADER, METERS, SAVES, DDP, GUARDS = (
    "`ResumableLoader`",
    "the meters and TensorBoard",
    "the saves",
    "`dt_dist.ddp`",
    "`Watchdog` and `Preemption`",
)


class Rows(Dataset):
    """A dataset with code of its own, which might draw: `step_loader` has to seed each sample."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __len__(self):
        return len(self.tensor)

    def __getitem__(self, index):
        return (self.tensor[index],)


def parts():
    layers = [layer for _ in range(2) for layer in (torch.nn.Linear(384, 384), torch.nn.GELU())]
    net = torch.nn.Sequential(*layers).to(dt_dist.device())
    return net, torch.optim.AdamW(net.parameters())


def endless(loader):
    while True:
        yield from loader


def train_step(model, optimizer, batch, backward=torch.Tensor.backward):
    loss = model(batch[0].to(dt_dist.device())).square().mean()
    backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    return loss


class SeededRows(Rows):
    """Makes only the three calls that seed Python, NumPy and torch, which `step_loader` cannot do without."""

    def __getitem__(self, index):
        random.seed(index + 2**127)
        numpy.random.seed(index)
        torch.default_generator.manual_seed(index)
        return (self.tensor[index],)


def bare(out, data):
    net, optimizer = parts()
    model = torch.nn.parallel.DistributedDataParallel(net)
    for batch in endless(DataLoader(data, BATCH, sampler=DistributedSampler(data))):
        train_step(model, optimizer, batch)
        yield


class Guards:
    """dt's threads and its helper process, which run only inside `running`."""

    @contextlib.contextmanager
    def running(self, out):
        with dt_log.capture(out), dt_dist.Preemption() as self.preemption, dt_dist.Watchdog(600) as self.watchdog:
            yield


def ours(out, data, guards, *, by_step=False, without=None):
    """The whole loop, or all of it but one of `PARTS`. `by_step` takes `step_loader` and `seed_step`."""
    net, optimizer = parts()
    model = torch.nn.parallel.DistributedDataParallel(net) if without == DDP else dt_dist.ddp(net)
    meters = dt_log.MetricLogger()
    state = {"model": model, "optimizer": optimizer, "meters": meters}
    loader = DataLoader(data, BATCH, sampler=DistributedSampler(data))
    if without != LOADER:
        loader = dt_rand.step_loader(data, 2 * BATCH, seed=0) if by_step else dt_rand.ResumableLoader(loader)
        state["loader"] = loader
    ckpt = dt_ckpt.Checkpointer(out, state, keep_last=3, background=True)
    meters.add_writer(dt_log.TensorBoardWriter(out))
    ckpt.resume()
    steps = enumerate(endless(loader)) if without == METERS else meters.track(endless(loader), every=100, sync=True)
    with ckpt:
        for step, batch in steps:
            if by_step:
                dt_rand.seed_step(0, step)
            loss = train_step(model, optimizer, batch)
            if without != METERS:
                meters.update(loss=loss)
            if without != GUARDS:
                guards.watchdog.tick()
                guards.preemption.should_stop()
            if without != SAVES and (step + 1) % BLOCK == SAVE_AT:
                ckpt.save(step + 1)
            yield


def time_of(steps, count):
    """Seconds for each of so many steps."""
    dist.barrier()
    began = time.perf_counter()
    for _ in range(count):
        next(steps)
    return since(began) / count


def in_accelerate(out, data):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=dt_dist.device().type == "cpu", log_with="tensorboard", project_dir=out)
    accelerator.init_trackers("run")
    net, optimizer = parts()
    model, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(data, BATCH, shuffle=True))
    total = 0
    for step, batch in enumerate(endless(loader), 1):
        total += train_step(model, optimizer, batch, accelerator.backward).detach()
        if step % 100 == 0:
            mean, total = accelerator.reduce(total, "mean").item() / 100, 0
            accelerator.log({"loss": mean}, step)
            accelerator.print(step, mean)
        if step % BLOCK == SAVE_AT:
            accelerator.save_state(out / str(step))
        yield


def in_fabric(out, data):
    from lightning_fabric import Fabric
    from lightning_fabric.loggers import TensorBoardLogger

    fabric = Fabric(accelerator=dt_dist.device().type, devices=2, strategy="ddp", loggers=TensorBoardLogger(out))
    fabric.launch()
    net, optimizer = parts()
    model, optimizer = fabric.setup(net, optimizer)
    total = 0
    for step, batch in enumerate(endless(fabric.setup_dataloaders(DataLoader(data, BATCH, shuffle=True))), 1):
        total += train_step(model, optimizer, batch, fabric.backward).detach()
        if step % 100 == 0:
            mean, total = fabric.all_reduce(total).item() / 100, 0
            fabric.log("loss", mean, step)
            fabric.print(step, mean)
        if step % BLOCK == SAVE_AT:
            fabric.save(out / f"{step}.ckpt", {"model": model, "optimizer": optimizer})
        yield


def _start(folder):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.dup2(os.open(Path(folder, f"stdout{dt_dist.rank()}"), os.O_WRONLY | os.O_CREAT), 1)
    return Rows(torch.randn(4096, 4, 384)), Guards(), random.Random(0)


def _by_slices(folder):
    """Seconds for each step, by loop and block."""
    data, guards, order = _start(folder)
    others = {"bare DDP": bare, "a second bare loop": bare, "Accelerate": in_accelerate, "Fabric": in_fabric}
    own = {name: ours(Path(folder, name), data, guards, by_step=name == "by step") for name in ("whole", "by step")}
    loops = own | {name: kind(Path(folder, name), data) for name, kind in others.items()}
    times = {name: [] for name in loops}
    for _ in range(1 + BLOCKS * BLOCK // SLICE):  # the first builds each loop and warms it up
        for name in order.sample(list(loops), len(loops)):
            with guards.running(Path(folder, name)) if name in own else contextlib.nullcontext():
                times[name].append(time_of(loops[name], SLICE))
    for loop in own.values():
        loop.close()
    return {name: numpy.reshape(each[1:], (BLOCKS, -1)).mean(axis=1).tolist() for name, each in times.items()}


def _by_steps(folder):
    """Seconds of each step, by loop."""
    data, guards, order = _start(folder)
    options = {"whole": {}, "by step": {"by_step": True}} | {part: {"without": part} for part in PARTS}
    loops = {name: ours(Path(folder, name), data, guards, **each) for name, each in options.items()}
    loops |= {"bare": bare(None, data), "seeding": bare(None, SeededRows(data.tensor))}
    times = {name: [] for name in loops}
    with guards.running(folder):
        for _ in range(SLICE + 3 * BLOCK):  # the first slice builds each loop and warms it up
            for name in order.sample(list(loops), len(loops)):
                times[name].append(time_of(loops[name], 1))
        for loop in loops.values():
            loop.close()
    return {name: numpy.array(each[SLICE:]) for name, each in times.items()}


def _cost(name, with_it, without_it):
    """The mean difference and its standard error, and the median, which leaves out saves and log lines."""
    each = (with_it - without_it) * 1e6
    mean = f"{each.mean():.0f} ± {each.std() / len(each) ** 0.5:.0f} µs"
    return Row(name, mean, limit=f"the median step: {numpy.median(each):.0f} µs")


def _on_two_ranks(measure):
    with tempfile.TemporaryDirectory() as folder:
        return dt_dist.spawn(measure, 2, folder, timeout=3000, backend=backend_for(2))[0]


def rows():
    blocks = _on_two_ranks(_by_slices)
    beside = {"hand": ["bare DDP"], "peers": ["Accelerate", "Fabric"]}
    yield compare("A step of the whole loop", blocks, ours="whole", within={"bare DDP": 1.03, "Fabric": 1}, **beside)
    title = "The same with `step_loader` and `seed_step`"
    yield compare(title, blocks, ours="by step", within={"bare DDP": 1.08}, **beside)
    yield compare("Control: a second bare loop in dt's place", blocks, hand=["bare DDP"], ours="a second bare loop")
    steps = _on_two_ranks(_by_steps)
    yield _cost("Cost in each step: all parts", steps["whole"], steps["bare"])
    for part in PARTS:
        yield _cost(f"Of that, {part}", steps["whole"], steps[part])
    yield _cost("All parts, with `step_loader` and `seed_step`", steps["by step"], steps["bare"])
    yield _cost("Of that, seeding Python, NumPy and torch for each sample", steps["seeding"], steps["bare"])

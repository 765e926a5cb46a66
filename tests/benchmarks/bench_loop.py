"""The README's loop with everything on, against a bare DDP loop and the same loop in Accelerate and Fabric.

A block is 500 steps with five log lines and one save. Blocks of all kinds take turns in the same two processes, in
slices of 50 steps, so that the machine's drift reaches all alike.
"""

import collections
import itertools
import logging
import os
import random
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import dt_ckpt
import dt_dist
import dt_log
import dt_rand

from .measure import backend_for, since
from .report import Row, compare, duration

BATCH, BLOCK, SLICE, BLOCKS = 32, 500, 50, 5
SAVE_AT = 5  # early in a slice, so that the background write ends within it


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


def bare(out, data):
    net, optimizer = parts()
    model = torch.nn.parallel.DistributedDataParallel(net)
    for batch in endless(DataLoader(data, BATCH, sampler=DistributedSampler(data))):
        train_step(model, optimizer, batch)
        yield


def ours(out, data, seeding):
    net, optimizer = parts()
    model, meters = dt_dist.ddp(net), dt_log.MetricLogger()
    if seeding == "default":
        loader = dt_rand.ResumableLoader(DataLoader(data, BATCH, sampler=DistributedSampler(data)))
    else:
        loader = dt_rand.step_loader(data, 2 * BATCH, seed=0, seeding=seeding)
    state = {"model": model, "optimizer": optimizer, "meters": meters, "loader": loader}
    ckpt = dt_ckpt.Checkpointer(out, state, keep_last=3, background=True)
    meters.add_writer(dt_log.TensorBoardWriter(out))
    ckpt.resume()
    steps = meters.track(endless(loader), every=100, sync=True)
    with ckpt:
        while True:
            # The threads and the helper run during this loop's own slices only. Starting them is not timed.
            with dt_log.capture(out), dt_dist.Preemption() as preemption, dt_dist.Watchdog(600) as watchdog:
                dist.barrier()
                began = time.perf_counter()
                for step, batch in itertools.islice(steps, SLICE):
                    if seeding != "default":
                        dt_rand.seed_step(0, step)
                    meters.update(loss=train_step(model, optimizer, batch))
                    watchdog.tick()
                    if preemption.should_stop() or (step + 1) % BLOCK == SAVE_AT:
                        ckpt.save(step + 1)
                elapsed = since(began)
            yield elapsed


def in_slices(steps):
    while True:
        dist.barrier()
        began = time.perf_counter()
        for _ in range(SLICE):
            next(steps)
        yield since(began)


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


def _times(folder, seedings):
    data = Rows(torch.randn(4096, 4, 384))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.dup2(os.open(Path(folder, f"stdout{dt_dist.rank()}"), os.O_WRONLY | os.O_CREAT), 1)
    others = {"bare DDP": bare, "a second bare loop": bare, "Accelerate": in_accelerate, "Fabric": in_fabric}
    loops = {name: in_slices(kind(Path(folder, name), data)) for name, kind in others.items()}
    loops |= {seeding: ours(Path(folder, seeding), data, seeding) for seeding in seedings}
    for loop in loops.values():  # builds it and warms it up
        next(loop)
    times, order = {name: [0.0] * BLOCKS for name in loops}, random.Random(0)
    for number in range(BLOCKS * BLOCK // SLICE):
        for name in order.sample(list(loops), len(loops)):
            times[name][number * SLICE // BLOCK] += next(loops[name]) / BLOCK
    for seeding in seedings:
        loops[seeding].close()
    return times


def _costs(folder, steps=1500):
    """Seconds for each step, by part. In a real loop the caches are cold, which doubles what a part takes alone."""
    data, (net, optimizer) = Rows(torch.randn(4096, 4, 384)), parts()
    model, meters, costs = dt_dist.ddp(net), dt_log.MetricLogger(), collections.Counter()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    loaders = {
        "a bare `DataLoader`": endless(DataLoader(data, BATCH, sampler=DistributedSampler(data))),
        "`ResumableLoader` around it": endless(
            dt_rand.ResumableLoader(DataLoader(data, BATCH, sampler=DistributedSampler(data)))
        ),
    }
    stepped = iter(dt_rand.step_loader(data, 2 * BATCH, seed=0))

    def timed(name, call, *args, **kwargs):
        began = time.perf_counter()
        result = call(*args, **kwargs)
        costs[name] += (time.perf_counter() - began) / steps
        return result

    ckpt = dt_ckpt.Checkpointer(folder, {"model": model, "optimizer": optimizer}, background=True)
    meters.add_writer(dt_log.TensorBoardWriter(folder))
    lines = meters.track(itertools.count(), every=100, sync=True)
    with ckpt, dt_dist.Preemption() as preemption, dt_dist.Watchdog(600) as watchdog:
        for name, loader in loaders.items():
            for _ in range(steps):
                train_step(model, optimizer, timed(name, next, loader))
        for step in range(steps):
            batch = timed("`step_loader` in its place", next, stepped)
            timed("`seed_step`", dt_rand.seed_step, 0, step)
            timed("`track` and TensorBoard", next, lines)
            timed("`meters.update`", meters.update, loss=train_step(model, optimizer, batch))
            timed("`Watchdog` and `Preemption`", lambda: (watchdog.tick(), preemption.should_stop()))
            if step % BLOCK == SAVE_AT:
                timed("the background saves", ckpt.save, step + 1)
    return costs


def rows():
    labels = {"default": "over a user's dataset", "sample": "with `step_loader` and `seed_step` instead"}
    with tempfile.TemporaryDirectory() as folder:
        times = dt_dist.spawn(_times, 2, folder, list(labels), timeout=3000, backend=backend_for(2))[0]
    for seeding, label in labels.items():
        targets = {"within": {"bare DDP": 1.03, "Fabric": 1} if seeding == "default" else {"bare DDP": 1.08}}
        title = f"A step of the whole loop, {label}"
        yield compare(title, times, hand=["bare DDP"], peers=["Accelerate", "Fabric"], ours=seeding, **targets)
    yield compare("Control: a second bare loop in dt's place", times, hand=["bare DDP"], ours="a second bare loop")
    with tempfile.TemporaryDirectory() as folder:
        for part, seconds in dt_dist.spawn(_costs, 2, folder, timeout=3000, backend=backend_for(2))[0].items():
            yield Row(f"Of each step: {part}", duration(seconds))

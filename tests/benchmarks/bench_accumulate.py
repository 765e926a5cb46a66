import copy
import ctypes
import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dt_dist
from dt_dist._accumulate import tree_sum

from .measure import MIB, backend_for, extra_memory, interleave
from .report import Row, bound, compare

M_MMAP_THRESHOLD = -3


def resnet18_sized():
    """ResNet-18's layers in a row, without the shortcuts: 11.5 million parameters."""
    layers, inputs = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width in (64, 128, 256, 512):
        for _ in range(4):
            layers += [nn.Conv2d(inputs, width, 3, width // inputs, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
            inputs = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)), (4, 3, 64, 64)


def small_tensors():
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(1000))), (8, 16)


def _times(build):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # a thousand layers make them
    model, shape = build()
    model, parts = model.to(dt_dist.device()), [torch.randn(shape, device=dt_dist.device()) for _ in range(4)]
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    optimizers = {each: torch.optim.SGD(each.parameters(), lr=1e-4) for each in (model, wrapped)}

    def update(module):
        optimizers[module].step()
        optimizers[module].zero_grad()
        dist.barrier()

    steps = itertools.count()

    def ours():
        for part in dt_dist.accumulate(model, parts, seed=0, step=next(steps)):
            model(part).square().mean().backward()
        update(model)

    def theirs():
        for index, part in enumerate(parts):
            with dt_dist.ddp_sync(wrapped, index == len(parts) - 1):
                (wrapped(part).square().mean() / len(parts)).backward()
        update(wrapped)

    return interleave({"ours": ours, "DDP with `no_sync`": theirs}, 15, before=dist.barrier)


def _memory_and_bytes(count):
    """With ``count`` microbatches on each rank."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(32))).to(dt_dist.device())
    sent = []

    def counting(collective):
        return lambda output, data, *args, **kwargs: (
            sent.append(data.nbytes) or collective(output, data, *args, **kwargs)
        )

    def step():
        for part in dt_dist.accumulate(model, [torch.ones(1, 1024, device=dt_dist.device())] * count, seed=0, step=0):
            model(part).sum().backward()

    dist.all_to_all_single = counting(dist.all_to_all_single)
    tree_sum._all_gather_single = counting(tree_sum._all_gather_single)
    torch.optim.SGD(model.parameters())  # it imports the compiler
    return extra_memory(step) / 128, sum(sent) / MIB


def _sharded(mesh, layers, width):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(layers)))
    for part in (*model.to(dt_dist.device()), model):
        fully_shard(part, mesh=mesh)
    return model


def _mesh(replica_size):
    torch.set_num_threads(1)
    shape = dist.get_world_size() // replica_size, replica_size
    return init_device_mesh(dt_dist.device().type, shape, mesh_dim_names=("replicate", "shard"))


def _step_under_fsdp(model, mesh, parts, step):
    for part in dt_dist.accumulate(model, parts, seed=0, step=step, group=mesh["replicate"].get_group()):
        model(part).square().mean().backward()


def _step_under_hsdp(model, parts):
    for index, part in enumerate(parts):
        model.set_requires_all_reduce(index == len(parts) - 1)
        (model(part).square().mean() / len(parts)).backward()


def _times_under_fsdp():
    mesh = _mesh(2)
    ours, theirs = _sharded(mesh["shard"], 8, 1024), _sharded(mesh, 8, 1024)
    parts, steps = [torch.randn(128, 1024, device=dt_dist.device()) for _ in range(4)], itertools.count()
    optimizers = {each: torch.optim.SGD(each.parameters(), lr=1e-4) for each in (ours, theirs)}

    def whole_step(model, gradients):
        gradients()
        optimizers[model].step()
        optimizers[model].zero_grad()
        dist.barrier()

    cases = {
        "ours": lambda: whole_step(ours, lambda: _step_under_fsdp(ours, mesh, parts, next(steps))),
        "HSDP": lambda: whole_step(theirs, lambda: _step_under_hsdp(theirs, parts)),
    }
    return interleave(cases, 9, before=dist.barrier)


def _memory_under_fsdp(replica_size):
    """MiB more than HSDP takes, with 4 microbatches and a model of 128 MiB."""
    ctypes.CDLL("libc.so.6").mallopt(M_MMAP_THRESHOLD, 64 << 10)  # so a freed tensor leaves no hole that still counts
    mesh = _mesh(replica_size)
    ours, theirs = _sharded(mesh["shard"], 32, 1024), _sharded(mesh, 32, 1024)
    parts = [torch.ones(1, 1024, device=dt_dist.device())] * 4
    torch.optim.SGD(ours.parameters())  # it imports the compiler
    of_hsdp = extra_memory(lambda: _step_under_hsdp(theirs, parts))
    return extra_memory(lambda: _step_under_fsdp(ours, mesh, parts, 0)) - of_hsdp


def rows():
    for name, build, most in (("ResNet-18's size", resnet18_sized, 1.1), ("2,000 small tensors", small_tensors, 1.15)):
        times = dt_dist.spawn(_times, 2, build, timeout=600, backend=backend_for(2))[0]
        peer = "DDP with `no_sync`"
        yield compare(f"A step of 8 microbatches on 2 ranks, {name}", times, hand=[peer], within={peer: most})
    (_, few), (copies, many) = (dt_dist.spawn(_memory_and_bytes, 2, n, backend=backend_for(2))[0] for n in (1, 8))
    yield bound("Memory with 8 microbatches on the rank, `.grad` included", copies, 5, "copies of the gradients")
    yield Row(
        "Bytes sent for 16 microbatches", f"{many:g} MiB", limit=f"2: {few:g} MiB", target="no more", met=many <= few
    )

    times = dt_dist.spawn(_times_under_fsdp, 4, timeout=600, backend=backend_for(4))[0]
    yield compare(
        "A step of 2 FSDP2 replicas of 2 ranks, 8 million parameters", times, hand=["HSDP"], within={"HSDP": 1.15}
    )
    for size in (2, 4):
        more = dt_dist.spawn(_memory_under_fsdp, 2 * size, size, timeout=600, backend=backend_for(2 * size))[0]
        yield bound(
            f"Memory beyond HSDP's, with 4 microbatches and replicas of {size}",
            more / (128 / size),
            4,
            "copies of the shard",
        )

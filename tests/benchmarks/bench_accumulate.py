import copy

import torch
import torch.distributed as dist
from torch import nn

import dt_dist

from .measure import MIB, backend_for, extra_memory, interleave
from .report import Row, bound, compare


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

    def ours():
        for part in dt_dist.accumulate(model, parts, seed=0, step=0):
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

    dist.all_to_all_single, dist.all_gather = counting(dist.all_to_all_single), counting(dist.all_gather)
    torch.optim.SGD(model.parameters())  # it imports the compiler
    return extra_memory(step) / 128, sum(sent) / MIB


def rows():
    for name, build in (("ResNet-18's size", resnet18_sized), ("2,000 small tensors", small_tensors)):
        times = dt_dist.spawn(_times, 2, build, timeout=600, backend=backend_for(2))[0]
        peer = "DDP with `no_sync`"
        yield compare(f"A step of 8 microbatches on 2 ranks, {name}", times, hand=[peer], within={peer: 1.15})
    (_, few), (copies, many) = (dt_dist.spawn(_memory_and_bytes, 2, n, backend=backend_for(2))[0] for n in (1, 8))
    yield bound("Memory with 8 microbatches on the rank, `.grad` included", copies, 5, "copies of the gradients")
    yield Row(
        "Bytes sent for 16 microbatches", f"{many:g} MiB", limit=f"2: {few:g} MiB", target="no more", met=many <= few
    )

import resource
import statistics
import time

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import broadcast

import dt_dist

from ..dt_dist.collectives import simulation
from .measure import MIB, backend_for, extra_memory, interleave
from .report import Row, bound, compare


def resnet50_tensors():
    """The shapes and dtypes of ResNet-50's state dict."""
    tensors = []

    def layer(inputs, outputs, kernel):
        tensors.append(torch.randn(outputs, inputs, kernel, kernel))
        tensors.extend([*(torch.randn(outputs) for _ in range(4)), torch.tensor(0)])

    layer(3, 64, 7)
    inputs = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layer(inputs, width, 1)
            layer(width, width, 3)
            layer(width, 4 * width, 1)
            if block == 0:
                layer(inputs, 4 * width, 1)
            inputs = 4 * width
    return [*tensors, torch.randn(1000, 2048), torch.randn(1000)]


def _broadcasts(tensors):
    tensors = [tensor.to(dt_dist.device()) for tensor in tensors]
    flat = torch.ones(sum(t.nbytes for t in tensors), dtype=torch.uint8, device=dt_dist.device())
    cases = {
        "ours": lambda: dt_dist.broadcast_tensors(tensors),
        "one per tensor": lambda: [dist.broadcast(tensor, 0) for tensor in tensors],
        "DDP's coalesced": lambda: dist._broadcast_coalesced(dist.group.WORLD, tensors, 250 * MIB, 0),
        "Accelerate": lambda: broadcast(tensors),
        "one flat broadcast": lambda: dist.broadcast(flat, 0),
    }
    # The closing barrier makes each time that of the slower rank.
    return interleave({k: lambda v=v: (v(), dist.barrier()) for k, v in cases.items()}, 31, before=dist.barrier)


def _memory():
    tensors = [torch.ones(8192, 8192).T, torch.ones(2**26), *(torch.ones(16384) for _ in range(4096))]
    return extra_memory(lambda: dt_dist.broadcast_tensors(tensors))


def _times():
    PartialState(cpu=dt_dist.device().type == "cpu")
    return _broadcasts(resnet50_tensors()), _broadcasts([torch.randn(1024) for _ in range(2000)])


def _syncs():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    few, _ = simulation.meet(32, late_seconds=1)
    many, keys_left = simulation.meet(1024, late_seconds=1)
    name = "A sync of 1,024 simulated ranks, one of them a second late"
    requests = max(rank.requests for rank in many)
    yield Row(f"{name}: most requests by a rank", str(requests), target="at most 8", met=requests <= 8)
    checks = max(rank.checks / rank.seconds for rank in many)
    yield Row("The same: further requests per second waited", f"{checks:.2f}", target="at most 2", met=checks <= 2)
    few_bytes, many_bytes = (statistics.mean(rank.bytes for rank in traffic) for traffic in (few, many))
    yield Row(
        "The same: mean bytes per rank, without those",
        f"{many_bytes:.0f}",
        limit=f"32 ranks: {few_bytes:.0f}",
        target="within 1.25x of 32 ranks",
        met=many_bytes <= 1.25 * few_bytes,
    )
    yield Row("The same: keys left", str(keys_left), target="0", met=keys_left == 0)


def _overhead(due):
    """Seconds in 1,500 steps of 10 ms: those in `due`, with its agreements, and the CPU time of all other threads."""
    spent, cpu_began, own_cpu_began = 0.0, time.process_time(), time.thread_time()
    for _ in range(1500):
        time.sleep(0.01)
        began = time.perf_counter()
        due()
        spent += time.perf_counter() - began
    return spent + (time.process_time() - cpu_began) - (time.thread_time() - own_cpu_began)


def _interval_share():
    """In percent. gloo's own threads take CPU time without an Interval too."""
    without = _overhead(lambda: False)
    with dt_dist.Interval(10) as interval:
        return 100 * (_overhead(interval.due) - without) / 15


def rows():
    resnet, small = dt_dist.spawn(_times, 2, timeout=600, backend=backend_for(2))[0]
    for name, times, targets in (("ResNet-50 (98 MiB)", resnet, (2, 2)), ("2,000 tensors of 4 KiB", small, (20, 1))):
        yield compare(
            f"Broadcast {name}",
            times,
            hand=["one per tensor"],
            peers=["DDP's coalesced", "Accelerate"],
            limit=["one flat broadcast"],
            faster={"one per tensor": targets[0], "DDP's coalesced": targets[1]},
        )
    memory = max(dt_dist.spawn(_memory, 2, timeout=600, backend=backend_for(2)))
    yield bound("Broadcast 768 MiB of strided, large and small tensors, extra memory", memory, 64, "MiB")
    share = max(dt_dist.spawn(_interval_share, 2, backend=backend_for(2)))
    yield bound("`Interval` on 2 ranks with a period of 10 s, share of a 10 ms step", share, 1, "%")
    yield from _syncs()

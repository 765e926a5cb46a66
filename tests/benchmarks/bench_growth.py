"""Each main operation at ten times its usual size, and on eight ranks. Linear growth is 10x; 12x allows for caches."""

import contextlib
import functools
import itertools
import os
import tempfile
import tracemalloc
from pathlib import Path

import torch
import torch.distributed as dist

import dt_ckpt
import dt_cli_parse
import dt_dist
import dt_log
import dt_rand

from .bench_download import serving
from .measure import MIB, extra_memory, interleave
from .report import compare


def _meters(count):
    meters, values = dt_log.MetricLogger(), {f"m{index}": torch.rand(()) for index in range(count)}
    return lambda: ([meters.update(**values) for _ in range(100)], meters.reduce())


def _checkpoint(folder, tensors, size):
    state = {f"t{index}": torch.rand(size // 4) for index in range(tensors)}
    ckpt = dt_ckpt.Checkpointer(folder / f"{tensors}-{size}", {"state": state}, keep_last=1)
    steps = itertools.count()
    return lambda: (ckpt.save(next(steps)), ckpt.resume())


def _saving_beside(folder, files, **rules):
    ckpt, steps = dt_ckpt.Checkpointer(folder / f"{files}-{len(rules)}", {}, **rules), itertools.count()
    for _ in range(files):
        ckpt.save(next(steps))
    return lambda: ckpt.save(next(steps))


def _download(folder, stack, size):
    url, md5 = stack.enter_context(serving(size))
    return lambda: dt_ckpt.download(url, folder / "download", hash=md5).unlink()


def _broadcast(count, size):
    return functools.partial(dt_dist.broadcast_tensors, [torch.ones(size // 4) for _ in range(count)])


def _on_two_ranks():
    usual = {"1,000 tensors": lambda n: _broadcast(1000 * n, 4096), "32 MiB": lambda n: _broadcast(16 * n, 2 * MIB)}
    return {name: _scaled(make, dist.barrier) for name, make in usual.items()}


def _scaled(make, before=None):
    cases = {"ours": make(10), "usual": make(1)}
    times = interleave(cases, 9, before=before)
    return times, [_memory(cases[name]) for name in ("usual", "ours")]


def _memory(work):
    """Resident memory misses small objects, which fill gaps in Python's pools, and tracemalloc misses tensors."""
    resident = extra_memory(work)
    tracemalloc.start()
    work()
    traced = tracemalloc.get_traced_memory()[1] / MIB
    tracemalloc.stop()
    return max(resident, traced)


def _row(name, times, memory):
    row = compare(f"Ten times {name}", times, limit=["usual"], within={"usual": 12})
    row.ours += f", {memory[1]:.1f} MiB"
    row.limit += f"; {memory[0]:.1f} MiB"
    row.target = "12x in time and memory"
    row.met = row.met and memory[1] <= 12 * max(memory[0], 1)  # below a MiB, the allocator decides
    return row


def _collectives(folder):
    meters, tensors = dt_log.MetricLogger(), [torch.ones(1024) for _ in range(500)]
    meters.update(**{f"m{index}": 1.0 for index in range(20)})
    ckpt, steps = dt_ckpt.Checkpointer(folder, {}, per_rank={"meters": meters}, keep_last=1), itertools.count()
    cases = {
        "`barrier`": dt_dist.barrier,
        "`broadcast_tensors`": lambda: dt_dist.broadcast_tensors(tensors),
        "`reduce`": meters.reduce,
        "`Checkpointer.save`": lambda: ckpt.save(next(steps)),
        "torch's own barrier (control)": dist.barrier,
    }
    return interleave(
        {name: lambda case=case: [case() for _ in range(10)] for name, case in cases.items()}, 7, before=dist.barrier
    )


def rows():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        stack.enter_context(contextlib.redirect_stderr(stack.enter_context(open(os.devnull, "w"))))
        usual = {
            "20 meters: 100 updates and `reduce`": lambda n: _meters(20 * n),
            "300 tensors: save and resume": lambda n: _checkpoint(folder, 300 * n, 1024),
            "64 MiB: save and resume": lambda n: _checkpoint(folder, 16, 4 * MIB * n),
            "100 kept files: save and prune": lambda n: _saving_beside(folder, 100 * n, keep_last=100 * n),
            "50 MiB: `download`": lambda n: _download(folder, stack, 50 * n),
            "1,024 ids: `KeyedNoise.randn`": lambda n: lambda: dt_rand.KeyedNoise(0).randn(range(1024 * n), (128,)),
            "256 samples: a `step_loader` batch": lambda n: (
                iter(dt_rand.step_loader(range(10**6), 256 * n, seed=0)).__next__
            ),
            "10,000 items: `parse_int_list`": lambda n: lambda: dt_cli_parse.parse_int_list("1-3," * 10_000 * n),
        }
        for label, make in usual.items():
            yield _row(label, *_scaled(make))
        times = interleave({"ours": _saving_beside(folder, 2000), "100 files": _saving_beside(folder, 100)}, 25)
        yield compare("A save that keeps all of 2,000 files", times, limit=["100 files"], within={"100 files": 1.1})
        for label, result in dt_dist.spawn(_on_two_ranks, 2, timeout=600, backend="gloo")[1].items():
            yield _row(f"{label}: `broadcast_tensors`", *result)
        two, eight = (dt_dist.spawn(_collectives, n, folder / f"{n}r", timeout=600, backend="gloo")[0] for n in (2, 8))
    for label in two:
        # A collective on 8 ranks has 7 times the peers to reach. The two worlds cannot be interleaved.
        times = {"ours": eight[label], "2 ranks": two[label]}
        target = {} if label.startswith("torch") else {"2 ranks": 7}
        yield compare(f"On 8 ranks, 10 calls of {label}", times, limit=["2 ranks"], within=target)

import collections
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torchmetrics
from accelerate import PartialState
from accelerate.utils import reduce

import dt_dist
import dt_log

from .measure import MIB, backend_for, extra_memory, interleave
from .report import bound, compare


def _updates():
    values = {f"m{index}": torch.rand((), device=dt_dist.device()) for index in range(8)}
    meters, sums = dt_log.MetricLogger(), {name: torch.zeros_like(value) for name, value in values.items()}

    def peer(**options):
        metrics = {name: torchmetrics.MeanMetric(**options).to(dt_dist.device()) for name in values}
        return lambda: [metrics[name].update(value) for _ in range(512) for name, value in values.items()]

    cases = {
        "ours": lambda: [meters.update(**values) for _ in range(512)],
        "a running sum each": lambda: [sums[name].add_(v.detach()) for _ in range(512) for name, v in values.items()],
        "one `torch.stack`": lambda: [torch.stack(list(values.values())) for _ in range(512)],
        "`MeanMetric`": peer(),
        "`MeanMetric`, NaN check off": peer(nan_strategy="disable"),
    }
    return interleave(cases, 21)


def _reduce():
    meters = dt_log.MetricLogger()
    meters.update(**{f"m{index}": 1.0 for index in range(20)})

    def classic():
        for _ in range(20):
            sums = torch.tensor([1.0, 1.0], dtype=torch.float64, device=dt_dist.device())
            dist.barrier()
            dist.all_reduce(sums)
            sums.tolist()

    def stacked():
        return torch.tensor([[1.0, 1.0]] * 20, dtype=torch.float64, device=dt_dist.device())

    PartialState(cpu=dt_dist.device().type == "cpu")
    metrics = [torchmetrics.MeanMetric(compute_with_cache=False).to(dt_dist.device()) for _ in range(20)]
    for metric in metrics:
        metric.update(1.0)
    ready = stacked()
    cases = {
        "ours": meters.reduce,
        "barrier and all-reduce each": classic,
        "`MeanMetric`": lambda: [metric.compute().item() for metric in metrics],
        "Accelerate, sums stacked by hand": lambda: reduce(stacked(), "sum").tolist(),
        "one all-reduce": lambda: dist.all_reduce(ready.zero_()),
    }
    return interleave(cases, 101, before=dist.barrier)


def _printing(folder):
    """Runs in a process whose stdout is a file."""
    with open(Path(folder, "plain"), "w") as plain, dt_log.capture(folder):
        line = "step 100/1000  loss 0.1234  accuracy 0.9876  12.3 steps/s  eta 0:01:00"
        cases = {
            "ours": lambda: [print(line) for _ in range(20_000)],
            "a flushed print": lambda: [print(line, file=plain, flush=True) for _ in range(20_000)],
        }
        times = interleave(cases, 21)
        for _ in range(1024):
            sys.stdout.write("x" * MIB)
        [helper] = [p for p in psutil.process_iter(["cmdline"]) if f"{folder}/rank0.log" in (p.info["cmdline"] or ())]
        peak = Path(f"/proc/{helper.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    Path(folder, "result").write_text(json.dumps([times, int(peak) / 1024]))


def _writer_rows(folder):
    """Each log has a million points: 100,000 steps of ten names."""
    from tensorboard.compat.proto.summary_pb2 import Summary
    from torch.utils.tensorboard import SummaryWriter

    def values_at(step):
        return {f"loss/{name}": 1 / (1 + step + name) for name in range(10)}

    (folder / "board").mkdir()
    logs = {"JsonlWriter": folder / "m.jsonl", "TensorBoardWriter": folder / "board/tensorboard-points.jsonl"}
    with open(logs["JsonlWriter"], "w") as flat, SummaryWriter(folder / "board", max_queue=10_000) as events:
        for step in range(100_000):
            flat.write(json.dumps({"step": step, **values_at(step)}) + "\n")
            scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values_at(step).items()]
            events.file_writer.add_summary(Summary(value=scalars), step)
    with open(logs["TensorBoardWriter"], "w") as log:
        log.writelines(
            json.dumps({"step": step, "time": time.time(), "values": values_at(step)}) + "\n" for step in range(100_000)
        )
    steps = itertools.count(100_000)
    for kind, path in (("JsonlWriter", logs["JsonlWriter"]), ("TensorBoardWriter", folder / "board")):

        def restart(kind=kind, path=path):
            with getattr(dt_log, kind)(path) as writer:
                writer.write(step := next(steps), values_at(step))

        def parse(kind=kind):
            with open(logs[kind], "rb") as file:
                collections.deque(map(json.loads, file), maxlen=0)

        times = interleave({"ours": restart, "parsing its log": parse}, 5, before=lambda: time.sleep(0.5))
        yield compare(
            f"Restarting a `{kind}` with a million points",
            times,
            limit=["parsing its log"],
            within={"parsing its log": 2},
        )
        yield bound("The same, extra memory", extra_memory(restart), 48, "MiB")
        with getattr(dt_log, kind)(folder / kind) as writer, open(folder / "bare", "ab", buffering=0) as bare:

            def by_hand():
                bare.write(json.dumps(values_at(1)).encode())
                os.fsync(bare.fileno())

            cases = {"ours": lambda writer=writer: writer.write(next(steps), values_at(1)), "a synced line": by_hand}
            yield compare(f"Ten points to a `{kind}`", interleave(cases, 201), limit=["a synced line"])


def rows():
    torch.set_num_threads(1)
    times = _updates()
    peers = ["`MeanMetric`", "`MeanMetric`, NaN check off"]
    yield compare(
        "512 updates of 8 tensor metrics",
        times,
        hand=["a running sum each"],
        peers=peers,
        limit=["one `torch.stack`"],
        faster=dict.fromkeys(peers, 10),
    )
    yield compare(
        "`reduce` of 20 meters on 2 ranks",
        dt_dist.spawn(_reduce, 2, timeout=600, backend=backend_for(2))[0],
        hand=["barrier and all-reduce each"],
        peers=["`MeanMetric`", "Accelerate, sums stacked by hand"],
        limit=["one all-reduce"],
        faster={"barrier and all-reduce each": 10},
    )
    meters, value = dt_log.MetricLogger(), torch.rand(())
    memory = extra_memory(lambda: any(meters.update(loss=value) for _ in range(10**7)))
    yield bound("10 million unread updates, extra memory", memory, 4, "MiB")
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "stdout"), "w") as stdout:
        call = f"import sys, {__name__} as bench; bench._printing(sys.argv[1])"
        subprocess.run([sys.executable, "-c", call, folder], stdout=stdout, check=True, timeout=600)
        times, peak = json.loads(Path(folder, "result").read_text())
    yield compare("20,000 prints under `capture`", times, hand=["a flushed print"], within={"a flushed print": 2})
    yield bound("1 GiB with no newline, the helper's peak memory", peak, 32, "MiB")
    with tempfile.TemporaryDirectory() as folder:
        yield from _writer_rows(Path(folder))

"""The ``dt-dist`` command."""

from __future__ import annotations

import argparse
import os
import platform
import socket
import statistics
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import __version__
from .._core.collectives.objects import all_gather_object
from .._core.collectives.tensors import all_reduce
from .._core.launch.world import World, cleanup, init
from .._core.sync.rank_errors import contrast


class _RankReport(NamedTuple):
    location: str
    versions: str
    sum_is_right: bool


def _all_reduce_seconds(world: World, elements: int, repeats: int) -> float:
    tensor = torch.zeros(elements, dtype=torch.float32, device=world.device)
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        torch.distributed.all_reduce(tensor)
        tensor[0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])  # the first one sets up the connections


def _check_this_rank(world: World) -> _RankReport:
    device = str(world.device)
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, dt-dist {__version__}"
    if world.device.type == "cuda":
        device += f" ({torch.cuda.get_device_name(world.device)})"
        versions += f", CUDA {torch.version.cuda}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
    total = all_reduce(torch.full((1024,), world.rank + 1, device=world.device))
    expected = sum(range(1, world.world_size + 1))
    location = f"rank {world.rank}: {socket.gethostname()}, local rank {world.local_rank}, pid {os.getpid()}, {device}"
    return _RankReport(location, versions, sum_is_right=bool((total == expected).all()))


def _doctor(world: World) -> tuple[list[str], bool]:
    """The lines of the report, and whether the launch is healthy."""
    reports = all_gather_object(_check_this_rank(world))
    versions = {rank: report.versions for rank, report in enumerate(reports)}
    same_versions = len(set(versions.values())) == 1
    sums_are_right = all(report.sum_is_right for report in reports)
    lines = [f"launcher {world.launcher}, backend {world.backend}, world size {world.world_size}"]
    lines += [report.location for report in reports]
    lines.append(f"versions: {versions[0]}" if same_versions else f"versions DIFFER: {contrast(versions)}")
    lines.append("all-reduce: correct" if sums_are_right else "all-reduce: WRONG RESULT")
    if world.world_size > 1:
        small = _all_reduce_seconds(world, elements=1, repeats=50)
        large = _all_reduce_seconds(world, elements=8 << 20, repeats=5)
        lines.append(f"latency: {small * 1e6:.0f} us per all-reduce of 4 bytes")
        lines.append(f"bandwidth: {32 / large:.0f} MiB/s in an all-reduce of 32 MiB")
    return lines, same_versions and sums_are_right


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 healthy, 1 not, 2 usage."""
    parser = argparse.ArgumentParser(prog="dt-dist")
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser("doctor", help="check a launch; start it the way you start your training script")
    doctor.add_argument("--backend", help="nccl or gloo (default: nccl where there is a GPU)")
    doctor.add_argument("--timeout", type=float, default=60, help="seconds to wait for the other ranks (default: 60)")
    args = parser.parse_args(argv)
    try:
        world = init(args.backend, timeout=args.timeout)
        lines, healthy = _doctor(world)
    except (RuntimeError, ValueError) as error:
        print(f"dt-dist doctor: {error}", file=sys.stderr)
        return 1
    finally:
        cleanup()
    if world.rank == 0:
        print("\n".join(lines))
    return 0 if healthy else 1

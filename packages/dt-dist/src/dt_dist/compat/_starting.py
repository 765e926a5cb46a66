"""Starting and ending the group and the process."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .._core import rank as _rank
from .._core.launch import world as _world
from .._core.launch.world import cleanup
from ._devices import set_gpu_id
from ._exchange import barrier


def init_dist() -> tuple[int, int, int]:
    """``init``, returning (rank, local rank, world size)."""
    world = _world.init()
    return world.rank, world.local_rank, world.world_size


def initialize(
    fork: bool = False, backend: str = "nccl", gpu_id_if_not_distibuted: int = 0, timeout: float = 30
) -> None:
    """``init`` under a launcher, with ``timeout`` in minutes. Without a launcher it only selects the GPU."""
    if fork and multiprocessing.get_start_method(allow_none=True) is None:
        multiprocessing.set_start_method("fork")
    if _rank.current().launcher == "none":
        set_gpu_id(gpu_id_if_not_distibuted)
    elif dist.is_initialized():
        _world.init()
    else:
        _world.init(backend if torch.cuda.is_available() else "gloo", timeout=60 * timeout)


def init_distributed_mode(args: Any) -> None:
    """``init`` under a launcher. It sets ``args.distributed``, and if that is true the ranks and the world size."""
    if args is None or isinstance(args, str | os.PathLike):
        raise TypeError(
            f"This init_distributed_mode takes the parsed arguments, got {args!r}. The one that takes a folder is "
            "dt_log.compat's."
        )
    if _rank.current().launcher == "none":
        args.distributed = False
        return
    world = _world.init()
    args.distributed = True
    args.rank, args.world_size, args.dist_backend = world.rank, world.world_size, world.backend
    args.gpu = world.local_rank if world.device.index is None else world.device.index


def is_dist_avail_and_initialized() -> bool:
    """Whether there is a group."""
    return dist.is_available() and dist.is_initialized()


def _start(backend: str | None, host: str, port: int, rank: int, size: int, local_rank: int) -> None:
    env = {"MASTER_ADDR": host, "MASTER_PORT": os.environ.get("MASTER_PORT") or str(port)}
    _world.start(backend, 1800, {**env, "RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_RANK": str(local_rank)})


def setup(rank: int, world_size: int) -> None:
    """A gloo group on this host, among processes that the caller started."""
    _start("gloo", "127.0.0.1", 12355, rank, world_size, rank)


def init_processes(fn: Callable[[Any], object], args: Any) -> None:
    """Make a group from ``args``, call ``fn(args)``, wait for the other ranks unless that raises, and clean up."""
    _start(None, args.master_address, 6020, args.global_rank, args.global_size, args.local_rank)
    try:
        fn(args)
        barrier()
    finally:
        cleanup()


def new_group(ranks: Sequence[int]) -> Any:
    """A subgroup, or None if there is no group."""
    return dist.new_group(list(ranks)) if dist.is_initialized() else None


def find_free_port() -> int:
    """A port that was free a moment ago."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def cleanexit() -> NoReturn:
    """Flush the output and leave at once with status 0. Exit handlers and background saves are not waited for."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(0)

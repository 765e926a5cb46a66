"""Starts and ends the default process group."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import sys
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from .. import rank as _rank
from .. import rank_helpers as _rank_helpers
from ..collectives.wire import backends
from ..durations import Duration, seconds
from ..sync import groups as _groups
from ..sync.sync import offer_to_dt_log
from . import ending as _ending
from . import launchers as _launchers
from . import rendezvous as _rendezvous


@dataclasses.dataclass(frozen=True)
class World:
    """This process's ranks, device and backend. ``init`` returns it.

    ``launcher`` is a name such as ``"torchrun"``, ``"slurm"`` or ``"none"``.
    """

    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    device: torch.device
    backend: str
    launcher: str


_GPU_BACKENDS = {"nccl": "cuda", "xccl": "xpu"}
_undo = contextlib.ExitStack()  # what init() changed outside the group


def init(backend: str | None = None, *, timeout: Duration = 1800) -> World:
    """Detect the launcher, select the device, and make the process group or adopt the live one. All ranks must call.

    There is a real group afterwards, also in a single process.

    Args:
        backend: ``"nccl"`` (a GPU per rank), ``"xccl"`` (an Intel GPU per rank), ``"gloo"`` (the CPU), or a torch
            string such as ``"cpu:gloo,cuda:nccl"``. The default is nccl where there is a CUDA GPU, and else gloo,
            also on a Mac.
        timeout: How long the start, and later each collective, may wait for the other ranks.
    """
    return start(backend, seconds("timeout", timeout), os.environ)


def start(backend: str | None, timeout_seconds: float, env: Mapping[str, str]) -> World:
    """``init``, with the launcher's variables in ``env``."""
    if _ending.is_tearing_down():
        raise RuntimeError("init: the last process group is still waiting for other ranks to end. Start the job anew.")
    if dist.is_initialized():
        return _adopt(backend)
    backend = (backend or ("nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo")).lower()
    device_type = _device_type(backend)
    if device_type != "cpu" and not torch.get_device_module(device_type).is_available():
        raise RuntimeError(f"init: backend={backend!r} needs a GPU, and torch sees none. Leave it out, or pass 'gloo'.")
    rank_info = _rank.from_environment(env)
    if _launchers.idle_slurm_tasks(rank_info, env):
        warnings.warn(
            f"SLURM reserved {env['SLURM_NTASKS']} tasks, but this process runs alone. "
            "Start it with srun to use them all.",
            stacklevel=3,
        )
    if rank_info.world_size > 1:
        address = _launchers.address(rank_info, env, os.getppid())
        store, neighbours = _rendezvous.join(address, rank_info, timeout_seconds)
    else:
        store, neighbours = _rendezvous.private_store(), [0]
    local_rank = neighbours.index(rank_info.rank) if rank_info.local_rank is None else rank_info.local_rank
    gpu = None
    if device_type != "cpu":  # before the group, or every rank would open a context on GPU 0
        gpu = _select_gpu(device_type, local_rank, rank_info)
    with _rendezvous.explaining_gloo(backend, spans_hosts=len(neighbours) < rank_info.world_size):
        dist.init_process_group(
            backend,
            store=store,
            rank=rank_info.rank,
            world_size=rank_info.world_size,
            timeout=timedelta(seconds=timeout_seconds),
            # Without it, torch's barrier warns. With it, torch 2.7.0 uses a mode of NCCL that can hang.
            device_id=gpu if device_type == "cuda" and not torch.__version__.startswith("2.7.0") else None,
        )
    _prepare_syncs(is_fresh=True)
    _undo.close()
    if rank_info.world_size > 1:  # the other dt packages, and child processes, learn the local rank from here
        _export("LOCAL_RANK", local_rank)
        by_slurm = _launchers.slurm_tasks_here(env) if rank_info.launcher == "slurm" else None
        _export("LOCAL_WORLD_SIZE", rank_info.local_world_size or by_slurm or len(neighbours))
        if env is not os.environ:
            _export("RANK", rank_info.rank)
            _export("WORLD_SIZE", rank_info.world_size)
    atexit.register(_at_exit, os.getpid())
    _undo.callback(atexit.unregister, _at_exit)
    return _describe()


def _prepare_syncs(*, is_fresh: bool) -> None:
    group = cast(dist.ProcessGroup, dist.group.WORLD)
    _groups.state_of(dist, group, is_fresh=is_fresh)  # which tells the others this rank's host and pid
    offer_to_dt_log(group)


def _device_type(backend: str) -> str:
    """The device type that a backend needs. ``backend`` is one name, or a string with several."""
    return next((device_type for name, device_type in _GPU_BACKENDS.items() if name in backend), "cpu")


def _select_gpu(device_type: str, local_rank: int, rank_info: _rank.RankInfo) -> torch.device:
    gpus = torch.get_device_module(device_type)
    index = _launchers.gpu_index(local_rank, gpus.device_count(), _launchers.launcher_name(rank_info, os.environ))
    gpus.set_device(index)
    return torch.device(device_type, index)


def _export(name: str, value: int) -> None:
    old = os.environ.get(name)
    os.environ[name] = str(value)
    if old is None:
        _undo.callback(os.environ.pop, name, None)
    else:
        _undo.callback(os.environ.update, {name: old})


def _adopt(backend: str | None) -> World:
    live = set(backends(None).values())
    wanted = set() if backend is None else {part.split(":")[-1] for part in backend.lower().split(",")}
    if not wanted <= live:
        raise RuntimeError(f"init: backend={backend!r}, but a {'/'.join(sorted(live))} group is live. Leave it out.")
    rank_info = _rank.current()
    # Any GPU but 0 was chosen by the group's maker; so was GPU 0, if nothing tells the local rank.
    if device().index == 0 and rank_info.local_rank is not None:
        _select_gpu(device().type, rank_info.local_rank, rank_info)
    _prepare_syncs(is_fresh=False)
    return _describe()


def _describe() -> World:
    rank_info = _rank.current()
    launcher = _launchers.launcher_name(rank_info, os.environ)
    if launcher == "torchrun":
        _ending.end_with_launcher(os.getpid())
    live = list(backends(None).values())
    return World(
        rank=rank_info.rank,
        local_rank=_rank_helpers.local_rank(),
        world_size=rank_info.world_size,
        local_world_size=rank_info.local_world_size or rank_info.world_size,
        device=device(),
        backend=next((name for name in _GPU_BACKENDS if name in live), live[0]),
        launcher=launcher,
    )


def device() -> torch.device:
    """The current GPU under nccl or xccl, and the CPU under gloo. With no group: the current CUDA GPU, if any."""
    if dist.is_initialized():
        device_type = _device_type(" ".join(backends(None).values()))
    else:
        device_type = "cuda" if torch.cuda.is_available() else "cpu"
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, torch.get_device_module(device_type).current_device())


def cleanup() -> None:
    """Destroy the process group, if there is one. It also runs at exit.

    Under nccl that can wait for the other ranks. At exit, or while an exception is on its way, it waits for a few
    seconds at most.
    """
    error = sys.exc_info()[1]
    is_leaving = error is not None
    _end(is_leaving=is_leaving, has_failed=is_leaving and not isinstance(error, SystemExit))


def _at_exit(pid: int) -> None:
    if os.getpid() == pid:
        _end(is_leaving=True, has_failed=hasattr(sys, "last_value"))  # which an uncaught exception sets


def _end(*, is_leaving: bool, has_failed: bool) -> None:
    if dist.is_initialized() and not _ending.is_tearing_down():
        if is_leaving:
            _ending.destroy_group_or_give_up(device(), has_failed=has_failed)
        else:
            _ending.destroy_group()
    _undo.close()

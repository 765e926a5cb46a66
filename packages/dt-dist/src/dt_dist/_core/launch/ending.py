"""Ends a rank promptly, also when the group's teardown waits for ranks that are stuck, or its launcher is gone."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

from ..sync.requests import start_thread
from ..torch_internals import live_groups

_TEARDOWN_SECONDS = 5
_ORPHAN_SECONDS = 30  # between SIGTERM and the end, as torchrun itself allows
_TEARDOWN_THREAD = "dt-teardown"


def destroy_group() -> None:
    """``destroy_process_group``. Under nccl it waits for the other ranks' kernels, and so would an abort."""
    # gloo's threads take the GIL to free a finished collective's tensors. They abort the process if the interpreter
    # is shutting down by then, and torch 2.6 deadlocks if the group is being freed. So let them have it first.
    groups = live_groups()
    dist.destroy_process_group()
    gc.collect()
    time.sleep(0.1)
    groups.clear()


def is_tearing_down() -> bool:
    """Whether ``destroy_group_or_give_up`` has given up, and the teardown is still running."""
    return any(thread.name == _TEARDOWN_THREAD for thread in threading.enumerate())


def destroy_group_or_give_up(device: torch.device, *, has_failed: bool) -> None:
    """``destroy_group`` for a process that is on its way out.

    An exit handler cannot see the status that ``sys.exit`` was given. But a rank whose own kernels have finished owes
    the others nothing, whatever its status. So it waits for those unless it is known to have failed, and after that
    only briefly.
    """
    if device.type != "cpu" and not has_failed:
        with contextlib.suppress(RuntimeError):
            torch.get_device_module(device).synchronize(device)

    def destroy() -> None:
        if device.type != "cpu":  # a new thread starts on GPU 0
            torch.get_device_module(device).set_device(device)
        destroy_group()

    # Its frames keep the groups alive, so that no destructor blocks as Python shuts down.
    thread = threading.Thread(target=destroy, name=_TEARDOWN_THREAD, daemon=True)
    if start_thread(thread):
        thread.join(_TEARDOWN_SECONDS)
    elif not has_failed:
        destroy_group()
    if dist.is_initialized():
        _skip_c_exit_handlers()


def _skip_c_exit_handlers() -> None:
    """Skip C exit handlers, since CUDA's can wait for kernels. Python shuts down as usual, with the same status.

    glibc calls what ``on_exit`` was last given first, with the status as its argument. That can be ``_exit`` itself.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "on_exit"):
            libc.fflush(None)
            libc.on_exit(libc._exit, None)


@functools.cache  # once in each process: the argument tells a forked child from its parent
def end_with_launcher(own_pid: int) -> None:
    """If the parent is killed, end this process as it would have on a signal, so that a rerun can start."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(1)
        with contextlib.suppress(OSError):
            os.write(2, b"dt-dist: torchrun is gone, so this rank is ending.\n")
        os.kill(own_pid, signal.SIGTERM)
        time.sleep(_ORPHAN_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="dt-launcher", daemon=True).start()

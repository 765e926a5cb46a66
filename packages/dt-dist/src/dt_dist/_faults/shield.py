"""Keeps loader workers alive through a signal that is meant for the whole job.

A worker cannot simply ignore SIGTERM: its parent ends it with that signal at exit, and would wait for ever. So a
parent that is handling signals holds a marked file open, and the worker ignores a signal only while it sees that.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path
from typing import IO

from .torch_internals import let_this_worker_follow

_MARK = "dt-preemption-"


def shield_workers() -> IO[bytes]:
    """Shield this process's workers until the result is closed."""
    file = tempfile.NamedTemporaryFile(prefix=_MARK, delete=os.name != "posix")  # noqa: SIM115
    if os.name == "posix":
        os.unlink(file.name)
    return file


def _shielded_by(pid: int) -> bool:
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if _MARK in os.readlink(descriptor):
                    return True
    return False


def shield_worker(worker_id: int) -> None:
    """A ``worker_init_fn`` that lets a worker outlive SIGTERM, SIGUSR1 and SIGUSR2 during a ``Preemption`` block.

    torchrun and SLURM signal the workers too, and a dead worker makes the loader raise before the save. With the
    start method ``forkserver``, it still raises if it has to wait five seconds for a batch after the signal.
    """
    parent = multiprocessing.parent_process()
    if parent is None or parent.pid is None or os.name != "posix":
        return
    pid = parent.pid
    if os.getppid() != pid:  # it is the child of a fork server, as from Python 3.14 on, and the signal will kill that
        let_this_worker_follow(parent)
    if not os.path.isdir(f"/proc/{pid}/fd"):  # not Linux: at least leave the group that torchrun signals
        os.setpgid(0, 0)
        return

    def handle(number: int, frame: object) -> None:
        if not _shielded_by(pid):
            os._exit(0)

    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, handle)

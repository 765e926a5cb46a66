"""The processes of one start of the command. On Linux they are known by a mark in their environment."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from .records import ENVIRONMENT_VARIABLE

_LAUNCHER_SECONDS = 5  # for srun or mpirun to end their ranks on other hosts


def _marked_processes(settings: str) -> set[int]:
    """torchrun's ranks are in sessions of their own, so a process group would not hold them."""
    mark, pids = f"{ENVIRONMENT_VARIABLE}={settings}".encode(), set()
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark in (path / "environ").read_bytes().split(b"\0"):
                pids.add(int(path.name))
    return pids


def files_open_for_writing(folder: Path) -> Iterator[str]:
    """The files under a folder that any process of this start of the command is writing."""
    for pid in _marked_processes(os.environ[ENVIRONMENT_VARIABLE]) | {os.getpid()}:
        for link in Path(f"/proc/{pid}/fd").glob("*"):
            with contextlib.suppress(OSError):
                if (target := link.readlink()).is_relative_to(folder) and link.lstat().st_mode & 0o200:
                    yield str(target)


def end_all(process: subprocess.Popen[bytes], settings: str) -> None:
    """End the command and all that it has started."""

    def send(pid: int, number: int) -> None:
        with contextlib.suppress(OSError):
            os.kill(pid, number)

    endings = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, endings)  # a second Ctrl-C must not cut this short
    try:
        for pid in _marked_processes(settings):
            send(pid, signal.SIGTERM if pid == process.pid else signal.SIGKILL)
        send(-process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_LAUNCHER_SECONDS)
        send(-process.pid, signal.SIGKILL)
        process.wait()
        while others := _marked_processes(settings):
            for pid in others:
                send(pid, signal.SIGKILL)
            time.sleep(0.01)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

"""Copies Python's standard streams to a file."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import socket
import sys
import threading
import traceback
from pathlib import Path

from ..clock import time_str
from ..paths import local_path
from ..switch import Switch
from .logfile import Lines, LogFile
from .tee_stream import TeeStream, remove_closed_tees


def restart_banner() -> bytes:
    """The line between two runs in one file."""
    return os.fsencode(f"\n===== RESTART {time_str('%Y-%m-%d %H:%M:%S %z')} on {socket.gethostname()} =====\n")


def format_traceback(error: object) -> bytes:
    """The traceback of an exception that leaves a ``with`` block. Python prints it only after the log has closed."""
    if not isinstance(error, BaseException) or isinstance(error, SystemExit | GeneratorExit):
        return b""
    return "".join(traceback.format_exception(error)).encode(errors="backslashreplace")


class Recording(Switch):
    """A log file and the tees that feed it."""

    def __init__(self, path: str | os.PathLike[str], mode: str) -> None:
        super().__init__()
        if mode not in ("a", "w", "x"):
            raise ValueError(f"mode must be 'a' (append), 'w' (overwrite) or 'x' (create), got {mode!r}.")
        path = local_path(path)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        file = self._undo.enter_context(open(path, mode + "b", buffering=0))  # noqa: SIM115
        stderr = sys.stderr

        def warn(text: str) -> None:
            if stderr is not None:
                stderr.write(text)

        self._file = LogFile(file.fileno(), os.fspath(path), warn)
        self._lock = threading.RLock()  # a signal handler may print in the middle of a write
        self._undo.callback(remove_closed_tees)
        self._undo.callback(atexit.unregister, self.close)
        atexit.register(self.close)
        _live.add(self)
        self._undo.callback(_live.discard, self)

    def __exit__(self, kind: object = None, error: object = None, *rest: object) -> None:
        if self in _live:
            self._file.write(format_traceback(error))
        self.close()

    def _feed(self, tee: TeeStream) -> TeeStream:
        """Copy what ``tee`` is given into the file, until this is closed."""
        lines = Lines(self._file.write)

        def copy(data: bytes) -> None:
            with self._lock:
                if tee._copy:
                    lines.feed(data)

        def detach() -> None:
            with self._lock:
                tee._copy = None
                lines.finish()

        tee._copy = copy
        self._undo.callback(detach)
        _watch_forks()
        return tee


_live: set[Recording] = set()


@functools.cache
def _watch_forks() -> None:
    """A child forked while another thread was writing would find the lock taken for ever."""

    def renew_locks() -> None:
        for recording in _live:
            recording._lock = threading.RLock()

    with contextlib.suppress(AttributeError):
        os.register_at_fork(after_in_child=renew_locks)


class Tee(Recording):
    """Copy ``sys.stdout`` and ``sys.stderr`` to ``path`` until closed. Tees nest, and close in any order.

    It sees only what goes through Python's streams; ``capture`` sees everything.
    """

    def __init__(self, path: str | os.PathLike[str], mode: str = "a") -> None:
        super().__init__(path, mode)
        sys.stdout = self._feed(TeeStream(sys.stdout, None))
        sys.stderr = self._feed(TeeStream(sys.stderr, None))

"""Printing, and streams that copy to files."""

from __future__ import annotations

import os
import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from .._core import clock as _clock
from .._core.console.printing import is_main_rank, print0, print_is_routed, print_once
from .._core.console.routing import caller, route_print
from .._core.console.tee import Recording, restart_banner
from .._core.console.tee_stream import TeeStream
from .._core.metrics.gathering import check_group
from .._core.paths import local_path
from .._core.switch import Switch


def printonce(*args: object, id: Hashable | None = None, **print_kwargs: Any) -> None:
    """Print on this rank, unless the same text or ``id`` was printed before."""
    print_once(*args, key=id, **print_kwargs | {"force": True})


def print0once(*args: object, id: Hashable | None = None, **print_kwargs: Any) -> None:
    """``printonce`` on the main rank."""
    print_once(*args, key=id, **print_kwargs)


def _coloured(code: int, text: object) -> None:
    if sys.stdout is not None and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        text = f"\x1b[{code}m{text}\x1b[0m"
    print(text)


def prGreen(skk: object) -> None:
    """Print, in green on a terminal."""
    _coloured(92, skk)


def prRed(skk: object) -> None:
    """Print, in red on a terminal."""
    _coloured(91, skk)


def echo(info: object) -> None:
    """Print the time, the caller and ``info`` on this rank."""
    routed: dict[str, Any] = {"clean": True} if print_is_routed() else {}
    print0(f"{_clock.time_str()} {caller()}: {info}", force=True, flush=True, **routed)


class Timer(_clock.Timer):
    """A timer that prints its result."""

    def stop(self, iter: int | None = None) -> float:
        """Stop, and print the time and, given a count, the rate."""
        elapsed = super().stop()
        line = f"Elapsed time: {elapsed:.4f} s"
        if iter is not None:
            line += f", {iter / max(elapsed, 1e-9):.2f} per second"
        print(line)
        return elapsed


class SyncPrint(Recording, TeeStream):
    """Assign it to ``sys.stdout``, or ``sys.stderr``, to append that stream to ``stdout.txt`` or ``stderr.txt``."""

    def __init__(self, local_output_dir: str | os.PathLike[str], sync_stdout: bool = True) -> None:
        path = Path(local_path(local_output_dir), "stdout.txt" if sync_stdout else "stderr.txt")
        existed = path.exists()
        TeeStream.__init__(self, sys.stdout if sync_stdout else sys.stderr, None)
        Recording.__init__(self, path, "a")
        if existed:
            self._file.write(restart_banner())
        self._feed(self)


class Logger(Recording, TeeStream):
    """Takes the place of both standard streams, and sends them to stdout and, if given, a file."""

    def __init__(
        self, file_name: str | os.PathLike[str] | None = None, file_mode: str = "w", should_flush: bool = True
    ) -> None:
        TeeStream.__init__(self, sys.stdout, None)
        Recording.__init__(self, os.devnull if file_name is None else file_name, file_mode.strip("t+"))
        self._stderr = sys.stderr
        self._should_flush = should_flush
        sys.stdout = sys.stderr = self._feed(self)

    def _replaced(self, name: str) -> object:
        return self._stderr if name == "stderr" else self._stream

    def write(self, data: str | bytes) -> int:
        """Write to stdout and the file."""
        written = super().write(data.decode(errors="replace") if isinstance(data, bytes) else data)
        if self._should_flush:
            self.flush()
        return written


_mode = Switch()


def init_distributed_mode(
    local_out_path: str | os.PathLike[str] | None, only_sync_master: bool = False, timeout: float = 30
) -> None:
    """Route ``print`` to each host's main rank, and copy the streams there to files. Make the group first.

    ``timeout`` belongs to that earlier call, and is not used here. A second call replaces the first.
    """
    if local_out_path and not isinstance(local_out_path, str | os.PathLike):
        raise TypeError(
            f"This init_distributed_mode takes a folder, got a {type(local_out_path).__name__}. For the one that takes "
            "the parsed arguments and starts the group, use dt_dist.compat.init_distributed_mode."
        )
    check_group("init_distributed_mode", None)
    _mode.close()
    _mode._undo.enter_context(route_print(local=True))
    if local_out_path and is_main_rank(local=not only_sync_master):
        sys.stdout = _mode._undo.enter_context(SyncPrint(local_out_path, sync_stdout=True))
        sys.stderr = _mode._undo.enter_context(SyncPrint(local_out_path, sync_stdout=False))

"""Captures everything that a process and its children write to descriptors 1 and 2."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import io
import os
import socket
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

from .._core import rank as _rank
from .._core.console.tee import Tee, format_traceback, restart_banner
from .._core.paths import local_path
from .._core.switch import Switch

_DRAIN_SECONDS = 10
_READY, _DRAIN, _DRAIN_AND_STOP = b"r", b"d", b"c"  # the messages of relay.py
_open: list[_Capture] = []  # oldest first
_running: dict[str, Switch] = {}  # by file; also those that have fallen back to a Tee


class _Channel(NamedTuple):
    """The descriptors of one path through the helper: program -> writer -> reader -> helper -> original."""

    captured: tuple[int, ...]  # 1, 2 or both
    writer: int
    reader: int
    original: int  # a duplicate of where they led before


def capture(directory: str | os.PathLike[str]) -> Switch:
    """Also write all output to ``directory/rank<N>.log``, until the result is closed or the process ends.

    That includes C libraries, child processes, tracebacks and the last line before a segfault or ``kill -9``. Where
    descriptors cannot be captured (Windows, notebooks) it warns and returns a ``Tee``.

    Unless it is in a ``with`` block, a capture of another folder takes its place, as for the next run of a sweep.
    """
    path = Path(local_path(directory)) / f"rank{_rank.rank()}.log"
    real_path = os.path.realpath(path)
    if real_path in _running:
        return _Again(_running[real_path])
    replaced = _open[-1] if _open and not _open[-1].is_in_block else None
    if replaced is not None:
        replaced.close()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b", buffering=0) as log:
        if log.seek(0, os.SEEK_END):
            with contextlib.suppress(OSError):  # a full disk is reported at the first line
                log.write(restart_banner())
        running: Switch
        try:
            running = _Capture(str(path), log.fileno(), replaced.directory if replaced else None)
        except OSError as error:
            warnings.warn(f"capture: {error}, so only Python's own output reaches {path}.", stacklevel=2)
            running = Tee(path)
            running._undo.callback(_running.pop, real_path)
    _running[real_path] = running
    return running


class _Again(Switch):
    """A second ``capture`` of the same folder. Its ``close`` ends the first, but leaving its block does not."""

    def __init__(self, running: Switch) -> None:
        super().__init__()
        self._undo.callback(running.close)

    def __exit__(self, *exc: object) -> None:
        pass


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]


def _check_descriptors() -> None:
    if os.name != "posix" or not sys.executable:
        raise OSError("this platform's descriptors cannot be captured")
    for stream, number in ((sys.stdout, 1), (sys.stderr, 2)):
        os.fstat(number)
        with contextlib.suppress(AttributeError, OSError, ValueError):
            if stream.fileno() in (1, 2):
                continue
        raise OSError("sys.stdout or sys.stderr does not write to descriptor 1 or 2")


def _open_pipe(like: int) -> tuple[int, int]:
    """The reading and the writing end: a pseudo-terminal in place of a terminal, and else a pipe."""
    import fcntl
    import termios
    import tty

    if os.isatty(like):
        reader, writer = os.openpty()
        modes = termios.tcgetattr(writer)
        modes[tty.OFLAG] &= ~termios.OPOST  # the real terminal turns \n into \r\n; doing it twice would add a \r
        termios.tcsetattr(writer, termios.TCSANOW, modes)
        fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(like, termios.TIOCGWINSZ, bytes(8)))
    else:
        reader, writer = os.pipe()
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 1 << 20)
    return reader, writer


def _start_helper(name: str, log: int, control: socket.socket, channels: list[_Channel]) -> None:
    descriptors = [log, control.fileno()]
    for channel in channels:
        descriptors += [channel.reader, channel.original]
    subprocess.call(  # it forks, so this returns at once
        [sys.executable, "-I", "-S", str(Path(__file__).with_name("relay.py")), name, *map(str, descriptors)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,  # out of reach of Ctrl-C and of a kill of the process group
    )


def _redirect(channels: list[_Channel], undo: contextlib.ExitStack) -> None:
    """Send the output into the channels, a line at a time and with a traceback on a crash, until ``undo`` closes."""
    for channel in channels:
        for descriptor in channel.captured:
            os.dup2(channel.writer, descriptor)
            undo.callback(os.dup2, channel.original, descriptor)
    undo.callback(_flush)
    for stream in (sys.__stdout__, sys.__stderr__):
        if isinstance(stream, io.TextIOWrapper) and not stream.closed:
            undo.callback(stream.reconfigure, line_buffering=stream.line_buffering)
            stream.reconfigure(line_buffering=True)
    if not faulthandler.is_enabled():
        faulthandler.enable(2)
        undo.callback(faulthandler.disable)


class _Capture(Switch):
    def __init__(self, name: str, log: int, replaced: str | None) -> None:
        super().__init__()
        self.directory, self.is_in_block = os.path.dirname(os.path.abspath(name)), False
        self._replaced = replaced  # the folder whose capture continues after this one's block
        _check_descriptors()
        _flush()
        self._pid = os.getpid()
        self._closed = False
        self._path = os.path.realpath(name)
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as close_after_start:
            self._control, helpers_end = socket.socketpair()
            undo.enter_context(self._control)
            close_after_start.enter_context(helpers_end)
            channels = []
            # One channel keeps the order of stdout and stderr, where they go to the same place anyway.
            for captured in [(1, 2)] if os.path.sameopenfile(1, 2) else [(1,), (2,)]:
                reader, writer = _open_pipe(like=captured[0])
                close_after_start.callback(os.close, reader)
                close_after_start.callback(os.close, writer)
                original = os.dup(captured[0])
                undo.callback(os.close, original)
                channels.append(_Channel(captured, writer, reader, original))
            _start_helper(name, log, helpers_end, channels)
            helpers_end.close()  # so that a helper that dies is seen as the end of the socket
            self._control.settimeout(60)
            if self._control.recv(1) != _READY:
                raise OSError("the helper process did not start")
            undo.callback(self._ask, _DRAIN_AND_STOP)
            _redirect(channels, undo)
            # At exit it only drains: later exit handlers and the C runtime may still have something to say.
            atexit.register(self._ask, _DRAIN)
            undo.callback(atexit.unregister, self._ask)
            self._undo = undo.pop_all()
        _open.append(self)

    def _ask(self, request: bytes) -> None:
        """Wait, up to a deadline, until the helper has caught up. Its end may never come: children hold the pipe."""
        if os.getpid() == self._pid:
            _flush()
            with contextlib.suppress(OSError):
                self._control.settimeout(_DRAIN_SECONDS)
                self._control.sendall(request)
                self._control.recv(1)

    def __enter__(self) -> _Capture:
        self.is_in_block = True
        return self

    def __exit__(self, kind: object = None, error: object = None, *rest: object) -> None:
        self.close()
        if text := format_traceback(error):
            with contextlib.suppress(OSError), open(self._path, "ab") as log:
                log.write(text)
        if self._replaced is not None:
            capture(self._replaced)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        del _running[self._path]
        if _open[-1] is not self:  # a later capture writes through this one: stop logging now, and restore after it
            _open[-1]._ask(_DRAIN)
            self._ask(_DRAIN_AND_STOP)
        while _open and _open[-1]._closed:
            _open.pop()._undo.close()

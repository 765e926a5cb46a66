"""The helper process behind ``capture``: copies each channel to the real output and to the log.

It is a process because a thread would deadlock on C code that prints while holding the GIL, and would die with the
program's last words unread. It runs as a script, and ends when the last writer has closed the channels.

Arguments: the log's name and descriptor, the control socket, then each channel's source and destination.

On the control socket it sends b"r" when it is ready. b"d" asks it to drain the channels, and b"c" to drain them and
stop logging; it sends either back when that is done.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import runpy
import select
import signal
import sys
import termios
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._core.console.logfile import Lines

_CHUNK = 1 << 16
_MOST_DRAINED_BYTES = 4 << 20


class Channel:
    """One captured stream."""

    def __init__(self, source: int, destination: int, lines: Lines) -> None:
        self.source = source
        self.destination = destination
        self.lines: Lines | None = lines  # None once the logging has ended
        self.open = True
        self.forwarding = True
        self.terminal = os.isatty(source)
        os.set_blocking(source, False)

    def pump(self) -> int:
        """Move one chunk, and return its size."""
        try:
            data = os.read(self.source, _CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # how a pseudo-terminal reports its end
            data = b""
        self.open = bool(data)
        if self.lines:
            if data:
                self.lines.feed(data)
            else:
                self.lines.finish()
        self.forward(data)
        return len(data)

    def forward(self, data: bytes) -> None:
        """Write to the real output. Once that is gone (a closed terminal, ``| head``), only the log continues."""
        while data and self.forwarding:
            try:
                data = data[os.write(self.destination, data) :]
            except BlockingIOError:
                select.select([], [self.destination], [])
            except OSError:
                self.forwarding = False

    def drain(self) -> None:
        """Move all that was written so far. Bounded, because a child of the program may keep writing."""
        moved = 0
        while self.open and moved < _MOST_DRAINED_BYTES and (size := self.pump()):
            moved += size
        if self.lines:
            self.lines.finish()

    def tick(self) -> None:
        """Do what depends on time, not on output."""
        if self.lines:
            self.lines.tick()
        if self.terminal:
            with contextlib.suppress(OSError):
                window_size = fcntl.ioctl(self.destination, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self.source, termios.TIOCSWINSZ, window_size)


def answer_request(control: int, channels: list[Channel]) -> bool:
    """Do what the program asks for. False if it has closed the control socket."""
    request = b""
    with contextlib.suppress(OSError):
        request = os.read(control, 1)
        for channel in channels:
            channel.drain()
            if request == b"c":
                channel.lines = None
        os.write(control, request)
    return bool(request)


def main(name: str, log: int, control: int, *ends: int) -> None:
    """Serve until the channels close."""
    for number in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGXFSZ"):
        signal.signal(getattr(signal, number), signal.SIG_IGN)  # schedulers signal every process of a job
    folder = os.path.dirname(os.path.dirname(__file__))
    logfile = runpy.run_path(os.path.join(folder, "_core", "console", "logfile.py"))  # a script has no package
    channels: list[Channel] = []

    def warn_on_stderr(text: str) -> None:
        channels[-1].forward(os.fsencode(text))

    file = logfile["LogFile"](log, name, warn_on_stderr)
    poller = select.poll()
    poller.register(control, select.POLLIN)
    for source, destination in zip(ends[::2], ends[1::2], strict=True):
        channels.append(Channel(source, destination, logfile["Lines"](file.write)))
        poller.register(source, select.POLLIN)
    os.write(control, b"r")
    while live := [channel for channel in channels if channel.open]:
        ready = {descriptor for descriptor, _ in poller.poll(250)}
        moved = sum(channel.pump() for channel in live if channel.source in ready)
        if control in ready and not answer_request(control, live):
            poller.unregister(control)
        for channel in live:
            if channel.open:
                channel.tick()
            else:
                poller.unregister(channel.source)
        if 0 < moved < _CHUNK and not any(channel.terminal for channel in live):
            time.sleep(0.002)  # a write that has to wake this process costs the program several times as much


if __name__ == "__main__" and os.fork() == 0:  # as an orphan, it needs no thread in the program to wait for it
    main(sys.argv[1], *map(int, sys.argv[2:]))

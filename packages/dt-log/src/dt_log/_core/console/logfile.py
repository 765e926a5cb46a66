"""Turns terminal output into a readable file. Standard library only: the capture helper runs it on its own."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable

_ESCAPE = re.compile(
    rb"""
    \x1b (?:
        \[ [0-?]* [ -/]* [@-~]                      # a control sequence, such as a colour: ESC [ 31 m
      | \] [^\x07\x1b\n]* (?: \x07 | \x1b\\ )       # a window title or a link, up to its terminator
      | [()] [0-B]                                  # a character set: ESC ( B
      | [=>78M]                                     # keypad modes; saving, restoring and raising the cursor
    )
    """,
    re.VERBOSE,
)
_CURSOR_UP = b"\x1b[A"
_HIDE_CURSOR, _SHOW_CURSOR = b"\x1b[?25l", b"\x1b[?25h"
_LINES_UP = re.compile(rb"\x1b\[([0-9]{0,4})[AF]")
_TALLEST_DISPLAY = 200  # lines
_LONGEST_LINE = 1 << 16
_LONGEST_ESCAPE = 32
_SNAPSHOT_SECONDS = 30


class LogFile:
    """An unbuffered file that never raises on a write: what does not fit is dropped, with one warning."""

    def __init__(self, descriptor: int, name: str, warn: Callable[[str], object]) -> None:
        self._descriptor = descriptor
        self._name = name
        self._warn = warn
        self._warned = False

    def write(self, data: bytes) -> None:
        """Append ``data``."""
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            if not self._warned:
                self._warned = True
                text = f"dt-log: cannot write to {self._name} ({error}). The run continues, with gaps in that file.\n"
                with contextlib.suppress(OSError, ValueError):
                    self._warn(text)


class _Display:
    """Holds lines back that may yet be drawn over.

    A display of several lines, such as rich's, hides the cursor, and moves it up before each new drawing. What stands
    above the place that it moves to is ordinary output.
    """

    def __init__(self) -> None:
        self.is_live = False
        self._held: list[bytes] = []

    def take(self, line: bytes) -> bytes:
        """Take a whole line without its newline, and return what is now final."""
        final = b""
        if lines_up := sum(int(count or 1) for count in _LINES_UP.findall(line)):
            del self._held[-lines_up:]
            final = self.release()
        if not line.endswith(_CURSOR_UP):
            self._held.append(_visible(line) + b"\n")
        if _HIDE_CURSOR in line or _SHOW_CURSOR in line:
            self.is_live = line.rfind(_HIDE_CURSOR) > line.rfind(_SHOW_CURSOR)
        if not self.is_live or len(self._held) > _TALLEST_DISPLAY:
            final += self.release()
        return final

    def release(self) -> bytes:
        """Return the lines that are held back, and forget them."""
        held, self._held = self._held, []
        return b"".join(held)


class Lines:
    """One stream's way into a file: escape codes go, and of lines redrawn with carriage returns the last one stays.

    A *frame* is one drawing of a line, from a carriage return to the next.
    It works on bytes, so text in any ASCII-compatible encoding stays intact however the writes cut it.
    """

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._unfinished = b""  # the line that has no newline yet, without its outdated frames
        self._partly_written = False  # that line was too long to hold
        self._last_written_at = time.monotonic()
        self._last_snapshot = b""
        self._display = _Display()

    def feed(self, data: bytes) -> None:
        """Take more output."""
        finished, newline, unfinished = (self._unfinished + data).rpartition(b"\n")
        if newline:
            self._take_lines(finished)
            self._partly_written = False
        if _SHOW_CURSOR in unfinished and unfinished.rfind(_SHOW_CURSOR) > unfinished.rfind(_HIDE_CURSOR):
            self._display.is_live = False
            self._write(self._display.release())
        elif _HIDE_CURSOR in unfinished:
            self._display.is_live = True
        if b"\r" in unfinished:
            unfinished = _without_old_frames(unfinished)
        if len(unfinished) > _LONGEST_LINE:
            end = unfinished.find(b"\x1b", -_LONGEST_ESCAPE)  # an escape code there may be unfinished, so it waits
            if end < 0:
                end = len(unfinished)
            self._write(self._display.release() + _visible(unfinished[:end]))
            self._partly_written = True
            unfinished = unfinished[end:]
        self._unfinished = unfinished
        self.tick()

    def _take_lines(self, text: bytes) -> None:
        if self._display.is_live or _HIDE_CURSOR in text:
            final = b"".join(map(self._display.take, text.split(b"\n")))
        else:
            final = _cleaned_lines(text)
        if final or not self._display.is_live:
            self._write(final)
            self._last_written_at = time.monotonic()

    def tick(self) -> None:
        """Now and then, write a progress bar or a display as it stands."""
        has_a_drawing = b"\r" in self._unfinished or self._display.is_live
        if has_a_drawing and time.monotonic() - self._last_written_at > _SNAPSHOT_SECONDS:
            self._last_written_at = time.monotonic()
            self._write(self._display.release())
            frame = _visible(self._unfinished)
            if frame and frame != self._last_snapshot:
                self._last_snapshot = frame
                self._write(frame + b"\n")

    def finish(self) -> None:
        """Write the unfinished line."""
        self._write(self._display.release())
        frame = _visible(self._unfinished)
        if frame or self._partly_written:
            self._write(frame + b"\n")
        self._unfinished = b""
        self._partly_written = False


def _cleaned_lines(text: bytes) -> bytes:
    """Whole lines, given without their last newline, as they go into the file."""
    if b"\r" not in text and b"\x1b" not in text:
        return text + b"\n"
    # A nested progress bar moves up after drawing; the next newline only moves back down.
    return b"".join(_visible(line) + b"\n" for line in text.split(b"\n") if not line.endswith(_CURSOR_UP))


def _without_old_frames(line: bytes) -> bytes:
    """Keep the last frame and the one before, since the last may so far be only an escape code."""
    last_frame_at = line.rstrip(b"\r").rfind(b"\r")
    if last_frame_at > 0:
        line = b"\r" + _visible(line[:last_frame_at]) + line[last_frame_at:]
    if line.endswith(b"\r\r"):
        line = line.rstrip(b"\r") + b"\r"
    return line


def _visible(line: bytes) -> bytes:
    """The last frame that has any text, without escape codes."""
    return _ESCAPE.sub(b"", line).rstrip(b"\r").rpartition(b"\r")[2]

"""Streams that stand in for another one and show each write to a third party."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard


class TeeStream:
    """A stream that behaves as ``stream`` and shows each write to ``copy``. With ``copy`` gone it passes through.

    Copies of this package in one program recognise each other's tees by ``_dt_mirror``, and use their ``_stream``,
    ``_copy`` and ``_replaced``. So these names must stay.
    """

    _dt_mirror = True

    def __init__(self, stream: Any, copy: Callable[[bytes], None] | None) -> None:
        self._stream = stream  # text or binary; None under pythonw
        self._copy = copy

    def write(self, data: str | bytes) -> int:
        """Write to both."""
        written: int = len(data) if self._stream is None else self._stream.write(data)
        if copy := self._copy:
            copy(data.encode("utf-8", "backslashreplace") if isinstance(data, str) else bytes(data))
        return written

    def writelines(self, lines: Iterable[str | bytes]) -> None:
        """Write each to both."""
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        """Flush the stream. The file has no buffer."""
        if self._stream is not None:
            self._stream.flush()

    @property
    def buffer(self) -> TeeStream:
        """The binary stream underneath, copied too."""
        return TeeStream(self._stream.buffer, self._copy_while_open)

    def _copy_while_open(self, data: bytes) -> None:
        if copy := self._copy:
            copy(data)

    def _replaced(self, name: str) -> object:
        """What ``sys.<name>`` was before this took its place."""
        return self._stream

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)


def _is_tee(stream: object) -> TypeGuard[TeeStream]:
    return getattr(type(stream), "_dt_mirror", False)


def original_stream(stream: object) -> object:
    """The stream under any tees."""
    while _is_tee(stream):
        stream = stream._stream
    return stream


def remove_closed_tees() -> None:
    """Take closed tees off the top of the standard streams. One further down waits until it is on top."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        while _is_tee(stream) and stream._copy is None:
            stream = stream._replaced(name)
            setattr(sys, name, stream)

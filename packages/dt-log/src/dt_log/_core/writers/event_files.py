"""Reads back what TensorBoard shows of a folder's event files."""

from __future__ import annotations

import array
import contextlib
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .point_log import Point
from .replay import MEDIA

# A record of an event file is its length, the length's CRC, its data, and the data's CRC.
_RECORD_HEADER = struct.Struct("<Q4x")
_CRC_BYTES = 4


class _Shown(NamedTuple):
    step: int
    time: float
    name: str
    value: float  # 0 for an image, a histogram or a text


def _records(path: Path) -> Iterator[bytes]:
    """An event file's records, up to a torn one. TensorBoard's reader checks CRCs in Python, which is slow."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        while size - file.tell() >= _RECORD_HEADER.size:
            (length,) = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size))
            if size - file.tell() < length + _CRC_BYTES:
                return
            yield file.read(length)
            file.read(_CRC_BYTES)


def shown_points(paths: list[Path]) -> Iterator[Point]:
    """The points that no later event has hidden, in the order of their writing."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    shown: list[_Shown] = []
    highest_step = -1
    for path in paths:
        with contextlib.suppress(Exception):  # a file's damaged rest is lost to TensorBoard as well
            for event in map(Event.FromString, _records(path)):
                if event.session_log.status == SessionLog.START and event.step <= highest_step:
                    shown = [each for each in shown if each.step < event.step]
                for value in event.summary.value:
                    is_scalar = value.HasField("simple_value")
                    name = value.tag if is_scalar else MEDIA + value.tag.removesuffix("/text_summary")
                    shown.append(_Shown(event.step, event.wall_time, sys.intern(name), value.simple_value))
                    highest_step = max(highest_step, event.step)
    return (Point(step, time, {name: value}) for step, time, name, value in shown)


def not_shown(points: Iterable[Point], paths: list[Path]) -> set[tuple[int, str]]:
    """The steps and names among ``points`` that the event files lack, or have with another value."""
    shown = {_hash(point.step, *item) for point in shown_points(paths) for item in point.values.items()}
    return {
        (point.step, name)
        for point in points
        for name, value in point.values.items()
        if _hash(point.step, name, value) not in shown
    }


def _hash(step: int, name: str, value: float) -> int:
    """A scalar counts as an event holds it: in float32, and as text so that NaN equals itself."""
    return hash((step, name, "" if name.startswith(MEDIA) else repr(array.array("f", [value])[0])))

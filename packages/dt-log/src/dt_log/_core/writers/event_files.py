"""Reads back what TensorBoard shows of a folder's event files."""

from __future__ import annotations

import array
import collections
import contextlib
import math
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .points import Point, Points

MEDIA = "media:"  # begins the name under which a checksum of an image, a histogram or a text is logged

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


def first_difference(points: Points, paths: list[Path]) -> float:
    """The first step at which the event files show something else than the points. It is infinite if there is none."""
    everything = {name: points.of(name, -math.inf, math.inf) for name in points.last_steps()}
    keys = (key for point in shown_points(paths) for key in _keys(point))
    shown = collections.Counter(key for key in keys if key[1] in everything)  # other names are another writer's
    shown.subtract(key for point in points.select(everything) for key in _keys(point))
    wrong = (step for (step, name, _), count in shown.items() if count < 0 or (count and not name.startswith(MEDIA)))
    return min(wrong, default=math.inf)


def _keys(point: Point) -> Iterator[tuple[int, str, bytes]]:
    """A scalar counts as an event holds it: in float32, and as bytes so that NaN equals itself."""
    for name, value in point.values.items():
        is_opaque = name.startswith(MEDIA) or math.isnan(value)
        yield point.step, name, b"" if is_opaque else array.array("f", [value]).tobytes()

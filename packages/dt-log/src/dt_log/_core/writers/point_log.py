"""The file of JSON lines that holds a writer's points. It is the truth, from which all else is served."""

from __future__ import annotations

import codecs
import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import lines
from .points import Points

Row = dict[str, Any]

_CHUNK_BYTES = 1 << 16


def as_line(row: Row) -> bytes:
    """With its newline."""
    return json.dumps(row).encode() + b"\n"


class PointLog:
    """Its rows are ``{"step": 600, "time": 1700000000.0, "values": {"loss": 0.5}}``, and the last for a point counts.

    Attributes:
        points: What it holds.
        notes: Its rows that have no step.
        size: In bytes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.points = Points()
        self.notes: list[Row] = []
        self.size = 0
        self._inode: int | None = None
        self._marks: list[tuple[int, float]] = []  # offsets of lines, each with the highest step before it

    def _values_in(self, row: Row) -> Row:
        values: Row = row["values"]
        return values

    def _time_of(self, row: Row) -> float:
        moment: float = row["time"]
        return moment

    def _with_values(self, row: Row, values: Row) -> Row:
        return row | {"values": values}

    @property
    def highest_step(self) -> int:
        """-1 if it has no point."""
        return max(self.points.last_steps().values(), default=-1)

    def is_current(self) -> bool:
        """Whether the file is the one that was read. A resume from a mirror may replace it."""
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(self.path)
            return (status.st_ino, status.st_size) == (self._inode, self.size)
        return False

    def load(self) -> None:
        """Create the file or read it, and repair what a kill has left at its end."""
        lines.prepare(self.path)
        self.points, self.notes, self._marks, self.size = Points(), [], [(0, -math.inf)], 0
        chunk = [b"\n"]
        for chunk, rows in self.read(self.path):
            for row in rows:
                self._count(row)
            self._grow(sum(map(len, chunk)))
        if not chunk[-1].endswith(b"\n"):
            self._rewrite(len(self._marks) - 2, lambda step, values: values)
        self._inode = self.path.stat().st_ino

    def _count(self, row: Row) -> None:
        if "step" not in row:
            self.notes.append(row)
            return
        step, moment, values = int(row["step"]), self._time_of(row), self._values_in(row)
        try:
            self.points.put(step, moment, values)
        except TypeError:  # "NaN", or another tool's column
            for name, value in values.items():
                with contextlib.suppress(TypeError, ValueError):
                    self.points.put(step, moment, {name: float(value)})

    def _grow(self, size: int) -> None:
        self.size += size
        if self.size - self._marks[-1][0] >= _CHUNK_BYTES:
            self._marks.append((self.size, self.highest_step))

    def read(self, path: Path, offset: int = 0) -> Iterator[tuple[list[bytes], list[Row]]]:
        """A file's lines and their rows, a chunk at a time, since JSON is parsed twice as fast like that."""
        with open(path, "rb") as file:
            file.seek(offset)
            number = 1
            while chunk := file.readlines(_CHUNK_BYTES):
                rows = []
                with contextlib.suppress(ValueError):
                    rows = json.loads(b"[%b]" % b",".join(chunk))
                if len(rows) != len(chunk) or not all(map(self._is_valid, rows)):
                    rows = [row for each in enumerate(chunk, number) if (row := self._parse(*each))]
                yield chunk, rows
                number += len(chunk)

    def _is_valid(self, row: object) -> bool:
        return type(row) is dict and ("step" not in row or ("time" in row and "values" in row))

    def _parse(self, number: int, line: bytes) -> Row | None:
        """None for a line that is blank or torn."""
        text = line.removeprefix(codecs.BOM_UTF8).strip()
        with contextlib.suppress(ValueError):
            if self._is_valid(row := json.loads(text)):
                return dict(row)
        if text and (line.endswith(b"\n") or b"\r" in text):
            raise ValueError(
                f"Line {number} of {self.path} is not a JSON object like its other lines. Correct it, or use "
                "another path."
            )
        return None

    def append(self, row: Row) -> None:
        """Add a point or a note, durably."""
        lines.append(self.path, line := as_line(row))
        self._count(row)
        self._grow(len(line))

    def put(self, step: int, values: dict[str, float]) -> None:
        """Add points, or replace them."""
        self.append(self._with_values({"step": step, "time": time.time()}, values))

    def drop(self, first_step: int, prefix: str = "") -> None:
        """Remove the points from a step on whose name has this prefix."""

        def others(step: int, values: Row) -> Row:
            return {name: value for name, value in values.items() if step < first_step or not name.startswith(prefix)}

        last_steps = self.points.last_steps()
        if names := [name for name in last_steps if name.startswith(prefix) and last_steps[name] >= first_step]:
            self._rewrite(self._mark_before(first_step), others)
            for name in names:
                self.points.drop(name, first_step)

    def _mark_before(self, step: int) -> int:
        return sum(highest < step for _, highest in self._marks) - 1

    def _rewrite(self, mark: int, edit: Callable[[int, Row], Row]) -> None:
        """Edit the values of each row from a mark on. What is changed, and a torn line, go to ``<path>.dropped``."""
        del self._marks[max(mark, 0) + 1 :]
        offset, kept, dropped = self._marks[-1][0], bytearray(), bytearray()
        for chunk, rows in self.read(self.path, offset):
            for row in rows:
                before = self._values_in(row) if "step" in row else {}
                after = edit(row["step"], before) if before else before
                lost = {name: value for name, value in before.items() if name not in after or after[name] is not value}
                if lost:
                    dropped += as_line(self._with_values(row, lost))
                if after or not lost:
                    kept += as_line(self._with_values(row, after) if lost else row)
            if chunk[-1].strip() and not self._parse(0, chunk[-1]):
                dropped += chunk[-1] + b"\n"
        if dropped:
            lines.append(Path(f"{self.path}.dropped"), bytes(dropped))
        lines.replace_from(self.path, offset, bytes(kept))
        self.size, self._inode = offset + len(kept), self.path.stat().st_ino

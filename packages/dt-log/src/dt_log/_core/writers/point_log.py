"""A file of JSON lines with a step each. It is the JSONL writer's output, and every other writer's memory."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from . import lines
from .index import Index, Mark

Row = dict[str, Any]
Selection = Callable[[int, str], bool]  # of points, by step and name


class Point(NamedTuple):
    """One write."""

    step: int
    time: float
    values: dict[str, float]


class _Line(NamedTuple):
    original: bytes
    cleaned: bytes  # as this class would have ended it, and empty for a blank one
    row: Row | None  # None if it is blank or torn


def as_line(row: Row) -> bytes:
    """With its newline."""
    return json.dumps(row).encode() + b"\n"


def _step_of(row: Row) -> int:
    return int(row.get("step", -1))


class PointLog:
    """Its rows are ``{"step": 600, "time": 1700000000.0, "values": {"loss": 0.5}}``. Rows with no step are notes.

    Nothing is read until ``refresh``. Each line is synced as it is appended.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._index = Index(path)
        self._inode: int | None = None

    def _is_valid(self, row: Row) -> bool:
        return True

    def _values_in(self, row: Row) -> Row:
        values: Row = row.get("values", {})
        return values

    def _with_values(self, row: Row, values: Row) -> Row:
        return {"time": time.time()} | row | {"values": values}

    @property
    def size(self) -> int:
        """The bytes of its whole lines."""
        return self._index.end.offset

    @property
    def highest_step(self) -> int:
        """The highest step in the log, or -1 if it has none."""
        return self._index.end.highest_step

    def is_current(self) -> bool:
        """Whether the file is still the one that was read. A resume from a mirror may replace it."""
        with contextlib.suppress(FileNotFoundError):
            status = self.path.stat()
            return (status.st_ino, status.st_size) == (self._inode, self.size)
        return False

    def refresh(self) -> None:
        """Create the file or read its end, and repair what a kill or an editor has left there."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        open(self.path, "ab").close()
        lines.sync_name(self.path)
        self._index = Index(self.path)
        self.remove(math.inf, lambda step, name: False)

    def append(self, step: int, values: dict[str, float]) -> None:
        """Add a point."""
        self.append_row(self._with_values({"step": step}, values))

    def append_row(self, row: Row) -> None:
        """Add a point or a note."""
        lines.append(self.path, line := as_line(row))
        self._index.add(line, _step_of(row))

    def points(self, first_step: int = 0) -> Iterator[Point]:
        """Read the points from a step on, in the order of their writing."""
        for _, _, row in self._read(self._index.mark_before(first_step)):
            if row is not None and _step_of(row) >= first_step:
                yield Point(_step_of(row), row.get("time", 0.0), self._values_in(row))

    def remove(self, first_step: float, is_selected: Selection) -> None:
        """Move the selected points from a step on, and a torn last line, to ``<path>.dropped``."""
        start = self._index.mark_before(first_step)

        def split() -> Iterator[tuple[_Line, bytes, bytes]]:
            return ((line, *self._split(line, first_step, is_selected)) for line in self._read(start))

        clean_size, has_changes, keeps_later_lines = start.offset, False, False
        dropped = bytearray()
        for line, kept, removed in split():
            has_changes = has_changes or kept != line.original
            keeps_later_lines = keeps_later_lines or (has_changes and bool(kept))
            clean_size += 0 if has_changes else len(kept)
            dropped += removed
            if len(dropped) > 1 << 20:
                self._keep_dropped(dropped)
        self._keep_dropped(dropped)
        if keeps_later_lines:
            lines.replace(self.path, itertools.chain(self._bytes_before(start), (kept for _, kept, _ in split())))
        elif has_changes:
            os.truncate(self.path, clean_size)
        self._index.truncate_at(start)
        for line in self._read(start):
            self._index.add(line.original, _step_of(line.row or {}))
        self._inode = self.path.stat().st_ino

    def _keep_dropped(self, dropped: bytearray) -> None:
        if dropped:
            lines.append(Path(f"{self.path}.dropped"), bytes(dropped))
            dropped.clear()

    def _split(self, line: _Line, first_step: float, is_selected: Selection) -> tuple[bytes, bytes]:
        """The line's part that stays, and the part that goes."""
        if line.row is None:
            return b"", line.cleaned
        step, values = _step_of(line.row), self._values_in(line.row)
        if step < first_step or not (removed := {name: values[name] for name in values if is_selected(step, name)}):
            return line.cleaned, b""
        if len(removed) == len(values):
            return b"", line.cleaned
        kept = {name: value for name, value in values.items() if name not in removed}
        return as_line(self._with_values(line.row, kept)), as_line(self._with_values(line.row, removed))

    def _bytes_before(self, mark: Mark) -> Iterator[bytes]:
        with open(self.path, "rb") as file:
            while data := file.read(min(1 << 20, mark.offset - file.tell())):
                yield data

    def _read(self, start: Mark) -> Iterator[_Line]:
        with open(self.path, "rb") as file:
            file.seek(start.offset)
            for number, original in enumerate(file, start.lines + 1):
                text, row = original.removeprefix(codecs.BOM_UTF8).strip(), None
                with contextlib.suppress(ValueError):
                    row = json.loads(text)
                if not (isinstance(row, dict) and self._is_valid(row)):
                    row, is_torn = None, not original.endswith(b"\n") and b"\r" not in text
                    if text and not is_torn:
                        raise ValueError(
                            f"Line {number} of {self.path} is not a JSON object with a step. Correct it, or use "
                            "another path."
                        )
                yield _Line(original, text + b"\n" if text else b"", row)


class FlatPointLog(PointLog):
    """A log whose rows are ``{"step": 600, "loss": 0.5}``, in strict JSON."""

    def _is_valid(self, row: Row) -> bool:
        step = row.get("step")
        return type(step) is int or (type(step) is float and step.is_integer())  # other tools save it again as 1.0

    def _values_in(self, row: Row) -> Row:
        return {name: value for name, value in row.items() if name != "step"}

    def _with_values(self, row: Row, values: Row) -> Row:
        unwritable = {name: json.dumps(x) for name, x in values.items() if type(x) is float and not math.isfinite(x)}
        return {"step": row["step"]} | values | unwritable

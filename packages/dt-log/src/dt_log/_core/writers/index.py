"""Lets a long JSONL file be reopened without reading all of it. It is only a cache, and may be deleted."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from pathlib import Path
from typing import NamedTuple

_BYTES_BETWEEN_MARKS = 1 << 18


class Mark(NamedTuple):
    """The end of a line."""

    offset: int = 0
    lines: int = 0  # before it
    highest_step: int = -1  # in those lines, which need not be in order
    last_length: int = 0  # of the last of them,
    last_crc: int = 0  # by which a file that has been edited is noticed


class Index:
    """Marks in ``.<name>.index``, one to a line.

    Attributes:
        end: That of the last line that has been counted.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.with_name(f".{path.name}.index")
        try:
            marks = [Mark(*map(int, line.split())) for line in self._file.read_text().splitlines(True) if "\n" in line]
        except (OSError, ValueError, TypeError):
            marks = []
        self._marks = marks
        self.end = Mark()

    def mark_before(self, step: float) -> Mark:
        """The last valid one that has only earlier steps before it."""
        marks = list(itertools.takewhile(lambda mark: mark.highest_step < step, self._marks))
        return marks[-1] if marks and _is_in(self._path, marks[-1]) else Mark()

    def truncate_at(self, start: Mark) -> None:
        """Forget the lines after a mark."""
        self._marks, self.end = [mark for mark in self._marks if mark.offset <= start.offset], start
        self._file.unlink(missing_ok=True)
        self._store(self._marks)

    def add(self, line: bytes, step: int) -> None:
        """Count the file's next line."""
        end = self.end
        self.end = Mark(end.offset + len(line), end.lines + 1, max(end.highest_step, step), len(line), zlib.crc32(line))
        if self.end.offset - (self._marks[-1].offset if self._marks else 0) >= _BYTES_BETWEEN_MARKS:
            self._marks.append(self.end)
            self._store([self.end])

    def _store(self, marks: list[Mark]) -> None:
        if marks:
            with contextlib.suppress(OSError), open(self._file, "a") as file:
                file.writelines(" ".join(map(str, mark)) + "\n" for mark in marks)


def _is_in(path: Path, mark: Mark) -> bool:
    with open(path, "rb") as file:
        file.seek(max(0, mark.offset - mark.last_length))
        return mark.last_length > 0 and zlib.crc32(file.read(mark.last_length)) == mark.last_crc

"""A checkpoint's step and path."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class Checkpoint(NamedTuple):
    """A checkpoint on disk: its ``step`` and its ``path``."""

    step: int
    path: Path


def size_on_disk(path: Path) -> int:
    """The bytes of a file, or of all in a folder."""
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)

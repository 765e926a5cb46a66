"""Files that grow by whole, durable lines."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path


def append(path: Path, lines: bytes) -> None:
    """They are on the disk when this returns, so a power cut cannot keep a later checkpoint and lose them."""
    with open(path, "ab", buffering=0) as file:
        size = file.tell()
        try:
            while lines:
                lines = lines[file.write(lines) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)  # half a line in the middle would spoil the next one too
            raise


def replace(path: Path, lines: Iterable[bytes]) -> None:
    """The file holds the old lines or the new ones, whatever happens."""
    temporary = Path(f"{path}.tmp")
    try:
        with open(temporary, "wb") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_name(path)


def sync_name(path: Path) -> None:
    """Make a new file's entry in its folder durable, where the platform can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

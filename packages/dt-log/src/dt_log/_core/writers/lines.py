"""Files that grow by whole, durable lines."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

_MOST_IN_PLACE = 4 << 20  # a mirror looks for changes only near the end of a file that has stayed the same file


def append(path: Path, lines: bytes) -> None:
    """They are on the disk when this returns, so a power cut cannot keep a later checkpoint and lose them."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
    written = 0
    try:
        while written < len(lines):
            written += os.write(descriptor, lines[written:])
        os.fsync(descriptor)
    except OSError:  # half a line in the middle would spoil the next one too
        os.ftruncate(descriptor, os.fstat(descriptor).st_size - written)
        raise
    finally:
        os.close(descriptor)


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
    _sync_name(path)


def replace_from(path: Path, offset: int, lines: bytes) -> None:
    """Replace a file's end. A short one is not worth a copy of the rest, so it is noted down, and written in place."""
    with open(path, "rb") as file:
        if offset == 0 or len(lines) > _MOST_IN_PLACE:
            replace(path, [file.read(offset), lines])
            return
    replace(_note_for(path), [b"%d %d\n" % (offset, max(path.stat().st_size, offset + len(lines))), lines])
    _finish_replacing(path)


def _note_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.end")


def _finish_replacing(path: Path) -> None:
    header, _, lines = _note_for(path).read_bytes().partition(b"\n")
    offset, largest_size = map(int, header.split())
    if offset <= path.stat().st_size <= largest_size:  # or else a mirror has brought another file meanwhile
        with open(path, "r+b") as file:
            file.seek(offset)
            file.write(lines)
            file.truncate()
            os.fsync(file.fileno())
    _note_for(path).unlink()
    _sync_name(path)


def prepare(path: Path) -> None:
    """Create the file, or finish a change to it that a kill has interrupted."""
    path.parent.mkdir(parents=True, exist_ok=True)
    open(path, "ab").close()
    _sync_name(path)
    if _note_for(path).exists():
        _finish_replacing(path)


def _sync_name(path: Path) -> None:
    """Make a new file's entry in its folder durable, where the platform can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

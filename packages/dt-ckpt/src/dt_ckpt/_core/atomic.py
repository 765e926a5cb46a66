"""Files that are either all there or not there, whenever the process or the machine stops."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from . import leftovers


def temporary_name(path: Path) -> Path:
    """A fresh hidden name beside ``path``, short enough for any filesystem that holds ``path``."""
    return path.with_name(f".{path.name[:40]}.{os.urandom(6).hex()}.tmp")


def sync_folder(folder: Path) -> None:
    """Make the folder's entries durable, where the platform can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows, or a folder that may be written but not listed
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
            raise
    finally:
        os.close(descriptor)


def start_write_back(file: BinaryIO, start: int, stop: int) -> None:
    """Have Linux begin to write these bytes to the disk now, so that the closing fsync finds little left to do."""
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(file.fileno(), start, stop - start, os.POSIX_FADV_DONTNEED)


def make_folder(folder: Path) -> None:
    """Create the folder and its parents, durably."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def delete(path: Path) -> None:
    """Remove a file or a folder, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextlib.contextmanager
def errors_naming(path: Path, temporary: Path) -> Iterator[None]:
    """Errors about ``temporary``, or about no file, name ``path``."""
    try:
        yield
    except OSError as error:
        about_another_file = error.filename is not None and temporary.name not in str(error.filename)
        if error.errno is None or error.strerror is None or about_another_file:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextlib.contextmanager
def staging(path: Path, temporary: Path) -> Iterator[None]:
    """A block in which ``temporary`` is to become ``path``. What is left of it is removed, and errors name ``path``."""
    try:
        with errors_naming(path, temporary):
            yield
    finally:
        with contextlib.suppress(OSError):
            delete(temporary)


@contextlib.contextmanager
def synced_file(path: Path) -> Iterator[BinaryIO]:
    """A new file that is on the disk when the block ends."""
    with open(path, "x+b") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that replaces ``path``, durably, if the block ends without an error. A symlink is written through."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is a folder or a device. Give the path of a file.")
    make_folder(target.parent)
    leftovers.clear(target.parent)
    temporary = leftovers.name_beside(target)
    with staging(target, temporary), contextlib.ExitStack() as held:
        with synced_file(temporary) as file:
            held.enter_context(leftovers.in_use(temporary))
            with contextlib.suppress(OSError):
                shutil.copymode(target, temporary)
            yield file
        os.replace(temporary, target)
        sync_folder(target.parent)

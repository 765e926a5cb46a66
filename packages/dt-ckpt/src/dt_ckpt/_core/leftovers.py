"""Clears the temporary files of writers that were killed, and never one that is being written.

A writer locks its temporary file before it writes to it. So a file that has content and no lock is a leftover, if this
host made it. Locks may not reach another host, so the files of those must also have been idle for a while.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from .lock import try_lock

_NAME = re.compile(r"\..*\.(?P<host>[0-9a-f]{8})-[0-9a-f]{12}\.tmp", re.DOTALL)  # .w.pt.0c1d2e3f-1f2e3d4c5b6a.tmp
_IDLE_SECONDS = 600
_SLOW_LISTING_SECONDS = 0.005

_next_listing: dict[Path, float] = {}  # for folders that are slow to list


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def name_beside(path: Path) -> Path:
    """A fresh hidden name, short enough for any filesystem that holds ``path``."""
    return path.with_name(f".{path.name[:40]}.{_host()}-{os.urandom(6).hex()}.tmp")


@contextlib.contextmanager
def in_use(temporary: Path) -> Iterator[None]:
    """Keep ``clear`` away from a file that is still empty."""
    if os.name != "posix":  # an open file cannot be renamed there, nor deleted
        yield
        return
    with open(temporary, "r+b") as file:
        try_lock(file.fileno())
        yield


def clear(folder: Path) -> None:
    """Delete the folder's leftovers. A large folder is listed so seldom that saving many files there stays linear."""
    began = time.monotonic()
    if began < _next_listing.get(folder, 0):
        return
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if match := _NAME.fullmatch(name):
                with contextlib.suppress(OSError):
                    _delete_if_abandoned(folder / name, is_from_here=match["host"] == _host())
    took = time.monotonic() - began
    if took > _SLOW_LISTING_SECONDS:
        _next_listing[folder] = began + 50 * took


def _delete_if_abandoned(path: Path, *, is_from_here: bool) -> None:
    status = path.stat()
    is_idle = time.time() - status.st_mtime > _IDLE_SECONDS
    if not (is_idle or (is_from_here and status.st_size > 0)):
        return
    with open(path, "rb") as file:
        got_lock = try_lock(file.fileno(), shared=True)
    if got_lock or (got_lock is None and is_idle):
        path.unlink()

"""A best-effort lock that keeps a second job away from a run's files. Several dt packages hold an identical copy.

It belongs to an open file and not to the process, so it is not dropped when the program copies the folder, as a classic
POSIX lock is. The kernel drops it when the process dies. Forked children, such as loader workers, close their copy of
the file at once, so that they do not keep a dead job's lock.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import os
import socket
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_HOLDER_BYTES = 200
_FLOCK = struct.Struct("hhqqi4x")  # Linux's struct flock: type, whence, start, length, pid


@dataclasses.dataclass
class _HeldLock:
    descriptor: int
    holders: int = 0


_held: dict[tuple[int, int], _HeldLock] = {}  # by device and inode; holders in one process share a lock


def try_lock(descriptor: int, *, shared: bool = False) -> bool | None:
    """Lock the open file until it is closed. False if another holds it, and None where locks do not work."""
    if sys.platform == "win32":
        return None
    try:
        if hasattr(fcntl, "F_OFD_SETLK"):  # some cluster filesystems share only these between nodes, and not flock's
            kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, 0, 0, 0))
        else:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


def read_holder(descriptor: int) -> str:
    """What the last holder has written into the lock's file."""
    return os.read(descriptor, _HOLDER_BYTES).decode(errors="replace").strip() or "unknown"


@contextlib.contextmanager
def hold(path: Path, *, doing: str, advice: str) -> Iterator[None]:
    """Hold the lock, or raise if another process does. Where locks do not work, continue without.

    Args:
        path: The lock's file, which is made if need be and never deleted.
        doing: For the error: what the holder is doing.
        advice: For the error: what to do instead.
    """
    _close_in_forked_children()
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    status = os.fstat(descriptor)
    key = status.st_dev, status.st_ino
    if key in _held:
        os.close(descriptor)
    elif _take(descriptor):
        _held[key] = _HeldLock(descriptor)
    else:
        other = read_holder(descriptor)
        os.close(descriptor)
        raise RuntimeError(
            f"Another live job ({other}) is {doing}. {advice} If that job is dead, as when its node has crashed on "
            f"NFS, delete {path}."
        )
    lock = _held[key]
    lock.holders += 1
    try:
        yield
    finally:
        lock.holders -= 1
        # A forked child has closed it already. At exit, Python may have set this module's names to None.
        if lock.holders == 0 and _held and _held.get(key) is lock:
            del _held[key]
            os.close(lock.descriptor)


def _take(descriptor: int) -> bool:
    for _ in range(3):  # dt-ckpt ls takes a free lock for an instant
        if try_lock(descriptor) is not False:
            with contextlib.suppress(OSError):
                os.write(descriptor, f"pid {os.getpid()} on {socket.gethostname()}".ljust(_HOLDER_BYTES).encode())
            return True
        time.sleep(0.05)
    return False


@functools.cache
def _close_in_forked_children() -> None:
    def close_all() -> None:
        while _held:
            _, lock = _held.popitem()
            os.close(lock.descriptor)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=close_all)

"""Notices saves in the run's folder, waits until they are whole, and copies the folder."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from .processes import files_open_for_writing

# How a file that can hold tensors begins: a zip file of torch or NumPy, a pickle, safetensors, .npy or HDF5.
_CHECKPOINT = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]|....\0\0\0\0\{|\x93NUMPY|\x89HDF", re.DOTALL)
_WAITING_IN = {
    "threading.py",
    "queue.py",
    "selectors.py",
    "connection.py",
    "thread.py",
    "socket.py",
    "queues.py",
    "requests.py",
}
_QUIET_SECONDS = 2.0  # a thread that stays busy so long while no file changes is not saving
_POLL_SECONDS = 0.002


class _Version(NamedTuple):
    inode: int
    size: int
    modified_ns: int


class RunFolder:
    """The folder ``{out}``, as one rank sees it."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._seen = self._listing()
        self._saved: list[str] = []  # the files of the latest save
        self._always_busy: set[int] = set()
        self._last_copy: tuple[Path, dict[str, _Version]] | None = None

    def _listing(self) -> dict[str, _Version]:
        found = {}
        for folder, _, names in os.walk(self._path):
            for path in (os.path.join(folder, name) for name in names):
                with contextlib.suppress(OSError):
                    status = os.lstat(path)
                    found[path] = _Version(status.st_ino, status.st_size, status.st_mtime_ns)
        return found

    def _busy_threads(self) -> set[int]:
        frames = sys._current_frames()
        busy = {
            thread for thread, frame in frames.items() if os.path.basename(frame.f_code.co_filename) not in _WAITING_IN
        }
        return busy - self._always_busy - {threading.get_ident()}

    def wait_for_threads(self) -> None:
        """A thread may be about to save, or be between two files of one save."""
        if threading.active_count() > 1:
            time.sleep(_POLL_SECONDS / 2)  # so that one which has just been given work wakes up
        listing, changed_at = None, time.monotonic()
        while busy := self._busy_threads():
            if listing != (listing := self._listing()):
                changed_at = time.monotonic()
            if time.monotonic() > changed_at + _QUIET_SECONDS:
                self._always_busy |= busy
            time.sleep(_POLL_SECONDS)

    def has_new_save(self) -> bool:
        """Whether a file that can hold tensors has been written since the last call."""
        before, self._seen = self._seen, self._listing()
        changed = [path for path, version in self._seen.items() if before.get(path) != version]
        self._saved = list(filter(_is_checkpoint, changed))
        return bool(self._saved)

    def path_of_the_save(self) -> str:
        """The folder that its files share, if that is numbered like ``checkpoint-500``, or else its largest file."""
        files = [path for path in self._saved if path in self._seen] or [str(self._path)]
        shared = Path(os.path.commonpath(files))
        if shared != self._path and re.search("[0-9]", shared.name):
            return str(shared)
        return max(sorted(files), key=os.path.getsize)

    def wait_until_whole(self) -> None:
        """Wait while any process of the command is writing such a file."""
        while any(map(_is_checkpoint, files_open_for_writing(self._path))):
            time.sleep(10 * _POLL_SECONDS)
        saved = self._saved
        self.has_new_save()
        self._saved = [*saved, *self._saved]

    def copy_to(self, target: Path) -> int:
        """Copy the folder, and return its size. What has not changed since the last copy is linked to that."""
        last, versions = self._last_copy or (target, {})

        def copy(source: str, destination: str) -> None:
            if source in versions and versions[source] == self._seen.get(source):
                os.link(last / os.path.relpath(source, self._path), destination)
            elif os.path.isfile(source):  # and not a socket or a pipe
                shutil.copy2(source, destination)

        shutil.copytree(self._path, target, symlinks=True, copy_function=copy)
        self._last_copy = target, {path: version for path, version in self._seen.items() if os.path.isfile(path)}
        return sum(version.size for version in self._seen.values())


def _is_checkpoint(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        return _CHECKPOINT.match(file.read(9)) is not None
    return False

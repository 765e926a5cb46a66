"""An unfinished download: its bytes, and a journal of which ones are on the disk.

Each has a folder that only its owner writes to, so the result is right also where locks do not work.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import socket
import threading
import time
import zlib
from pathlib import Path
from typing import NamedTuple

from .._core.atomic import delete
from .._core.hashing import CHUNK
from .http import RemoteVersion
from .spans import Span, merged, total_bytes

ABANDONED_SECONDS = 300  # a live owner rewrites its journal far more often
_JOURNAL_VERSION = 1
_open_in_this_process: set[str] = set()  # folder names


class _EarlierTry(NamedTuple):
    folder: Path
    spans: list[Span]


def _host() -> str:
    """An id that is the same for two processes only if they can see each other's pids. Containers often cannot."""
    pid_namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{zlib.crc32((socket.gethostname() + pid_namespace).encode()):08x}"


def partials(side: Path) -> list[Path]:
    """The unfinished downloads in a side folder, named ``part-<host>-<pid>-<random>``."""
    return sorted(side.glob("part-*-*-*"))


def _is_abandoned(folder: Path) -> bool:
    """Whether its owner is dead, or has been silent for so long that it must be."""
    _, host, pid, _ = folder.name.split("-")
    if host == _host() and os.name == "posix":
        if int(pid) == os.getpid():
            return folder.name not in _open_in_this_process
        try:
            os.kill(int(pid), 0)  # sends nothing; only asks whether the process exists
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return time.time() - folder.stat().st_mtime > ABANDONED_SECONDS


def _delete_abandoned(side: Path, needed_bytes: int, spared: Path | None) -> None:
    """Delete abandoned tries. The largest stays if there is room: this response may be a login page or a bad server."""
    sizes = {}
    for folder in partials(side):
        with contextlib.suppress(OSError, ValueError):
            if folder != spared and _is_abandoned(folder):
                sizes[folder] = sum(path.stat().st_size for path in folder.iterdir())
    abandoned = list(sizes)
    there_is_room = needed_bytes <= shutil.disk_usage(side).free
    if abandoned and there_is_room:
        largest = max(abandoned, key=lambda folder: sizes[folder])
        abandoned.remove(largest)
    for folder in abandoned:
        with contextlib.suppress(OSError):
            delete(folder)


class Partial:
    """Bytes of one version of one source.

    With ``resume``, it starts from the fullest earlier try at the same: by renaming that try's folder if its owner is
    dead, and else by copying its bytes.
    """

    def __init__(self, side: Path, source: str, version: RemoteVersion, *, resume: bool) -> None:
        self.version = version
        self.folder = side / f"part-{_host()}-{os.getpid()}-{os.urandom(4).hex()}"
        self.path = self.folder / "data"
        self.spans: list[Span] = []  # replaced and never changed, so that other threads may read it without the lock
        self._source = source
        self._lock = threading.Lock()
        _open_in_this_process.add(self.folder.name)
        earlier = self._fullest_earlier_try(side) if resume else None
        to_copy = None
        if earlier is not None:
            with contextlib.suppress(OSError, ValueError):  # another process was quicker
                if _is_abandoned(earlier.folder):
                    earlier.folder.rename(self.folder)
                    self.spans = earlier.spans
                else:
                    to_copy = earlier
        needed_bytes = (version.size or 0) - self.byte_count
        _delete_abandoned(side, needed_bytes, spared=to_copy.folder if to_copy else None)
        self.folder.mkdir(exist_ok=True)
        self.path.touch()
        self._file = open(self.path, "r+b")  # noqa: SIM115
        try:
            free = shutil.disk_usage(side).free
            if needed_bytes > free:
                problem = f"The download needs {needed_bytes:,} more bytes and the disk has {free:,}"
                raise OSError(errno.ENOSPC, problem, str(side.parent))
            if to_copy is not None:
                self._copy(to_copy)
        except BaseException:
            self.close()
            raise

    def _journal_header(self) -> dict[str, object]:
        """What must be equal in two journals for their bytes to belong together. It is a stored format."""
        return {"version": _JOURNAL_VERSION, "source": self._source, "remote": list(self.version)}

    def _fullest_earlier_try(self, side: Path) -> _EarlierTry | None:
        tries = []
        for folder in partials(side):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # no journal, or a damaged one
                journal = json.loads((folder / "journal.json").read_bytes())
                spans = merged(Span(int(start), int(stop)) for start, stop in journal["spans"])
                same_file = all(journal[key] == value for key, value in self._journal_header().items())
                if same_file and spans and spans[-1].stop <= (folder / "data").stat().st_size:
                    tries.append(_EarlierTry(folder, spans))
        return max(tries, key=lambda earlier: total_bytes(earlier.spans), default=None)

    def _copy(self, earlier: _EarlierTry) -> None:
        with contextlib.suppress(FileNotFoundError), open(earlier.folder / "data", "rb") as file:
            for span in earlier.spans:
                file.seek(span.start)
                for offset in range(span.start, span.stop, CHUNK):
                    self.write(offset, file.read(min(CHUNK, span.stop - offset)))

    @property
    def byte_count(self) -> int:
        """How many bytes are there."""
        return total_bytes(self.spans)

    @property
    def gapless_bytes(self) -> int:
        """How many are there from the start, up to the first gap."""
        spans = self.spans
        return spans[0].stop if spans and spans[0].start == 0 else 0

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """Store bytes. Any thread may call."""
        with self._lock:
            self._file.seek(offset)
            self._file.write(data)
            self._file.flush()
            self.spans = merged([*self.spans, Span(offset, offset + len(data))])

    def write_journal(self) -> None:
        """Make the bytes so far durable, and only then say so in the journal."""
        journal = {**self._journal_header(), "spans": self.spans}
        os.fsync(self._file.fileno())
        (self.folder / "journal.new").write_text(json.dumps(journal))
        os.replace(self.folder / "journal.new", self.folder / "journal.json")

    def close(self) -> None:
        """Take no more bytes, and let a later try adopt these."""
        with self._lock, contextlib.suppress(OSError):
            self._file.close()
        _open_in_this_process.discard(self.folder.name)

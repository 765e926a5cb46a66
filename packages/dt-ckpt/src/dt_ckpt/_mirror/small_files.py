"""Mirrors the logs, metrics and other small files in a run's folder.

A file is stored in pieces, so that a growing one sends little more than what is new. A new piece is joined with those
before it that are no longer than it, which keeps their number logarithmic until a piece is full.

Metrics and logs are taken first, and each file keeps its mode. If the folder has a log that differs from a newer one in
the mirror, a ``.log``, ``.out`` or ``.err`` file keeps both parts, and another is copied to ``set-aside/``.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
import re
import shutil
import stat
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .._checkpointer.folder import SET_ASIDE, RunFolder
from .._core.atomic import make_folder, staging, temporary_name
from .._core.errors import say, truncated_list, warn_user
from .._torch_files.run_format.format import LOCK, NAME
from .protocol import Mirror, Piece, StoredFile

_PIECE_BYTES = 8 << 20  # also the size of the largest file that is not a log
_MOST_BYTES = 256 << 20  # of all that are not logs
_MOST_FILES = 2000
_CONSOLE_SUFFIXES = (".log", ".out", ".err")  # of logs whose two versions can be joined
_BRANCHES = r"(.*/)?\.[^/]*\.dt-branch"  # the one hidden file that is taken: the rollbacks that a writer has followed
_METRICS = re.compile(rf".*\.jsonl|(.*/)?events\.out\.tfevents\..*|{_BRANCHES}", re.DOTALL)
_LOG = re.compile(rf".*\.(log|csv|txt|out|err|dropped)|{_METRICS.pattern}", re.DOTALL)


class _Version(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    mode: int


def _is_hidden(name: str) -> bool:
    *folders, file = name.split("/")
    return any(part.startswith(".") for part in folders) or (file.startswith(".") and not re.fullmatch(_BRANCHES, file))


def _readers_of_checkpoints(root: Path) -> int:
    """Their permission bits for reading by the group and by others."""
    for name in [*sorted(filter(NAME.fullmatch, os.listdir(root)), reverse=True), LOCK]:
        with contextlib.suppress(FileNotFoundError):
            return (root / name).stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)
    return 0


def _walk(root: Path, readers: int, private: list[str]) -> Iterator[str]:
    """The plain files, without checkpoints and hidden names. A folder that shuts out ``readers`` joins ``private``."""
    folders = [""]
    for folder in folders:  # it grows
        with contextlib.suppress(OSError), os.scandir(root / folder) as entries:
            for entry in entries:
                if not folder and (entry.name == SET_ASIDE or NAME.fullmatch(entry.name)):
                    continue
                if entry.name.startswith(".") and _is_hidden(entry.name):
                    continue
                if entry.is_file(follow_symlinks=False):
                    yield folder + entry.name
                elif entry.is_dir(follow_symlinks=False):
                    if readers & ~entry.stat().st_mode:
                        private.append(f"{folder}{entry.name}/")
                    else:
                        folders.append(f"{folder}{entry.name}/")


def _priority(name: str) -> tuple[bool, bool, int, str]:
    return not _METRICS.fullmatch(name), not _LOG.fullmatch(name), name.count("/"), name


class SmallFiles:
    """Tracks which versions of the folder's small files this job has uploaded."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._committed: dict[str, _Version] = {}
        self._uploaded: dict[str, _Version] = {}
        self._private: list[str] = []  # files and folders, as of the last listing
        self._has_said: set[str] = set()

    def _listing(self) -> dict[str, _Version]:
        chosen, left_out, room = {}, [], _MOST_BYTES
        private: list[str] = []
        readers = _readers_of_checkpoints(self._root)
        names = heapq.nsmallest(_MOST_FILES + 1, _walk(self._root, readers, private), key=_priority)
        for name in names[:_MOST_FILES]:
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(self._root / name)
                counted = 0 if _LOG.fullmatch(name) else status.st_size
                if readers & ~status.st_mode:
                    private.append(name)
                elif counted > min(_PIECE_BYTES, room):
                    left_out.append(name)
                else:
                    chosen[name] = _Version(status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode & 0o777)
                    room -= counted
        self._private = private
        self._say_once(private, "They are more private than the checkpoints. To have one mirrored, use chmod.")
        self._say_once(
            left_out + [f"all from {name} on" for name in names[_MOST_FILES:]],
            f"It takes {_MOST_FILES} files: logs of any size, and others of up to {_PIECE_BYTES >> 20} MiB each and "
            f"{_MOST_BYTES >> 20} MiB in all.",
        )
        return chosen

    def _say_once(self, left_out: list[str], reason: str) -> None:
        if left_out and reason not in self._has_said:
            self._has_said.add(reason)
            say(f"the mirror leaves out {truncated_list(left_out)}. {reason}")

    def have_changed(self) -> bool:
        """Whether there is something to upload."""
        return self._root.is_dir() and self._listing() != self._committed

    def upload(self, stored: Mapping[str, StoredFile], send: Callable[[bytes], str]) -> dict[str, StoredFile]:
        """Send what is new, and return the table for the next manifest. Call ``note_commit`` once that counts."""
        self._uploaded = self._listing()
        table = {
            name: file for name, file in stored.items() if (self._root / name).exists() and not self._is_private(name)
        }
        for name, version in self._uploaded.items():
            before = self._committed.get(name)
            if version == before and name in table:
                continue
            has_grown = bool(_LOG.fullmatch(name) and before and before.inode == version.inode)
            try:
                file = open(self._root / name, "rb")  # noqa: SIM115
            except (FileNotFoundError, PermissionError):
                continue
            with file:
                pieces = _valid_pieces(file, table[name].pieces, only_the_end=has_grown) if name in table else []
                table[name] = StoredFile(
                    version.modified_ns, _with_the_rest(file, version.size, pieces, send), version.mode
                )
        return table

    def _is_private(self, name: str) -> bool:
        return any(name == each or (each.endswith("/") and name.startswith(each)) for each in self._private)

    def note_commit(self) -> None:
        """The mirror now has what ``upload`` sent."""
        self._committed = self._uploaded


def _valid_pieces(file: BinaryIO, pieces: list[Piece], *, only_the_end: bool) -> list[Piece]:
    """The pieces that the file still begins with. ``only_the_end`` reads only from the last full piece on."""
    first = max(sum(piece.size == _PIECE_BYTES for piece in pieces) - 1, 0) if only_the_end else 0
    file.seek(first * _PIECE_BYTES)
    for number, piece in enumerate(pieces[first:], first):
        if zlib.crc32(file.read(piece.size)) != piece.crc:
            return _valid_pieces(file, pieces, only_the_end=False) if number == first > 0 else pieces[:number]
    return list(pieces)


def _with_the_rest(file: BinaryIO, size: int, pieces: list[Piece], send: Callable[[bytes], str]) -> list[Piece]:
    start = sum(piece.size for piece in pieces)
    while pieces and start < size and pieces[-1].size < _PIECE_BYTES:
        fills_a_piece = size // _PIECE_BYTES > start // _PIECE_BYTES
        if pieces[-1].size > size - start and not fills_a_piece:
            break
        start -= pieces.pop().size
    file.seek(start)
    while data := file.read(max(min(_PIECE_BYTES, size - file.tell()), 0)):
        pieces.append(Piece(send(data), len(data), zlib.crc32(data)))
    return pieces


def restore(folder: RunFolder, stored: Mapping[str, StoredFile], mirror: Mirror, *, replace: bool) -> None:
    """Fetch the files that the folder lacks, and with ``replace`` also those of which it has an outdated version."""
    for name, file in stored.items():
        path = folder.path / name
        if _is_hidden(name) or not path.resolve().is_relative_to(folder.path.resolve()):
            continue  # no Checkpointer has stored that name
        if path.exists() and not (replace and (_LOG.fullmatch(name) or path.stat().st_mtime_ns < file.modified_ns)):
            continue
        make_folder(path.parent)
        with staging(path, temporary := temporary_name(path)):
            temporary.touch(0o666 if file.mode is None else 0o600)
            if mirror.download_file(file, temporary):
                os.utime(temporary, ns=(file.modified_ns, file.modified_ns))
                _put_in_place(temporary, path, folder)
                if file.mode is not None:
                    with contextlib.suppress(OSError):  # another user's file, or a filesystem without modes
                        path.chmod(file.mode & 0o777)
            else:
                warn_user(f"{name} is damaged in the mirror {mirror.name}, so the run continues without it.")


def _put_in_place(fetched: Path, path: Path, folder: RunFolder) -> None:
    """The job may have the file open already, so it is rewritten and not replaced. No line of it is lost."""
    if not path.exists():
        os.rename(fetched, path)
        return
    with open(fetched, "r+b") as new, open(path, "r+b") as old:
        own_lines = itertools.dropwhile(lambda line: new.readline().startswith(line), old)
        if (first_own_line := next(own_lines, None)) and path.suffix in _CONSOLE_SUFFIXES:
            new.seek(0, os.SEEK_END)
            new.writelines(itertools.chain([first_own_line], own_lines))
        elif first_own_line and not path.name.startswith("."):
            shutil.copyfile(path, copy := folder.name_for_set_aside(path, "superseded"))
            say(f"replaced {path} with the mirror's newer version. The local version is kept as {copy}.")
        new.seek(0)
        old.seek(0)
        old.truncate()
        shutil.copyfileobj(new, old)

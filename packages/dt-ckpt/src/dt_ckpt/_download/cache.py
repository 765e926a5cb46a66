"""Where a download goes, and whether the file there is already the right one.

A cached file is ``<cache>/<key>/<name>``. Beside every downloaded file is a folder ``.<name>.dt/``, which is safe to
delete. Both are a stored format, of version 1. The folder holds:

- ``receipt.json``: ``version``, ``file`` (size and mtime in ns), ``digests`` by algorithm, and ``sources`` (URL keys).
- ``part-<host>-<pid>-<id>/``: an unfinished download. It has ``data``, and ``journal.json`` with ``version``,
  ``source``, ``remote`` (size and validator) and the durable ``spans``.
- ``lock``, which only avoids duplicate downloads.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import posixpath
import re
import zipfile
from pathlib import Path
from typing import NamedTuple, TypedDict
from urllib.parse import unquote, urlsplit

from .._core.atomic import atomic_file
from .._core.foreign import placeholder_kind
from .._core.hashing import file_hash, new_hash
from .._core.paths import local_path

_ALGORITHM_BY_LENGTH = {32: "md5", 40: "sha1", 64: "sha256"}
_DIGEST = re.compile(
    r"""
    (?: (?P<algorithm> [\w-]+ ) [ ]? [:=] [ ]? )?   # sha256:
    (?P<hex> [0-9a-f]+ )
    (?: \s+ \S.* )?                                 # the file name that sha256sum prints
    """,
    re.VERBOSE,
)


class _Receipt(TypedDict):
    """What a file was found to be, so that it need not be hashed again. It is a stored format."""

    version: int
    file: list[int]  # the size and the mtime in nanoseconds, while the digests held
    digests: dict[str, str]  # by algorithm
    sources: list[str]  # key_of each URL that it may have come from


_BINARY_EXTENSIONS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar", ".gz", ".zip", ".npz", ".npy", ".onnx")
_TEXT = re.compile(rb"[^\x00-\x08\x0e-\x1f]+")
_MESSAGE_START = re.compile(  # {"error": ...}, <Error>, Access denied
    rb"(?: \xef\xbb\xbf )? \s* (?: \[? \s* \{ \s* [\"}] | <[?!]?[A-Za-z] | \w+ :? [ ] [A-Za-z] )", re.VERBOSE
)
_LONGEST_MESSAGE = 1 << 16


class Digest(NamedTuple):
    """A hash that a file has, or should have."""

    algorithm: str
    hex: str

    def __str__(self) -> str:
        return f"{self.algorithm}:{self.hex}"


class Identity(NamedTuple):
    """A value that changes when a file or folder is replaced or written to."""

    inode: int
    modified_ns: int


def identity(path: Path) -> Identity | None:
    """The identity of a file or folder, or None if nothing is there."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return Identity(status.st_ino, status.st_mtime_ns)


def parse_digest(text: str) -> Digest:
    """Read ``algo:hex``, bare MD5, SHA-1 or SHA-256 hex, or a line that ``sha256sum`` printed."""
    if match := _DIGEST.fullmatch(text.lstrip("\ufeff").strip().lower()):
        algorithm = match["algorithm"] or _ALGORITHM_BY_LENGTH.get(len(match["hex"]))
        if algorithm and len(match["hex"]) == 2 * new_hash(algorithm).digest_size:
            return Digest(new_hash(algorithm).name, match["hex"])
    raise ValueError(f"hash={text[:200]!r} is not a whole digest. Give algo:hex, or MD5, SHA-1 or SHA-256 in hex.")


def key_of(text: str) -> str:
    """Stands for a URL in names and side files, which must not hold its secrets."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def default_path(url: str, expected: Digest | None) -> Path:
    """``<cache>/<key>/<name>``. The key is that of the hash if there is one, so signed URLs share a file."""
    xdg = os.environ.get("XDG_CACHE_HOME", "")
    root = os.environ.get("DT_CKPT_CACHE") or Path(xdg if os.path.isabs(xdg) else "~/.cache", "dt-ckpt")
    name = unquote(posixpath.basename(urlsplit(url).path))
    name = re.sub(r"[^\w.+=-]", "_", name)[-60:].strip(".")  # safe on any filesystem, and with its extension
    return Path(local_path(Path(root).expanduser())) / key_of(str(expected or url)) / (name or "download")


def side_folder(path: Path) -> Path:
    """The hidden folder beside a download that holds its lock, its receipt and unfinished tries."""
    name = path.name
    if len(os.fsencode(name)) >= 200:  # filesystems take 255 bytes
        name = key_of(name)
    return path.with_name(f".{name}.dt")


def corruption_hint(path: Path, name: str) -> str | None:
    """What is visibly wrong with a file that is meant to be ``name``."""
    with open(path, "rb") as file:
        head = file.read(1024)
    if head.startswith(b"PK\x03\x04") and not zipfile.is_zipfile(path):
        return "a zip file that is cut short"
    if name.lower().endswith(_BINARY_EXTENSIONS) and (not head or _is_a_message(head)):
        return placeholder_kind(head) or (f"a text message and not the file: {head[:80]!r}" if head else "empty")
    if name.lower().endswith((".html", ".htm", ".xhtml")):
        return None
    return placeholder_kind(head)


def _is_a_message(head: bytes) -> bool:
    """JSON, XML or a sentence, such as servers send with status 200. Only text counts: raw numbers may start with {."""
    return _TEXT.fullmatch(head) is not None and _MESSAGE_START.match(head) is not None


def write_receipt(path: Path, status: os.stat_result, digests: dict[str, str], sources: list[str]) -> None:
    """Record the file's digests. A read-only cache goes without."""
    receipt = _Receipt(version=1, file=[status.st_size, status.st_mtime_ns], digests=digests, sources=sources)
    with contextlib.suppress(OSError), atomic_file(side_folder(path) / "receipt.json") as file:
        file.write(json.dumps(receipt).encode())


def _read_receipt(path: Path) -> _Receipt | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        receipt: _Receipt = json.loads((side_folder(path) / "receipt.json").read_bytes())
        if receipt["version"] == 1 and receipt["digests"] and {"file", "sources"} <= receipt.keys():
            return receipt
    return None


def is_ready(path: Path, expected: Digest | None, sources: list[str]) -> bool:
    """Whether ``path`` already holds the file. With no hash, the user's own file counts if it looks whole."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return False
    receipt = _read_receipt(path)
    if expected is None:
        if receipt is None:
            return status.st_size > 0 and corruption_hint(path, path.name) is None
        if set(sources).isdisjoint(receipt["sources"]):
            return False
        if status.st_size < _LONGEST_MESSAGE and corruption_hint(path, path.name):  # which an older release has kept
            return False
        algorithm = next(iter(receipt["digests"]))
        expected = Digest(algorithm, receipt["digests"][algorithm])  # it must still be what was downloaded
    known = {}
    if receipt is not None and receipt["file"] == [status.st_size, status.st_mtime_ns]:
        known = receipt["digests"]
    if expected.algorithm in known:
        return known[expected.algorithm] == expected.hex
    if file_hash(path, expected.algorithm) != expected.hex:
        return False
    write_receipt(path, status, {**known, expected.algorithm: expected.hex}, sources)
    return True

"""Digests of files."""

from __future__ import annotations

import hashlib
import os
from typing import Protocol

from .paths import local_path

CHUNK = 1 << 20


class Hash(Protocol):
    """What is used of hashlib's objects."""

    @property
    def name(self) -> str: ...

    @property
    def digest_size(self) -> int: ...

    def update(self, data: memoryview, /) -> None: ...

    def hexdigest(self) -> str: ...


def new_hash(algorithm: str) -> Hash:
    """A hash object for a name as people write it: ``sha256``, ``SHA-256``, ``sha3-256``."""
    name = algorithm.strip().lower().replace("sha-", "sha").replace("-", "_")
    if name not in hashlib.algorithms_available or name.startswith("shake"):
        raise ValueError(f"Unknown hash algorithm {algorithm!r}. Use one like md5, sha1, sha256 or sha512.")
    return hashlib.new(name, usedforsecurity=False)


def file_hash(path: str | os.PathLike[str], algorithm: str = "sha256") -> str:
    """The file's hex digest, in constant memory."""
    digest = new_hash(algorithm)
    buffer = memoryview(bytearray(CHUNK))
    with open(local_path(path), "rb", buffering=0) as file:
        while size := file.readinto(buffer):
            digest.update(buffer[:size])
    return digest.hexdigest()

"""Tells whether a sharded checkpoint is intact. It does not import torch."""

from __future__ import annotations

import os
import re
from pathlib import Path

from isal import isal_zlib

from .._core.errors import CorruptCheckpointError
from .._core.hashing import CHUNK, file_hash
from .._torch_files.file_kinds import checksums_of
from .._torch_files.run_format.format import CHECKSUMS, DCP_INDEX, SKELETON

_CHECKSUM_LINE = re.compile(r"(?P<digest>[0-9a-fA-F]+)\s+(?P<name>[\w.-]+)")


def file_crc(path: Path) -> str:
    """The file's CRC-32, in hex."""
    crc = 0
    buffer = memoryview(bytearray(CHUNK))
    with open(path, "rb", buffering=0) as file:
        while size := file.readinto(buffer):
            crc = isal_zlib.crc32(buffer[:size], crc)
    return f"{crc:08x}"


def verify_folder(folder: Path, part: int = 0, parts: int = 1) -> None:
    """Check a sharded checkpoint: its list of files, and every ``parts``-th file's content."""
    present = set(os.listdir(folder))
    checksums = checksums_of(folder)
    text = checksums.read_text("utf-8-sig", errors="replace")
    lines = [_CHECKSUM_LINE.fullmatch(line.strip()) for line in text.splitlines() if line.strip()]
    digests = {line["name"]: line["digest"].lower() for line in lines if line}
    needed = {SKELETON, DCP_INDEX} | {name for name in present if name.endswith(".distcp")}
    unlisted = needed - digests.keys()
    missing = digests.keys() - present
    if None in lines or unlisted or missing:
        raise CorruptCheckpointError(f"{folder} is damaged: its files are not those in {checksums.name}.")
    digest_of = file_crc if checksums.name == CHECKSUMS else file_hash
    shards_first = sorted(digests, key=lambda name: (not name.endswith(".distcp"), len(name), name))
    for name in shards_first[part::parts]:  # so that a rank checks the shards that it is about to read
        if digest_of(folder / name) != digests[name]:
            raise CorruptCheckpointError(f"{folder} is damaged: {name} fails its checksum.")

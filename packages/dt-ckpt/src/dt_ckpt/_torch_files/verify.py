"""Tells what kind of file a checkpoint is, and whether it is intact. It does not import torch."""

from __future__ import annotations

import hashlib
import json
import os
import pickletools
import re
from pathlib import Path
from typing import BinaryIO, Literal

from isal import isal_zlib

from .._core import foreign
from .._core.errors import CorruptCheckpointError
from .._core.hashing import CHUNK, file_hash
from .._core.paths import local_path
from . import hub
from .zip.reader import Archive

# The files of a sharded checkpoint, beside its shards.
CHECKSUMS = "CRC32SUMS"
CHECKSUMS_OF_VERSION_1 = "SHA256SUMS"
SKELETON = "state.pt"
DCP_INDEX = ".metadata"

_CHECKSUM_LINE = re.compile(r"(?P<digest>[0-9a-fA-F]+)\s+(?P<name>[\w.-]+)")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_LONGEST_SAFETENSORS_HEADER = 100_000_000  # the format's own limit


def file_kind(file: BinaryIO, name: str) -> Literal["zip", "legacy", "safetensors"]:
    """The format, by content. Leaves the file at its start."""
    head = file.read(1024)
    file.seek(0)
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    if _LEGACY_MAGIC in head[:32]:
        _check_legacy(file, name)
        return "legacy"
    if head[5:9] == b"\0\0\0{":  # the high bytes of the header's 64-bit length, then the start of its JSON
        _check_safetensors(file, name)
        return "safetensors"
    if not head:
        raise CorruptCheckpointError(f"{name} is empty.")
    foreign.refuse_by_start(name, head)
    raise CorruptCheckpointError(f"{name} is {foreign.placeholder_kind(head) or 'not a torch or safetensors file'}.")


def _check_legacy(file: BinaryIO, name: str) -> None:
    """The format is five pickles, and then the tensors' bytes."""
    try:
        for _ in range(5):
            for _opcode in pickletools.genops(file):  # parses one pickle, and runs nothing
                pass
    except (ValueError, OverflowError, MemoryError) as error:
        raise CorruptCheckpointError(f"{name} is damaged, probably cut short: {error}.") from None
    file.seek(0)


def _check_safetensors(file: BinaryIO, name: str) -> None:
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, _LONGEST_SAFETENSORS_HEADER)))
        end = max((entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"), default=0)
        valid = 8 + length + end == file.seek(0, os.SEEK_END)
    except (ValueError, LookupError, TypeError):
        valid = False
    file.seek(0)
    if not valid:
        raise CorruptCheckpointError(f"{name} is damaged: its safetensors header does not match its length.")


def file_crc(path: Path) -> str:
    """The file's CRC-32, in hex."""
    crc = 0
    buffer = memoryview(bytearray(CHUNK))
    with open(path, "rb", buffering=0) as file:
        while size := file.readinto(buffer):
            crc = isal_zlib.crc32(buffer[:size], crc)
    return f"{crc:08x}"


def checksum_file(folder: str | Path) -> Path | None:
    """The list of checksums in a sharded checkpoint, if it has one. Its name tells the folder's version."""
    paths = (Path(folder, name) for name in (CHECKSUMS, CHECKSUMS_OF_VERSION_1))
    return next((path for path in paths if path.exists()), None)


def verify_folder(folder: Path, part: int = 0, parts: int = 1) -> None:
    """Check a sharded checkpoint: its list of files, and every ``parts``-th file's content."""
    present = set(os.listdir(folder))
    checksums = checksum_file(folder)
    if checksums is None:
        if SKELETON not in present:
            foreign.refuse_by_members(str(folder), present)
        if SKELETON not in present and DCP_INDEX in present:
            raise foreign.ForeignFormatError(
                f"{folder} is a plain Distributed Checkpoint, with no {CHECKSUMS}. Read it with torch's own dcp.load."
            )
        raise CorruptCheckpointError(f"{folder} is damaged, or is not a dt checkpoint: it has no {CHECKSUMS}.")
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


def is_model_folder(path: str | Path) -> bool:
    """Whether it is in the Hugging Face Hub's layout, and not in dt's."""
    return os.path.isdir(path) and not Path(path, SKELETON).exists() and hub.holds_a_model(path)


def verify(path: str | os.PathLike[str]) -> bool:
    """Raise ``CorruptCheckpointError`` if a checkpoint file, a sharded folder or a model folder is damaged.

    Returns True if the content was checked. False means that the format has no checksums (safetensors, legacy torch
    files, files saved with CRCs turned off) and that nothing else is visibly wrong.
    """
    path = local_path(path)
    if is_model_folder(path):
        have_checksums = [verify(file.path) for file in hub.weight_files(Path(path))]
        return all(have_checksums)
    if os.path.isdir(path):
        verify_folder(Path(path))
        return True
    with open(path, "rb") as file:
        if file_kind(file, os.fspath(path)) != "zip":
            return False
        archive = Archive(file, os.fspath(path))
        with archive.checking():
            return archive.has_crcs


def fingerprint(path: Path) -> str | None:
    """A digest of a checkpoint's own checksums, which tells it from any other. None if its structure is damaged."""
    if path.is_dir():
        return file_hash(checksum_file(path) or path / CHECKSUMS)
    with open(path, "rb") as file:
        try:
            crcs = [entry.crc for entry in Archive(file, str(path)).entries]
        except CorruptCheckpointError:
            return None
    return hashlib.sha256(repr(crcs).encode()).hexdigest()

"""Tells a checkpoint's format by its content. It does not import torch."""

from __future__ import annotations

import json
import os
import pickletools
from pathlib import Path
from typing import BinaryIO, Literal

from .._core import foreign
from .._core.errors import CorruptCheckpointError
from .run_format.format import CHECKSUMS, DCP_INDEX, SKELETON, checksum_file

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


def checksums_of(folder: Path) -> Path:
    """A sharded checkpoint's list of checksums. For any other folder, the error says what that is."""
    if checksums := checksum_file(folder):
        return checksums
    present = os.listdir(folder)
    if SKELETON not in present:
        foreign.refuse_by_members(str(folder), present)
    if SKELETON not in present and DCP_INDEX in present:
        raise foreign.ForeignFormatError(
            f"{folder} is a plain Distributed Checkpoint, with no {CHECKSUMS}. Read it with torch's own dcp.load."
        )
    raise CorruptCheckpointError(f"{folder} is damaged, or is not a dt checkpoint: it has no {CHECKSUMS}.")

"""Fills in the CRCs of a torch file, which torch would compute several times slower."""

from __future__ import annotations

import struct
from typing import BinaryIO, NamedTuple

from isal import isal_zlib

from . import records
from .reader import Archive


class Written(NamedTuple):
    """Bytes that were written at once, as torch writes each entry."""

    offset: int
    size: int


def fill_in(file: BinaryIO, crcs: dict[Written, int]) -> None:
    """Put each entry's CRC into the two records that have room for it. ``file`` must also be open for reading."""
    archive = Archive(file, str(file.name))
    patches = {}
    for entry in archive.entries:
        crc = crcs.get(Written(entry.offset, entry.size))
        if crc is None:
            crc = isal_zlib.crc32(archive.read(entry))
        patches[entry.central_offset + records.CENTRAL_CRC_OFFSET] = crc
        file.seek(entry.offset + entry.size)
        if file.read(len(records.DESCRIPTOR_SIGNATURE)) == records.DESCRIPTOR_SIGNATURE:
            patches[file.tell()] = crc
    for offset, crc in sorted(patches.items()):
        file.seek(offset)
        file.write(struct.pack("<I", crc))

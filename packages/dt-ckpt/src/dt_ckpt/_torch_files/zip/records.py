"""The fixed-size records of a zip file. The fields are named as in PKWARE's APPNOTE.TXT, whose sections are given."""

from __future__ import annotations

import struct
from typing import NamedTuple

STORED, DEFLATED = 0, 8  # compression methods
ZIP64_EXTRA_ID = 1
# A field that holds one of these has its real value in a zip64 record.
FULL_16, FULL_32 = 0xFFFF, 0xFFFFFFFF


class LocalHeader(NamedTuple):
    """4.3.7: stands before each entry's name, extra field and data. torch leaves its CRC and sizes empty."""

    signature: bytes
    version_needed: int
    flags: int
    compression_method: int
    modified_time: int
    modified_date: int
    crc: int
    compressed_size: int
    uncompressed_size: int
    name_length: int
    extra_length: int


class CentralHeader(NamedTuple):
    """4.3.12: an entry's record in the central directory, followed by its name, extra field and comment."""

    signature: bytes
    version_made_by: int
    version_needed: int
    flags: int
    compression_method: int
    modified_time: int
    modified_date: int
    crc: int
    compressed_size: int
    uncompressed_size: int
    name_length: int
    extra_length: int
    comment_length: int
    disk_number_start: int
    internal_attributes: int
    external_attributes: int
    local_header_offset: int


class DirectoryLocation(NamedTuple):
    """The fields that the end record (4.3.16) and the zip64 end record (4.3.14) share."""

    this_disk: int
    directory_disk: int
    entries_on_this_disk: int
    entries: int
    directory_size: int
    directory_offset: int


class Zip64Locator(NamedTuple):
    """4.3.15: stands right before the end record, and points to the zip64 end record."""

    signature: bytes
    end_record_disk: int
    end_record_offset: int
    disks: int


LOCAL_HEADER = struct.Struct("<4s5H3I2H")
CENTRAL_HEADER = struct.Struct("<4s6H3I5H2I")
END_RECORD = struct.Struct("<4x4H2I2x")  # a DirectoryLocation, between the signature and the comment's length
ZIP64_END_RECORD = struct.Struct("<4sQ4x2I4Q")  # signature, size of the rest, two versions, a DirectoryLocation
ZIP64_END_PREFIX = 12  # the signature and the size, which that size does not count
ZIP64_LOCATOR = struct.Struct("<4sIQI")
EXTRA_BLOCK_HEADER = struct.Struct("<2H")  # 4.5.1: an id, and the size of the block's data

LOCAL_SIGNATURE = b"PK\x03\x04"
CENTRAL_SIGNATURE = b"PK\x01\x02"
END_SIGNATURE = b"PK\x05\x06"
ZIP64_END_SIGNATURE = b"PK\x06\x06"
ZIP64_LOCATOR_SIGNATURE = b"PK\x06\x07"
DESCRIPTOR_SIGNATURE = b"PK\x07\x08"  # 4.3.9: after an entry's data, and followed by its CRC
CENTRAL_CRC_OFFSET = 16  # within a central header

"""A strict reading of a torch file's zip structure.

torch checks no CRC, and ``zipfile`` ignores fields that torch's reader acts on: one wrong bit in an entry's attributes
passes ``testzip`` and loads other tensors. So every field that either reader uses is checked against its twin here.
"""

from __future__ import annotations

import collections
import contextlib
import os
import struct
import threading
import zlib
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple

from isal import isal_zlib  # zip's own CRC, four times as fast as zlib's

from ..._core import foreign
from ..._core.errors import CorruptCheckpointError
from . import records

CHUNK = 4 << 20  # large enough for a network filesystem
_HARMLESS_FLAGS = 0x080E  # compression level, sizes after the data, UTF-8 names
_FOLDER_ATTRIBUTE = 0x10
_LONGEST_COMMENT = 0xFFFF
_MOST_THREADS = 7


class Entry(NamedTuple):
    """A member of the archive."""

    name: str
    offset: int  # of its data
    stored_size: int
    size: int
    crc: int
    deflated: bool
    central_offset: int  # of its header in the central directory

    @property
    def inner_name(self) -> str:
        """``data.pkl`` or ``data/0``. torch puts all entries into one folder, whose name varies."""
        return self.name.partition("/")[2]

    @property
    def holds_a_tensor(self) -> bool:
        """Whether the entry holds a storage, which several tensors may share."""
        return self.inner_name.startswith("data/")


class Archive:
    """An open zip file whose structure is valid. ``name`` is for errors, and ``part`` is where it lies in ``file``."""

    def __init__(self, file: BinaryIO, name: str, part: range | None = None) -> None:
        part = range(file.seek(0, os.SEEK_END)) if part is None else part
        self._start = part.start
        self._file = file
        self._name = name
        self._seek_lock = threading.Lock()
        self._per_thread = threading.local()
        self._size = len(part)
        self.entries = sorted(self._read_directory(), key=lambda entry: entry.offset)
        pickles = [entry for entry in self.entries if entry.inner_name == "data.pkl"]
        if not pickles:
            foreign.refuse_by_members(name, [entry.name for entry in self.entries])
            raise self._damaged("it is a zip file, but not one that torch.save wrote")
        self.pickle = pickles[0]
        self.has_crcs = any(entry.crc for entry in self.entries)  # torch can be told to leave them all out

    def _damaged(self, problem: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{self._name} is damaged: {problem}.")

    def _read(self, offset: int, size: int) -> bytes:
        if offset < 0 or offset + size > self._size:
            raise self._damaged("its index points outside the file")
        self._file.seek(self._start + offset)
        data = self._file.read(size)
        if len(data) != size:
            raise self._damaged("it is cut short")
        return data

    def _locate_directory(self) -> records.DirectoryLocation:
        """Read the end records. The central directory must end exactly where the first of them starts."""
        search_from = max(0, self._size - records.END_RECORD.size - _LONGEST_COMMENT)
        found = self._read(search_from, self._size - search_from).rfind(records.END_SIGNATURE)
        end_offset = search_from + found
        if found < 0 or end_offset + records.END_RECORD.size > self._size:
            raise self._damaged("its end is missing, so it was probably cut short")
        location = records.DirectoryLocation(
            *records.END_RECORD.unpack(self._read(end_offset, records.END_RECORD.size))
        )
        locator_offset = end_offset - records.ZIP64_LOCATOR.size
        if locator_offset >= 0:
            data = self._read(locator_offset, records.ZIP64_LOCATOR.size)
            locator = records.Zip64Locator(*records.ZIP64_LOCATOR.unpack(data))
            if locator.signature == records.ZIP64_LOCATOR_SIGNATURE:
                location = self._read_zip64_end(locator, locator_offset, location)
                end_offset = locator.end_record_offset
        if (
            location.this_disk != 0
            or location.directory_disk != 0
            or location.entries_on_this_disk != location.entries
            or location.directory_offset + location.directory_size != end_offset
        ):
            raise self._damaged("its end record is wrong")
        return location

    def _read_zip64_end(
        self, locator: records.Zip64Locator, locator_offset: int, narrow: records.DirectoryLocation
    ) -> records.DirectoryLocation:
        data = self._read(locator.end_record_offset, records.ZIP64_END_RECORD.size)
        signature, record_size, *fields = records.ZIP64_END_RECORD.unpack(data)
        wide = records.DirectoryLocation(*fields)
        agree = all(short in (long, records.FULL_16, records.FULL_32) for short, long in zip(narrow, wide, strict=True))
        if (
            not agree
            or signature != records.ZIP64_END_SIGNATURE
            or locator.end_record_disk != 0
            or locator.disks != 1
            or locator.end_record_offset + records.ZIP64_END_PREFIX + record_size != locator_offset
        ):
            raise self._damaged("its two end records disagree")
        return wide

    def _read_directory(self) -> Iterator[Entry]:
        location = self._locate_directory()
        position = location.directory_offset
        for _ in range(location.entries):
            start = position
            data = self._read(position, records.CENTRAL_HEADER.size)
            header = records.CentralHeader(*records.CENTRAL_HEADER.unpack(data))
            if header.signature != records.CENTRAL_SIGNATURE or header.disk_number_start != 0:
                raise self._damaged("its index is broken")
            position += records.CENTRAL_HEADER.size
            name_and_extra = self._read(position, header.name_length + header.extra_length)
            position += len(name_and_extra) + header.comment_length
            header = self._with_zip64_fields(header, extra=name_and_extra[header.name_length :])
            yield self._checked_entry(header, name_and_extra[: header.name_length], start, location.directory_offset)
        if position != location.directory_offset + location.directory_size:
            raise self._damaged("its index has the wrong length")

    def _with_zip64_fields(self, header: records.CentralHeader, extra: bytes) -> records.CentralHeader:
        """Fields that are too large for 32 bits stand in a block of the extra field, in this order."""
        fields = ("uncompressed_size", "compressed_size", "local_header_offset")
        too_large = [field for field in fields if getattr(header, field) == records.FULL_32]
        if not too_large:
            return header
        while len(extra) >= records.EXTRA_BLOCK_HEADER.size:
            block_id, block_size = records.EXTRA_BLOCK_HEADER.unpack_from(extra)
            extra = extra[records.EXTRA_BLOCK_HEADER.size :]
            if block_id == records.ZIP64_EXTRA_ID:
                if not 8 * len(too_large) <= block_size <= len(extra):
                    raise self._damaged("a 64-bit size is cut short")
                values = struct.unpack_from(f"<{len(too_large)}Q", extra)
                return header._replace(**dict(zip(too_large, values, strict=True)))
            extra = extra[block_size:]
        raise self._damaged("a 64-bit size is missing")

    def _checked_entry(
        self, central: records.CentralHeader, raw_name: bytes, start: int, directory_offset: int
    ) -> Entry:
        """The entry, if its local header agrees with the central one and neither asks for anything unusual."""
        name = raw_name.decode(errors="replace")
        data = self._read(central.local_header_offset, records.LOCAL_HEADER.size)
        local = records.LocalHeader(*records.LOCAL_HEADER.unpack(data))
        name_offset = central.local_header_offset + records.LOCAL_HEADER.size
        data_offset = name_offset + central.name_length + local.extra_length
        headers_agree = (
            local.signature == records.LOCAL_SIGNATURE
            and local.flags == central.flags
            and local.compression_method == central.compression_method
            and local.name_length == central.name_length
            and self._read(name_offset, local.name_length) == raw_name
        )
        deflated = central.compression_method == records.DEFLATED
        stored = central.compression_method == records.STORED and central.compressed_size == central.uncompressed_size
        file_marked_as_folder = central.external_attributes & _FOLDER_ATTRIBUTE and not name.endswith("/")
        if (
            not headers_agree
            or not (deflated or stored)
            or central.flags & ~_HARMLESS_FLAGS
            or file_marked_as_folder
            or data_offset + central.compressed_size > directory_offset
        ):
            raise self._damaged(f"the header of {name!r} is wrong")
        return Entry(
            name, data_offset, central.compressed_size, central.uncompressed_size, central.crc, deflated, start
        )

    def read(self, entry: Entry) -> bytes:
        """A small entry's verified content."""
        return b"".join(bytes(chunk) for chunk in self.chunks(entry))

    def chunks(self, entry: Entry, into: memoryview | None = None) -> Iterator[bytes | memoryview]:
        """The entry's content, each chunk valid until the next. Raises at the end if its CRC is wrong."""
        crc = size = 0
        for chunk in self._inflated(entry) if entry.deflated else self._raw(entry, into):
            if self.has_crcs:
                crc = isal_zlib.crc32(chunk, crc)
            size += len(chunk)
            if size > entry.size:
                raise self._damaged(f"{entry.name!r} is longer than its header says")
            yield chunk
        if size != entry.size or (self.has_crcs and crc != entry.crc):
            raise self._damaged(f"{entry.name!r} fails its CRC")

    def _raw(self, entry: Entry, into: memoryview | None = None) -> Iterator[memoryview]:
        size = min(CHUNK, entry.stored_size)
        if into is None and len(getattr(self._per_thread, "buffer", b"")) < size:
            self._per_thread.buffer = memoryview(bytearray(size))  # reused: fresh memory costs more than the CRC
        for done in range(0, entry.stored_size, CHUNK):
            room = self._per_thread.buffer if into is None else into[done:]
            chunk = room[: min(CHUNK, entry.stored_size - done)]
            if hasattr(os, "preadv"):
                size = os.preadv(self._file.fileno(), [chunk], self._start + entry.offset + done)
            else:
                with self._seek_lock:
                    self._file.seek(self._start + entry.offset + done)
                    size = self._file.readinto(chunk)  # type: ignore[attr-defined]
            if size != len(chunk):
                raise self._damaged("it is cut short")
            yield chunk

    def _inflated(self, entry: Entry) -> Iterator[bytes]:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)  # a zip entry has no zlib header
        data: bytes | memoryview
        try:
            for data in self._raw(entry):
                while not inflater.eof and (chunk := inflater.decompress(data, CHUNK)):
                    data = inflater.unconsumed_tail
                    yield chunk
        except zlib.error:
            raise self._damaged(f"{entry.name!r} cannot be decompressed") from None

    def check(self, entries: list[Entry], into: Mapping[Entry, memoryview] | None = None) -> None:
        """Check the entries' CRCs on all cores. Those that have memory in ``into`` are read into it."""
        with self._checking_beside(entries, into or {}, is_idle=True):
            pass

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Check all CRCs: the pickle's before the block, and the tensors' in threads beside it.

        If the block raises and the file is damaged too, the damage is what is reported, as the likely cause.
        """
        if not self.has_crcs:
            yield
            return
        self.check([entry for entry in self.entries if not entry.holds_a_tensor])
        with self._checking_beside([entry for entry in self.entries if entry.holds_a_tensor], {}):
            yield

    @contextlib.contextmanager
    def _checking_beside(
        self, entries: list[Entry], into: Mapping[Entry, memoryview], *, is_idle: bool = False
    ) -> Iterator[None]:
        """If the block ``is_idle``, this thread takes the first batch itself."""
        from concurrent.futures import ThreadPoolExecutor  # at the top it would slow `import dt_ckpt`

        batches = collections.deque(_in_batches(entries))

        def work() -> None:
            """All threads take from the front, so that the disk is read in order."""
            while True:
                try:
                    batch = batches.popleft()
                except IndexError:
                    return
                for entry in batch:
                    for _ in self.chunks(entry, into.get(entry)):
                        pass

        spare_cores = min(max((os.cpu_count() or 1) - 1, 1), _MOST_THREADS)  # one is for the block itself
        pool = ThreadPoolExecutor(spare_cores, thread_name_prefix="dt-verify")
        futures = []
        with contextlib.suppress(RuntimeError):  # a pool takes no work once the interpreter has begun to exit
            futures = [pool.submit(work) for _ in range(min(spare_cores, len(batches) - is_idle))]

        def finish() -> None:
            work()
            for future in futures:
                future.result()

        try:
            yield
        except Exception:
            finish()
            raise
        else:
            finish()
        finally:
            batches.clear()
            pool.shutdown()


def _in_batches(entries: list[Entry]) -> list[list[Entry]]:
    """Runs of entries that hold a chunk or more each, so that small tensors do not cost a task each."""
    batches: list[list[Entry]] = []
    room = 0
    for entry in entries:
        if room <= 0:
            batches.append([])
            room = CHUNK
        batches[-1].append(entry)
        room -= entry.stored_size
    return batches

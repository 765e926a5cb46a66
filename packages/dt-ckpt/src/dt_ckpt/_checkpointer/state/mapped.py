"""Finds the tensors and arrays whose memory is mapped from a file.

``torch.from_numpy`` hides where its memory comes from, so the kernel's list of this process's mappings is asked.
"""

from __future__ import annotations

import bisect
import functools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .memory import Array, has_own_address, lowest_address

_MAPS = Path("/proc/self/maps")


class FileMapping(NamedTuple):
    """One range of addresses."""

    start: int
    stop: int
    is_writable: bool
    is_shared: bool  # whether a write goes to the file
    file: str

    @property
    def is_copy_on_write(self) -> bool:
        """Whether a write is harmless, as after ``torch.load(mmap=True)``."""
        return self.is_writable and not self.is_shared


class FileMappings:
    """The mappings at one moment. They are read when the first array that does not own its memory is met."""

    @functools.cached_property
    def _in_order(self) -> list[FileMapping]:
        mappings = []
        for line in os.fsdecode(_MAPS.read_bytes()).splitlines():
            addresses, permissions, _offset, _device, _inode, *file = line.split(maxsplit=5)
            start, stop = (int(address, 16) for address in addresses.split("-"))
            mappings.append(FileMapping(start, stop, "w" in permissions, "s" in permissions, "".join(file)))
        return mappings

    def under(self, array: object) -> FileMapping | None:
        """The mapping of a file that holds this value. None for any other memory, shared memory included."""
        if not isinstance(array, Array) or _owns_its_memory(array):
            return None
        if not _MAPS.exists():  # on other systems than Linux, only NumPy's own mappings are known
            return _as_numpy_tells(array)
        address = lowest_address(array)
        mapping = self._in_order[bisect.bisect(self._in_order, address, key=lambda each: each.start) - 1]
        is_of_a_file = os.path.isfile(mapping.file) or not mapping.is_writable  # that file may have been deleted
        return mapping if mapping.start <= address < mapping.stop and is_of_a_file else None


def _owns_its_memory(array: Tensor | np.ndarray) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.owndata or not array.size
    return not (has_own_address(array) and array.is_cpu and array.numel()) or array.untyped_storage().resizable()


def _as_numpy_tells(array: Tensor | np.ndarray) -> FileMapping | None:
    if not isinstance(array, np.memmap) or array.filename is None:
        return None
    return FileMapping(0, 0, array.flags.writeable, array.mode != "c", str(array.filename))

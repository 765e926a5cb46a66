"""What is known of a stream's shards without reading them."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any


@dataclasses.dataclass
class Shards:
    """The arguments of ``Stream``."""

    items: Sequence[Any]
    read: Callable[[Any], Iterable[Any]]
    lanes: int

    def name(self, index: int) -> str:
        """How a message names a shard."""
        return f"shard {index} ({_identity(self.items[index])!r:.300})"

    @functools.cached_property
    def checksum(self) -> int:
        """Of the list, which may be too long to store, and whose URLs may hold keys. It is a stored format."""
        result = 0
        for shard in self.items:
            result = zlib.crc32(f"{_identity(shard)!a};".encode(), result)
        return result

    def file_size(self, index: int) -> int | None:
        """The size of a shard that is the path of a file."""
        shard = self.items[index]
        return os.path.getsize(shard) if isinstance(shard, str | os.PathLike) and os.path.isfile(shard) else None


def _identity(shard: object) -> object:
    """The text and the numbers in a shard. Any other object counts by its class: its ``repr`` may be an address."""
    if isinstance(shard, str | os.PathLike):
        return str(os.fspath(shard))
    if isinstance(shard, numbers.Integral):
        return int(shard)
    if isinstance(shard, float | bytes | range | slice | None):
        return shard
    if isinstance(shard, list | tuple):
        return [_identity(item) for item in shard]
    if isinstance(shard, Mapping):
        return {str(key): _identity(shard[key]) for key in sorted(shard, key=str)}
    if dataclasses.is_dataclass(shard):
        return [_identity(getattr(shard, field.name)) for field in dataclasses.fields(shard)]
    return f"<{type(shard).__name__}>"

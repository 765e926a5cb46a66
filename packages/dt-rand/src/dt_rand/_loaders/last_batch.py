"""Tells whether a batch that is made again is the one that was handed out. Nothing is hashed until there is a save."""

from __future__ import annotations

import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .tensor_checksum import checksum
from .torch_internals import write_count

_MOST_VALUES = 64
_SAMPLED_ITEMS = 256

_Value = torch.Tensor | np.ndarray | np.generic | int | float | str | bytes
Digest = list[int | None]  # a checksum for each of a batch's first values; None for one that the loop has changed


def _values(batch: Any) -> Iterator[object]:
    if isinstance(batch, _Value):
        yield batch
    elif isinstance(batch, list | tuple):
        for item in batch:
            yield from _values(item)
    elif isinstance(batch, Mapping):
        for key in sorted(batch, key=str):  # their order may be that of a set
            yield from _values(batch[key])
    elif dataclasses.is_dataclass(batch):
        yield from _values([getattr(batch, field.name, None) for field in dataclasses.fields(batch)])


def _can_be_watched(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_plain and not (tensor.is_inference() or tensor.is_nested or tensor.is_quantized or tensor.is_meta)


class LastBatch:
    """Holds a batch's values as they are handed out, since the loop may change the batch in place."""

    def __init__(self, batch: object) -> None:
        self._values: list[tuple[Any, int]] = []
        for value in itertools.islice(_values(batch), _MOST_VALUES):
            if isinstance(value, torch.Tensor):
                self._values.append((value, write_count(value)) if _can_be_watched(value) else (None, 0))
            elif isinstance(value, np.ndarray):  # a write to it cannot be seen, so a sample of it is copied
                self._values.append(
                    (None if value.dtype.hasobject else value.flat[:: value.size // _SAMPLED_ITEMS + 1], 0)
                )
            else:
                self._values.append((value, 0))

    def digest(self) -> Digest:
        """The checksums."""
        return [_checksum(value, writes) for value, writes in self._values]


def _checksum(value: Any, writes: int) -> int | None:
    if value is None or (isinstance(value, torch.Tensor) and write_count(value) != writes):
        return None
    if isinstance(value, torch.Tensor):
        return checksum([value.detach().cpu()])
    return zlib.crc32(value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode())


def are_alike(first: Digest, second: Digest) -> bool:
    """Whether two digests agree in all that both know."""
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in zip(first, second, strict=True))

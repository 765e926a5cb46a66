"""The checksum by which tensors are compared. Several dt packages hold an identical copy of this file."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_WORDS_AT_ONCE = 1 << 20


def checksum(tensors: Iterable[Tensor], crc32: Callable[[Any, int], int] = zlib.crc32) -> int:
    """32 bits that depend on each bit of these dense tensors, and on its position. Their strides do not count.

    On the CPU it is the CRC of their bytes, which is a stored format. A tensor on a device stays there, since a copy
    to the host would cost far more, and gets another value. Each device is read once.
    """
    result = 0
    sums: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
            tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        if not tensor.is_cpu:
            sums.setdefault(tensor.device, []).extend(weighted_sums(tensor))
        elif tensor.nbytes:
            result = crc32(_memory_of(tensor), result)
    for of_one_device in sums.values():
        on_the_host = torch.stack(of_one_device).cpu()
        result = crc32(_memory_of(on_the_host), result)
    return result


def _memory_of(tensor: Tensor) -> object:
    """``Tensor.numpy`` would keep the memory from ever being resized."""
    if not tensor.untyped_storage().data_ptr():
        raise TypeError(f"This {type(tensor).__name__} has no memory of its own to take a checksum of.")
    return (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())


def weighted_sums(tensor: Tensor) -> list[Tensor]:
    """For each stretch of a contiguous tensor, the sum of its words, each times a random 64-bit weight for its place.

    Integer sums do not depend on their order. Two stretches that differ get the same one about once in 2^32.
    """
    data = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if len(data) % 4 or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    weights = _weights(tensor.device)
    return [(words * weights[: len(words)]).sum() for words in data.view(torch.int32).split(_WORDS_AT_ONCE)]


@functools.cache
def _weights(device: torch.device) -> Tensor:
    data = bytearray(hashlib.shake_128().digest(8 * _WORDS_AT_ONCE))
    return torch.frombuffer(data, dtype=torch.int64).to(device)

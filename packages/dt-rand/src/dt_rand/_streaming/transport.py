"""Moves a worker's samples to its rank in one piece of memory. torch would open a shared file for each tensor."""

from __future__ import annotations

import io
import itertools
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

_ALIGNMENT = 64
_MOST_BYTES_BY_PIPE = 1 << 19  # to hand over shared memory takes about as long as to send these


class Message(NamedTuple):
    """A pickle whose arrays lie outside it."""

    pickled: bytes
    memory: torch.Tensor | bytearray
    spans: list[tuple[int, int]]  # each array's first byte and size


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
        if not is_plain or value.requires_grad or value.is_nested or value.is_quantized or not value.numel():
            return NotImplemented
        # The order in memory is kept: stacking an image whose channels come last gives a batch whose channels do.
        order = None if value.is_contiguous() else value.dim_order()
        dense = (value if order is None else value.permute(order).contiguous()).resolve_conj().resolve_neg()
        data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        return _tensor, (pickle.PickleBuffer(data), dense.dtype, tuple(dense.shape), order)


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...], order: tuple[int, ...] | None) -> torch.Tensor:
    dense = torch.frombuffer(data, dtype=dtype).view(shape)
    return dense if order is None else dense.permute([order.index(axis) for axis in range(len(order))])


def _allocate(size: int) -> torch.Tensor | bytearray:
    if size <= _MOST_BYTES_BY_PIPE:
        return bytearray(size)
    memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    memory.share_memory_()
    return memory


def _bytes_of(memory: torch.Tensor | bytearray) -> memoryview:
    return memoryview(memory) if isinstance(memory, bytearray) else memory.numpy().data


def pack(value: object) -> Message:
    """In a worker."""
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(file := io.BytesIO(), protocol=5, buffer_callback=buffers.append).dump(value)
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    starts = [0, *itertools.accumulate(len(array) + -len(array) % _ALIGNMENT for array in arrays)]
    spans = [(start, len(array)) for start, array in zip(starts, arrays, strict=False)]
    memory = _allocate(starts[-1])
    target = _bytes_of(memory)
    for (start, size), array in zip(spans, arrays, strict=True):
        target[start : start + size] = array.data
    return Message(file.getvalue(), memory, spans)


def unpack(message: Message) -> Any:
    """In the rank. The arrays stay where they are."""
    memory = _bytes_of(message.memory)
    return pickle.loads(message.pickled, buffers=[memory[start : start + size] for start, size in message.spans])

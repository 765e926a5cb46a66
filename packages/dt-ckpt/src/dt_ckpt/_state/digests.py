"""Digests of stored values. They tell what the run has changed in a module, and what differs between ranks."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from isal import isal_zlib
from torch import Tensor, nn

from .._files.trees import DICTS, SCALARS, children, holds_only, is_sharded, leaves
from .._files.unread import is_dense, memory_at

_LONGEST_COMPARED_BY_ITEM = 256  # a longer list, or dict of scalars, holds data and has one digest
_LEAST_BYTES_FOR_A_THREAD = 256 << 10
_WORDS_AT_ONCE = 1 << 20


class Branch(NamedTuple):
    """The digest of a container whose items are compared one by one."""

    type_name: str
    items: dict[Hashable, int | Branch]


Ahead = Mapping[int, Future[int]]  # checksums that a thread is computing, by the tensor's id


def digest_tree(value: Any, ahead: Ahead | None = None) -> int | Branch:
    """Equal values have equal digests, in any process and on any device. Only the type of a DTensor counts."""
    if isinstance(value, Tensor):
        future = (ahead or {}).get(id(value))
        checksum = future.result() if future else _tensor_checksum(value)
        return _text_checksum(f"{value.dtype} {_shape_of(value)}", checksum)
    if isinstance(value, np.ndarray):
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data if value.size else b""
        return _text_checksum(f"{value.dtype} {value.shape}", isal_zlib.crc32(data))
    if isinstance(value, set | frozenset):
        return _text_checksum(repr(sorted(map(repr, value))))
    if type(value) in SCALARS or (holds_only(value) and _is_long(value)):
        return _text_checksum(repr(value))
    items = children(value)
    if items is None:
        return _text_checksum(repr(value))
    branch = Branch(type(value).__name__, {key: digest_tree(item, ahead) for key, item in items})
    return _text_checksum(repr(branch)) if _is_long(value) and type(value) not in DICTS else branch


def _is_long(container: Any) -> bool:
    return hasattr(container, "__len__") and len(container) > _LONGEST_COMPARED_BY_ITEM


def _text_checksum(text: str, start: int = 0) -> int:
    return isal_zlib.crc32(text.encode(errors="backslashreplace"), start)


def _shape_of(tensor: Tensor) -> tuple[int, ...] | None:
    return None if nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)


def _has_plain_memory(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def _tensor_checksum(tensor: Tensor) -> int:
    if is_sharded(tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return 0
    if not _has_plain_memory(tensor):
        torch.save(tensor.detach().cpu(), buffer := io.BytesIO())
        return isal_zlib.crc32(buffer.getbuffer())
    if not is_dense(tensor):
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if not tensor.is_cpu:
        return device_checksum(tensor)
    return isal_zlib.crc32(memory_at(tensor.data_ptr(), tensor.nbytes)) if tensor.numel() else 0


def device_checksum(tensor: Tensor) -> int:
    """A checksum of a dense tensor that is computed where the tensor is, since a copy to the host costs far more.

    It is a sum of the tensor's words, each times a random 64-bit weight for its position. Integer sums do not depend
    on their order, and two tensors that differ get the same one with a chance of about 2^-32.
    """
    data = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    is_aligned = len(data) % 4 == 0 and data.storage_offset() % 4 == 0
    words = data.view(torch.int32) if is_aligned else data
    weights = _weights(tensor.device)
    sums = [(chunk * weights[: len(chunk)]).sum() for chunk in words.split(_WORDS_AT_ONCE)]
    return _text_checksum(repr(torch.stack(sums).tolist()))


@functools.cache
def _weights(device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.PCG64(0).random_raw(_WORDS_AT_ONCE).view(np.int64)).to(device)


@contextlib.contextmanager
def checksums_ahead(tree: object) -> Iterator[Ahead]:
    """Have a thread start on the large CPU tensors in a tree, so that the block can copy them meanwhile."""
    with ThreadPoolExecutor(1, thread_name_prefix="dt-digest") as pool:
        ahead = {}
        with contextlib.suppress(RuntimeError):  # a pool takes no work once the interpreter has begun to exit
            for _, value in leaves(tree, skip=SCALARS):
                if isinstance(value, Tensor) and _is_large_on_host(value) and id(value) not in ahead:
                    ahead[id(value)] = pool.submit(_tensor_checksum, value)
        yield ahead


def _is_large_on_host(tensor: Tensor) -> bool:
    return _has_plain_memory(tensor) and tensor.is_cpu and tensor.nbytes >= _LEAST_BYTES_FOR_A_THREAD


def size_of(tree: object) -> int:
    """The bytes in a tree's tensors and arrays."""
    size = 0
    for _, value in leaves(tree, skip=SCALARS):
        if isinstance(value, np.ndarray):
            size += value.nbytes
        elif isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            size += value.numel() * value.element_size()
    return size

"""Digests. They tell what the run has changed, what the user has edited, and what differs between ranks."""

from __future__ import annotations

import hashlib
import io
import pickle
import types
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from isal import isal_zlib
from torch import Tensor, nn

from ..._torch_files.trees import DICTS, SCALARS, children, holds_only, is_sharded, values_of
from ..._torch_files.unread import is_dense, memory_at
from .. import tensor_checksum
from .memory import has_own_address

_LONGEST_COMPARED_BY_ITEM = 256  # a longer list, or dict of scalars, holds data and has one digest
_CACHED_BYTES = 256 << 10


class Branch(NamedTuple):
    """The digest of a container whose items are compared one by one."""

    type_name: str
    items: dict[Hashable, int | Branch]


Known = Mapping[tuple[int, int], int]  # the CRCs of stretches of host memory, by their address and size


def digest(value: object, *, keeps_sharing: bool = False) -> str:
    """A short digest of a value's pickle, which is never held whole. Only with ``keeps_sharing`` may it have cycles."""
    hasher = hashlib.blake2b(digest_size=8)
    pickler = pickle.Pickler(types.SimpleNamespace(write=hasher.update), protocol=4)
    pickler.fast = not keeps_sharing  # so that it does not matter whether two equal strings are one object
    pickler.dump(value)
    return hasher.hexdigest()


def digest_tree(value: Any, known: Known | None = None) -> int | Branch:
    """Equal values have equal digests, in any process and on any device. Only the type of a DTensor counts."""
    if isinstance(value, Tensor):
        return _text_checksum(f"{value.dtype} {_shape_of(value)}", _tensor_checksum(value, known or {}))
    if isinstance(value, np.ndarray):
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data if value.size else b""
        return _text_checksum(f"{value.dtype} {value.shape}", isal_zlib.crc32(data))
    if isinstance(value, set | frozenset):
        return _text_checksum(repr(sorted(map(repr, value))))
    if type(value) in SCALARS:
        return _text_checksum(repr(value))
    if _is_long(value) and holds_only(value):
        return int(digest(value), 16)
    items = children(value)
    if items is None:
        return _text_checksum(repr(value))
    branch = Branch(type(value).__name__, {key: digest_tree(item, known) for key, item in items})
    return _text_checksum(repr(branch)) if _is_long(value) and type(value) not in DICTS else branch


def _is_long(container: Any) -> bool:
    return len(values_of(container) or ()) > _LONGEST_COMPARED_BY_ITEM


def _text_checksum(text: str, start: int = 0) -> int:
    return isal_zlib.crc32(text.encode(errors="backslashreplace"), start)


def _shape_of(tensor: Tensor) -> tuple[int, ...] | None:
    return None if nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)


def _tensor_checksum(tensor: Tensor, known: Known) -> int:
    if is_sharded(tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return 0
    if not has_own_address(tensor):
        torch.save(tensor.detach().cpu(), buffer := io.BytesIO())
        return isal_zlib.crc32(buffer.getbuffer())
    if is_dense(tensor):
        if tensor.is_cpu and (memory := (tensor.data_ptr(), tensor.nbytes)) in known:
            return known[memory]
        if not tensor.is_contiguous():  # in the order of its memory, like those that are known
            tensor = tensor.detach().as_strided((tensor.numel(),), (1,))
    return tensor_checksum.checksum([tensor], isal_zlib.crc32)


def copy_with_checksum(source: Tensor, target: Tensor) -> int:
    """Copy bytes on the host, and return their CRC. It adds little to the copy, since each piece is still in cache."""
    checksum = 0
    origin, destination = (memory_at(tensor.data_ptr(), tensor.nbytes) for tensor in (source, target))
    for start in range(0, len(origin), _CACHED_BYTES):
        piece = slice(start, start + _CACHED_BYTES)
        destination[piece] = origin[piece]
        checksum = isal_zlib.crc32(origin[piece], checksum)
    return checksum

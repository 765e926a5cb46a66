"""Tensors and arrays that share memory without being one object.

``ema = {name: p.detach()}`` starts on the model's memory. If the run has since given one side memory of its own,
restoring both in place would overwrite one with the other. So a save records which arrays lie within another, and a
resume separates those that were saved apart and joins those that the run had joined.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..._torch_files.trees import KeyPath, is_sharded
from ..torch_internals import local_shard, set_local_shard
from .saved import View

Array = Tensor | np.ndarray


class _Span(NamedTuple):
    """The addresses that an array's elements lie between. Sorting puts an array before those that it contains."""

    device: int
    start: int
    negative_stop: int
    order: int


def has_own_address(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, whose elements lie in memory as its strides say."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _local(array: Any) -> Any:
    return local_shard(array) if is_sharded(array) else array


def _strides(array: Array) -> tuple[int, ...]:
    if isinstance(array, np.ndarray):
        return array.strides
    return tuple(stride * array.element_size() for stride in array.stride())


def _address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data_ptr()
    return address


def _span(array: Array, order: int) -> _Span | None:
    if isinstance(array, np.ndarray):
        device, start, is_contiguous = -1, _address(array), array.flags.c_contiguous
    elif has_own_address(array):
        device, start, is_contiguous = array.get_device(), array.data_ptr(), array.is_contiguous()
    else:
        return None
    if not (size := array.nbytes):
        return None
    if is_contiguous:
        return _Span(device, start, -(start + size), order)
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, _strides(array), strict=True)]
    below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return _Span(device, start + below, -(start + above + array.itemsize), order)


def lowest_address(array: Array) -> int:
    """Where an array's memory begins, which with negative strides is not at its first element."""
    span = _span(_local(array), 0)
    return 0 if span is None else span.start


def find_views(arrays: Mapping[KeyPath, Array]) -> dict[KeyPath, View]:
    """The arrays that lie within another. Of several on the very same memory, the first is the owner."""
    paths, locals_ = list(arrays), [_local(array) for array in arrays.values()]
    spans = sorted(filter(None, map(_span, locals_, itertools.count())))
    views = {}
    owner = None
    for span in spans:
        if owner is None or span.device != owner.device or span.negative_stop < owner.negative_stop:
            owner = span
            continue
        inner, outer = locals_[span.order], locals_[owner.order]
        offset = _address(inner) - _address(outer)
        views[paths[span.order]] = View(
            owner=paths[owner.order],
            offset=offset,
            strides=_strides(inner),
            owner_strides=_strides(outer),
            is_new=False,
        )
    return views


def record_views(
    arrays: Mapping[KeyPath, Array], in_state_dicts: Mapping[KeyPath, Array], built_on: Mapping[KeyPath, object]
) -> dict[KeyPath, View]:
    """The views at a save. Those inside state dicts are up to their objects, so they never count as new.

    ``built_on`` has a key for each array that the program has built. Its values are equal if they shared memory then.
    """
    built_first = {path: arrays[path] for path in built_on}  # so that what the run has made is the view
    views = find_views({**built_first, **arrays, **in_state_dicts})
    for path, view in views.items():
        was_built_so = path in built_on and built_on[path] is built_on.get(view["owner"])
        view["is_new"] = path in arrays and view["owner"] in arrays and not was_built_so
    return views


def to_separate(arrays: Mapping[KeyPath, Array], saved: Mapping[KeyPath, View]) -> dict[KeyPath, KeyPath]:
    """The live arrays that lie within another and were saved apart from it, each with that other's path."""

    def saved_owner(path: KeyPath) -> KeyPath:
        return saved[path]["owner"] if path in saved else path

    views = find_views(arrays)
    return {path: view["owner"] for path, view in views.items() if saved_owner(path) != saved_owner(view["owner"])}


def separate(tensor: Tensor) -> None:
    """Give a tensor memory of its own. It stays the same object."""
    _set_memory(tensor, _local(tensor).detach().clone())


def join(tensor: Tensor, owner: Array, view: View) -> None:
    """Put a tensor back on its owner's memory, if that is laid out as it was."""
    memory = view_into(owner, view, like=_local(tensor))
    if memory is not None and not tensor.is_inference():
        _set_memory(tensor, memory)


def _set_memory(tensor: Tensor, memory: Any) -> None:
    if is_sharded(tensor):
        set_local_shard(tensor, memory)
    else:
        tensor.data = memory


def view_into(owner: Array, view: View, like: Array) -> Any:
    """An array of the type, dtype and shape of ``like`` at its recorded place. None if the owner has no such place."""
    owner = _local(owner)
    outer, inner = _span(owner, 0), _span(like, 0)
    if outer is None or inner is None or outer.device != inner.device or _strides(owner) != view["owner_strides"]:
        return None
    if isinstance(owner, np.ndarray):
        if not owner.flags.c_contiguous or not owner.flags.writeable:
            return None
        data = torch.from_numpy(owner.reshape(-1).view(np.uint8))
    else:
        length = (-outer.negative_stop - outer.start) // owner.element_size()
        data = owner.detach().as_strided((length,), (1,)).view(torch.uint8)
    reaches = [(length - 1) * stride for length, stride in zip(like.shape, view["strides"], strict=True)]
    below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    if not -below <= view["offset"] <= len(data) - above - like.itemsize:  # as at another world size
        return None
    if isinstance(like, np.ndarray):
        return np.ndarray(like.shape, like.dtype, data.numpy(), view["offset"], view["strides"])
    offset = (int(data.storage_offset()) + view["offset"]) // like.itemsize
    strides = [stride // like.itemsize for stride in view["strides"]]
    return torch.empty(0, dtype=like.dtype, device=like.device).set_(
        data.untyped_storage(), offset, like.shape, strides
    )

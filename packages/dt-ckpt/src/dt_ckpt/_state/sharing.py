"""Which places hold the same object or the same memory, and which of them must part on resume.

``{"model": m, "ema": {name: p.detach()}}`` starts with two places on one memory. Once the run has updated the EMA out
of place, they have parted, and restoring both in place would give the model the EMA's weights. So each save records
what is shared, and a resume parts the fresh places that were not saved together.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._common.torch_internals import local_shard
from .._files.trees import Where, is_sharded


class Position(NamedTuple):
    """Where a place is within a group that shares. Two places with equal positions hold the same thing."""

    group: Where  # its first place
    offset: int = 0  # in bytes, from the group's lowest address
    view: str = ""  # an array's type, shape and strides


class _Span(NamedTuple):
    start: int
    stop: int
    where: Where


def _span(where: Where, array: Tensor | np.ndarray) -> _Span | None:
    """The addresses that an array's elements lie between, if it has plain memory."""
    if isinstance(array, np.ndarray):
        start, item_bytes, strides = array.__array_interface__["data"][0], array.itemsize, array.strides
        if array.flags.c_contiguous:
            return _Span(start, start + array.nbytes, where) if array.size else None
    else:
        if not _has_strides(array) or array.is_meta or not array.numel():
            return None
        start, item_bytes = array.data_ptr(), array.element_size()
        if array.is_contiguous():
            return _Span(start, start + array.nbytes, where)
        strides = tuple(stride * item_bytes for stride in array.stride())
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
    below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return _Span(start + below, start + above + item_bytes, where)


def _view(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape} {value.strides}"
    if isinstance(value, Tensor) and _has_strides(value):
        return f"{value.dtype} {tuple(value.shape)} {value.stride()}"
    return ""


def _has_strides(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def positions(objects: Mapping[Where, object]) -> dict[Where, Position]:
    """The position of each place that shares with another. Arrays share if their spans overlap, also in a chain."""
    spans_by_device: dict[Hashable, list[_Span]] = {}
    places_by_id: dict[int, list[Where]] = {}
    for where, value in objects.items():
        span = None
        device: Hashable = "cpu"
        if isinstance(value, np.ndarray):
            span = _span(where, value)
        elif isinstance(value, Tensor):
            local = local_shard(value) if is_sharded(value) else value
            span = _span(where, local)
            device = "cpu" if local.is_cpu else local.device
        if span is None:
            places_by_id.setdefault(id(value), []).append(where)
        else:
            spans_by_device.setdefault(device, []).append(span)
    groups = [dict.fromkeys(places, 0) for places in places_by_id.values() if len(places) > 1]
    for spans in spans_by_device.values():
        groups += _overlapping(spans)
    if not groups:
        return {}
    order = {where: number for number, where in enumerate(objects)}
    found = {}
    for offsets in groups:
        places = sorted(offsets, key=order.__getitem__)
        for where in places:
            found[where] = Position(places[0], offsets[where], _view(objects[where]))
    return found


def _overlapping(spans: list[_Span]) -> list[dict[Where, int]]:
    """Each chain of two or more spans, as their offsets from its start."""
    chains = []
    chain: dict[Where, int] = {}
    chain_start = chain_stop = 0
    for span in sorted(spans, key=operator.attrgetter("start")):
        if span.start >= chain_stop:
            chain = {}
            chain_start = span.start
        chain[span.where] = span.start - chain_start
        chain_stop = max(chain_stop, span.stop)
        if len(chain) == 2:
            chains.append(chain)
    return chains


def same_arrangement(a: Where, b: Where, fresh: Mapping[Where, Position], saved: Mapping[Where, Position]) -> bool:
    """Whether two places that share now were saved sharing in the very same way."""
    if a not in saved or b not in saved or saved[a].group != saved[b].group:
        return False
    same_views = saved[a].view == fresh[a].view and saved[b].view == fresh[b].view
    return same_views and saved[a].offset - saved[b].offset == fresh[a].offset - fresh[b].offset


class Claim(NamedTuple):
    """Why a place should keep an object that it shares with others. An earlier reason outweighs all later ones."""

    is_in_a_module: bool
    never_let_go: bool
    is_in_a_state_dict: bool
    is_trained: bool
    is_entry: bool


@dataclasses.dataclass
class Parting:
    """How to part the places that share now and were saved apart.

    Attributes:
        own_memory: Places whose tensor stays the object it is, and gets memory of its own.
        own_object: Places that need another object.
        left: For each place of either sort, the place that it leaves.
    """

    own_memory: list[Where] = dataclasses.field(default_factory=list)
    own_object: set[Where] = dataclasses.field(default_factory=set)
    left: dict[Where, Where] = dataclasses.field(default_factory=dict)


def plan_parting(
    objects: Mapping[Where, object],
    fresh: Mapping[Where, Position],
    claim: Callable[[Where], Claim],
    belong_together: Callable[[Where, Where], bool],
) -> Parting:
    """In each group, the place with the highest ``claim`` keeps what it has, and those that belong with it do too."""
    groups: dict[Where, list[Where]] = {}
    for where, position in fresh.items():
        groups.setdefault(position.group, []).append(where)
    parting = Parting()
    for places in groups.values():
        keeper, *others = sorted(places, key=claim, reverse=True)  # of equals, the first stays first
        keeper_by_id = {id(objects[keeper]): keeper}
        for where in others:
            value = objects[where]
            rival = keeper_by_id.get(id(value), keeper)
            if not belong_together(rival, where):
                parting.left[where] = rival
                if id(value) in keeper_by_id or not isinstance(value, Tensor) or is_sharded(value):
                    parting.own_object.add(where)
                    continue
                parting.own_memory.append(where)
            keeper_by_id.setdefault(id(value), where)
    return parting

"""Decides which unread tensors of a checkpoint go straight into the live objects. The others are read at once.

A module's weights go through a copy if it has loading hooks, changes its dtype, or is in ``per_rank`` or inside an
object of the user's. They also do if the file holds sparse or quantized tensors or a class of the user's, on a rank
that cannot see the file, in a ``read_only`` job on a sharded checkpoint, and with torch before 2.8.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._torch_files.torch_internals import has_custom_loading, has_load_hooks
from ..._torch_files.trees import KeyPath, children, is_sharded
from ..._torch_files.unread import Unread, UnreadTensor, is_dense
from .built import Program
from .handlers import optimizers
from .handlers.modules import needs_a_match
from .saved import STATE, STATEFUL, SavedState


class _Place(NamedTuple):
    """Where a stored tensor is to go."""

    holder: KeyPath  # of a module or an optimizer
    live: Tensor | None  # what that has there now
    device: torch.device | None = None  # for a moment that needs new memory, where that has to be
    is_needed: bool = True  # not if it is in another rank's share


def plan_reads(unread: Unread, saved: SavedState, program: Program) -> dict[KeyPath, Callable[[], None]]:
    """Put the live tensors into ``saved``. Returns the action that fills each holder's, to run just before its load.

    A module or an optimizer that is then given its own tensors has nothing left to copy.
    """
    places = dict(_places(saved, program)) if unread.tensors else {}
    straight: dict[KeyPath, list[tuple[UnreadTensor, Tensor]]] = {}
    at_once = []
    for tensor in unread.tensors:
        paths = [(STATE, *path) for path in tensor.paths]
        is_as_stored = [saved.value_at(path) is tensor.placeholder for path in paths]  # or this rank has its own
        place = places.get(paths[0])
        if place is None or not all(is_as_stored) or not all(_is_the_same(places.get(path), place) for path in paths):
            if any(is_as_stored):
                at_once.append(tensor)
        elif place.live is not None and _can_take(place.live, tensor.placeholder):
            straight.setdefault(place.holder, []).append((tensor, place.live))
            for path in paths:
                saved.value_at(path[:-1])[path[-1]] = place.live
        elif not place.is_needed:
            del saved.value_at(paths[0][:-1])[paths[0][-1]]
        else:
            allocate = functools.partial(torch.empty_like, tensor.placeholder, device=place.device)
            at_once.append(tensor if place.device is None else tensor._replace(allocate=allocate))
    unread._replace(tensors=at_once).read_all(saved.state)
    return {holder: functools.partial(_read, unread, targets) for holder, targets in straight.items()}


def _is_the_same(other: _Place | None, place: _Place) -> bool:
    """Tied weights have several paths."""
    is_tied = other is not None and place.live is not None and other.live is place.live and other.holder == place.holder
    return other is place or is_tied


def _read(unread: Unread, targets: list[tuple[UnreadTensor, Tensor]]) -> None:
    with torch.no_grad():
        unread.read(targets)


def _places(saved: SavedState, program: Program) -> Iterator[tuple[KeyPath, _Place]]:
    """For the objects that are restored in place: optimizers, and modules whose loading runs no code of the user's."""
    records = saved.layout.records
    origins = {path: program.at(record["origin"]) for path, record in records.items() if "origin" in record}
    aliases = {path: record["alias_of"] for path, record in records.items() if "alias_of" in record}
    for_two_objects = {first for path, first in aliases.items() if origins.get(path) not in (None, origins.get(first))}
    views = saved.layout.views
    shared = {*aliases.values(), *views, *(view["owner"] for view in views.values()), *origins}
    for path, built in origins.items():
        if built is None or records[path].get("kind") != STATEFUL or path in for_two_objects:
            continue
        if isinstance(built.value, nn.Module) and _is_plainly_loaded(built.value):
            for key, tensor in built.handler.children(built.value).items():
                is_its_own = (*path, key) not in records and not needs_a_match(tensor, built.children.get(key))
                if is_its_own and isinstance(tensor, Tensor):
                    yield (*path, key), _Place(path, tensor)
        elif isinstance(built.value, Optimizer) and optimizers.has_usual_form(saved.value_at(path)):
            for where, place in _places_of_moments(built.value, path, saved):
                if where not in shared:
                    yield where, place


def _places_of_moments(optimizer: Any, path: KeyPath, saved: SavedState) -> Iterator[tuple[KeyPath, _Place]]:
    stored = saved.value_at(path)
    parameters = optimizers.parameters_by_key(optimizer, stored)
    inner = optimizers.holder_of_moments(optimizer)
    own, live = set(optimizers.parameters_of(inner)), optimizers.live_moments(inner, parameters)
    for index, parameter in parameters.items():
        for key, _ in children(stored["state"].get(index)) or ():
            where = (*path, "state", index, key)
            was_on_a_device = "device" in saved.layout.records.get(where, ())
            device = parameter.device if was_on_a_device and not is_sharded(parameter) else None
            yield where, _Place(path, live.get((index, key)), device, is_needed=parameter in own)


def _is_plainly_loaded(module: nn.Module) -> bool:
    if getattr(module.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        return False
    return not any(has_load_hooks(part) or has_custom_loading(part) for part in module.modules())


def _can_take(live: Tensor, placeholder: Tensor) -> bool:
    if is_sharded(live) and is_sharded(placeholder):
        is_same_kind = live.placements == placeholder.placements and live.device_mesh == placeholder.device_mesh
    else:
        is_plain = type(live) in (Tensor, nn.Parameter) and live.layout == torch.strided and not live.is_inference()
        is_same_kind = is_plain and not is_sharded(placeholder) and is_dense(live)
    return is_same_kind and not live.is_meta and (live.shape, live.dtype) == (placeholder.shape, placeholder.dtype)

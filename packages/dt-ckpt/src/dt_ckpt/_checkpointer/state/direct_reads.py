"""Decides which unread tensors of a checkpoint go straight into the live modules. The others are read at once."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..._torch_files.torch_internals import has_custom_loading, has_load_hooks
from ..._torch_files.trees import KeyPath, is_sharded
from ..._torch_files.unread import Unread, UnreadTensor, is_dense
from .built import Program
from .handlers.modules import needs_a_match
from .saved import STATE, STATEFUL, SavedState


def plan_reads(unread: Unread, saved: SavedState, program: Program) -> dict[KeyPath, Callable[[], None]]:
    """Put the live tensors into ``saved``. Returns the action that fills each module's, to run just before its load.

    A module that is then given its own tensors has nothing left to copy.
    """
    live = _takers(saved, program) if unread.tensors else {}
    straight: dict[KeyPath, list[tuple[UnreadTensor, Tensor]]] = {}
    at_once = []
    for tensor in unread.tensors:
        paths = [(STATE, *path) for path in tensor.paths]
        module, taker = paths[0][:-1], live.get(paths[0])
        is_as_stored = [saved.value_at(path) is tensor.placeholder for path in paths]  # or this rank has its own
        is_only_that_modules = all(path[:-1] == module and live.get(path) is taker for path in paths)
        if taker is not None and all(is_as_stored) and is_only_that_modules and _can_take(taker, tensor.placeholder):
            straight.setdefault(module, []).append((tensor, taker))
            saved.value_at(module).update({path[-1]: taker for path in paths})
        elif any(is_as_stored):
            at_once.append(tensor)
    unread._replace(tensors=at_once).read_all(saved.state)
    return {module: functools.partial(_read, unread, targets) for module, targets in straight.items()}


def _read(unread: Unread, targets: list[tuple[UnreadTensor, Tensor]]) -> None:
    with torch.no_grad():
        unread.read(targets)


def _takers(saved: SavedState, program: Program) -> dict[KeyPath, Tensor]:
    """The tensors of the modules that are restored in place, and whose loading runs no code of the user's."""
    records = saved.layout.records
    origins = {path: program.at(record["origin"]) for path, record in records.items() if "origin" in record}
    aliases = {path: record["alias_of"] for path, record in records.items() if "alias_of" in record}
    for_two_objects = {first for path, first in aliases.items() if origins.get(path) not in (None, origins.get(first))}
    takers = {}
    for path, built in origins.items():
        is_a_module = built and records[path].get("kind") == STATEFUL and isinstance(built.value, nn.Module)
        if built and is_a_module and path not in for_two_objects and _is_plainly_loaded(built.value):
            for key, tensor in built.handler.children(built.value).items():
                is_its_own = (*path, key) not in records and not needs_a_match(tensor, built.children.get(key))
                if is_its_own and isinstance(tensor, Tensor):
                    takers[(*path, key)] = tensor
    return takers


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

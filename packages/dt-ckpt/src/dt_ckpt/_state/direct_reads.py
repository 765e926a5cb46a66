"""Decides which unread tensors of a checkpoint go straight into the live modules. The others are read at once."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._common.torch_internals import has_custom_loading, has_load_hooks
from .._files.trees import KeyPath, is_sharded
from .._files.unread import Unread, UnreadTensor, is_dense
from .built import Built
from .handlers.layers import layers_of, tensors_of
from .saved import STATE, STATEFUL, SavedState


def plan_reads(unread: Unread, saved: SavedState, built: Built) -> dict[KeyPath, Callable[[], None]]:
    """Put the live tensors into ``saved``. Returns the action that fills each module's, to run just before its load.

    A module that is then given its own tensors has nothing left to copy.
    """
    live = _takers(saved, built) if unread.tensors else {}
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


def _takers(saved: SavedState, built: Built) -> dict[KeyPath, Tensor]:
    """The tensors of the modules that are restored in place, and whose loading runs no code of the user's."""
    records = saved.layout.records
    aliased = {record["alias_of"] for record in records.values() if "alias_of" in record}
    takers = {}
    for path, record in records.items():
        module = built.at(record.get("origin")) if record.get("kind") == STATEFUL else None
        if isinstance(module, nn.Module) and path not in aliased and _is_plainly_loaded(module):
            takers.update({(*path, key): tensor for key, tensor in tensors_of(layers_of(module)).items()})
    return {path: tensor for path, tensor in takers.items() if path not in records}  # the run has replaced those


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

"""Decides which unread tensors of a checkpoint go straight into the live modules. The others are read at once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._common.torch_internals import has_custom_loading, has_load_hooks
from .._files.trees import Where, is_sharded, value_at
from .._files.unread import Unread, UnreadTensor, is_dense
from . import sharing
from .layout import OBJECT, STATE, Layout, is_entry
from .walk import Walk


def plan_reads(unread: Unread, stored: dict[str, Any], fresh: Walk, saved: Layout) -> dict[Where, Callable[[], None]]:
    """Put the live tensors into ``stored``. Returns the action that fills each module's, to run just before its load.

    A module that is then given its own tensors has nothing left to copy.
    """
    if not unread.tensors:
        return {}
    modules = {where for where, value in fresh.stateful().items() if _is_plainly_loaded(value, where, saved)}
    sharers = _sharers(fresh)
    straight: dict[Where, list[tuple[UnreadTensor, Tensor]]] = {}
    at_once = []
    for tensor in unread.tensors:
        places = [(STATE, *where) for where in tensor.places]
        module, live = places[0][:-1], fresh.objects.get(places[0])
        is_only_that_modules = sharers.get(places[0], {places[0]}) == set(places) and all(
            where[:-1] == module and fresh.objects.get(where) is live for where in places
        )
        if (
            module in modules
            and is_only_that_modules
            and isinstance(live, Tensor)
            and _can_take(live, tensor.placeholder)
        ):
            target = live.detach()
            straight.setdefault(module, []).append((tensor, target))
            value_at(stored, module).update({where[-1]: target for where in places})
        else:
            at_once.append((tensor, tensor.placeholder.detach()))
    unread.read(at_once)
    return {module: functools.partial(unread.read, targets) for module, targets in straight.items()}


def _sharers(fresh: Walk) -> dict[Where, set[Where]]:
    """For each place that shares memory, all the places that do."""
    positions = sharing.positions(fresh.objects)
    groups: dict[Where, set[Where]] = {}
    for where, position in positions.items():
        groups.setdefault(position.group, set()).add(where)
    return {where: groups[position.group] for where, position in positions.items()}


def _is_plainly_loaded(value: object, where: Where, saved: Layout) -> bool:
    """Whether it is a module that the restore will load, and no hook or method of the user's takes part in that."""
    if not isinstance(value, nn.Module) or not (is_entry(where) or saved.kinds.get(where) == OBJECT):
        return False
    if getattr(value.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        return False
    return not any(has_load_hooks(part) or has_custom_loading(part) for part in value.modules())


def _can_take(live: Tensor, placeholder: Tensor) -> bool:
    if is_sharded(live) and is_sharded(placeholder):
        is_same_kind = live.placements == placeholder.placements and live.device_mesh == placeholder.device_mesh
    else:
        is_plain = type(live) in (Tensor, nn.Parameter) and live.layout == torch.strided and not live.is_inference()
        is_same_kind = is_plain and not is_sharded(placeholder) and is_dense(live)
    return is_same_kind and not live.is_meta and (live.shape, live.dtype) == (placeholder.shape, placeholder.dtype)

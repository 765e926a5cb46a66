"""The second pass of a resume: check each match, and list the writes that are the third."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._torch_files.trees import SCALARS, KeyPath, is_sharded, leaves
from ..torch_internals import reshard_owners_of
from . import gradients, memory
from .built import Program
from .handlers import modules, optimizers
from .nodes import Match, Resume, Turn, Write
from .saved import STATEFUL, is_within, name_of
from .settings import FollowedSettings


def check(matches: list[Match], resume: Resume, program: Program, settings: FollowedSettings) -> list[Write]:
    """Raises ``ValueError`` if anything does not fit. It changes nothing."""
    stateful = {match.path: match.target for match in reversed(matches) if match.handler.kind == STATEFUL}
    replayed, last_writes = settings.check(matches, resume)
    writes: list[Write] = []
    for match in matches:
        if "changes_only" in match.record and match.baseline is not None:
            writes += match.handler.check_changes(match, match.baseline)
        elif id(match.target) not in replayed:
            writes += match.handler.check(match)

    weights: dict[KeyPath, Any] = {}
    arrays: dict[KeyPath, Any] = {}
    in_state_dicts: dict[KeyPath, Any] = {}  # the live ones, which their objects may load into
    for match in reversed(matches):  # of two objects that take one path's content, the first counts
        if isinstance(match.target, nn.Module):
            weights |= {(*match.path, key): tensor for key, tensor in modules.weights_after(match).items()}
        elif isinstance(match.target, memory.Array) and "changes_only" not in match.record:
            arrays[match.path] = match.target
            if match.is_in_state_dict and isinstance(match.target, Tensor) and match.target.is_floating_point():
                in_state_dicts[match.path] = match.present
    arrays = weights | dict(reversed(arrays.items()))
    tensors = {path: array for path, array in arrays.items() if gradients.is_leaf_tensor(array)}
    for match in matches:
        if isinstance(match.target, Optimizer):
            optimizers.check_parameters(match, tensors, weights)

    if sharded := [tensor for path, tensor in tensors.items() if path not in weights and is_sharded(tensor)]:
        writes.append(Write(functools.partial(reshard_owners_of, sharded), Turn.FIRST))
    built = {path: array for path, array in arrays.items() if program.find(array)}
    in_state_dicts = {path: array for path, array in in_state_dicts.items() if isinstance(array, Tensor)}
    writes += _separate(built | in_state_dicts, stateful, resume)
    writes += last_writes
    writes += _join(arrays, resume)
    if not resume.is_evaluator:
        writes.append(Write(functools.partial(gradients.restore, tensors, program, resume.saved)))
    return sorted(writes, key=lambda write: write.turn)


def _separate(live: Mapping[KeyPath, Any], stateful: Mapping[KeyPath, Any], resume: Resume) -> Iterator[Write]:
    """Tensors that were saved apart get memory of their own before anything is written to them."""
    for path, owner in memory.to_separate(live, resume.saved.layout.views).items():
        tensor = live[path]
        if tensor is live[owner] or not isinstance(tensor, Tensor):
            raise _tied(path, owner)
        yield Write(functools.partial(memory.separate, tensor), Turn.FIRST)
        holder = max((outer for outer in stateful if is_within(path, outer)), key=len, default=None)
        if holder is not None and not isinstance(stateful[holder], nn.Module | Optimizer):
            check_it = functools.partial(_check_separated, stateful[holder], holder, path, owner, live[owner])
            yield Write(check_it, Turn.FIRST)


def _check_separated(holder: Any, holder_path: KeyPath, path: KeyPath, owner: KeyPath, array: memory.Array) -> None:
    """An object's state dict may give a view of its tensor, so that separating that has had no effect."""
    state: dict[KeyPath, Any] = dict(leaves(holder.state_dict(), holder_path, skip=SCALARS))
    if memory.find_views({owner: array, path: state[path]}):
        raise _tied(path, owner)


def _tied(path: KeyPath, owner: KeyPath) -> ValueError:
    return ValueError(
        f"{name_of(owner)} and {name_of(path)} are tied here but were saved apart, so one would overwrite the other. "
        "Give each its own tensor before resume(), as with .clone()."
    )


def _join(arrays: Mapping[KeyPath, Any], resume: Resume) -> Iterator[Write]:
    """Tensors that the run had put on another's memory return there once all is written."""
    for path, view in resume.saved.layout.views.items():
        if view["is_new"] and isinstance(arrays.get(path), Tensor) and view["owner"] in arrays:
            yield Write(functools.partial(memory.join, arrays[path], arrays[view["owner"]], view))

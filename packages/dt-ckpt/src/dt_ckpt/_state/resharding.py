"""Reads a sharded checkpoint into the layout that the live objects have, which may not be the one it was saved in."""

from __future__ import annotations

from pathlib import Path
from typing import cast

import torch

from .._files import sharded
from .._files.format import PRIVATE
from .._files.trees import SCALARS, KeyPath, is_sharded, leaves
from .._files.unread import Unread
from .handlers.optimizers import parameters_of
from .saved import STATE, name_of
from .tracked import TrackedState


def read_as_sharded_now(folder: Path, tracked: TrackedState) -> tuple[object, Unread]:
    """This rank's part of the entries that the program has. The tensors of other entries are not read."""
    walk = tracked.walk_before_restore()
    live = dict(leaves(walk.saved.state, (STATE,), skip=SCALARS)) | walk.arrays
    any_sharded_here = any(map(is_sharded, live.values()))
    # A fresh optimizer has no state yet. Its moments are sharded like their parameters.
    parameters: dict[KeyPath, torch.Tensor] = {}
    for path, value in walk.stateful.items():
        if isinstance(value, torch.optim.Optimizer):
            for index, parameter in enumerate(parameters_of(value)):
                parameters[(*path, "state", index)] = parameter

    def template_for(stored: sharded.StoredTensor) -> torch.Tensor | None:
        path = _key_path(stored.where)
        if path[1] not in walk.saved.state:
            return None
        enclosing = (parameters[path[:end]] for end in range(4, len(path)) if path[:end] in parameters)
        template = live[path] if path in live else next(enclosing, None)
        if is_sharded(template) and template.shape == stored.shape:
            return template
        if template is None and any_sharded_here and stored.in_several_shards:
            raise ValueError(
                f"Cannot tell how to shard {name_of(path)} from {folder}: nothing is at that key here. "
                "Pass the optimizer itself, or an object that already has all its tensors."
            )
        return sharded.whole(stored)

    return sharded.read(folder, template_for)


def _key_path(keys: KeyPath) -> KeyPath:
    """The key path for the keys that lead to a tensor in the file. Gradients and attributes are in tables by path."""
    if keys[0] != PRIVATE:
        return (STATE, *keys)
    _, _, path, *rest = keys
    return (*cast(KeyPath, path), *rest)

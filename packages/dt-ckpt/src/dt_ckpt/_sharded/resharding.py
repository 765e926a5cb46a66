"""Reads a sharded checkpoint into the layout that the live objects have, which may not be the one it was saved in."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import cast

import torch
from torch.optim import Optimizer

from .._checkpointer.state.handlers.optimizers import parameters_of
from .._checkpointer.state.nodes import Node
from .._checkpointer.state.saved import STATE, name_of
from .._checkpointer.state.tracked import TrackedState
from .._torch_files.run_format.format import PRIVATE
from .._torch_files.trees import KeyPath, is_sharded
from .._torch_files.unread import Unread
from . import reader as sharded


def read_as_sharded_now(folder: Path, tracked: TrackedState) -> tuple[object, Unread]:
    """This rank's part of the entries that the program has. The tensors of other entries are not read."""
    with tracked.live_nodes() as nodes:
        any_sharded_here = any(is_sharded(node.value) for node in nodes)
        parameters = {node: parameters_of(node.value) for node in nodes if isinstance(node.value, Optimizer)}

        def template_for(stored: sharded.StoredTensor) -> torch.Tensor | None:
            path = _key_path(stored.where)
            if path[1] not in tracked.sections[STATE]:
                return None
            template = _live_at(nodes[0], path, parameters)
            if is_sharded(template) and template.shape == stored.shape:
                return template
            if template is None and any_sharded_here and stored.in_several_shards:
                raise ValueError(
                    f"Cannot tell how to shard {name_of(path)} from {folder}: nothing is at that key here. "
                    "Pass the optimizer itself, or an object that already has all its tensors."
                )
            return sharded.whole(stored)

        return sharded.read(folder, template_for)


def _live_at(root: Node, path: KeyPath, parameters: Mapping[Node, list[torch.Tensor]]) -> object:
    """A fresh optimizer has no state yet. Its moments are sharded like their parameters."""
    node, parameter = root, None
    for depth, key in enumerate(path):
        if node in parameters and key == "state":
            index = path[depth + 1]
            parameter = parameters[node][index] if isinstance(index, int) and index < len(parameters[node]) else None
        if not isinstance(child := node.children.get(key), Node):
            return parameter
        node = child.first or child
    return node.value


def _key_path(keys: KeyPath) -> KeyPath:
    """The key path for the keys that lead to a tensor in the file. Gradients and attributes are in tables by path."""
    if keys[0] != PRIVATE:
        return (STATE, *keys)
    _, _, path, *rest = keys
    return (*cast(KeyPath, path), *rest)

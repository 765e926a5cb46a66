"""What the program had built when the run began."""

from __future__ import annotations

from typing import Any

import torch

from ..._torch_files.trees import KeyPath, is_sharded
from . import memory
from .nodes import Built, Node, Role
from .saved import ABSENT, STATEFUL


class Program:
    """The built values, from a walk that has asked for no state dict. To ask can start a loader's workers.

    Attributes:
        root: Holds the sections.
        values: All of them, each after its holder.
        stateful: Those that have a state dict.
        is_sharded: Whether a DTensor is among them.
    """

    def __init__(self, nodes: list[Node]) -> None:
        built: dict[Node | None, Built] = {}
        self._by_id: dict[int, Built] = {}
        self.values: list[Built] = []
        for node in nodes:
            holder = built.get(node.holder)
            if node.first is None:
                built[node] = self._add(node, holder)
            else:
                built[node] = built[node.first]
                built[node].is_data |= node.role is Role.DATA and node.first.role is Role.ATTRIBUTE
            if holder is not None:
                holder.children[node.key] = built[node]
        self.root = self.values[0]
        self.stateful = [each for each in self.values if each.handler.kind == STATEFUL]
        arrays = [each for each in self.values if issubclass(each.cls, memory.Array)]
        self._tensors = [each for each in arrays if issubclass(each.cls, torch.Tensor)]
        self.is_sharded = any(is_sharded(each.value) for each in arrays)
        for (number,), view in memory.find_views({(number,): each.value for number, each in enumerate(arrays)}).items():
            arrays[number].memory_owner = arrays[view["owner"][0]]  # type: ignore[call-overload]

    def _add(self, node: Node, holder: Built | None) -> Built:
        handler, value = node.handler, node.value
        reference, description = handler.reference(value), handler.describe(value)
        built = Built(holder, node.key, reference, type(value), handler, description, dict(node.children))
        handler.remember(node, built)
        self.values.append(built)
        self._by_id.setdefault(id(value), built)
        return built

    def devices(self) -> list[torch.device]:
        """The accelerators that the built tensors are on now, in the order of the first tensor on each."""
        tensors = (each.value for each in self._tensors)
        return list({each.device: None for each in tensors if each is not ABSENT and not (each.is_cpu or each.is_meta)})

    def replica_size(self) -> int:
        """The most ranks that one built tensor is sharded over."""
        tensors = (each.value for each in self._tensors) if self.is_sharded else ()
        return max((each.device_mesh.size() for each in tensors if is_sharded(each)), default=1)

    def find(self, value: object) -> Built | None:
        """The built value for a live object. None if the run has made it."""
        built = self._by_id.get(id(value))
        return built if built is not None and built.value is value else None  # a freed object may have had this id

    def at(self, path: KeyPath) -> Built | None:
        """What was built at the end of any path, be it the first to that object or not."""
        built: object = self.root
        for key in path:
            built = built.children.get(key) if isinstance(built, Built) else None
        return built if isinstance(built, Built) else None

    def value_at(self, path: KeyPath) -> Any:
        """The object that was built at a path, or ABSENT."""
        built = self.at(path)
        return ABSENT if built is None else built.value

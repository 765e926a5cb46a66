"""Compares each node with its baseline, and stores the difference. This serves all kinds of values alike."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor, nn

from ..._torch_files.trees import KeyPath
from .built import Program
from .constants import is_same
from .handlers.functions import FUNCTIONS
from .handlers.modules import needs_a_record
from .handlers.opaque import is_left_alone
from .handlers.resources import RESOURCES
from .nodes import Built, Node, Role
from .saved import ABSENT, ATTRIBUTES, DICT, ENUM, OPAQUE, RESOURCE, STATEFUL, TENSOR, Record, SavedState
from .walk import refuse_if_too_deep


class Collection:
    """What one save stores.

    Attributes:
        saved: The result. It shares memory, and containers of constants, with the live objects.
        whole: The nodes that are stored whole, by path, and all weights.
    """

    def __init__(self, nodes: list[Node], program: Program, keep_settings: list[str]) -> None:
        self.saved = SavedState()
        self.whole: dict[KeyPath, Node] = {}
        self._stored: dict[Node, object] = {}
        self._changed_keys: dict[Node, set[Hashable]] = {}
        self._removed_keys: dict[Node, list[Hashable]] = {}
        self._has_new_content: set[Node] = set()
        self._reordered: set[Node] = set()
        mapped = {built.mapping for built in program.values}
        nodes[0].baseline = program.root
        for node in nodes[1:]:
            _find_baseline(node, program)
            if (
                node.handler.kind == OPAQUE
                and not node.handler.is_stored_whole(node)
                and is_left_alone(node.path, keep_settings)
            ):
                node.handler = RESOURCES
            elif _is_data_that_the_run_has_opened(node) and node.mapping not in mapped:
                node.handler = FUNCTIONS
        for node in nodes:
            node.is_changed = node.first is None and self._has_changed_itself(node)
        _mark_holders_as_changed(nodes)
        for section, node in nodes[0].children.items():
            path = (section,)
            self.saved.entries(section).update(self._store_children(node, path, path, is_whole=True))

    # 1. Comparing

    def _has_changed_itself(self, node: Node) -> bool:
        handler, baseline = node.handler, node.baseline
        if handler.kind == RESOURCE:
            return False
        if baseline is None or (node.role is Role.WEIGHT and not baseline.is_data):
            return True
        if baseline.handler is not handler or baseline.has_changed or handler.has_changed(node, baseline):
            self._has_new_content.add(node)
        self._compare_children(node, baseline)
        is_new = node.has_identity and node.origin is None
        has_other_keys = node in self._removed_keys or node in self._reordered
        has_other_values = node in self._has_new_content or node in self._changed_keys
        return is_new or has_other_keys or has_other_values or handler.is_stored_whole(node)

    def _compare_children(self, node: Node, baseline: Built) -> None:
        before = baseline.children
        if not (node.children or before or baseline.changed_keys):
            return
        changed = node.children.keys() & baseline.changed_keys
        for key, child in node.children.items():
            if type(child) is Node:
                is_as_built = child.is_in_place or (node.handler.is_keyed and child.handler.kind == RESOURCE)
            else:
                is_as_built = is_same(child, before.get(key, ABSENT))
            if not is_as_built:
                changed.add(key)
        removed = [key for key in before if key not in node.children and not _is_resource(before[key])]
        removed += sorted(baseline.changed_keys - node.children.keys() - before.keys(), key=repr)
        if node.handler.kind == DICT and _is_reordered(node.children, before):
            self._reordered.add(node)
        if changed:
            self._changed_keys[node] = changed
        if removed:
            self._removed_keys[node] = removed

    def _can_store_only_changes(self, node: Node) -> bool:
        if node.baseline is None or node in self._has_new_content or node.handler.kind == ENUM:
            return False
        has_same_items = node not in self._changed_keys and node not in self._removed_keys
        return (node.handler.is_keyed or has_same_items) and not node.handler.is_stored_whole(node)

    # 2. Storing

    def _store(self, node: Node, path: KeyPath, place: KeyPath) -> Any:
        """The stored form of a node. Its record is added to the layout. ``place`` is as in ``Match``."""
        if node in self._stored:
            return self._stored[node]
        self._stored[node] = None  # for an alias within it
        refuse_if_too_deep(node)
        layout, record = self.saved.layout, Record()
        anchor = place if node.origin is None or node.is_in_place else node.origin.path
        if node.role is Role.WEIGHT:
            record["kind"] = TENSOR
        if node.origin is not None:
            record["origin"] = anchor
            layout.built[anchor] = node.origin.description
        if node in self._removed_keys and (node.handler.is_keyed or node.handler.kind == STATEFUL):
            record["removed"] = self._removed_keys[node]
        if node.first is not None and node.first.is_changed:
            record["alias_of"] = node.first.path
            stored = self._alias_value(node.first, path)
        elif node.first is not None or self._can_store_only_changes(node):
            record["kind"], record["changes_only"] = node.handler.kind, True
            stored = self._store_children(node, path, anchor, is_whole=False) or None
            if node in self._reordered:
                record["order"] = list(node.children)
        else:
            stored = node.handler.store(node, self._store_children(node, path, anchor, is_whole=True), record)
            self.whole[path] = node
        if record:
            layout.records[path] = record
        self._stored[node] = stored
        return stored

    def _store_children(self, node: Node, path: KeyPath, anchor: KeyPath, *, is_whole: bool) -> dict[Any, Any]:
        changed, stored = self._changed_keys.get(node, ()), {}
        for key, child in node.children.items():
            if type(child) is not Node:
                if is_whole or key in changed:
                    stored[key] = child
            elif child.role is Role.WEIGHT and not needs_a_record(child):
                self.whole[(*path, key)] = child
            elif key == ATTRIBUTES:
                self._store_attributes(child, (*path, key), (*anchor, key))
            elif is_whole or key in changed or child.is_changed:
                inner = (*path, key)  # one tuple for both where possible, which pickle then stores once
                stored[key] = self._store(child, inner, inner if anchor is path else (*anchor, key))
        before = {} if node.baseline is None else node.baseline.children
        replaces_all = is_whole and node.handler.kind != STATEFUL
        replaced_keys = before.keys() if replaces_all else before.keys() & stored.keys()
        for key in replaced_keys:
            if isinstance(built := before[key], Built):
                self.saved.layout.built[(*anchor, key)] = built.description
        return stored

    def _store_attributes(self, node: Node, path: KeyPath, anchor: KeyPath) -> None:
        """They go into a table, so that a state dict or a list stays what other readers of the file expect."""
        if node.is_changed:
            stored = self._store_children(node, path, anchor, is_whole=node.baseline is None)
            self.saved.attributes.update({(*path, name): value for name, value in stored.items()})
        if node in self._removed_keys:
            self.saved.layout.records[path] = Record(removed=self._removed_keys[node])

    def _alias_value(self, first: Node, path: KeyPath) -> object:
        """Readers of the file find a tensor or a state dict under each of its names. ``torch.save`` stores it once."""
        if ATTRIBUTES in path:
            return None
        if isinstance(first.value, Tensor):
            return first.value
        return self._store(first, first.path, _anchor_of(first)) if first.handler.kind == STATEFUL else None


def _find_baseline(node: Node, program: Program) -> None:
    handler, value, holder = node.handler, node.value, node.holder and node.holder.baseline
    before = holder.children.get(node.key) if holder else None
    if isinstance(before, Built):
        node.replaces = before
        if before.value is value and node.role is not Role.STATE_DICT:
            node.origin = node.baseline = before
            return
    if node.role is not Role.STATE_DICT or handler.kind == STATEFUL:
        node.origin = node.baseline = program.find(value)
    if node.origin is not None or not isinstance(before, Built) or before.cls is not type(value):
        return
    if before.description == handler.describe(value):
        node.baseline = before
        # Nothing refers to the old one any more, so each of the loop's names for it now means this one.
        if before.value is ABSENT and (handler.kind == STATEFUL or isinstance(value, nn.Parameter)):
            node.origin = before
    elif node.role is Role.WEIGHT and isinstance(value, nn.Parameter) and node.holder and node.holder.origin:
        node.origin = node.baseline = before  # the optimizer will hold the parameter that the program builds


def _is_data_that_the_run_has_opened(node: Node) -> bool:
    """Like a function, it is for the program to make again."""
    if node.role is Role.WEIGHT or (mapping := node.mapping) is None or mapping.is_copy_on_write:
        return False
    return node.role is Role.DATA or not mapping.is_writable


def _is_resource(built: object) -> bool:
    return isinstance(built, Built) and built.handler.kind == RESOURCE


def _is_reordered(now: Mapping[Hashable, object], before: Mapping[Hashable, object]) -> bool:
    """Whether it takes more than deleting keys and adding others at the end to get a dict's present order."""
    remaining = [key for key in before if key in now]
    return list(now)[: len(remaining)] != remaining


def _mark_holders_as_changed(nodes: list[Node]) -> None:
    """Every way to a changed object is stored, so that a program which keeps only one of them finds it."""
    aliases = collections.defaultdict(list)
    for node in nodes:
        if node.first is not None:
            aliases[node.first].append(node)
    changed = [node for node in nodes if node.is_changed]
    for node in changed:  # it grows
        for other in (node.holder, *aliases.get(node, ())):
            if other is not None and not other.is_changed:
                other.is_changed = True
                changed.append(other)


def _anchor_of(node: Node) -> KeyPath:
    """The origin of a node's baseline, or where that would have stood."""
    if node.origin is not None and not node.is_in_place:
        return node.origin.path
    return () if node.holder is None else (*_anchor_of(node.holder), node.key)

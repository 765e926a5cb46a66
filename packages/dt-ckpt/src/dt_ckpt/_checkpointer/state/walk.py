"""Finds the nodes of the user's state."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping

from ..._torch_files.trees import dotted
from .constants import is_constant
from .handlers.listings import LISTINGS, Listing
from .handlers.table import Table
from .mapped import FileMappings
from .nodes import WHOLE, Node, Role
from .saved import FUNCTION

DEEPEST = 100  # levels of nesting that can be stored; pickle itself gives out at a few hundred

Sections = Mapping[str, Mapping[str, object]]  # the user's mappings, by STATE and PER_RANK


@contextlib.contextmanager
def walk(sections: Sections, state_of: Callable[[Node], object]) -> Iterator[list[Node]]:
    """All nodes, each after its holder. The first holds the sections.

    An object has children at the first path that leads to it, and is an alias at the others. So state may contain
    itself. What the user has listed comes first, then attributes by their distance, and last what functions hold.
    """
    table, mappings = Table(), FileMappings()
    nodes: list[Node] = []
    firsts: dict[int, Node] = {}
    root = Listing({section: Listing(entries) for section, entries in sections.items()})
    listed = [Node(None, None, root, LISTINGS, Role.LISTED, depth=0, mappings=mappings)]
    attributes: collections.deque[Node] = collections.deque()
    functions: collections.deque[Node] = collections.deque()
    while listed or attributes or functions:
        node = listed.pop() if listed else (attributes or functions).popleft()
        nodes.append(node)
        if node.has_identity and firsts.setdefault(id(node.value), node) is not node:
            node.first = firsts[id(node.value)]
            continue
        node.state = state_of(node)
        next_listed = []
        for role, values in node.handler.parts(node):
            if node.handler.kind == FUNCTION:
                values = {key: value for key, value in values.items() if id(value) not in firsts}
            if node.depth >= DEEPEST and role not in WHOLE:
                role = Role.DATA  # so that it is left alone unless it changes
            node.children.update(values)
            for key, value in values.items():
                if is_constant(value):
                    continue
                handler = table.for_value(value, is_listed=role is Role.LISTED, is_entry=node.depth == 1)
                child = node.children[key] = Node(node, key, value, handler, role, node.depth + 1, mappings)
                if handler.kind == FUNCTION:
                    functions.append(child)
                elif role in WHOLE:
                    refuse_if_too_deep(child)
                    next_listed.append(child)
                else:
                    attributes.append(child)
        listed += reversed(next_listed)
    try:
        yield nodes
    finally:
        for node in nodes:  # or they would keep the user's tensors alive until the garbage collector runs
            node.holder = node.first = None


def refuse_if_too_deep(node: Node) -> None:
    """Raise for a node that could not be stored."""
    if node.depth > DEEPEST:
        raise ValueError(
            f"Cannot save {dotted(node.path[1:6])}...: it is nested more than {DEEPEST} deep. Use a flat list instead."
        )

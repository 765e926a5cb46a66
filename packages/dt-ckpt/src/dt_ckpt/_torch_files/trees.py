"""Walks over nested state."""

from __future__ import annotations

import argparse
import collections
import copy
import functools
import itertools
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Set
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

KeyPath = tuple[Hashable, ...]  # the keys that lead to a value

NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
SEQUENCES = (list, tuple, collections.deque)
_NUMPY_NUMBERS = {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
SCALARS: frozenset[type] = frozenset({type(None), bool, int, float, str, *_NUMPY_NUMBERS})


def values_of(node: Any) -> Collection[object] | None:
    """A standard container's values, not copied, or None for anything else."""
    values: Collection[object] | None = None
    if type(node) in DICTS:
        values = node.values()
    elif type(node) in SEQUENCES:
        values = node
    elif type(node) in NAMESPACES:
        values = vars(node).values()
    return values


def children(node: Any) -> list[tuple[Hashable, object]] | None:
    """A standard container's keys and values, or None for anything else."""
    if type(node) in DICTS:
        return list(node.items())
    if type(node) in SEQUENCES:
        return list(enumerate(node))
    if type(node) in NAMESPACES:
        return list(vars(node).items())
    return None


def holds_only(node: object, kinds: Set[type] = SCALARS) -> bool:
    """Whether this is a standard container of such values, and of tuples of them. Walks skip those."""
    values = values_of(node)
    return values is not None and are_all(values, kinds)


def are_all(values: Collection[object], kinds: Set[type]) -> bool:
    """Whether the values are of these types, or are tuples of such values. It is far quicker than a loop over them."""
    others = set(map(type, values)) - kinds
    return not others or (others == {tuple} and all(are_all(items, kinds) for items in items_of_tuples(values)))


def items_of_tuples(values: Collection[Any]) -> Iterator[list[object]]:
    """What the tuples among these values hold, some thousands of items at a time."""
    items = itertools.chain.from_iterable(filter(tuple.__instancecheck__, values))
    while some := list(itertools.islice(items, 16384)):
        yield some


def with_children(node: Any, items: list[tuple[Hashable, object]]) -> Any:
    """A container like ``node`` with these values. A sequence has only them; a mapping keeps its other keys."""
    if type(node) is collections.deque:
        return collections.deque([value for _, value in items], node.maxlen)
    if type(node) in SEQUENCES:
        return type(node)([value for _, value in items])
    result = copy.copy(node)  # keeps a state dict's record of versions, a defaultdict's factory and the like
    mapping = vars(result) if type(node) in NAMESPACES else result
    for key, value in items:
        mapping[key] = value
    return result


def leaves(node: object, where: KeyPath = (), *, skip: Set[type] = frozenset()) -> Iterator[tuple[KeyPath, object]]:
    """Everything in the tree that is not a container with something in it, apart from the types in ``skip``."""
    if type(node) in skip or (skip and holds_only(node, skip)):
        return
    if items := children(node):
        for key, value in items:
            yield from leaves(value, (*where, key), skip=skip)
    else:
        yield where, node


def map_leaves(
    node: object, change: Callable[[KeyPath, object], object], where: KeyPath = (), *, skip: Set[type] = SCALARS
) -> Any:
    """A copy of the containers, with ``change(where, leaf)`` for each other value whose type is not in ``skip``."""
    if values_of(node) is None:
        return change(where, node)
    if holds_only(node, skip):
        return copy.copy(node)
    items = [
        (key, value if type(value) in skip else map_leaves(value, change, (*where, key), skip=skip))
        for key, value in children(node) or ()
    ]
    return with_children(node, items)


def value_at(tree: Any, where: KeyPath, default: object = None) -> Any:
    """What these keys lead to, or ``default``."""
    for key in where:
        container = vars(tree) if type(tree) in NAMESPACES else tree
        is_key = isinstance(container, dict) and key in container
        is_index = isinstance(container, SEQUENCES) and isinstance(key, int) and key < len(container)
        if not (is_key or is_index):
            return default
        tree = container[key]
    return tree


def dotted(where: KeyPath) -> str:
    """``model.head.weight``."""
    return ".".join(map(str, where))


def is_sharded(value: object) -> TypeGuard[DTensor]:
    """Whether this is a DTensor. Importing that class is slow, and nothing is one before someone has."""
    kind: type = type(value)
    return _is_dtensor_class(kind)


@functools.cache
def _is_dtensor_class(kind: type) -> bool:
    return any(base.__name__ == "DTensor" for base in kind.__mro__)

"""Digests of what a program has built. Comparing them with a checkpoint's tells what the user has edited.

Each dict, object or short list has a table from its keys to the digests of its values. In a checkpoint the paths and
the keys are digests too, so no text of the program's reaches the file.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Hashable, Iterator

from ..._torch_files.trees import KeyPath
from .built import Program
from .constants import digest_of_constants
from .nodes import Built
from .saved import ATTRIBUTES, OBJECT, STATEFUL
from .walk import DEEPEST

Table = dict[Hashable, str]
Digests = dict[str, str]  # for each holder, its table as JSON, which is far quicker to pickle than a dict

_MOST_KEYS = 256  # a longer container holds data, and has one digest

# For each live object, by its id: the tables within it when it first took part in a run, by their paths from there.
_first_tables: dict[int, dict[KeyPath, Table]] = {}


def digests_of(program: Program, *, joins_the_run: bool, is_read_only: bool = False) -> Digests:
    """The tables in their stored form.

    A ``Checkpointer`` that saves without having resumed joins the run that its objects are in, if there is one. It may
    have been made long after they were built, so what differs from their first tables is marked as the run's doing.
    """
    digests, new = {}, dict[int, dict[KeyPath, Table]]()
    for path, holder in holders(program.root):
        table = {key: _digest_of(child) for key, child in holder.children.items()}
        for owner, inner_path in _owners(holder, path):
            first = _first_tables.get(id(owner))
            if first is None and not is_read_only:
                if id(owner) not in new:
                    weakref.finalize(owner, _first_tables.pop, id(owner), None)
                new.setdefault(id(owner), {})[inner_path] = table
            elif first is not None and joins_the_run and inner_path in first:
                _mark_differences(holder, table, first[inner_path])
                table = first[inner_path]
        stored = {digest_of_constants(key): value for key, value in table.items()}
        digests[digest_of_constants(path)] = json.dumps(stored)
    _first_tables.update(new)
    return digests


def holders(built: Built, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Built]]:
    """The values that have a table. A module's or an optimizer's is that of its attributes."""
    if (built.children or built.handler.is_keyed) and built.handler.kind != STATEFUL:
        yield path, built
    for key, child in built.own_children().items():
        if not is_one_value(child) and len(path) < DEEPEST:
            yield from holders(child, (*path, key))


def is_one_value(built: Built) -> bool:
    """Whether a container is too long for a table."""
    return len(built.children) > _MOST_KEYS and built.handler.kind != STATEFUL and built.key != ATTRIBUTES


def _digest_of(child: object) -> str:
    if not isinstance(child, Built):
        return digest_of_constants(child)
    if not is_one_value(child):
        return digest_of_constants(child.handler.summary(child))
    parts = []
    for built in child.all_within():
        constants = {key: value for key, value in built.children.items() if not isinstance(value, Built)}
        parts.append((built.handler.summary(built), list(constants), list(constants.values())))
    return digest_of_constants(parts)


def _owners(holder: Built | None, path: KeyPath) -> Iterator[tuple[object, KeyPath]]:
    """The objects around a holder, the innermost first, each with the path from there."""
    depth = len(path)
    while holder is not None:
        if holder.handler.kind in (OBJECT, STATEFUL) and isinstance(holder.reference, weakref.ref):
            yield holder.value, path[depth:]
        holder, depth = holder.holder, depth - 1


def _mark_differences(holder: Built, table: Table, first: Table) -> None:
    for key in table | first:
        if table.get(key) != first.get(key):
            holder.mark_as_changed(key, with_all_within=True)

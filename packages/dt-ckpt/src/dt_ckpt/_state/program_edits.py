"""Tells where this program builds something else than the checkpoint's run did, from digests of what each has built.

Each dict, object or short list has a table from its keys to its values. Paths, keys and values are all digests, so no
text of the program's reaches the file.
"""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterator

from .._common.errors import truncated_list
from .._files.trees import KeyPath
from .built import Program
from .digests import digest
from .nodes import Built
from .request import Request
from .saved import ATTRIBUTES, STATEFUL, is_within, name_of
from .walk import DEEPEST

Digests = dict[str, str]  # for each holder, its table as JSON, which is far quicker to pickle than a dict

_MOST_KEYS = 256  # a longer container holds data, and has one digest


def digests_of(program: Program) -> Digests:
    """The tables of all that a program has built."""
    return {digest(path): json.dumps(_table(built)) for path, built in _holders(program.root, ())}


def _has_a_table(built: Built) -> bool:
    return built.handler.kind == STATEFUL or built.key == ATTRIBUTES or len(built.children) <= _MOST_KEYS


def _holders(built: Built, path: KeyPath) -> Iterator[tuple[KeyPath, Built]]:
    if (built.children or built.handler.is_keyed) and built.handler.kind != STATEFUL:
        yield path, built
    for key, child in built.children.items():
        is_its_own = isinstance(child, Built) and child.holder is built and child.key == key
        if is_its_own and _has_a_table(child) and len(path) < DEEPEST:
            yield from _holders(child, (*path, key))


def _table(holder: Built) -> dict[str, str]:
    return {digest(key): _digest_of(child) for key, child in holder.children.items()}


def _digest_of(child: object) -> str:
    if not isinstance(child, Built):
        return digest(child)
    if _has_a_table(child):
        return digest(child.handler.summary(child))
    within, parts = [child], []
    for built in within:  # it grows
        constants = {key: value for key, value in built.children.items() if not isinstance(value, Built)}
        within += [value for key, value in built.children.items() if key not in constants and value.holder is built]
        parts.append((built.handler.summary(built), constants))
    return digest(parts)


class Edits:
    """The edits that one resume meets. All of them stand, unless the checkpoint holds a value in their place."""

    def __init__(self, program: Program, own: Digests, saved: Digests | None, request: Request) -> None:
        self._own, self._saved, self._request = own, saved, request
        self._edited: dict[KeyPath, None] = {}  # in order
        self._dropped: dict[KeyPath, set[str]] = {}  # for a holder, the digests of the keys that it no longer has
        self._restored: dict[KeyPath, list[KeyPath]] = {}  # with the edits that each has undone
        for path, holder in _holders(program.root, ()) if saved not in (None, own) else ():
            before, now = (saved or {}).get(digest(path)), own[digest(path)]
            if before not in (None, now):
                self._compare(path, holder, json.loads(before or ""), json.loads(now))
        self._ways = {path[:end] for path in self._edited for end in range(len(path) + 1)}

    def _compare(self, path: KeyPath, holder: Built, before: dict[str, str], now: dict[str, str]) -> None:
        for key in holder.children:
            if before.get(digest(key)) != now[digest(key)]:
                self._edited[(*path, key)] = None
        if dropped := before.keys() - now.keys():
            self._dropped[path] = dropped

    def are_at(self, holder: Built | None) -> bool:
        """Whether ``keep`` could find anything among this holder's keys."""
        if holder is None or self._saved is None:
            return holder is not None and bool(self._request.keep_settings)
        return bool(self._ways or self._dropped) and (holder.path in self._ways or holder.path in self._dropped)

    def keep(self, holder: Built, key: Hashable, *, with_all_within: bool) -> bool:
        """Call before a stored value takes the place of a built one. Returns whether the built one is to stay."""
        path = (*holder.path, key)
        if self._saved is None:  # nobody can tell what was edited
            return name_of(path) in self._request.keep_settings
        undone = [path] if path in self._edited or digest(key) in self._dropped.get(holder.path, ()) else []
        if with_all_within and path in self._ways:
            undone = [edit for edit in self._edited if is_within(edit, path)]
        if not undone:
            return False
        self._dropped.get(holder.path, set()).discard(digest(key))
        if self._request.keeps(path):
            self._edited[path] = None
            return True
        self._restored[path] = undone
        return False

    def line(self) -> str:
        """What was kept and what was restored, by name."""
        undone = {edit for edits in self._restored.values() for edit in edits}
        shrunk = [path for path, keys in self._dropped.items() if keys and len(path) > 1]
        kept = list(dict.fromkeys(name_of(path) for path in (*self._edited, *shrunk) if path not in undone))
        restored = list(map(name_of, self._restored))
        line = "this program builds other values than the checkpoint's run did."
        if kept:
            line += f" Kept as it builds them: {truncated_list(kept)}."
        if restored:
            line += f" Restored from the checkpoint: {truncated_list(restored)}."
            line += " To keep one of those instead, name it in resume(keep_settings=[...])."
        return line if kept or restored else ""

    def followed(self) -> Digests:
        """The digests for later checkpoints. An edit that was undone stays one, so that it can still be kept."""
        followed = dict(self._own)
        for edits in self._restored.values():
            for *path, key in edits:
                holder = digest(tuple(path))
                table, before = json.loads(followed[holder]), json.loads((self._saved or {})[holder])
                table[digest(key)] = before.get(digest(key))
                followed[holder] = json.dumps({name: value for name, value in table.items() if value is not None})
        return followed

"""Notices where a restore would put back the old value of a ``config`` key that the user has changed."""

from __future__ import annotations

import functools
from typing import NamedTuple

from torch import Tensor

from .._files.trees import SCALARS, KeyPath, leaves, map_leaves
from .saved import PER_RANK, STATE, SavedState, is_within, name_of
from .settings import edit_would_be_undone


class Change(NamedTuple):
    """A config value that ``allow_changed`` has let through."""

    key: str
    was: object
    now: object


def _is_same(value: object, setting: object) -> bool:
    if isinstance(value, Tensor) and value.ndim == 0 and type(setting) is float:  # a tensor lr
        return bool(value == setting)
    if type(value) not in SCALARS or type(setting) not in SCALARS:
        return False
    return isinstance(value, bool) == isinstance(setting, bool) and bool(value == setting)


def holds_an_old_value(saved: SavedState, changes: list[Change]) -> bool:
    """Whether ``apply`` could find anything. It is asked first, since a fresh object's state dict may have effects."""
    values = leaves([saved.state, saved.per_rank]) if changes else ()
    return any(_is_same(value, change.was) for _, value in values for change in changes)


def apply(saved: SavedState, fresh: SavedState, changes: list[Change], tunables: list[str], keep: list[str]) -> None:
    """Find the values that are a key's new one in ``fresh`` and its old one in ``saved``.

    That is an error, unless ``keep`` names the value, which then takes the place of the saved one. ``tunables`` are
    the optimizers and schedulers. They have a check of their own, if the checkpoint has recorded their settings.
    """
    for section in (STATE, PER_RANK):
        for path, value in leaves(fresh.entries(section), (section,)):
            stored = saved.value_at(path)
            if not any(_is_same(value, change.now) and _is_same(stored, change.was) for change in changes):
                continue
            owner = next((path[:end] for end in range(2, len(path)) if name_of(path[:end]) in tunables), None)
            if owner is None and name_of(path) in keep:
                entries, name = saved.entries(section), str(path[1])
                put = functools.partial(_put, path, value)
                entries[name] = map_leaves(entries[name], put, path[:2], skip=frozenset())
            elif owner is None or (owner not in saved.layout.settings and not set(tunables).intersection(keep)):
                finding = f"{name_of(path)} is {stored!r} in the checkpoint and {value!r} here"
                raise edit_would_be_undone(name_of(owner or path), finding)


def _put(target: KeyPath, new: object, path: KeyPath, old: object) -> object:
    return new if is_within(path, target) else old

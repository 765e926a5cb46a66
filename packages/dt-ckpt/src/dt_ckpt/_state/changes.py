"""Notices where a restore undoes a setting that the user has changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from .._files.trees import SCALARS, Where, leaves, value_at
from . import settings
from .context import Context
from .layout import name_of


class Change(NamedTuple):
    """A config value that ``allow_changed`` has let through."""

    key: str
    was: object
    now: object


def holds_old_setting(state: object, changes: list[Change]) -> bool:
    """Whether a stored state dict holds a value that the config had before."""
    return any(_is_same(leaf, change.was) for change in changes for _, leaf in leaves(state))


def _is_same(value: object, setting: object) -> bool:
    if isinstance(value, Tensor) and value.ndim == 0 and type(setting) is float:  # a tensor lr
        return bool(value == setting)
    if type(value) not in SCALARS or type(setting) not in SCALARS:
        return False
    return isinstance(value, bool) == isinstance(setting, bool) and bool(value == setting)


def settings_overwritten(where: Where, findings: str) -> str:
    """The warning for an optimizer or a scheduler."""
    name = name_of(where)
    return (
        f"{name!r} goes on with the checkpoint's settings and not with this program's: {findings}. To use this "
        f"program's, pass resume(keep_settings=[{name!r}])."
    )


def warn_of_overwritten_config(context: Context, changes: list[Change], followed: Mapping[Where, object]) -> None:
    """Find a changed config value in the fresh state, where the checkpoint holds the old one."""
    if not changes:
        return
    objects = context.fresh.stateful()
    for where, value in leaves(context.fresh.stored):
        for change in changes:
            if _is_same(value, change.now) and _is_same(value_at(context.stored, where), change.was):
                owner = next((place for place in objects if where[: len(place)] == place), None)
                finding = f"{name_of(where)} is {change.was!r} in the checkpoint and {change.now!r} here"
                if owner is None or not settings.has_settings(objects[owner]):
                    context.warn(
                        where,
                        f"The restore undoes the change of {change.key!r}: {finding}. Set it again after resume(); "
                        "keep_settings does that only for optimizers and torch schedulers.",
                    )
                elif owner not in followed:  # otherwise its settings are kept, or have been compared
                    context.warn(where, settings_overwritten(owner, finding))

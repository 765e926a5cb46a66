"""Refuses names and entries of ``state`` and ``per_rank`` that could not be restored."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import Any

from ..._core.errors import truncated_list
from ..._torch_files.run_format.format import PRIVATE
from ..._torch_files.torch_internals import module_versions
from .constants import is_constant
from .handlers.table import Table
from .saved import ENUM, FROZEN, STATE, TUPLE

RESERVED = ("step", PRIVATE)
# Keys of the state dicts of an optimizer, a scheduler and a GradScaler.
_TELLTALE_KEYS = ({"state", "param_groups"}, {"last_epoch", "base_lrs"}, {"scale", "_growth_tracker"})


def check_names(argument: str, entries: Mapping[str, object]) -> None:
    """``argument`` is the mapping's name."""
    reserved = RESERVED if argument == STATE else ()
    for name in entries:
        if not isinstance(name, str) or name in reserved:
            others = f" other than {truncated_list(reserved)}" if reserved else ""
            raise ValueError(f"{argument} cannot use the name {name!r}. Use a string{others}.")


def check_entries(argument: str, entries: Mapping[str, object]) -> None:
    """Refuse entries that a resume could not reach, since the caller may not have kept the mapping."""
    if not isinstance(entries, Mapping):
        raise TypeError(
            f"{argument} must map names to objects, like {{'model': model}}; got a {type(entries).__name__}."
        )
    check_names(argument, entries)
    for name, value in entries.items():
        if isinstance(value, Generator):
            raise TypeError(
                f"{argument}[{name!r}] is a Python generator, which cannot be saved. For parameters(), pass the "
                "module itself or dict(module.named_parameters())."
            )
        if _is_immutable(value):
            raise TypeError(
                f"{argument}[{name!r}] is a {type(value).__name__}, which cannot be restored in place. Put it into a "
                f"dict that the loop reads it from, such as progress = {{{name!r}: ...}}, and pass that dict."
            )
        if isinstance(value, dict) and _is_state_dict(value):
            raise TypeError(f"{argument}[{name!r}] is the result of state_dict(). Pass the object itself.")


def _is_immutable(value: Any) -> bool:
    """Whether it is, or holds, a constant that only its container could be given another value for."""
    if is_constant(value):
        return True
    handler = Table().for_value(value)
    if handler.kind in (TUPLE, FROZEN):
        parts = handler.children(value).values()
        return not parts or any(map(_is_immutable, parts))
    return handler.kind == ENUM


def _is_state_dict(value: dict[str, object]) -> bool:
    return module_versions(value) is not None or any(keys <= value.keys() for keys in _TELLTALE_KEYS)

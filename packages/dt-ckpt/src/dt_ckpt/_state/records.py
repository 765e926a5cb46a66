"""Dataclasses and named tuples. They are stored as a dict and a tuple, so that loading needs no class of the user's."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Collection
from typing import Any

_PREFIX = "record:"


def is_named_tuple(value: object) -> bool:
    """Whether this is an instance of a ``namedtuple`` or a ``NamedTuple``."""
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_record(value: object) -> bool:
    """Whether this is an instance of a dataclass or a named tuple."""
    return is_named_tuple(value) or dataclasses.is_dataclass(type(value))


def is_frozen(record: Any) -> bool:
    """A frozen record may be a constant that others share, so it is replaced like a tuple and never changed."""
    return is_named_tuple(record) or bool(record.__dataclass_params__.frozen)


def fields_of(record: Any) -> Any:
    """A named tuple's plain tuple; or a dataclass's fields, and whatever else has been set on it, as a dict."""
    if is_named_tuple(record):
        return tuple(record)
    return declared_fields_of(record) | {name: getattr(record, name) for name in getattr(record, "__dict__", ())}


def declared_fields_of(record: Any) -> dict[str, object]:
    """Those of a dataclass's fields that are set."""
    names = [field.name for field in dataclasses.fields(record)]
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def set_fields(record: object, fields: dict[str, object]) -> None:
    """Set them on a dataclass, frozen or not, without running its code."""
    for name, value in fields.items():
        object.__setattr__(record, name, value)


def build(kind: Any, fields: Any) -> object:
    """The inverse of ``fields_of``. It does not call ``__init__`` or ``__post_init__``, which have had their effect."""
    if issubclass(kind, tuple):
        if len(fields) != len(kind._fields):
            raise ValueError(
                f"{kind.__name__} has {len(kind._fields)} fields, and had {len(fields)} when it was saved."
            )
        return tuple.__new__(kind, fields)
    record = object.__new__(kind)
    set_fields(record, fields)
    return record


def kind_of(record_class: type) -> str:
    """Such as ``"record:__main__:Transition"``."""
    return sys.intern(f"{_PREFIX}{record_class.__module__}:{record_class.__name__}")  # one string is stored once


def is_kind(kind: str) -> bool:
    """Whether ``kind_of`` gave this."""
    return kind.startswith(_PREFIX)


def class_name(kind: str) -> str:
    """The class's own name."""
    return kind.rpartition(":")[2]


def find_class(kind: str, in_use: Collection[type]) -> type | None:
    """The class, if the state holds one of that name or the program has loaded its module. Nothing is imported."""
    _, module, name = kind.split(":")
    of_that_module = [candidate for candidate in in_use if candidate.__module__ == module]
    for candidate in [*of_that_module, getattr(sys.modules.get(module), name, None), *in_use]:  # it may have moved
        if not isinstance(candidate, type) or candidate.__name__ != name:
            continue
        if dataclasses.is_dataclass(candidate) or (issubclass(candidate, tuple) and hasattr(candidate, "_fields")):
            return candidate
    return None

"""Enums, tuples and frozen dataclasses. They cannot change, and so are replaced in their holder."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import Any

from ..classes import class_name
from ..constants import are_same
from ..nodes import Built, Handler, Match, Node, Write
from ..saved import ABSENT, ENUM, FROZEN, TUPLE, Record
from .objects import ObjectHandler, attributes_of, checked_changes, is_plain_class, set_attributes


class EnumHandler(Handler):
    """A member is stored by its name, and a combination of flags by its value."""

    kind = ENUM
    has_identity = False
    is_held = True

    def matches(self, value: object) -> bool:
        return issubclass(type(value), enum.Enum)

    def remember(self, node: Node, built: Built) -> None:
        built.content = node.value.name

    def has_changed(self, node: Node, baseline: Built) -> bool:
        return node.value is not baseline.value

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        record["kind"], record["class_name"] = ENUM, class_name(type(node.value))
        return node.value.value if isinstance(node.value, enum.Flag) else node.value.name

    def new(self, match: Match) -> object:
        if match.baseline is not None and "changes_only" in match.record:
            return match.baseline.value
        kind = match.saved_class(enum.Enum)
        if kind is None:
            return ABSENT
        if issubclass(kind, enum.Flag):
            return kind(int(match.stored))
        if match.stored not in kind.__members__:
            raise ValueError(f"{match.name!r} was {kind.__name__}.{match.stored}. Define that member again.")
        return kind[match.stored]


class TupleHandler(Handler):
    """A named tuple, or a result such as ``topk``'s, is stored as a plain one. Its fields are restored by name."""

    kind = TUPLE
    has_identity = False
    is_held = True

    def matches(self, value: object) -> bool:
        kind = type(value)
        return kind is tuple or (issubclass(kind, tuple) and (hasattr(kind, "_fields") or hasattr(kind, "n_fields")))

    def children(self, value: tuple[object, ...]) -> dict[int, object]:
        return dict(enumerate(value))

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        if type(node.value) is not tuple:
            record["kind"], record["class_name"] = TUPLE, class_name(type(node.value))
        if hasattr(node.value, "_fields"):
            record["fields"] = node.value._fields
        return tuple(children.values())

    def saved_children(self, match: Match) -> Mapping[Any, object]:
        return dict(enumerate(match.stored))

    def new(self, match: Match) -> object:
        is_plain = "class_name" not in match.record and "changes_only" not in match.record
        kind: Any = tuple if is_plain else match.saved_class(tuple)
        if kind is None:
            return ABSENT
        values = match.plain_items or [match.values.get(index) for index in match.children]
        if hasattr(kind, "_fields"):
            values = _in_order_of_fields(values, match.record.get("fields", kind._fields), kind)
        if match.baseline is not None and match.baseline.cls is kind and are_same(match.baseline.value, values):
            return match.baseline.value
        is_made_in_c = "n_fields" in vars(kind) and not hasattr(kind, "_fields")
        return kind.__new__(kind, values) if is_made_in_c else tuple.__new__(kind, values)


def _in_order_of_fields(values: Any, saved_fields: tuple[str, ...], kind: Any) -> Any:
    """If fields have been renamed, the positions count."""
    if len(values) != len(kind._fields):
        raise ValueError(f"{kind.__name__} has {len(kind._fields)} fields, and had {len(values)} when it was saved.")
    if saved_fields == kind._fields or set(saved_fields) != set(kind._fields):
        return values
    return [values[saved_fields.index(name)] for name in kind._fields]


class FrozenHandler(ObjectHandler):
    """A frozen dataclass may be a constant that others share, so it is never changed."""

    kind = FROZEN
    has_identity = False
    is_held = True

    def matches(self, value: Any) -> bool:
        kind = type(value)
        return dataclasses.is_dataclass(kind) and value.__dataclass_params__.frozen and is_plain_class(kind)

    def fits(self, live: object, match: Match) -> bool:
        return False

    def new(self, match: Match) -> object:
        result = super().new(match)
        if result is ABSENT:
            return ABSENT
        built = ABSENT if match.baseline is None else match.baseline.value
        if type(built) is type(result):
            own = attributes_of(built)
            if own.keys() == match.values.keys() and are_same(own.values(), [match.values[name] for name in own]):
                return built
        set_attributes(result, checked_changes(result, {}, match))
        return result

    def check(self, match: Match) -> Iterable[Write]:  # type: ignore[override]
        return ()

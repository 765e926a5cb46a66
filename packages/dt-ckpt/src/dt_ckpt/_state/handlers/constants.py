"""Values that cannot change, and so are replaced in their container."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..._files.trees import SCALARS, KeyPath, holds_only
from ..classes import class_name
from ..collect import Collector
from ..plan import Item, Plan
from ..saved import ABSENT, CONSTANT, ENUM, FROZEN, TUPLE, Record, name_of
from .base import Handler, saved_class
from .objects import attributes_of, is_plain_class, set_attributes

_CONSTANTS = frozenset(
    {
        *SCALARS,
        *(bytes, complex, range, slice, np.str_, np.bytes_, torch.dtype, torch.device, torch.Size),
        *(datetime.date, datetime.datetime, datetime.timedelta, torch.torch_version.TorchVersion),
        *(pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
    }
)


def is_constant(value: Any) -> bool:
    """Whether a value is stored as it is, and holds nothing that can change."""
    if type(value) in (tuple, frozenset):
        return all(map(is_constant, value))
    return type(value) in _CONSTANTS or issubclass(type(value), np.dtype)


def is_same_constant(a: object, b: object) -> bool:
    """Equal, and of one type. NaN equals itself."""
    return a is b or (type(a) is type(b) and is_constant(a) and repr(a) == repr(b))


def _hold_the_same(a: Mapping[Any, object], b: Mapping[Any, object]) -> bool:
    return a.keys() == b.keys() and all(is_same_constant(a[key], b[key]) for key in a)


class ConstantHandler(Handler):
    """Numbers, text, paths, dates, dtypes and the like."""

    kind = CONSTANT
    has_identity = False

    def matches(self, value: object) -> bool:
        return type(value) is not tuple and (type(value) is frozenset or is_constant(value))

    def collect(self, value: object, path: KeyPath, record: Record, collector: Collector) -> object:
        return value

    def build(self, item: Item, plan: Plan) -> object:
        return item.stored


class EnumHandler(Handler):
    """A member is stored by its name, and a combination of flags by its value."""

    kind = ENUM
    has_identity = False

    def matches(self, value: object) -> bool:
        return issubclass(type(value), enum.Enum)

    def collect(self, value: enum.Enum, path: KeyPath, record: Record, collector: Collector) -> object:
        record["kind"], record["class_name"] = ENUM, class_name(type(value))
        return value.value if isinstance(value, enum.Flag) else value.name

    def build(self, item: Item, plan: Plan) -> object:
        kind = saved_class(item, plan, enum.Enum)
        if kind is None:
            return ABSENT
        if issubclass(kind, enum.Flag):
            return kind(item.stored)
        if item.stored not in kind.__members__:
            raise ValueError(f"{name_of(item.path)!r} was {kind.__name__}.{item.stored}. Define that member again.")
        return kind[item.stored]


class TupleHandler(Handler):
    """A named tuple is stored as a plain one, and its fields are restored by position."""

    kind = TUPLE
    has_identity = False

    def matches(self, value: object) -> bool:
        return type(value) is tuple or (issubclass(type(value), tuple) and hasattr(type(value), "_fields"))

    def collect(self, value: tuple[object, ...], path: KeyPath, record: Record, collector: Collector) -> object:
        if type(value) is not tuple:
            record["kind"], record["class_name"] = TUPLE, class_name(type(value))
        elif holds_only(value):
            return value
        return tuple(stored for _, stored in collector.visit_all(enumerate(value), path))

    def build(self, item: Item, plan: Plan) -> object:
        kind: Any = saved_class(item, plan, tuple) if "class_name" in item.record else tuple
        if kind is None:
            return ABSENT
        if kind is tuple and holds_only(item.stored) and plan.is_plain_data(item.path):
            return item.stored
        own = dict(enumerate(item.template)) if isinstance(item.template, tuple) else {}
        content = plan.children(item.path, dict(enumerate(item.stored)), own)
        if type(item.template) is kind and _hold_the_same(own, content):
            return item.template
        values = [content.get(index) for index in range(max(len(item.stored), len(content)))]
        if kind is not tuple and len(values) != len(kind._fields):
            raise ValueError(
                f"{kind.__name__} has {len(kind._fields)} fields, and had {len(values)} when it was saved."
            )
        return tuple.__new__(kind, values)


class FrozenHandler(Handler):
    """A frozen dataclass may be a constant that others share, so it is never changed."""

    kind = FROZEN
    has_identity = False

    def matches(self, value: Any) -> bool:
        kind = type(value)
        return dataclasses.is_dataclass(kind) and value.__dataclass_params__.frozen and is_plain_class(kind)

    def collect(self, value: object, path: KeyPath, record: Record, collector: Collector) -> object:
        record["kind"], record["class_name"] = FROZEN, class_name(type(value))
        return dict(collector.visit_all(attributes_of(value).items(), path))

    def build(self, item: Item, plan: Plan) -> object:
        kind = saved_class(item, plan)
        if kind is None:
            return ABSENT
        own = attributes_of(item.template) if type(item.template) is kind else {}
        content: dict[Any, object] = own | plan.children(item.path, item.stored, own)  # a new field keeps its value
        if own and _hold_the_same(own, content):
            return item.template
        result = object.__new__(kind)
        set_attributes(result, content)
        return result

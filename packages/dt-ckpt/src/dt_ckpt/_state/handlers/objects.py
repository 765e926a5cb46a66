"""Plain Python objects, such as meters, replay buffers and environments. They are stored as dicts of attributes."""

from __future__ import annotations

import contextlib
import dataclasses
import struct
import types
from collections.abc import Mapping
from typing import Any

from ..._files.trees import DICTS, NAMESPACES, KeyPath
from ..classes import class_name
from ..collect import Collector
from ..plan import Item, Plan
from ..saved import ABSENT, DICT, FROZEN, OBJECT, STATEFUL, Record, is_entry, name_of
from .base import Handler, saved_class

_POINTER_BYTES = struct.calcsize("P")
# The state of these modules' objects is not in this process.
_OTHER_PROCESSES = ("multiprocessing.", "subprocess.", "socket.", "ssl.", "torch.utils.data.dataloader.")


def _slots(kind: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: slot
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
    }


def is_plain_class(kind: type) -> bool:
    """Whether an object of this class is all attributes. One with fields in C takes more memory than they explain."""
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    is_all_attributes = kind.__basicsize__ == object.__basicsize__ + pointers * _POINTER_BYTES and not kind.__itemsize__
    return is_all_attributes and not f"{kind.__module__}.".startswith(_OTHER_PROCESSES)


def attributes_of(value: object) -> dict[str, object]:
    """The attributes in an object's ``__dict__`` and its slots. No property or ``__getattr__`` is run."""
    found = {}
    for name, slot in _slots(type(value)).items():
        with contextlib.suppress(AttributeError):  # it is not set
            found[name] = slot.__get__(value)
    if type(value).__dictoffset__ and (own := object.__getattribute__(value, "__dict__")) is not value:
        found.update(own)
    return found


def set_attributes(value: object, attributes: Mapping[Any, object]) -> None:
    """Set them, or delete those that are ABSENT. No code of the object's is run."""
    slots = _slots(type(value))
    for name, attribute in attributes.items():
        if name in slots:
            slots[name].__set__(value, attribute)
            if attribute is ABSENT:
                slots[name].__delete__(value)
        elif attribute is ABSENT:
            object.__getattribute__(value, "__dict__").pop(name, None)
        elif type(value).__dictoffset__:  # or else the class has lost that slot
            object.__getattribute__(value, "__dict__")[name] = attribute


def stored_mapping(item: Item) -> Mapping[Any, object] | None:
    """The saved keys or attributes, for a dict or a plain object. An edited program may turn one into the other."""
    kind = item.record.get("kind")
    if kind not in (None, DICT, OBJECT, FROZEN) and not (kind == STATEFUL and is_entry(item.path)):
        return None
    stored: Mapping[Any, object] = vars(item.stored) if type(item.stored) in NAMESPACES else item.stored
    return stored if type(stored) in DICTS else None


class ObjectHandler(Handler):
    """An attribute that the program has added since the save keeps its fresh value."""

    kind = OBJECT

    def matches(self, value: object) -> bool:
        return is_plain_class(type(value))

    def collect(self, value: object, path: KeyPath, record: Record, collector: Collector) -> object:
        attributes = attributes_of(value)
        if collector.is_survey:
            collector.built.attribute_names[path] = list(attributes)
        built_names = collector.built.attribute_names.get(record.get("origin", ()), [])
        if removed := [name for name in built_names if name not in attributes]:
            record["removed"] = removed
        stored: dict[Any, object] = dict(collector.visit_all(attributes.items(), path))
        if type(value) in NAMESPACES:
            return type(value)(**stored)
        record["kind"], record["class_name"] = OBJECT, class_name(type(value))
        return stored

    def fits(self, live: object, item: Item, plan: Plan) -> bool:
        holds_items = isinstance(live, Mapping) and item.record.get("kind") != OBJECT
        return is_plain_class(type(live)) and not holds_items and stored_mapping(item) is not None

    def build(self, item: Item, plan: Plan) -> object:
        if type(item.stored) in NAMESPACES:
            return type(item.stored)()
        kind = saved_class(item, plan)
        if kind is None:
            return ABSENT
        if not is_plain_class(kind):
            raise ValueError(
                f"{name_of(item.path)!r} was a plain object, and {kind.__name__} is no longer such a class."
            )
        return types.SimpleNamespace.__new__(kind) if issubclass(kind, types.SimpleNamespace) else object.__new__(kind)

    def check(self, live: object, item: Item, plan: Plan) -> dict[Any, object]:
        template, stored = item.template, stored_mapping(item) or {}
        own = attributes_of(template) if type(template) is type(live) else {}
        content = plan.children(item.path, stored, own)
        if template is live:
            built_names = plan.built.attribute_names.get(plan.built.origin_of(live, item.path) or (), own)
            made_since = [name for name in own if name not in built_names and name not in content]  # in a rollback
            return content | dict.fromkeys([*item.record.get("removed", []), *made_since], ABSENT)
        if dataclasses.is_dataclass(live):
            content = {field.name: own[field.name] for field in dataclasses.fields(live) if field.name in own} | content
        for name, value in content.items():
            if isinstance(value, types.MethodType) and value.__self__ is template:
                content[name] = types.MethodType(value.__func__, live)
        return content

    def restore(self, live: object, content: dict[str, object]) -> None:
        set_attributes(live, content)

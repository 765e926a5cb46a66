"""Plain Python objects, such as meters, replay buffers and environments. They are stored as dicts of attributes."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import struct
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from ...._torch_files.trees import DICTS, NAMESPACES
from ...references import instance_dict
from ..classes import class_name
from ..nodes import Built, Handler, Match, Node, Role, Write
from ..saved import ABSENT, DICT, FROZEN, OBJECT, STATEFUL, Record, is_entry, name_of
from .listings import changes_to

_POINTER_BYTES = struct.calcsize("P")
OTHER_PROCESSES = ("multiprocessing.", "subprocess.", "socket.", "ssl.", "torch.utils.data.dataloader.")
_CACHES_IN_ATTRIBUTES = ("pandas.", "PIL.")  # only their pickles tell what they hold
_STATE_METHODS = ("state_dict", "load_state_dict")


@functools.lru_cache(256)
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
    return is_all_attributes and not f"{kind.__module__}.".startswith(OTHER_PROCESSES + _CACHES_IN_ATTRIBUTES)


def _is_only_attributes(kind: type) -> bool:
    """Whether any attributes may be given to such an object. A module's and an optimizer's include torch's own."""
    return is_plain_class(kind) and not issubclass(kind, nn.Module | Optimizer | enum.Enum)


def has_state_dict(value: object) -> bool:
    """Whether a value has ``state_dict()`` and ``load_state_dict()``. A class has the two too, but no state."""
    if issubclass(type(value), (type, *NAMESPACES)):
        return False
    holder = type(value) if issubclass(type(value), dict) else value  # a dict's __getattr__ may look up, or add, a key
    try:
        return all(callable(getattr(holder, name, None)) for name in _STATE_METHODS)
    except Exception:  # from a __getattr__
        return False


def attributes_of(value: object) -> dict[str, object]:
    """The attributes in an object's ``__dict__`` and its slots. No property or ``__getattr__`` is run."""
    kind: type = type(value)
    found = {}
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):  # it is not set
            found[name] = slot.__get__(value)
    if (own := instance_dict(value)) is not value:
        found.update(own)
    return found


def set_attributes(value: object, attributes: Mapping[Any, object]) -> None:
    """Set them, or delete those that are ABSENT. No code of the object's is run."""
    kind: type = type(value)
    for name, attribute in attributes.items():
        if slot := _slots(kind).get(name):
            slot.__set__(value, attribute)
            if attribute is ABSENT:
                slot.__delete__(value)
        elif attribute is ABSENT:
            instance_dict(value).pop(name, None)
        else:  # it is dropped if the class has lost that slot, and has no __dict__
            instance_dict(value)[name] = attribute


def checked_changes(owner: object, present: Mapping[Any, object], match: Match) -> dict[Any, object]:
    """The attributes to set or delete. A file cannot exchange a method, since dt and torch call some."""
    changes = changes_to(present, match.values)
    for key, value in list(changes.items()):
        name = str(key).rpartition(".")[2]
        is_a_method = name in _STATE_METHODS or (key not in present and callable(getattr(type(owner), name, None)))
        built = match.baseline and match.baseline.children.get(key)
        if is_a_method and callable(value) and not (isinstance(built, Built) and built.value is value):
            path = (*match.path, key)
            problem = f"the run has replaced the method {name_of(path)!r}. Do that before resume() too"
            match.resume.request.refuse_unless_missing_is_allowed(path, problem, "if the loop does it again")
            del changes[key]
    return changes


def stored_mapping(match: Match) -> Mapping[Any, object] | None:
    """The saved keys or attributes, for a dict or a plain object. An edited program may turn one into the other."""
    kind = match.record.get("kind")
    if kind not in (None, DICT, OBJECT, FROZEN) and not (kind == STATEFUL and is_entry(match.path)):
        return None
    stored: Mapping[Any, object] = vars(match.stored) if type(match.stored) in NAMESPACES else match.stored
    return stored if type(stored) in DICTS else None


class ObjectHandler(Handler):
    """A dataclass or a namespace that the user has listed is stored whole, like a dict."""

    kind = OBJECT
    is_keyed = True

    def matches(self, value: object) -> bool:
        return is_plain_class(type(value))

    def children(self, value: object) -> dict[str, object]:
        return attributes_of(value)

    def parts(self, node: Node) -> Iterable[tuple[Role, Mapping[Any, object]]]:
        role: Role
        if node.role in (Role.STATE_DICT, Role.DATA):
            role = node.role
        elif issubclass(type(node.value), Dataset):
            role = Role.DATA
        else:
            role = Role.FIELD if self.is_stored_whole(node) else Role.ATTRIBUTE
        return [(role, attributes_of(node.value))]

    def is_stored_whole(self, node: Node) -> bool:
        if node.role not in (Role.LISTED, Role.FIELD):
            return node.role is Role.STATE_DICT
        kind = type(node.value)
        return (dataclasses.is_dataclass(kind) or issubclass(kind, NAMESPACES)) and not issubclass(kind, Dataset)

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        if type(node.value) in NAMESPACES:
            return type(node.value)(**children)
        record["kind"], record["class_name"] = self.kind, class_name(type(node.value))
        return children

    def fits(self, live: object, match: Match) -> bool:
        kind = match.record.get("kind")
        is_for_another = (isinstance(live, Mapping) and kind != OBJECT) or (kind == STATEFUL and has_state_dict(live))
        return _is_only_attributes(type(live)) and not is_for_another and stored_mapping(match) is not None

    def new(self, match: Match) -> object:
        kind = type(match.stored) if type(match.stored) in NAMESPACES else match.saved_class()
        if kind is None:
            return ABSENT
        if not _is_only_attributes(kind) or all(hasattr(kind, name) for name in _STATE_METHODS):
            raise ValueError(f"{match.name!r} was a plain object, and {kind.__name__} is no longer such a class.")
        return types.SimpleNamespace.__new__(kind) if issubclass(kind, types.SimpleNamespace) else object.__new__(kind)

    def saved_children(self, match: Match) -> Mapping[Any, object]:
        return stored_mapping(match) or {}

    def inherits(self, match: Match, key: Hashable) -> bool:
        """An attribute that the program has added since the save keeps its value."""
        fields = getattr(match.baseline and match.baseline.cls, "__dataclass_fields__", ())
        return not match.is_new or key in fields

    def check(self, match: Match) -> Iterator[Write]:
        target = match.target
        changes = checked_changes(target, attributes_of(target), match)
        for name, value in changes.items() if match.is_new else ():
            if isinstance(value, types.MethodType) and value.__self__ is match.present:
                changes[name] = types.MethodType(value.__func__, target)
        if changes:
            yield Write(functools.partial(set_attributes, target, changes))

"""Lists, deques, dicts and sets. A subclass is stored as its base, and its own attributes beside it."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

from ..._files.trees import DICTS, SCALARS, KeyPath, holds_only, with_children
from ..classes import class_name
from ..collect import Collector
from ..plan import Item, Plan
from ..saved import ABSENT, ATTRIBUTES, DICT, LIST, SET, Record, is_entry, name_of
from .base import Handler, saved_class
from .constants import is_constant
from .objects import attributes_of, set_attributes, stored_mapping

_STORABLE_FACTORIES = (None, list, dict, set, tuple, int, float, str, bool)


class _Content(NamedTuple):
    items: Any
    attributes: dict[Any, object]


class _ContainerHandler(Handler):
    """The methods of the built-in base are used, since a subclass's own may do more than store an item."""

    bases: tuple[type, ...]

    def matches(self, value: object) -> bool:
        return issubclass(type(value), self.bases)

    def _base_of(self, value: object) -> Any:
        return next((base for base in self.bases if isinstance(value, base)), type(value))

    def _collect_class(self, value: object, path: KeyPath, record: Record, collector: Collector) -> None:
        record["kind"], record["class_name"] = self.kind, class_name(type(value))
        for name, stored in collector.visit_all(attributes_of(value).items(), (*path, ATTRIBUTES)):
            collector.saved.attributes[(*path, ATTRIBUTES, name)] = stored

    def build(self, item: Item, plan: Plan) -> object:
        if "class_name" not in item.record:
            is_finished = holds_only(item.stored) and plan.is_plain_data(item.path)
            return item.stored if is_finished else copy.copy(item.stored)
        kind = saved_class(item, plan, self.bases)
        if kind is None:
            return ABSENT
        base: Any = next(base for base in self.bases if issubclass(kind, base))
        container = base.__new__(kind)
        if base is collections.deque:
            collections.deque.__init__(container, (), item.stored.maxlen)
        return container

    def _content(self, live: object, item: Item, plan: Plan, items: object) -> object:
        own = attributes_of(item.template) if type(item.template) is type(live) else {}
        attributes = plan.children((*item.path, ATTRIBUTES), plan.attributes_of(item.path), own)
        return ABSENT if items is live and not attributes else _Content(items, attributes)

    def _children(self, item: Item, plan: Plan, stored: Iterable[object], own: Iterable[object]) -> list[object]:
        return list(plan.children(item.path, dict(enumerate(stored)), dict(enumerate(own))).values())


class ListHandler(_ContainerHandler):
    """Lists and deques."""

    kind = LIST
    bases = (collections.deque, list)

    def describe(self, value: object) -> str:
        return f"deque(maxlen={value.maxlen})" if isinstance(value, collections.deque) else type(value).__name__

    def collect(self, value: Any, path: KeyPath, record: Record, collector: Collector) -> object:
        base = self._base_of(value)
        if type(value) is not base:
            self._collect_class(value, path, record, collector)
            items = list(base.__iter__(value))
            value = items if base is list else collections.deque(items, value.maxlen)
        return value if holds_only(value) else with_children(value, collector.visit_all(enumerate(value), path))

    def fits(self, live: object, item: Item, plan: Plan) -> bool:
        return self.matches(live) and type(item.stored) in self.bases and item.record.get("kind", LIST) == LIST

    def check(self, live: Any, item: Item, plan: Plan) -> object:
        items = item.stored
        if not holds_only(items) or not plan.is_plain_data(item.path):
            items = self._children(item, plan, items, item.template if self.matches(item.template) else ())
        if isinstance(live, collections.deque) and live.maxlen is not None and len(items) > live.maxlen:
            plan.warnings.append(
                f"{name_of(item.path)!r} held {len(items)} items and has room for {live.maxlen} here, so the oldest "
                "are dropped."
            )
        return self._content(live, item, plan, items)

    def restore(self, live: Any, content: _Content) -> None:
        base = self._base_of(live)
        base.clear(live)
        base.extend(live, content.items)
        set_attributes(live, content.attributes)


class DictHandler(_ContainerHandler):
    """A dict whose keys are objects, such as parameters, is stored as a list of pairs."""

    kind = DICT
    bases = (collections.OrderedDict, collections.defaultdict, dict)

    def collect(self, value: Any, path: KeyPath, record: Record, collector: Collector) -> object:
        has_own_factory = (
            isinstance(value, collections.defaultdict) and value.default_factory not in _STORABLE_FACTORIES
        )
        # An entry is stored as a plain dict, which stock torch.load reads.
        if type(value) not in DICTS or has_own_factory or (is_entry(path) and type(value) is not dict):
            self._collect_class(value, path, record, collector)
            value = dict(self._base_of(value).items(value))
        if not (set(map(type, value)) <= SCALARS or all(map(is_constant, value))):
            record["kind"], record["class_name"] = DICT, record.get("class_name", class_name(type(value)))
            return [stored for _, stored in collector.visit_all(enumerate(value.items()), path)]
        return value if holds_only(value) else with_children(value, collector.visit_all(value.items(), path))

    def fits(self, live: object, item: Item, plan: Plan) -> bool:
        return isinstance(live, MutableMapping) and (stored_mapping(item) is not None or _holds_pairs(item))

    def build(self, item: Item, plan: Plan) -> object:
        container = super().build(item, plan)
        if isinstance(container, collections.defaultdict) and "class_name" in item.record:
            if not isinstance(item.template, collections.defaultdict):
                raise ValueError(
                    f"{name_of(item.path)!r} was a defaultdict, whose factory a checkpoint cannot hold. Put an empty "
                    "one at that key before resume()."
                )
            container.default_factory = item.template.default_factory
        return container

    def check(self, live: Any, item: Item, plan: Plan) -> object:
        if _holds_pairs(item):
            own_pairs = item.template.items() if isinstance(item.template, dict) else ()
            return self._content(live, item, plan, self._children(item, plan, item.stored, own_pairs))
        stored = stored_mapping(item) or {}
        if holds_only(stored) and plan.is_plain_data(item.path):
            return self._content(live, item, plan, stored)
        own: Mapping[Any, object] = dict(item.template) if isinstance(item.template, Mapping) else {}
        if isinstance(live, collections.defaultdict) and live.default_factory not in _STORABLE_FACTORIES:
            for key in stored.keys() - own.keys():
                if "kind" in plan.saved.layout.records.get((*item.path, key), ()):
                    plan.stand_ins[(*item.path, key)] = live.default_factory()
        return self._content(live, item, plan, plan.children(item.path, stored, own))

    def restore(self, live: Any, content: _Content) -> None:
        base = self._base_of(live)
        base.clear(live)
        for key, value in dict(content.items).items():
            base.__setitem__(live, key, value)
        set_attributes(live, content.attributes)


def _holds_pairs(item: Item) -> bool:
    return item.record.get("kind") == DICT and type(item.stored) is list


class SetHandler(_ContainerHandler):
    """Sets and bytearrays. A set of objects is stored as a list."""

    kind = SET
    bases = (bytearray, set)

    def collect(self, value: Any, path: KeyPath, record: Record, collector: Collector) -> object:
        if type(value) is bytearray or (type(value) is set and all(map(is_constant, value))):
            return value
        self._collect_class(value, path, record, collector)
        return [stored for _, stored in collector.visit_all(enumerate(value), path)]

    def fits(self, live: object, item: Item, plan: Plan) -> bool:
        return type(live) is type(item.stored) or (self.matches(live) and item.record.get("kind") == SET)

    def check(self, live: Any, item: Item, plan: Plan) -> object:
        items = self._children(item, plan, item.stored, ()) if type(item.stored) is list else item.stored
        return self._content(live, item, plan, items)

    def restore(self, live: Any, content: _Content) -> None:
        if isinstance(live, bytearray):
            live[:] = content.items
        else:
            set.clear(live)
            set.update(live, content.items)
        set_attributes(live, content.attributes)

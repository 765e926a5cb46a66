"""Lists, deques, dicts and sets. A subclass is stored as its base, and its own attributes beside it."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from ...._torch_files.trees import DICTS, are_all, with_children
from ..classes import class_name
from ..constants import are_constants, are_same, digest_of_constants, is_constant
from ..nodes import Built, Handler, Match, Node, Role, Turn, Write
from ..saved import ABSENT, ATTRIBUTES, DICT, LIST, PAIRS, SET, Record
from .listings import Listing, changes_to
from .objects import attributes_of, checked_changes, set_attributes, stored_mapping

_STORABLE_FACTORIES = (None, list, dict, set, tuple, int, float, str, bool)
_BYTES_PER_SLOT = 16  # in a set's hash table


class _ContainerHandler(Handler):
    """The methods of the built-in base are used, since a subclass's own may do more than store an item."""

    is_held = True
    bases: tuple[type, ...]

    def matches(self, value: object) -> bool:
        return issubclass(type(value), self.bases)

    def _base_of(self, value: object) -> Any:
        return next((base for base in self.bases if isinstance(value, base)), type(value))

    def items(self, value: Any) -> Mapping[Any, object]:
        """Those that need nodes of their own."""
        raise NotImplementedError

    def fill(self, match: Match) -> Iterable[Write]:
        """The writes for the items."""
        raise NotImplementedError

    def children(self, value: Any) -> Mapping[Any, object]:
        if type(value) in self.bases:
            return self.items(value)
        return {**self.items(value), ATTRIBUTES: Listing(attributes_of(value))}

    def parts(self, node: Node) -> Iterable[tuple[Role, Mapping[Any, object]]]:
        parts = [(node.role, self.items(node.value))]
        if type(node.value) not in self.bases:
            role = node.role if node.role in (Role.STATE_DICT, Role.DATA) else Role.ATTRIBUTE
            parts.append((role, {ATTRIBUTES: Listing(attributes_of(node.value))}))
        return parts

    def _record_class(self, node: Node, record: Record) -> None:
        record["kind"], record["class_name"] = self.kind, class_name(type(node.value))

    def new(self, match: Match) -> Any:
        if "class_name" not in match.record and "changes_only" not in match.record:
            return copy.copy(match.stored)
        kind = match.saved_class(self.bases)
        if kind is None:
            return ABSENT
        base: Any = next(base for base in self.bases if issubclass(kind, base))
        container = base.__new__(kind)
        if base is collections.deque:
            like = match.baseline.value if match.baseline and "changes_only" in match.record else match.stored
            collections.deque.__init__(container, (), like.maxlen)
        return container

    def check(self, match: Match) -> Iterator[Write]:
        yield from self.fill(match)
        if match.attributes is not None:
            changes = checked_changes(match.target, attributes_of(match.target), match.attributes)
            yield Write(functools.partial(set_attributes, match.target, changes))


class ListHandler(_ContainerHandler):
    """Lists and deques. One that holds only constants has no children, and is compared with a copy."""

    kind = LIST
    bases = (collections.deque, list)

    def describe(self, value: object) -> str:
        return f"deque(maxlen={value.maxlen})" if isinstance(value, collections.deque) else type(value).__name__

    def _as_base(self, value: Any) -> Any:
        if type(value) in self.bases:
            return value
        items = self._base_of(value).__iter__(value)
        return list(items) if isinstance(value, list) else collections.deque(items, value.maxlen)

    def items(self, value: Any) -> Mapping[Any, object]:
        value = self._as_base(value)
        return {} if are_constants(value) else dict(enumerate(value))

    def remember(self, node: Node, built: Built) -> None:
        built.content = None if 0 in node.children else list(self._as_base(node.value))

    def has_changed(self, node: Node, baseline: Built) -> bool:
        if baseline.content is None:
            return 0 not in node.children
        return not are_same(self._as_base(node.value), baseline.content)

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        if type(node.value) not in self.bases:
            self._record_class(node, record)
        value = self._as_base(node.value)
        return with_children(value, list(children.items())) if children else value

    def fits(self, live: object, match: Match) -> bool:
        return self.matches(live) and type(match.stored) in self.bases and match.record.get("kind", LIST) == LIST

    def saved_children(self, match: Match) -> Mapping[Any, object]:
        return dict(enumerate(match.stored))

    def fill(self, match: Match) -> Iterator[Write]:
        live, items = match.target, match.plain_items or list(match.values.values())
        room, warning = live.maxlen if isinstance(live, collections.deque) else None, ""
        if room is not None and len(items) > room:
            warning = f"{match.name!r} held {len(items)} items and has room for {room} here, so the oldest are dropped."
        yield Write(functools.partial(self._base_of(live).clear, live))
        yield Write(functools.partial(self._base_of(live).extend, live, items), warning=warning)


class DictHandler(_ContainerHandler):
    """Dicts whose keys are constants."""

    kind = DICT
    is_keyed = True
    bases = (collections.OrderedDict, collections.defaultdict, dict)

    def refined(self, value: Any) -> Handler:
        return self if are_constants(dict.keys(value)) else PAIRS_HANDLER

    def items(self, value: Any) -> Mapping[Any, object]:
        return value if type(value) is dict else dict(self._base_of(value).items(value))

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        value = node.value
        has_own_factory = getattr(type(value), "default_factory", None) and _has_own_factory(value)
        is_entry = node.depth == 2  # which is stored as a plain dict, since stock torch.load reads that
        if type(value) not in DICTS or has_own_factory or (is_entry and type(value) is not dict):
            self._record_class(node, record)
            return children
        return children if type(value) is dict else with_children(value, list(children.items()))

    def fits(self, live: object, match: Match) -> bool:
        return isinstance(live, MutableMapping) and stored_mapping(match) is not None

    def new(self, match: Match) -> Any:
        container = super().new(match)
        if isinstance(container, collections.defaultdict) and "kind" in match.record:
            like = match.baseline.value if match.baseline else match.present
            if not isinstance(like, collections.defaultdict):
                raise ValueError(
                    f"{match.name!r} was a defaultdict, whose factory a checkpoint cannot hold. Put an empty one at "
                    "that key before resume()."
                )
            container.default_factory = like.default_factory
        return container

    def saved_children(self, match: Match) -> Mapping[Any, object]:
        return stored_mapping(match) or {}

    def present_children(self, match: Match) -> Mapping[Any, object]:
        """A ``defaultdict``'s factory makes the objects that dt cannot, such as modules."""
        live = match.present if match.is_new else match.target
        if not isinstance(live, dict):
            return live if isinstance(live, Mapping) else {}
        present, records = dict(self.children(live)), match.resume.saved.layout.records
        if isinstance(live, collections.defaultdict) and live.default_factory and _has_own_factory(live):
            lacking = [key for key in match.stored or () if key not in present]
            present |= {key: live.default_factory() for key in lacking if "kind" in records.get((*match.path, key), ())}
        return present

    def fill(self, match: Match) -> Iterator[Write]:
        live = match.target
        if (
            match.is_new
            or not isinstance(live, dict)
            or list(live) != list(match.values)
            or changes_to(self.items(live), match.values)
        ):
            yield Write(functools.partial(self._refill, live, match.values.items()))

    def _refill(self, live: Any, items: Iterable[Any]) -> None:
        base = self._base_of(live)
        base.clear(live)
        for key, value in items:
            base.__setitem__(live, key, value)


def _has_own_factory(value: Any) -> bool:
    return isinstance(value, collections.defaultdict) and value.default_factory not in _STORABLE_FACTORIES


class _PairsHandler(DictHandler):
    """A dict whose keys are objects, such as parameters, is stored as a list of pairs."""

    kind = PAIRS
    is_keyed = False

    def items(self, value: Any) -> Mapping[Any, object]:
        return dict(enumerate(self._base_of(value).items(value)))

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        self._record_class(node, record)
        return list(children.values())

    def fits(self, live: object, match: Match) -> bool:
        return isinstance(live, dict) and match.record.get("kind") == PAIRS

    def saved_children(self, match: Match) -> Mapping[Any, object]:
        return dict(enumerate(match.stored))

    def present_children(self, match: Match) -> Mapping[Any, object]:
        return Handler.present_children(self, match)

    def fill(self, match: Match) -> Iterator[Write]:
        pairs = [(key, value) for key, value in match.values.values()]
        _check_hashable((key for key, _ in pairs), match)
        yield Write(functools.partial(self._refill, match.target, pairs), _turn_for_hashing(match))


PAIRS_HANDLER = _PairsHandler()


class SetHandler(_ContainerHandler):
    """Sets and bytearrays. A set of objects is stored as a list."""

    kind = SET
    bases = (bytearray, set)

    def items(self, value: Any) -> Mapping[Any, object]:
        if isinstance(value, bytearray) or are_constants(value):
            return {}
        return dict(enumerate(sorted(value, key=_sort_key)))

    def remember(self, node: Node, built: Built) -> None:
        built.content = None if 0 in node.children else self._base_of(node.value)(node.value)

    def has_changed(self, node: Node, baseline: Built) -> bool:
        return 0 not in node.children if baseline.content is None else node.value != baseline.content

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        value = node.value
        if isinstance(value, set) and value and are_all(value, {int, float}):  # others have no order that repeats
            record["order"], record["slots"] = list(value), _slots_of(value)
        if type(value) in self.bases and not children:
            return value
        self._record_class(node, record)
        return list(children.values() or value)

    def fits(self, live: object, match: Match) -> bool:
        return type(live) is type(match.stored) or (self.matches(live) and match.record.get("kind") == SET)

    def saved_children(self, match: Match) -> Mapping[Any, object]:
        return dict(enumerate(match.stored))

    def fill(self, match: Match) -> Iterator[Write]:
        live, items = match.target, match.plain_items or list(match.values.values())
        if isinstance(live, bytearray):
            yield Write(functools.partial(bytearray.__init__, live, bytes(items)))
        elif "order" not in match.record:
            _check_hashable(items, match)
            yield Write(functools.partial(set.__init__, live, items), _turn_for_hashing(match))
        else:
            order, slots = match.record["order"], min(match.record["slots"], 1 << 26)
            _refill_in_order(trial := set[object](), order, slots)
            note = f"the set {match.name!r} has its items in another order now. If that matters, loop over it sorted."
            yield Write(
                functools.partial(_refill_in_order, live, order, slots), note="" if list(trial) == order else note
            )


def _turn_for_hashing(match: Match) -> Turn:
    """An object's hash may need its attributes. Those within a state dict are set before their containers anyway."""
    return Turn.IN_ORDER if match.is_in_state_dict else Turn.LAST


def _check_hashable(keys: Iterable[object], match: Match) -> None:
    """An object that the run has made has no attributes yet, so its ``__hash__`` cannot be tried."""
    for key in keys:
        if type(key) is tuple:
            _check_hashable(key, match)
        elif not isinstance(key, Hashable):
            raise ValueError(f"{match.name!r} has a {type(key).__name__} as a key, which is not hashable here.")


def _sort_key(value: object) -> str:
    """The order of a set of objects differs between processes, and an origin must not."""
    attributes = {name: each for name, each in attributes_of(value).items() if is_constant(each)}
    return digest_of_constants(value if is_constant(value) else (class_name(type(value)), *attributes.items()))


def _slots_of(items: set[Any]) -> int:
    """0 for the smallest table, which is part of the set itself."""
    return (set.__sizeof__(items) - type(items).__basicsize__) // _BYTES_PER_SLOT


def _refill_in_order(live: set[object], items: Collection[object], slots: int) -> None:
    """An item's place is its hash modulo the table's size, and CPython sizes a table for twice what it is given."""
    first = list(items)[: max(slots // 2 - 1, 0)]
    padding = [object() for _ in range(slots // 4 - len(first))]
    set.clear(live)
    set.update(live, dict.fromkeys([*first, *padding]))
    for each in padding:
        set.remove(live, each)
    set.update(live, items)

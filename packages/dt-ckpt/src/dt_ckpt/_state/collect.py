"""Walks over the live objects and has each one's handler turn it into values that can be stored."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn

from .._files.trees import SCALARS, KeyPath, dotted, map_leaves
from .built import Built, BuiltAttribute
from .digests import digest_tree, size_of
from .saved import ABSENT, ATTRIBUTES, STATEFUL, Record, SavedState, is_entry
from .steps import StepWatcher

T = TypeVar("T")

DEEPEST = 100  # levels of nesting; pickle itself gives out at a few hundred
_LARGEST_COPY = 4 << 20  # bytes of a module's attribute that are kept for a rollback


class TooDeepError(ValueError):
    """The state is nested more than ``DEEPEST`` deep."""


class Collects(Protocol):
    """The part of a handler that a ``Collector`` uses."""

    kind: str
    has_identity: bool

    def describe(self, value: Any) -> str: ...

    def collect(self, value: Any, path: KeyPath, record: Record, collector: Collector) -> object: ...


class _Attribute(NamedTuple):
    value: object
    path: KeyPath
    built_path: KeyPath  # it differs from the path if the run has moved the module


class Collector:
    """One walk. A *survey* fills ``built`` as the run begins; the walk of a save compares the objects with that.

    An object is stored at the first path that leads to it, and is an alias at the others. So state may contain itself.

    Attributes:
        tolerated: The exceptions from a ``state_dict()`` that leave its object out, and do not end the walk.
        saved: The result. It shares memory, and containers of scalars, with the live objects.
        stateful: The objects that have a state dict.
        arrays: The tensors and arrays that dt restores itself, modules' included.
        inner_arrays: Those within other objects' state dicts.
        parents: The kinds of the values that the walk is inside of, the current one included.
    """

    def __init__(
        self,
        handler_for: Callable[[object], Collects],
        built: Built,
        steps: StepWatcher,
        *,
        is_survey: bool = False,
        tolerated: tuple[type[Exception], ...] = (),
    ) -> None:
        self.built = built
        self.steps = steps
        self.is_survey = is_survey
        self.tolerated = tolerated
        self.saved = SavedState()
        self.stateful: dict[KeyPath, Any] = {}
        self.arrays: dict[KeyPath, Any] = {}
        self.inner_arrays: dict[KeyPath, Any] = {}
        self.parents: list[str] = []
        self._handler_for = handler_for
        self._first_paths: dict[int, KeyPath] = {}
        self._alive: list[object] = []  # so that no id is used twice
        self._attributes: collections.deque[_Attribute] = collections.deque()

    def collect(self, sections: Mapping[str, Mapping[str, object]]) -> SavedState:
        """Walk over the entries, and then over the modules' attributes, which often refer to other entries."""
        for section, entries in sections.items():
            for name, value in entries.items():
                self.saved.entries(section)[name] = self.visit(value, (section, name))
        self._collect_attributes()
        return self.saved

    def visit(self, value: Any, path: KeyPath) -> Any:
        """The form in which a value is stored."""
        if type(value) in SCALARS:
            return value
        if len(path) > DEEPEST:
            raise TooDeepError(
                f"Cannot save {dotted(path[1:6])}...: it is nested more than {DEEPEST} deep. Use a flat list instead."
            )
        handler = self._handler_for(value)
        record = Record()
        # What is in a state dict is a copy, or is loaded by its owner, so it has no identity that dt could keep.
        if STATEFUL not in self.parents or handler.kind == STATEFUL:
            if self.is_survey:
                self.note_built(value, path, handler.describe(value), is_listed=ATTRIBUTES not in path)
            elif STATEFUL not in self.parents:
                self._adopt(value, path, handler)
            if handler.has_identity and (first := self._identify(value, path, record)) is not None:
                self.saved.layout.records[path] = record
                return self._alias_value(value, path, first)
        self.parents.append(handler.kind)
        try:
            stored = handler.collect(value, path, record, self)
        finally:
            self.parents.pop()
        if record:
            self.saved.layout.records[path] = record
        return stored

    def visit_all(self, items: Iterable[tuple[Hashable, object]], path: KeyPath) -> list[tuple[Hashable, object]]:
        """The stored form of a value's children, with their keys."""
        return [(key, value if type(value) in SCALARS else self.visit(value, (*path, key))) for key, value in items]

    def visit_apart(self, value: object, path: KeyPath) -> Any:
        """``visit`` for a part of a module that dt restores itself, so that it does not count as in a state dict."""
        parents, self.parents = self.parents, []
        try:
            return self.visit(value, path)
        finally:
            self.parents = parents

    def note_built(self, value: object, path: KeyPath, description: str, *, is_listed: bool) -> None:
        """In a survey: record that the program has built this."""
        self.built.add(path, value)
        self.built.descriptions[path] = description
        if is_listed:
            self.built.listed[path] = description

    def claim(self, value: object, path: KeyPath) -> KeyPath:
        """The first path at which the walk has met this object."""
        self._alive.append(value)
        return self._first_paths.setdefault(id(value), path)

    def _adopt(self, value: object, path: KeyPath, handler: Collects) -> None:
        """Let a new entry count as built, and also a new object that a resume could not build and hand to its users.

        That is only done where no other object was built, or where that one has been freed: every name for it has
        then been bound to the new one, so the loop expects to find the saved content in it.
        """
        is_irreplaceable = handler.kind == STATEFUL or isinstance(value, nn.Parameter)
        if not (is_irreplaceable or is_entry(path)) or self.built.at(path) is not ABSENT:
            return
        description = self.built.descriptions.get(path)
        is_alike = description is None or (is_irreplaceable and description == handler.describe(value))
        if is_alike and self.built.origin_of(value, path) is None:
            self.built.add(path, value)

    def _identify(self, value: object, path: KeyPath, record: Record) -> KeyPath | None:
        """Record the object's origin. If the walk has met it before, returns where."""
        if origin := self.built.origin_of(value, path):
            record["origin"] = origin
        first = self.claim(value, path)
        if first == path:
            return None
        record["alias_of"] = first
        return first

    def _alias_value(self, value: object, path: KeyPath, first: KeyPath) -> object:
        """Readers of the file find a tensor or a state dict under each of its names. ``torch.save`` stores it once."""
        if ATTRIBUTES in path:
            return None
        if isinstance(value, Tensor):
            return value
        return self.saved.value_at(first) if first in self.stateful else None

    def add_attribute(self, value: object, path: KeyPath, built_path: KeyPath) -> None:
        """Have a module's attribute stored, unless it turns out to be as it was built."""
        self._attributes.append(_Attribute(value, path, built_path))

    def _collect_attributes(self) -> None:
        pending, self._attributes = self._attributes, collections.deque()
        for attribute in pending:
            self._collect_attribute(attribute)

    def _collect_attribute(self, attribute: _Attribute) -> None:
        value, path, built_path = attribute
        saved, records = self.saved, self.saved.layout.records
        tables: list[dict[KeyPath, Any]] = [records, saved.attributes, saved.layout.built, self.inner_arrays]
        sizes = [len(table) for table in tables]
        records_before, attributes_before = len(records), len(saved.attributes)
        try:
            stored = self.visit_apart(value, path)
            is_unchanged = self._compare(stored, built_path, _newest(records, records_before))
        except TooDeepError:  # a graph of some library's, as likely as not, and the user has not listed it
            stored, is_unchanged = None, True
        self._collect_attributes()  # of the modules within this one
        if is_unchanged and len(saved.attributes) == attributes_before:
            for table, size in zip(tables, sizes, strict=True):
                for key in _newest(table, size):
                    del table[key]
            return
        saved.attributes[path] = stored
        if built := self.built.attributes.get(built_path):
            saved.layout.built |= {
                at: self.built.descriptions[at] for at in built.records.keys() & self.built.descriptions
            }

    def _compare(self, stored: object, built_path: KeyPath, records: dict[KeyPath, Record]) -> bool:
        """Whether an attribute is as it was built. A survey records how that is."""
        identities = [(record.get("origin"), record.get("class_name")) for record in records.values()]
        digest = digest_tree(stored), identities
        if self.is_survey:
            kept = map_leaves(stored, copy_leaf) if size_of(stored) <= _LARGEST_COPY else ABSENT
            self.built.attributes[built_path] = BuiltAttribute(digest, kept, records)
        built = self.built.attributes.get(built_path)
        return built is not None and built.digest == digest


def _newest(table: dict[KeyPath, T], size_before: int) -> dict[KeyPath, T]:
    """The rows that have been added since the table had that size."""
    return dict(itertools.islice(reversed(table.items()), len(table) - size_before))


def copy_leaf(path: KeyPath, value: object) -> object:
    """A copy on the CPU, for ``map_leaves``."""
    if isinstance(value, Tensor):
        return value if value.is_meta else value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)

"""Plans how to give the live objects their saved content. Planning checks all that it can, and changes nothing."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple, Protocol

from .._common.errors import truncated_list
from .._files.trees import SCALARS, KeyPath, values_of
from .built import Built
from .classes import Classes
from .devices import Devices
from .saved import (
    ABSENT,
    ATTRIBUTES,
    GENERATOR,
    OBJECT,
    PER_RANK,
    RESOURCE,
    STATEFUL,
    Record,
    SavedState,
    View,
    is_entry,
    is_within,
    name_of,
)
from .steps import StepWatcher

_NEED_STATE = (STATEFUL, GENERATOR, OBJECT)  # to drop a new one of these would leave it running and never saved


class Request(NamedTuple):
    """What the caller of ``resume`` has asked for, and in which situation."""

    allow_changed: list[str]
    allow_missing: list[str]
    allow_unexpected: list[str]
    keep_settings: list[str]
    is_read_only: bool


class Item(NamedTuple):
    """One saved value."""

    path: KeyPath
    stored: Any
    record: Record
    template: Any = ABSENT  # the live object that has what the checkpoint cannot hold for it, such as functions


class Restores(Protocol):
    """The part of a handler that a ``Plan`` uses."""

    kind: str
    has_identity: bool

    def fits(self, live: Any, item: Item, plan: Plan) -> bool: ...

    def build(self, item: Item, plan: Plan) -> Any: ...

    def check(self, live: Any, item: Item, plan: Plan) -> Any: ...

    def restore(self, live: Any, content: Any) -> None: ...


class Handlers(Protocol):
    """The table of handlers."""

    def for_value(self, value: object) -> Restores: ...

    def for_kind(self, kind: str) -> Restores: ...


class Step(NamedTuple):
    """One change to a live object."""

    live: object
    run: Callable[[], object]


class Plan:
    """Walks over the saved values, picks the object that is to take each, and has its handler check that it fits.

    Attributes:
        steps: What restores the state, in order. An object's children come before it.
        restored: The objects with a state dict that will be loaded, by their path in the checkpoint.
        module_tensors: Likewise the modules' parameters and buffers.
        arrays: Likewise the other tensors and arrays.
        inner: What is inside the live objects' state dicts, as far as they have been asked.
        stand_ins: Objects that a ``defaultdict``'s factory has made for paths at which the program has built none.
        reads: For a module, the action that reads its tensors from the file straight into it.
        live: For a rollback within a running job, what a save would store now. Otherwise None.
        is_evaluator: Whether the job only reads, and has no optimizer. It sets its modules up in its own way.
    """

    def __init__(
        self,
        handlers: Handlers,
        saved: SavedState,
        built: Built,
        watcher: StepWatcher,
        request: Request,
        kept_fresh: Iterable[KeyPath],
    ) -> None:
        self.saved, self.built, self.watcher, self.request = saved, built, watcher, request
        self.steps: list[Step] = []
        self.warnings: list[str] = []
        self.restored: dict[KeyPath, Any] = {}
        self.module_tensors: dict[KeyPath, Any] = {}
        self.arrays: dict[KeyPath, Any] = {}
        self.inner: dict[KeyPath, Any] = {}
        self.stand_ins: dict[KeyPath, object] = {}
        self.reads: Mapping[KeyPath, Callable[[], None]] = {}
        self.live: SavedState | None = None
        self.is_evaluator = False
        self.classes = Classes(built)
        self.devices = Devices(saved, built)
        self._handlers = handlers
        self._records = records = saved.layout.records
        self._results: dict[KeyPath, object] = {}  # what is to stand at the paths that others refer to
        self._referred_to = {record["alias_of"] for record in records.values() if "alias_of" in record}
        self._referred_to |= {view["owner"] for view in saved.layout.views.values()}
        self._reserved_ids = {id(built.at(record["origin"])) for record in records.values() if "origin" in record}
        self._used_ids: set[int] = set()
        self._moved: tuple[KeyPath, KeyPath] | None = None  # origins within the first are looked for in the second
        self._kept_fresh = set(kept_fresh)
        self._added: set[KeyPath] = set()  # new objects of the program's, and the containers around them
        self._find_additions()
        self._parents = {path[:-1] for path in (*records, *self._kept_fresh, *self._added)}
        self._paths_by_kind: dict[str | None, list[KeyPath]] = collections.defaultdict(list)
        for path, record in records.items():
            self._paths_by_kind[record.get("kind")].append(path)
        self._attributes: dict[KeyPath, dict[str, object]] = collections.defaultdict(dict)
        for path, stored in saved.attributes.items():
            self._attributes[path[:-2]][str(path[-1])] = stored

    def _find_additions(self) -> None:
        for path in self.built.listed:
            live = self.built.at(path)
            if is_entry(path) or not self.program_changed(path) or id(live) in self._reserved_ids:
                continue
            kind = self._handlers.for_value(live).kind
            if kind == RESOURCE and self.saved.value_at(path) is None:
                self._kept_fresh.add(path)
            elif kind in _NEED_STATE and type(self.saved.value_at(path)) in SCALARS and path not in self._records:
                self._added.update(path[:length] for length in range(3, len(path) + 1))

    # The walk

    def add_section(self, section: str, entries: Mapping[str, object]) -> None:
        """Plan for the entries of ``state`` or ``per_rank``."""
        stored = self.saved.entries(section)
        missing = [name for name in entries if name not in stored and self._is_missing((section, name))]
        if missing:
            present = truncated_list([repr(name) for name in stored]) or "none"
            raise ValueError(
                f"it has no entry {truncated_list([repr(name) for name in missing])}, only {present}. If this is "
                "a new run, use a new folder. To continue this run with a fresh entry, pass "
                f"resume(allow_missing={missing})."
            )
        for name in dict.fromkeys([*entries, *stored]):
            path = (section, name)
            if name not in stored:
                if not self.program_changed(path):  # the run has deleted it
                    self._replace_entry(entries, path, ABSENT)
            elif name not in entries and (path in self.saved.layout.built or self.request.is_read_only):
                self.leave_out(path)
            else:
                result = self.visit(stored[name], path)
                if result is not ABSENT and result is not entries.get(name, ABSENT):
                    self._replace_entry(entries, path, result)

    def _is_missing(self, path: KeyPath) -> bool:
        return path in self.built.listed and self.program_changed(path) and not self.may_be_missing(path)

    def _replace_entry(self, entries: Mapping[str, object], path: KeyPath, value: object) -> None:
        name = str(path[1])
        # Unless the run has assigned to this entry, the loop may well not read it from the mapping.
        if not isinstance(entries, MutableMapping) or (path in self.built.listed and self.program_changed(path)):
            raise ValueError(
                f"{name!r} is a {type(entries.get(name)).__name__} here, which cannot take the saved "
                f"{type(value).__name__} in place. Build it as the checkpoint's run did."
            )
        if value is ABSENT:
            self.steps.append(Step(entries, functools.partial(entries.pop, name)))
        else:
            self.steps.append(Step(entries, functools.partial(entries.__setitem__, name, value)))

    def visit(self, stored: Any, path: KeyPath) -> Any:
        """The object that is to stand at a path. ABSENT if what the program has put there is to stay."""
        if path in self._kept_fresh:
            return ABSENT
        if path in self._added and values_of(stored) is None:
            self._refuse_unless_allowed(path)
            return ABSENT
        record = self._records.get(path, Record())
        if not record and type(stored) in SCALARS:
            return stored
        if path in self._results:
            return self._results[path]
        if "alias_of" in record:
            return self._visit_alias(stored, path, record)
        item = Item(path, stored, record)
        return self._visit_item(item, self._candidate(item))

    def _candidate(self, item: Item) -> Any:
        """The live object that should take the saved content, if there is one."""
        candidate = self.built_at(item.record.get("origin"))
        if candidate is ABSENT and self.program_changed(item.path):  # the user has put it there for the resume
            candidate = self.built_at(item.path)
            candidate = ABSENT if id(candidate) in self._reserved_ids else candidate
        return ABSENT if id(candidate) in self._used_ids else candidate

    def _visit_item(self, item: Item, live: Any) -> Any:
        """Plan to restore a saved value into ``live`` if that fits, and else into a new object. Returns the target."""
        kind = item.record.get("kind")
        handler = self._handlers.for_kind(kind) if kind else self._handlers.for_value(item.stored)
        candidates = [] if live is ABSENT else [self._handlers.for_value(live), handler]
        if fitting := next((candidate for candidate in candidates if candidate.fits(live, item, self)), None):
            handler, item = fitting, item._replace(template=live)
            self._used_ids.add(id(live))
        else:
            item = item._replace(template=self.value_before_restore(item.path))
            live = handler.build(item, self)
            if live is not ABSENT and handler.kind == STATEFUL:
                handler = self._handlers.for_value(live)
        if item.path in self._referred_to:
            self._results[item.path] = live
        if live is not ABSENT and handler.has_identity:
            content = handler.check(live, item, self)
            if content is not ABSENT:
                self.steps.append(Step(live, functools.partial(handler.restore, live, content)))
        return live

    def _visit_alias(self, stored: object, path: KeyPath, record: Record) -> Any:
        first = record["alias_of"]
        first_record = self._records.get(first, Record())
        first_origin = first_record.get("origin", first)
        own = self.built_at(record.get("origin"))
        if own is ABSENT:
            return self.visit(self.saved.value_at(first), first)
        if own is self.built_at(first_origin) or ATTRIBUTES in path or id(own) in self._used_ids:
            return own
        # This program has built an object of its own here, or lists only this name. It gets the content too.
        apart = copy.copy(self)
        apart._results, apart._moved, apart.reads = {}, (first_origin, record["origin"]), {}
        apart.arrays, apart.module_tensors = {}, {}
        content = self.saved.value_at(first) if stored is None else stored
        return apart._visit_item(Item(first, content, first_record), own)

    def children(self, path: KeyPath, stored: Mapping[Any, object], own: Mapping[Any, object]) -> dict[Hashable, Any]:
        """What is to stand under each key of a container or an object that now holds ``own``."""
        content = {}
        for key, value in stored.items():
            result = self.visit(value, (*path, key))
            if result is ABSENT:
                result = own.get(key, ABSENT)
            if result is not ABSENT:
                content[key] = result
        for key, value in own.items():
            if key not in stored and self._stays((*path, key)):
                content[key] = value
        return content

    def _stays(self, path: KeyPath) -> bool:
        """Whether a live value that the checkpoint lacks is kept."""
        if path in self._added:
            self._refuse_unless_allowed(path)
            return True
        was_deleted = path in self.saved.layout.built and not self.program_changed(path)
        return path in self._kept_fresh or (self.may_be_missing(path) and not was_deleted)

    def _refuse_unless_allowed(self, path: KeyPath) -> None:
        if not self.may_be_missing(path) and not self.names_within(path):
            name = name_of(path)
            raise ValueError(
                f"it has no state for {name!r}. To continue with a fresh one, pass resume(allow_missing=[{name!r}])."
            )

    def leave_out(self, path: KeyPath) -> None:
        """Drop saved state that this program no longer has, or raise if the user has not allowed that."""
        name, argument = name_of(path), "per_rank" if path[0] == PER_RANK else "state"
        if not self.request.is_read_only and name not in self.request.allow_unexpected:
            raise ValueError(
                f"it holds {name!r}, which is not in {argument}. Later checkpoints would lack it, and pruning may "
                f"delete the last copy. Put it into {argument} before resume(), or pass "
                f"resume(allow_unexpected=[{name!r}]) to drop it."
            )

    # What handlers ask

    def built_at(self, path: KeyPath | None) -> Any:
        """The object that this program has built at a path, or ABSENT."""
        if path is not None and self._moved is not None and is_within(path, self._moved[0]):
            path = (*self._moved[1], *path[len(self._moved[0]) :])
        return self.built.at(path)

    def value_before_restore(self, path: KeyPath) -> Any:
        """What stood at a path before the restore, or ABSENT."""
        first = self.built_before(path)
        return self.inner.get(path, self.stand_ins.get(path, ABSENT)) if first is ABSENT else first

    def built_before(self, path: KeyPath) -> Any:
        """What the program has built at a path, following the containers around it if the run has moved them."""
        for end in range(len(path) - 1, 1, -1):
            container = self.built_at(self._records.get(path[:end], {}).get("origin", path[:end]))
            origin = self.built.origin_of(container, ())  # its first, under which its content is known
            if origin and (first := self.built.at((*origin, *path[end:]))) is not ABSENT:
                return first
        return self.built_at(path)

    def was_none(self, path: KeyPath) -> bool:
        """Whether this is the path of a module's attribute that the program has built as None."""
        prefix, dot, name = str(path[-1]).rpartition(".")
        layer = self.built.layers.get(path[:-2], {}).get(prefix + dot)
        return path[-2] == ATTRIBUTES and layer is not None and layer.attributes.get(name, ABSENT) is None

    def owner_of(self, view: View) -> Any:
        """The array that is to stand where the owner of a saved view stood."""
        path = view["owner"]
        is_in_a_module = path not in self._records and path not in self.built.listed and path in self.built.descriptions
        return self.built_at(path) if is_in_a_module else self.visit(self.saved.value_at(path), path)

    def program_changed(self, path: KeyPath) -> bool:
        """Whether this program has built something else at a path than the checkpoint's program did."""
        return self.built.descriptions.get(path) != self.saved.layout.built.get(path)

    def is_claimed(self, live: object) -> bool:
        """Whether a live object is restored in place at some path."""
        return id(live) in self._reserved_ids or id(live) in self._used_ids

    def attributes_of(self, path: KeyPath) -> dict[str, object]:
        """The stored attributes of a module or a container."""
        return self._attributes.get(path, {})

    def add_records(self, records: Mapping[KeyPath, Record], descriptions: Mapping[KeyPath, str]) -> None:
        """Take in the records of a value that is restored as it was built, and not from the checkpoint."""
        self._records.update(records)
        self._parents.update(path[:-1] for path in records)
        self.saved.layout.built.update({path: descriptions[path] for path in records if path in descriptions})

    def has_within(self, path: KeyPath, *kinds: str) -> bool:
        """Whether a value of one of these kinds was saved somewhere inside a path."""
        return any(inner != path and is_within(inner, path) for kind in kinds for inner in self._paths_by_kind[kind])

    def is_plain_data(self, path: KeyPath) -> bool:
        """Whether a container that holds only scalars can be taken as it is stored."""
        return path not in self._parents and not self.names_within(path)

    def keeps_fresh(self, path: KeyPath) -> bool:
        """Whether a value stays as it was built, because it was saved for another world size."""
        return path in self._kept_fresh

    def may_be_missing(self, path: KeyPath) -> bool:
        """Whether ``allow_missing`` names this path."""
        return bool(self.request.allow_missing) and name_of(path) in self.request.allow_missing

    def names_within(self, path: KeyPath, names: list[str] | None = None) -> list[str]:
        """The names, by default those in ``allow_missing``, that are within this path, without its own name."""
        names = self.request.allow_missing if names is None else names
        prefix = f"{name_of(path)}." if names else ""
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

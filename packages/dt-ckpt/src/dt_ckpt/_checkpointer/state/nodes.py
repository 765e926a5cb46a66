"""A value as it is now (``Node``), as it was built (``Built``) and as it was saved (``Match``), and its ``Handler``."""

from __future__ import annotations

import dataclasses
import enum
import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from ..._torch_files.trees import KeyPath
from .classes import Classes, display_name
from .devices import Devices
from .mapped import FileMapping, FileMappings
from .request import Request
from .saved import ABSENT, STATEFUL, Record, SavedState, name_of
from .steps import StepWatcher


class Role(enum.Enum):
    """What a value is to its holder. A container passes its own role on."""

    LISTED = enum.auto()  # an entry, or within an entry's containers. It is stored whole, or refused.
    FIELD = enum.auto()  # within a listed dataclass or namespace. It is stored whole, but a lock may stay as built.
    STATE_DICT = enum.auto()  # within a state dict. It is stored whole, and has no identity that dt could keep.
    WEIGHT = enum.auto()  # a module's parameter or persistent buffer
    ATTRIBUTE = enum.auto()  # it is stored if it has changed, or if it is a tensor, an array or a generator
    DATA = enum.auto()  # within a Dataset, or a non-persistent buffer. It is stored only if it has changed.


WHOLE = (Role.LISTED, Role.FIELD, Role.STATE_DICT, Role.WEIGHT)


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    """One live value at one path."""

    holder: Node | None
    key: Hashable
    value: Any
    handler: Handler
    role: Role
    depth: int
    mappings: FileMappings
    children: dict[Any, Any] = dataclasses.field(default_factory=dict)  # nodes and constants
    first: Node | None = None  # the node at which the walk has met the same object before
    state: Any = None  # its state dict, if it has one
    # What a save finds as it compares.
    replaces: Built | None = None  # what was built under this key
    origin: Built | None = None  # this very object, if it was built
    baseline: Built | None = None
    is_changed: bool = False  # whether it, or anything within it, has to be stored

    @property
    def path(self) -> KeyPath:
        """The keys that lead to it."""
        return _path_of(self)

    @property
    def mapping(self) -> FileMapping | None:
        """The file that an array lies in."""
        return self.mappings.under(self.value)

    @property
    def has_identity(self) -> bool:
        """Whether a resume keeps it the same object."""
        return self.handler.has_identity and (self.role is not Role.STATE_DICT or self.handler.kind == STATEFUL)

    @property
    def is_in_place(self) -> bool:
        """Whether it stands where it was built."""
        return self.replaces is not None and self.replaces is (self.origin if self.has_identity else self.baseline)


@dataclasses.dataclass(slots=True, eq=False)
class Built:
    """One value as it was when the run began. An object that stood at several paths has only one."""

    holder: Built | None
    key: Hashable
    reference: Callable[[], Any]
    cls: type
    handler: Handler
    description: str
    children: dict[Any, Any]  # built values and constants
    content: Any = None  # what the handler needs to tell later whether it has changed, apart from its children
    # What counts as changed without a comparison.
    has_changed: bool = False
    changed_keys: frozenset[Hashable] = frozenset()
    # For tensors, arrays and generators.
    is_data: bool = False  # whether it is left out of a checkpoint while it is unchanged
    mapping: FileMapping | None = None
    copy: Any = None  # of a small non-persistent buffer, for a rollback
    requires_grad: bool = False
    memory_owner: Built | None = None  # the array that it lay within

    @property
    def path(self) -> KeyPath:
        """Its origin."""
        return _path_of(self)

    @property
    def value(self) -> Any:
        """The object, or ABSENT if the run has dropped it and it has been freed."""
        value = self.reference()
        return ABSENT if value is None else value

    def own_children(self) -> dict[Hashable, Built]:
        """The children whose origin leads through it."""
        children = self.children.items()
        return {key: each for key, each in children if type(each) is Built and each.holder is self and each.key == key}

    def all_within(self) -> list[Built]:
        """It, and all values whose origin leads through it."""
        found = [self]
        for built in found:  # it grows
            found += built.own_children().values()
        return found

    def mark_as_changed(self, key: Hashable, *, with_all_within: bool) -> None:
        """Have each save store a child. Within a module or an optimizer, the comparison still decides."""
        self.changed_keys |= {key}
        child = self.children.get(key)
        pending = [child] if with_all_within and type(child) is Built and child.holder is self else []
        for built in pending:  # it grows
            if built.handler.kind != STATEFUL:
                built.has_changed, built.changed_keys = True, frozenset(built.children)
                pending += built.own_children().values()


def _path_of(node: Node | Built) -> KeyPath:
    """It is not kept, since the paths of a long linked list would take gigabytes."""
    keys = []
    while node.holder is not None:
        keys.append(node.key)
        node = node.holder
    return tuple(reversed(keys))


class Resume(NamedTuple):
    """What is the same for all matches of one resume. Handlers only read it."""

    saved: SavedState
    request: Request
    is_rollback: bool  # whether this process has run on since its objects were built
    is_a_new_rank: bool  # whether the checkpoint's run had no such rank
    is_evaluator: bool  # whether the job only reads, and has no optimizer. It sets its modules up in its own way.
    is_built_as_before: Callable[[KeyPath], bool]  # whether the digests say so
    kept_fresh: Collection[KeyPath]  # what stays as it was built, because it was saved for another world size
    stateful: list[object]  # the program's objects that have a state dict
    reads: Mapping[KeyPath, Callable[[], None]]  # for a module or an optimizer, what reads its tensors into place
    classes: Classes
    devices: Devices
    watcher: StepWatcher


@dataclasses.dataclass(eq=False)
class Match:
    """One stored value, and the live object that is to take it."""

    resume: Resume
    holder: Match | None
    path: KeyPath
    place: KeyPath  # the origin of what the checkpoint's program had built under this key, if it had built anything
    stored: Any
    record: Record
    handler: Handler
    replaces: Built | None = None  # what this program has built under this key
    replaces_a_used_object: bool = False  # whether that object takes the content of another path
    is_in_state_dict: bool = False
    baseline: Built | None = None
    target: Any = ABSENT  # ABSENT leaves what is there
    is_new: bool = True  # whether the target was made for this resume
    same_as: Match | None = None
    children: dict[Any, Any] = dataclasses.field(default_factory=dict)  # matches, and values that need none
    values: dict[Any, Any] = dataclasses.field(default_factory=dict)  # what is to stand under each key
    attributes: Match | None = None  # those of a module, an optimizer or a container
    plain_items: Any = None  # in place of children and values, for a sequence or a set of constants

    @property
    def name(self) -> str:
        """The name that the user knows."""
        return name_of(self.path)

    @property
    def anchor(self) -> KeyPath:
        """The origin of its baseline in the checkpoint's program."""
        return self.record.get("origin", self.place)

    @property
    def is_edited(self) -> bool:
        """Whether this program has built another type or shape under this key than the checkpoint's program did."""
        before, holder = self.resume.saved.layout.built.get(self.place), self.holder and self.holder.baseline
        if (self.replaces and self.replaces.description) == before:
            return False
        if holder is None or self.replaces is None or (before is not None and self.replaces.handler.kind == STATEFUL):
            return True
        # The digests know more than the descriptions, which a save records only where it has a baseline.
        return not self.resume.is_built_as_before((*holder.path, self.place[-1]))

    @property
    def present(self) -> Any:
        """What stands under this key now, or ABSENT. To find that out may take a call of ``state_dict()``."""
        return ABSENT if self.holder is None else self.holder.present_children.get(self.place[-1], ABSENT)

    @functools.cached_property
    def present_children(self) -> Mapping[Any, Any]:
        """What the target holds now, or for a new one, what the object that it replaces holds."""
        return self.handler.present_children(self)

    def saved_class(self, bases: type | tuple[type, ...] = object) -> Any:
        """The class that it was saved from. None if that cannot be had, and the user lets the present value stay."""
        if self.baseline is not None and "changes_only" in self.record:
            return self.baseline.cls
        name = self.record["class_name"]
        try:
            kind = self.resume.classes.find(name)
            if not issubclass(kind, bases):
                raise LookupError("the class of that name now has another base. Change it back")
        except LookupError as error:
            problem = f"{self.name!r} is a {display_name(name)} that the run has made, and {error}"
            self.resume.request.refuse_unless_missing_is_allowed(self.path, problem, "to do without it")
            return None
        return kind


class Turn(enum.IntEnum):
    """When a write is made."""

    FIRST = enum.auto()
    IN_ORDER = enum.auto()  # a value before its holder
    LAST = enum.auto()


class Write(NamedTuple):
    """One change to a live object, and what the user is to be told about it."""

    run: Callable[[], object]
    turn: Turn = Turn.IN_ORDER
    warning: str = ""
    note: str = ""


class Handler:
    """Saves and restores one kind of value. A new kind takes a subclass, and a line in ``handlers/table.py``.

    Attributes:
        kind: Its name in a record.
        has_identity: Whether its values are filled in place. If not, ``new`` makes them from ``match.values``.
        is_keyed: Whether each child counts by itself, as in a dict. A list is one value.
        is_held: Whether dt keeps a built value alive. Others are held weakly, so what the run replaces is freed.
    """

    kind = ""
    has_identity = True
    is_keyed = False
    is_held = False

    def matches(self, value: Any) -> bool:
        """Whether this is the handler for values of this one's type."""
        raise NotImplementedError

    def refined(self, value: Any) -> Handler:
        """The handler for this very value, where its type does not decide."""
        return self

    def describe(self, value: Any) -> str:
        """Enough about a value to tell whether two programs have built the same sort of thing."""
        return type(value).__name__

    # Walking

    def state_of(self, value: Any) -> object:
        """Its state dict, if it has one."""
        return None

    def children(self, value: Any) -> Mapping[Any, object]:
        """What it holds, apart from its state dict."""
        return {}

    def parts(self, node: Node) -> Iterable[tuple[Role, Mapping[Any, object]]]:
        """All that it holds, by role."""
        return [(node.role, self.children(node.value))]

    def remember(self, node: Node, built: Built) -> None:
        """Fill in ``built.content``."""

    def summary(self, built: Built) -> object:
        """What has to be equal, beside its children, if two programs have built the same."""
        return built.description, built.content

    def reference(self, value: Any) -> Callable[[], Any]:
        """What ``Built`` holds it by."""
        if self.is_held or not type(value).__weakrefoffset__:
            return lambda: value
        return weakref.ref(value)

    # Saving

    def has_changed(self, node: Node, baseline: Built) -> bool:
        """Whether it differs from ``baseline.content``."""
        return False

    def is_stored_whole(self, node: Node) -> bool:
        """Whether all of it is stored, changed or not."""
        return node.role in WHOLE

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        """The stored form of the whole value, given its children's. What that does not say goes into ``record``."""
        raise NotImplementedError

    # Matching

    def fits(self, live: Any, match: Match) -> bool:
        """Whether a live object is of a sort that can take the stored content in place."""
        return False

    def new(self, match: Match) -> Any:
        """An object for the stored content, or ABSENT to leave what is there."""
        raise NotImplementedError

    def saved_children(self, match: Match) -> Mapping[Any, object]:
        """The inverse of ``store``."""
        return {}

    def inherits(self, match: Match, key: Hashable) -> bool:
        """Whether a child of the baseline stays, although the whole value was stored without it."""
        return False

    def present_children(self, match: Match) -> Mapping[Any, object]:
        """See ``Match.present_children``."""
        live = match.present if match.is_new else match.target
        return self.children(live) if live is not ABSENT and self.matches(live) else {}

    # Checking

    def check(self, match: Match) -> Iterable[Write]:
        """Raise ``ValueError`` unless the content fits, and return the writes. Change nothing."""
        return ()

    def check_changes(self, match: Match, baseline: Built) -> Iterable[Write]:
        """``check`` where only changes are stored. A value without children has none, and is being rolled back."""
        return self.check(match)


def refuse_to_roll_back(match: Match) -> None:
    """For a value of which dt has no copy."""
    problem = (
        f"{match.name!r} has changed since that checkpoint, which does not hold it because it was still as built. "
        "Roll back in a new process"
    )
    match.resume.request.refuse_unless_missing_is_allowed(match.path, problem, "to keep it")

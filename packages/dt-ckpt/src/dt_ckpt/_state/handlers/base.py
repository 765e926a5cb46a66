"""What a handler does in a walk, a save and a resume, and the writes that it returns."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from ..nodes import WHOLE, Built, Match, Node, Role
from ..saved import ABSENT, Record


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

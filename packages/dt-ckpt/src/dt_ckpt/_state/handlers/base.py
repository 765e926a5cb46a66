"""What a handler is. A new kind of state takes a subclass, and a line in ``table.py``."""

from __future__ import annotations

from typing import Any

from ..._files.trees import KeyPath
from ..classes import short_name
from ..collect import Collector
from ..plan import Item, Plan
from ..saved import ABSENT, Record, name_of


class Handler:
    """Saves and restores one kind of value. A save calls ``collect``. A resume calls ``fits`` or ``build`` to get the
    object that is to take the saved content, then ``check``, and once all ranks have checked everything, ``restore``.

    Attributes:
        kind: Its name in a ``Record``.
        has_identity: Whether its values change in place. If not, ``build`` returns the finished value.
    """

    kind = ""
    has_identity = True

    def matches(self, value: object) -> bool:
        """Whether this handler is the one for values of this one's type."""
        raise NotImplementedError

    def describe(self, value: Any) -> str:
        """Enough about a value to tell whether two programs have built the same thing."""
        return type(value).__name__

    def collect(self, value: Any, path: KeyPath, record: Record, collector: Collector) -> object:
        """Return the value's stored form, and put what that form does not say into ``record``."""
        raise NotImplementedError

    def fits(self, live: Any, item: Item, plan: Plan) -> bool:
        """Whether a live object is of a sort that can take the saved content in place."""
        return False

    def build(self, item: Item, plan: Plan) -> Any:
        """A new object for the saved content, or ABSENT to leave what is at the path."""
        raise NotImplementedError

    def check(self, live: Any, item: Item, plan: Plan) -> Any:
        """Raise ``ValueError`` unless the content fits, and return it for ``restore``; ABSENT if nothing is to do."""
        return ABSENT

    def restore(self, live: Any, content: Any) -> None:
        """Change the live object."""
        raise NotImplementedError


def saved_class(item: Item, plan: Plan, bases: type | tuple[type, ...] = object) -> Any:
    """The class that an item was saved from. None if it cannot be had, and the user lets the fresh value stay."""
    name = item.record["class_name"]
    try:
        kind = plan.classes.find(name)
        if not issubclass(kind, bases):
            raise LookupError("the class of that name now has another base. Change it back")
    except LookupError as error:
        if plan.may_be_missing(item.path):
            return None
        raise ValueError(
            f"{name_of(item.path)!r} is a {short_name(name)} that the run has made, and {error}, or pass "
            f"resume(allow_missing=[{name_of(item.path)!r}]) to do without it."
        ) from None
    return kind

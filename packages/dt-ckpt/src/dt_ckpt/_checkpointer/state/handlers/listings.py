"""The entries of ``state`` and ``per_rank``, and the attributes of a module, an optimizer or a container."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from ..nodes import Built, Handler, Match, Node, Role, Write
from ..saved import ABSENT


class Listing(dict[Any, object]):
    """Values by name, which dt has gathered for one walk.

    Attributes:
        data: The names of those that are stored only if they have changed.
    """

    data: frozenset[str] = frozenset()


class _ListingHandler(Handler):
    """The holder's handler writes attributes, and this one writes entries."""

    has_identity = False
    is_keyed = True

    def matches(self, value: object) -> bool:
        return type(value) is Listing

    def children(self, value: Listing) -> Listing:
        return value

    def parts(self, node: Node) -> Iterable[tuple[Role, Mapping[Any, object]]]:
        if not node.value.data:
            return [(node.role, node.value)]
        others = {name: value for name, value in node.value.items() if name not in node.value.data}
        return [(node.role, others), (Role.DATA, {name: node.value[name] for name in sorted(node.value.data)})]

    def reference(self, value: object) -> Callable[[], None]:
        return lambda: None  # it would keep alive what the run replaces

    def new(self, match: Match) -> object:
        return ABSENT

    def saved_children(self, match: Match) -> Any:
        return match.stored

    def inherits(self, match: Match, key: Hashable) -> bool:
        return True

    def present_children(self, match: Match) -> Any:
        return {} if match.present is ABSENT else match.present

    def check(self, match: Match) -> Iterator[Write]:
        if match.holder is not None or match.baseline is None:
            return
        entries, saved_descriptions = match.target, match.resume.saved.layout.built
        for name, value in changes_to(entries, match.values).items():
            built = match.baseline.children.get(name)
            # Unless the run has assigned to this entry, the loop may well not read it from the mapping.
            is_edited = isinstance(built, Built) and built.description != saved_descriptions.get((*match.path, name))
            if is_edited or not isinstance(entries, MutableMapping):
                raise ValueError(
                    f"{name!r} is a {type(entries.get(name)).__name__} here, which cannot take the saved "
                    f"{type(value).__name__} in place. Build it as the checkpoint's run did."
                )
            if value is ABSENT:
                yield Write(functools.partial(entries.pop, name))
            else:
                yield Write(functools.partial(entries.__setitem__, name, value))


LISTINGS = _ListingHandler()


def changes_to(present: Mapping[Any, object], wanted: Mapping[Any, object]) -> dict[Any, object]:
    """What has to be set, or as ABSENT deleted, to make the first like the second."""
    changes = {key: value for key, value in wanted.items() if present.get(key, ABSENT) is not value}
    return changes | dict.fromkeys((key for key in present if key not in wanted), ABSENT)

"""What the program had built when the run began. A save compares the live objects with it."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._files.trees import KeyPath
from .saved import ABSENT, Record, View


class BuiltLayer(NamedTuple):
    """One module, without its children."""

    module: weakref.ref[Any]
    class_name: str
    training: bool
    hooks: int
    parameters: frozenset[str]
    buffers: list[str]  # the persistent ones that are not None
    attributes: dict[str, object]  # the values of the constants; ABSENT for the others, which have a BuiltAttribute


class BuiltAttribute(NamedTuple):
    """A module's attribute that can change in place."""

    digest: object
    copy: object  # of its stored form, for a rollback; ABSENT if it is too large to keep
    records: dict[KeyPath, Record]


@dataclasses.dataclass
class Built:
    """Tables by key path. The objects are held weakly where Python allows, so what the run replaces is freed.

    Attributes:
        descriptions: Enough about each object to tell whether another program builds the same.
        listed: Those descriptions that every checkpoint holds: all but what is inside modules.
        stateful: The paths of the objects that have a state dict.
        layers: For each module, its layers by the prefix of their keys.
        attributes: The modules' attributes.
        attribute_names: Those of each plain object.
        requires_grad: Each tensor's flag.
        views: The tensors and arrays that lie within another.
    """

    descriptions: dict[KeyPath, str] = dataclasses.field(default_factory=dict)
    listed: dict[KeyPath, str] = dataclasses.field(default_factory=dict)
    stateful: set[KeyPath] = dataclasses.field(default_factory=set)
    layers: dict[KeyPath, dict[str, BuiltLayer]] = dataclasses.field(default_factory=dict)
    attributes: dict[KeyPath, BuiltAttribute] = dataclasses.field(default_factory=dict)
    attribute_names: dict[KeyPath, list[str]] = dataclasses.field(default_factory=dict)
    requires_grad: dict[KeyPath, bool] = dataclasses.field(default_factory=dict)
    views: dict[KeyPath, View] = dataclasses.field(default_factory=dict)
    _references: dict[KeyPath, Callable[[], object]] = dataclasses.field(default_factory=dict)
    _first_paths: dict[int, KeyPath] = dataclasses.field(default_factory=dict)

    def add(self, path: KeyPath, value: object) -> None:
        """Make ``path`` an origin of ``value``."""
        try:
            self._references[path] = weakref.ref(value)
        except TypeError:
            self._references[path] = lambda: value
        if self.at(self._first_paths.get(id(value))) is not value:
            self._first_paths[id(value)] = path

    def at(self, path: KeyPath | None) -> Any:
        """The object that was built at a path. ABSENT if there was none, or if it has been freed."""
        reference = self._references.get(path or ())
        value = None if reference is None else reference()
        return ABSENT if value is None else value

    def origin_of(self, value: object, path: KeyPath) -> KeyPath | None:
        """Where an object stood when the run began; ``path`` itself if it stood there. None if the run has made it."""
        first = self._first_paths.get(id(value))
        if first is None:
            return None
        if self.at(path) is value:
            return path
        return first if self.at(first) is value else None  # otherwise a freed object has had this id

    def objects(self) -> Iterator[tuple[KeyPath, Any]]:
        """Each built object that is still alive, with its path."""
        for path, reference in self._references.items():
            if (value := reference()) is not None:
                yield path, value

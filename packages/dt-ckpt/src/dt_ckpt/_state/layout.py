"""What a checkpoint records about the state beside its values. It is a stored format."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from .._files.trees import Where, dotted

STATE, PER_RANK = "state", "per_rank"  # the first key of every place

# Two of the kinds. The others name a generator or a record.
OBJECT = "object"  # the value is the result of a state_dict()
MAPPING = "mapping"  # the value is a plain dict in place of a mapping that dt could not build itself


def name_of(where: Where) -> str:
    """A place as the user names it: ``nets.generator`` for ``("state", "nets", "generator")``."""
    return dotted(where[1:])


def is_entry(where: Where) -> bool:
    """Whether this is the place of one of the names in ``state`` or ``per_rank``, and not of something within it."""
    return len(where) == 2


@dataclasses.dataclass
class Layout:
    """Tables by *place*: the keys that lead to a value, such as ``("state", "nets", "generator")``.

    Attributes:
        kinds: What stood at a place whose stored value is of another type.
        sharing: The ``sharing.Position`` of each place whose object or memory is also at another.
        devices: The device type of each tensor that was not on the CPU.
        dtypes: For each optimizer, the dtypes of its parameters.
        initial: A description of what the program itself had put at each place, before it trained or resumed. Where
            the next program puts the same, any difference from the checkpoint is the run's doing, and is restored.
            Where it puts something else, the program has been changed.
        unmoved: Of the places that shared an object at that time, whether each still held it.
        modes: For each module, its frozen parameters and its submodules in ``eval()``.
        frozen: For each parameter that stands outside a module, whether it was frozen.
        classes: For each optimizer and scheduler, the name of its class.
        orders: For each optimizer, the place of each of its parameters, or "" for one that has none.
        settings: For each optimizer and scheduler, the settings that the run is following, as they were built.
    """

    kinds: dict[Where, str] = dataclasses.field(default_factory=dict)
    sharing: dict[Where, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    devices: dict[Where, str] = dataclasses.field(default_factory=dict)
    dtypes: dict[Where, list[str]] = dataclasses.field(default_factory=dict)
    initial: dict[Where, str] = dataclasses.field(default_factory=dict)
    unmoved: dict[Where, bool] = dataclasses.field(default_factory=dict)
    modes: dict[Where, dict[str, Any]] = dataclasses.field(default_factory=dict)
    frozen: dict[Where, bool] = dataclasses.field(default_factory=dict)
    classes: dict[Where, str] = dataclasses.field(default_factory=dict)
    orders: dict[Where, list[str]] = dataclasses.field(default_factory=dict)
    settings: dict[Where, dict[str, str]] = dataclasses.field(default_factory=dict)

    def only(self, wanted: Callable[[Where], bool]) -> Layout:
        """The rows for some places."""
        tables = {}
        for name, table in vars(self).items():
            tables[name] = {where: row for where, row in table.items() if wanted(where)}
        return Layout(**tables)

    def add(self, other: Mapping[str, Mapping[Where, Any]]) -> None:
        """Take in the rows of another's ``vars()``. Tables that a later release has added are left out."""
        for name, table in vars(self).items():
            table.update(other.get(name, {}))

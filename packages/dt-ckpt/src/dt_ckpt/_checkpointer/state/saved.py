"""One rank's state as a checkpoint holds it. All of it is plain values, and it is a stored format."""

from __future__ import annotations

import dataclasses
from typing import Any, Final, TypedDict

from torch import Tensor

from ..._torch_files.trees import KeyPath, dotted, value_at

STATE, PER_RANK = "state", "per_rank"  # the first key of every path
ATTRIBUTES = "__attributes__"  # a key that leads from a module, an optimizer or a container to its own attributes

ABSENT: Final[Any] = object()  # stands for no value, where None is one

# The values of Record["kind"].
STATEFUL = "state dict"
GENERATOR = "generator"
OBJECT = "object"
FROZEN = "frozen dataclass"
TENSOR = "tensor"
ARRAY = "array"
ENUM = "enum"
TUPLE = "tuple"
LIST = "list"
DICT = "dict"
PAIRS = "dict with objects as keys"
SET = "set"
FUNCTION = "function"
FILE = "file"
RESOURCE = "resource"
OPAQUE = "opaque"

Settings = dict[str, str]  # an optimizer's or a scheduler's, as text under names such as "param_groups.0.lr"


class ModuleChanges(TypedDict, total=False):
    """What the run has done to a module's structure. A layer is named by the prefix of its keys, such as ``"0."``."""

    training: dict[str, bool]  # the layers whose mode it has changed
    layers: dict[str, str | None]  # the class of each layer that it has added or exchanged; None if it has removed one
    parameters: list[str]  # those that it has added to a layer or removed from one
    unsaved_buffers: list[str]  # which of the saved attributes are non-persistent buffers
    set_up: list[str]  # flags that it has turned on in a layer which has also gained a hook, a function or a resource


class DdpState(TypedDict):
    """What a DistributedDataParallel wrapper remembers."""

    gradient_order: list[str]  # the parameters' names, in the order that it has grouped them by; empty if it has not
    syncs_buffers: bool  # at the next forward pass


class Record(TypedDict, total=False):
    """What the stored value at a path does not say itself. Most values that the run has made need none."""

    kind: str  # names the handler, if the stored value's type does not
    origin: KeyPath
    alias_of: KeyPath  # the same object stood at that path too, and is stored there
    changes_only: bool  # the stored value is a dict of the keys that differ from the baseline, or None if none does
    removed: list[Any]  # the baseline's keys that the run has deleted
    class_name: str  # "module:qualified name"; for a generator, a function or a file, its description
    device: str  # the device type of a tensor or a module, unless that is the CPU
    is_unchanged: bool  # for a tensor, an array or a generator that is stored although it is as it was built
    is_mapped: bool  # for a tensor or an array whose file the run has written to
    fields: tuple[str, ...]  # for a named tuple
    order: list[Any]  # a set's numbers as it gives them, or the keys of a dict that the run has reordered
    slots: int  # for such a set: the size of its hash table, which decides that order
    changes: ModuleChanges
    ddp: list[DdpState]  # for a module: one for each wrapper in it
    parameters: list[str]  # for an optimizer: each parameter's name, or "" for one that is not in the state
    dtypes: list[str]  # for an optimizer: the distinct dtypes of its parameters
    description: str  # of an object with a state dict that the run has made; for a function, its arguments' digest


class View(TypedDict):
    """Where a tensor or an array lies within the memory of another. The numbers count bytes."""

    owner: KeyPath
    offset: int
    strides: tuple[int, ...]
    owner_strides: tuple[int, ...]
    is_new: bool  # whether the run has made it so, and not the program


@dataclasses.dataclass
class Layout:
    """Tables by key path that describe the values.

    Attributes:
        records: See ``Record``.
        built: The type, or the dtype and shape, of what the program had built where something is stored. If the next
            program builds the same, then a stored value of another type is the run's doing.
        digests: Of all that the program had built; see ``program_edits.py``. None if the checkpoint has none.
        views: See ``View``.
        requires_grad: The flags that the run has changed.
        settings: For each optimizer and scheduler, the built settings that the run is following.
    """

    records: dict[KeyPath, Record] = dataclasses.field(default_factory=dict)
    built: dict[KeyPath, str] = dataclasses.field(default_factory=dict)
    digests: dict[str, str] | None = None
    views: dict[KeyPath, View] = dataclasses.field(default_factory=dict)
    requires_grad: dict[KeyPath, bool] = dataclasses.field(default_factory=dict)
    settings: dict[KeyPath, Settings] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class SavedState:
    """The values, and their layout.

    Attributes:
        state: The entries of ``state``, by name.
        per_rank: The entries of ``per_rank``, by name.
        attributes: By key path, the stored attributes of modules, optimizers and containers.
        gradients: By the key path of their tensor. None stands for a gradient that is restored as zeros.
    """

    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    per_rank: dict[str, Any] = dataclasses.field(default_factory=dict)
    attributes: dict[KeyPath, Any] = dataclasses.field(default_factory=dict)
    gradients: dict[KeyPath, Tensor | None] = dataclasses.field(default_factory=dict)
    layout: Layout = dataclasses.field(default_factory=Layout)

    def entries(self, section: str) -> dict[str, Any]:
        """The entries of ``STATE`` or ``PER_RANK``."""
        return self.state if section == STATE else self.per_rank

    def value_at(self, path: KeyPath, default: object = None) -> Any:
        """The stored value at a key path, or ``default``."""
        if ATTRIBUTES not in path:
            return value_at(self.entries(str(path[0])), path[1:], default)
        end = len(path) - path[::-1].index(ATTRIBUTES) + 1
        return value_at(self.attributes, (path[:end], *path[end:]), default)


def name_of(path: KeyPath) -> str:
    """The name that the user knows: ``nets.critic`` for ``("state", "nets", "critic")``."""
    return dotted(tuple(key for key in path[1:] if key != ATTRIBUTES))


def is_entry(path: KeyPath) -> bool:
    """Whether the path is that of a name in ``state`` or ``per_rank``, and not of something within one."""
    return len(path) == 2


def is_within(path: KeyPath, outer: KeyPath) -> bool:
    """Whether ``path`` is ``outer`` or leads through it."""
    return path[: len(outer)] == outer

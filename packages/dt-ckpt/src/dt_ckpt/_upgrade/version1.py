"""Turns a checkpoint of format version 1 into version 2, as it is loaded. No other code knows that version.

dt 0.2 described its values in a ``layout`` of other tables, and dt 0.1 had none. Both stored a shared object in full
at each of its paths, and restored every value into whatever the program had built at its path. So the conversion
lists the stored values, picks the live object that those releases gave to each, and writes that down as its origin.
"""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from .._checkpointer.state import memory
from .._checkpointer.state.built import Program
from .._checkpointer.state.classes import class_name
from .._checkpointer.state.digests import digest_tree
from .._checkpointer.state.handlers.arrays import describe_array
from .._checkpointer.state.handlers.layers import layers_of, tensors_of
from .._checkpointer.state.handlers.objects import has_state_dict
from .._checkpointer.state.handlers.table import Table
from .._checkpointer.state.nodes import Built
from .._checkpointer.state.saved import (
    ABSENT,
    DICT,
    FROZEN,
    GENERATOR,
    OBJECT,
    OPAQUE,
    PER_RANK,
    STATE,
    STATEFUL,
    TENSOR,
    TUPLE,
    Record,
    SavedState,
    is_entry,
    name_of,
)
from .._core.errors import truncated_list
from .._torch_files.trees import (
    NAMESPACES,
    SCALARS,
    KeyPath,
    children,
    holds_only,
    is_sharded,
    leaves,
    map_leaves,
    values_of,
)
from .._torch_files.unread import NOTHING_UNREAD, Unread

# dt 0.2's, each by key path: kinds, sharing, devices, dtypes, initial, unmoved, modes, frozen, classes, orders and
# settings. A row of "sharing" is a group's first path, an offset into the group's memory, and a view's description.
_Tables = Mapping[str, Mapping[KeyPath, Any]]


class Converted(NamedTuple):
    """The outcome of ``convert``."""

    unread: Unread  # what is still in the file
    warnings: list[str]


class _Value(NamedTuple):
    """A stored value that is more than a scalar."""

    stored: Any
    record: Record
    own: Any  # the object that the program has built at its path, if that can take it; otherwise ABSENT
    owner: Any  # the object whose state dict it is in, or None


def convert(saved: SavedState, private: Mapping[str, Any], rank: int, unread: Unread, program: Program) -> Converted:
    """Give a layout to a state that has only its values."""
    tables: dict[str, dict[KeyPath, Any]] = collections.defaultdict(dict)
    has_layout = "layout" in private
    if has_layout:
        for section, layout in ((STATE, private["layout"][0]), (PER_RANK, private["layout"][rank])):
            for name, table in layout.items():
                tables[name].update({path: row for path, row in table.items() if path[0] == section})
    else:  # only the values tell what was shared
        unread.read_all(saved.state)
        unread = NOTHING_UNREAD
    _Conversion(saved, tables, program, rank, has_layout).run()
    return Converted(unread, list(_modes_not_restored(saved, tables, program)))


class _Conversion:
    def __init__(self, saved: SavedState, tables: _Tables, program: Program, rank: int, has_layout: bool) -> None:
        self._saved, self._layout, self._tables, self._program = saved, saved.layout, tables, program
        self._rank, self._has_layout = rank, has_layout
        self._handlers = Table()
        self._classes = {f"{built.cls.__module__}:{built.cls.__name__}": built.cls for built in program.values}
        self._above_kinds = {path[:-1] for path in tables["kinds"]}  # a generator may be stored as a scalar
        self._values: dict[KeyPath, _Value] = {}

    def run(self) -> None:
        self._describe_the_program()
        for section in (PER_RANK, STATE):  # of an object in both, the rank's own content counts
            for name, stored in self._saved.entries(section).items():
                self._list(stored, (section, name), self._program.at((section, name)), owner=None)
        targets = self._choose_targets()
        self._record_views(targets)
        self._record_identities(targets)

    def _describe_the_program(self) -> None:
        initial = {path: text.partition(" on ")[0] for path, text in self._tables["initial"].items()}
        self._layout.built = initial
        for built in self._program.values if self._has_layout else ():
            if not built.handler.has_identity:  # such values were not described
                initial.setdefault(built.path, built.description)
        for path, settings in self._tables["settings"].items():
            named = self._tables["classes"].get(path)
            self._layout.settings[path] = {"class": named, **settings} if named else dict(settings)

    # 1. The stored values

    def _list(self, stored: Any, path: KeyPath, built: Built | None, owner: object) -> None:
        if type(stored) in SCALARS and path not in self._tables["kinds"]:
            return
        live = ABSENT if built is None else built.value
        record = self._record_for(stored, path, live)
        own = live if built and live is not ABSENT and self._can_take(built, stored, path, record) else ABSENT
        if type(own) in NAMESPACES and type(stored) in NAMESPACES:
            record["removed"] = [name for name in vars(own) if name not in vars(stored)]
        self._values[path] = _Value(stored, record, own, owner)
        if record.get("kind") == GENERATOR or (holds_only(stored) and path not in self._above_kinds):
            return
        is_resized = type(stored) in (list, tuple) and len(children(live) or ()) != len(stored)
        if not self._has_layout and (is_resized or type(stored) is collections.deque):
            built = None  # dt 0.1 replaced the items
        for key, item in children(stored) or ():
            child = built and built.children.get(key)
            self._list(
                item,
                (*path, key),
                child if isinstance(child, Built) else None,
                live if record.get("kind") == STATEFUL else owner,
            )

    def _record_for(self, stored: object, path: KeyPath, live: object) -> Record:
        record, kind = Record(), self._tables["kinds"].get(path, "")
        if path in self._tables["devices"]:
            record["device"] = self._tables["devices"][path]
        if kind == "object" or (not self._has_layout and is_entry(path) and has_state_dict(live)):
            record["kind"] = STATEFUL
            if path in self._tables["classes"]:
                record["class_name"] = self._tables["classes"][path]
                record["parameters"] = self._tables["orders"].get(path, [])
            if path in self._tables["dtypes"]:
                record["dtypes"] = self._tables["dtypes"][path]
        elif kind.startswith("record:"):  # a dataclass that has no live counterpart is built like any object
            is_frozen = self._handlers.for_value(live).kind == FROZEN
            record["kind"] = TUPLE if type(stored) is tuple else FROZEN if is_frozen else OBJECT
            record["class_name"] = self._full_name(kind.removeprefix("record:"))
        elif kind == "mapping":
            record["kind"], record["class_name"] = DICT, class_name(dict if live is ABSENT else type(live))
        elif kind:
            record["kind"], record["class_name"] = GENERATOR, kind
        elif values_of(stored) is None and not isinstance(stored, memory.Array | set | bytearray):
            record["kind"] = OPAQUE  # the user had allowed torch to load its class
        return record

    def _full_name(self, name: str) -> str:
        """dt 0.2 left out the classes and functions that a class was defined in."""
        return class_name(self._classes[name]) if name in self._classes else name

    def _origin_of(self, live: object, path: KeyPath) -> KeyPath | None:
        built = self._program.find(live)
        if built is None:
            return None
        return path if self._program.at(path) is built else built.path

    def _can_take(self, built: Built, stored: Any, path: KeyPath, record: Record) -> bool:
        """If the run has put a value of another type at a path, that type comes back."""
        live, kind, described = built.value, record.get("kind"), built.description
        if not built.handler.has_identity:
            return False
        if not self._has_layout:
            if isinstance(stored, np.ndarray):
                return describe_array(stored) == described
            return isinstance(live, Tensor) == isinstance(stored, Tensor) and not isinstance(live, np.ndarray)
        if self._layout.built.get(path) != described:  # the program was edited, and the handlers judge that
            return True
        if kind == STATEFUL:
            was_exchanged = path not in self._tables["settings"] and record.get("class_name", described) != described
            return has_state_dict(live) and not was_exchanged
        if isinstance(stored, Tensor):
            return isinstance(live, Tensor)
        if kind is None or kind == OPAQUE:
            return is_entry(path) or self._handlers.for_value(stored).describe(stored) == described
        return described in (record["class_name"], re.split("[:.]", record["class_name"])[-1])

    # 2. The object that each goes to

    def _choose_targets(self) -> dict[KeyPath, Any]:
        """The live object for each value that has one."""
        paths_by_object = collections.defaultdict(list)
        for path, value in self._values.items():
            if value.own is not ABSENT:
                paths_by_object[id(value.own)].append(path)
        targets: dict[KeyPath, Any] = {}
        for paths in paths_by_object.values():  # of the paths that share an object now, some were saved apart
            keeper = max(paths, key=self._claim)
            targets |= {path: self._values[path].own for path in paths if self._were_one(path, keeper)}
        shared_targets = {self._identity(path): targets[path] for path in sorted(targets, key=self._claim)}
        for path, value in self._values.items():
            if path not in targets and value.owner is None and self._identity(path) in shared_targets:
                targets[path] = shared_targets[self._identity(path)]
        return targets

    def _claim(self, path: KeyPath) -> tuple[bool, ...]:
        """Why a path should keep an object that it shares with others. An earlier reason outweighs the later ones."""
        return self._values[path].owner is not None, self._tables["unmoved"].get(path, False), is_entry(path)

    def _identity(self, path: KeyPath) -> Hashable:
        """A key that is equal for the paths that were saved as one object."""
        return tuple(self._tables["sharing"].get(path, [path]))

    def _were_one(self, a: KeyPath, b: KeyPath) -> bool:
        if self._has_layout or a == b:
            return self._identity(a) == self._identity(b)
        first, second = (map_leaves(self._values[path].stored, _local) for path in (a, b))
        are_of_two_ranks = a[0] != b[0] and self._rank > 0  # rank 0's state and this rank's own cannot be compared
        return are_of_two_ranks or digest_tree(first) == digest_tree(second)

    # 3. The layout

    def _record_views(self, targets: dict[KeyPath, Any]) -> None:
        """Arrays that share memory now keep doing so if they were saved in that arrangement."""
        paths = [path for path in self._values if isinstance(targets.get(path), memory.Array)]
        in_modules = {path: path[-1] for path in paths if self._values[path].owner is not None}  # tied keys both count
        first_paths = {(id(targets[path]), in_modules.get(path)): path for path in reversed(paths)}
        arrays = {path: targets[path] for path in sorted(first_paths.values(), key=self._claim, reverse=True)}
        for path, live in targets.items():
            stored = (value for _, value in leaves(self._values[path].stored, skip=SCALARS))
            has_weights = any(isinstance(value, Tensor) and value.is_floating_point() for value in stored)
            if has_weights and has_state_dict(live) and not isinstance(live, nn.Module | Optimizer):
                with contextlib.suppress(Exception):  # some objects have no state to give before their first step
                    inner = leaves(live.state_dict(), path)
                    arrays |= {at: value for at, value in inner if isinstance(value, Tensor) and at in self._values}
        for path, view in memory.find_views(arrays).items():
            offset = memory.lowest_address(arrays[path]) - memory.lowest_address(arrays[view["owner"]])
            if self._was_a_view(path, view["owner"], offset):
                self._layout.views[path] = view
            elif isinstance(arrays[path], np.ndarray) or isinstance(arrays[view["owner"]], np.ndarray):
                for each in paths:  # unlike a tensor, an array cannot be given other memory
                    if targets.get(each) is arrays[path]:
                        del targets[each]

    def _was_a_view(self, path: KeyPath, owner: KeyPath, offset: int) -> bool:
        if not self._has_layout:
            is_all_of_it = self._values[path].stored.shape == self._values[owner].stored.shape
            return not is_all_of_it or self._were_one(path, owner)
        inner, outer = (self._tables["sharing"].get(each) for each in (path, owner))
        return bool(inner and outer and inner[0] == outer[0] and inner[1] - outer[1] == offset)

    def _record_identities(self, targets: Mapping[KeyPath, Any]) -> None:
        first_paths: dict[Hashable, KeyPath] = {}
        in_modules = {id(value.own): path for path, value in reversed(self._values.items()) if value.owner is not None}
        hidden: set[KeyPath] = set()  # aliases, and what is within them
        for path, (stored, record, own, owner) in self._values.items():
            target = targets.get(path, ABSENT)
            if path[:-1] in hidden:
                hidden.add(path)
            elif isinstance(owner, nn.Module) and isinstance(stored, Tensor):
                self._record_weight(path, stored, record, own)
            elif id(target) in in_modules and target is not ABSENT and target is not own and type(stored) is Tensor:
                module_path = in_modules[id(target)]  # the run had put a module's tensor here, detached
                if view := memory.find_views({module_path: target, path: target}).get(path):
                    self._layout.views[path] = {**view, "is_new": True}
            else:
                key = self._identity(path) if target is ABSENT else id(target)
                if owner is None and first_paths.setdefault(key, path) != path:
                    record = Record(alias_of=first_paths[key])
                    hidden.add(path)
                elif origin := self._origin_of(target, path):
                    record["origin"] = origin
                elif built := self._program.at(path):
                    self._layout.built[path] = built.description  # so that it counts as the run's doing
                if record:
                    self._layout.records[path] = record

    def _record_weight(self, path: KeyPath, stored: Tensor, record: Record, own: object) -> None:
        module = self._values[path[:-1]].record if path[:-1] in self._values else Record()
        if "device" in record:
            module["device"] = record["device"]
        was = self._layout.built.get(path)
        is_as_built = isinstance(own, Tensor) and not nn.parameter.is_lazy(own) and was == describe_array(own)
        if is_as_built and was != describe_array(stored):  # the run has resized or converted it
            self._layout.records[path] = Record(kind=TENSOR, origin=self._origin_of(own, path) or path)


def _local(path: KeyPath, value: object) -> object:
    return value.to_local() if is_sharded(value) else value


def _modes_not_restored(saved: SavedState, tables: _Tables, program: Program) -> Iterator[str]:
    """dt 0.2 did not record whether the run or the program had frozen a layer, so the program's choice stays."""
    flags = {path: getattr(program.value_at(path), "requires_grad", None) for path in tables["frozen"]}
    differing = [path for path, was_frozen in tables["frozen"].items() if flags[path] is was_frozen]
    for path, modes in tables["modes"].items():
        if not isinstance(module := program.value_at(path), nn.Module):
            continue
        layers = layers_of(module)
        first_keys = {id(tensor): (key, tensor) for key, tensor in reversed(tensors_of(layers).items())}
        for key, tensor in first_keys.values():
            is_saved_parameter = isinstance(tensor, nn.Parameter) and key in saved.value_at(path, {})
            if is_saved_parameter and tensor.requires_grad == (key in modes["frozen"]):
                differing.append((*path, key))
        in_eval = {prefix[:-1] or "the module itself" for prefix, layer in layers.items() if not layer.training}
        if modes["eval"] is not None and len(in_eval) < len(layers):
            differing += [(*path, name) for name in sorted(in_eval.symmetric_difference(modes["eval"]))]
    if differing:
        yield (
            f"dt 0.2 saved {truncated_list(list(map(name_of, differing)))} with another requires_grad or mode than "
            "they have here, and did not record whether the run had changed that. If it had, make that change before "
            "resume() this once."
        )

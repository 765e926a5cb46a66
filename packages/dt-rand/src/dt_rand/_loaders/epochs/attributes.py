"""What a sampler or a stream remembers from one epoch to the next: a count of its own, or lists shuffled in place.

A *slot* is an attribute or a dict's key, and a *sequence* is a list, a deque or an array of ints. Only those that were
there when the loader was wrapped count, and only those that have changed since are stored. What was built is stored as
a reference to its first place, so that lists which share their items still do. A dict within a sequence is a sample.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..parts import attribute_parts, contents_of

_LONGEST = 1 << 24  # items; a longer sequence holds data
_MOST_CONTAINERS = 1 << 20
_MOST_KEYS = 1 << 16  # a longer dict is followed as one sequence
_SCALARS = frozenset({int, str, bool, type(None)})
_CONTENT = "[]"  # ends the path of a sequence's items
_VALUES = ".values()"  # ends the path of a long dict's values

Values = dict[str, Any]  # by path


def _is_array(value: Any) -> bool:
    if type(value) is torch.Tensor:
        is_of_ints = value.is_cpu and value.layout == torch.strided and value.dtype in (torch.int32, torch.int64)
    else:
        is_of_ints = type(value) is np.ndarray and value.dtype.kind in "iu"
    return is_of_ints and value.ndim > 0 and math.prod(value.shape) <= _LONGEST


def _is_container(value: Any) -> bool:
    if issubclass(type(value), list | tuple | collections.deque | dict):
        return len(value) <= _LONGEST
    return _is_array(value)


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _SCALARS and a == b)


class _AddedItems:
    """The counts and containers that a dict has gained, as a sequence of pairs."""

    def __init__(self, mapping: dict[Any, Any], with_ints: bool) -> None:
        self._mapping, self._built_keys, self._with_ints = mapping, set(mapping), with_ints

    def __iter__(self) -> Iterator[tuple[object, object]]:
        items = [(key, value) for key, value in dict.items(self._mapping) if key not in self._built_keys]
        return (item for item in items if _is_container(item[1]) or (self._with_ints and type(item[1]) is int))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def clear(self) -> None:
        for key, _ in self:
            del self._mapping[key]

    def extend(self, items: Iterable[tuple[object, object]]) -> None:
        for key, value in items:
            self._mapping[key] = value


class _Values:
    """What a dict holds under some keys, as a sequence."""

    def __init__(self, mapping: dict[Any, Any], keys: list[object]) -> None:
        self._mapping, self._keys = mapping, keys

    def __iter__(self) -> Iterator[object]:
        return (dict.get(self._mapping, key) for key in self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def clear(self) -> None:
        """The keys stay."""

    def extend(self, values: Iterable[object]) -> None:
        dict.update(self._mapping, zip(self._keys, values, strict=True))


class OrderAttributes:
    """The slots and sequences of an object and of its parts.

    Only a sampler's or a stream's dicts are followed, and the ints in them only with ``ints_in_dicts``. A dict may be
    the loop's own, which a replay must not rewind.
    """

    def __init__(self, root: object, leave_out: object, *, ints_in_dicts: bool) -> None:
        self._slots: dict[str, tuple[dict[Any, Any], object]] = {}
        self._sequences: dict[str, Any] = {}
        self._built: dict[str, Any] = {}  # each slot's value, and a copy of each sequence
        self._ints_in_dicts = ints_in_dicts
        containers = []
        for path, part in attribute_parts(root, leave_out=leave_out).items():
            if contents_of(part.value) is getattr(part.value, "__dict__", None):
                is_a_sampler = isinstance(part.value, Iterable) and not isinstance(part.value, Dataset | DataLoader)
                is_iterated = is_a_sampler or isinstance(part.value, IterableDataset)
                kinds = (int, type(None)) if is_a_sampler else (int,)  # it may fill a None at its first use
                slots = self._add_slots(path, vars(part.value), kinds)
                containers += [(at, value) for at, value in slots if is_iterated or not isinstance(value, dict)]
        seen = {id(leave_out), id(getattr(leave_out, "__dict__", None))}
        for path, value in containers:  # it grows
            if _is_container(value) and id(value) not in seen and len(seen) < _MOST_CONTAINERS:
                seen.add(id(value))
                containers += self._add_container(path, value)

    def _add_slots(self, path: str, own: dict[Any, Any], kinds: tuple[type, ...]) -> list[tuple[str, object]]:
        """Those that hold a container, or a value of one of these types."""
        added = []
        for key, value in dict.items(own):
            if type(value) in kinds or _is_container(value):
                self._slots[f"{path}.{key}"], self._built[f"{path}.{key}"] = (own, key), value
                added.append((f"{path}.{key}", value))
        return added

    def _add_container(self, path: str, value: Any) -> list[tuple[str, object]]:
        """Returns what it holds that may be a container too."""
        if isinstance(value, dict):
            self._sequences[path + _CONTENT], self._built[path + _CONTENT] = _AddedItems(value, self._ints_in_dicts), []
            if len(value) > _MOST_KEYS:
                return self._add_long_dict(path, value)
            return self._add_slots(path, value, (int,) if self._ints_in_dicts else ())
        if not isinstance(value, tuple):
            self._sequences[path + _CONTENT] = value
            self._built[path + _CONTENT] = np.asarray(value).copy() if _is_array(value) else list(value)
        if _is_array(value) or set(map(type, value)) <= _SCALARS | {float, dict}:
            return []
        return [(f"{path}.{index}", item) for index, item in enumerate(value) if not isinstance(item, dict)]

    def _add_long_dict(self, path: str, mapping: dict[Any, Any]) -> list[tuple[str, object]]:
        """A slot for each of its keys would take several times the memory of the dict."""
        keys = [
            key
            for key, item in dict.items(mapping)
            if _is_container(item) or (self._ints_in_dicts and type(item) is int)
        ]
        values = self._sequences[path + _VALUES] = _Values(mapping, keys)
        self._built[path + _VALUES] = list(values)
        return [(f"{path}.{key}", item) for key, item in zip(keys, values, strict=True) if type(item) is not int]

    @functools.cached_property
    def _places(self) -> dict[int, list[Any]]:
        """Where each object was built, by its id."""
        places: dict[int, list[Any]] = {id(self._built[path]): [path] for path in self._slots}
        for path, sequence in self._sequences.items():
            if _is_array(sequence):
                continue
            for index, item in enumerate(self._built[path]):
                if type(item) not in _SCALARS:
                    places.setdefault(id(item), [path, index])
        return places

    def _has_changed(self, path: str) -> bool:
        built = self._built[path]
        if path in self._slots:
            own, key = self._slots[path]
            return not _is_same(dict.get(own, key), built)
        sequence = self._sequences[path]
        if isinstance(built, np.ndarray):
            return not np.array_equal(np.asarray(sequence), built)
        if len(sequence) != len(built):
            return True
        is_identical = all(map(operator.is_, sequence, built))  # which is far quicker to find out
        return not is_identical and not all(map(_is_same, sequence, built))

    def changes(self) -> Values:
        """What is not as it was built, as plain values. A buffer of samples is left out."""
        changes = {}
        for path in filter(self._has_changed, self._built):
            with contextlib.suppress(TypeError, RecursionError):
                if path in self._slots:
                    changes[path] = self._encode(dict.get(*self._slots[path]))
                else:
                    changes[path] = self._encode_items(self._sequences[path])
        return changes

    def reset(self, changes: Mapping[str, Any]) -> None:
        """Give the slots and sequences these values, and the others those that they were built with."""
        now = self.changes()
        for path, built in self._built.items():
            if (path in changes) == (path in now) and changes.get(path) == now.get(path):
                continue
            if path in self._slots:
                own, key = self._slots[path]
                own[key] = self._decode(changes[path]) if path in changes else built
            else:
                _refill(self._sequences[path], list(map(self._decode, changes[path])) if path in changes else built)

    def from_version_2(self, changes: Mapping[str, Any]) -> Values:
        """That version held only ints and flat lists, and did not say whether a list had been replaced."""
        converted = self.changes()
        for path, value in changes.items():
            built = self._built.get(path)
            if type(value) is list and _is_array(built):
                converted[path] = _encode_array(built) | {"items": value}
            else:
                converted[path + _CONTENT if type(value) is list else path] = value
        return converted

    def _encode(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) in self._places:
            return {"type": "built", "place": self._places[id(value)]}
        if isinstance(value, np.integer):
            return {"type": "NumPy scalar", "dtype": value.dtype.name, "items": int(value)}
        if _is_array(value):
            return _encode_array(value)
        if type(value) in (list, tuple, collections.deque):
            return {
                "type": type(value).__name__,
                "items": self._encode_items(value),
                "maxlen": getattr(value, "maxlen", None),
            }
        if type(value) is dict:
            return {"type": "dict", "items": self._encode_items(list(value.items()))}
        raise TypeError

    def _encode_items(self, sequence: Any) -> list[Any]:
        if _is_array(sequence):
            return list(sequence.tolist())
        if len(sequence) > _LONGEST:
            raise TypeError
        if set(map(type, sequence)) <= _SCALARS:
            return list(sequence)
        is_an_item_of_a_dict = type(sequence) is tuple
        if not is_an_item_of_a_dict and any(type(item) is dict and id(item) not in self._places for item in sequence):
            raise TypeError
        return list(map(self._encode, sequence))

    def _decode(self, value: Any) -> Any:
        if type(value) is not dict:
            return value
        if value["type"] == "built":
            try:
                return functools.reduce(operator.getitem, value["place"], self._built)
            except LookupError:
                raise ValueError(
                    f"ResumableLoader: loader{value['place'][0]} holds less than it did at the save. Build the sampler "
                    "as before, or give the loader a new name in the state to start it afresh."
                ) from None
        if "dtype" in value:
            array = np.array(value["items"], value["dtype"])
            return torch.from_numpy(array) if value["type"] == "tensor" else array[()]
        items = list(map(self._decode, value["items"]))
        if value["type"] == "deque":
            return collections.deque(items, value["maxlen"])
        return {"list": list, "tuple": tuple, "dict": dict}[value["type"]](items)


def _encode_array(array: Any) -> dict[str, object]:
    kind = "tensor" if isinstance(array, torch.Tensor) else "array"
    return {"type": kind, "dtype": np.asarray(array).dtype.name, "items": array.tolist()}


def _refill(sequence: Any, items: Any) -> None:
    if _is_array(sequence):
        np.copyto(np.asarray(sequence), items, casting="unsafe")
    else:
        sequence.clear()
        sequence.extend(items)

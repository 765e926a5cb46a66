"""What a sampler or a stream remembers from one epoch to the next: a count of its own, or a list shuffled in place."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._parts import attributes_of, find_parts

_LONGEST = 1 << 24  # items; a longer array holds data

Values = dict[str, Any]  # by path


def _can_hold_an_order(value: Any) -> bool:
    if type(value) is list:
        return len(value) <= _LONGEST and set(map(type, value)) <= {int, str}
    if type(value) is torch.Tensor:
        return value.is_cpu and value.dtype in (torch.int32, torch.int64) and value.ndim == 1 and len(value) <= _LONGEST
    if type(value) is np.ndarray:
        return value.dtype.kind in "iu" and value.ndim == 1 and len(value) <= _LONGEST
    return type(value) is int


def _is_same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and (a == b if type(a) in (int, list) else np.array_equal(a, b))


class OrderAttributes:
    """The ints, and the lists and arrays of ints or text, that are attributes of an object or of its parts.

    Only those that it had when it was wrapped count, and only those that have changed since are stored.
    """

    def __init__(self, root: object, leave_out: object) -> None:
        self._slots: dict[str, tuple[dict[str, Any], str]] = {}
        for path, part in find_parts(root, "", leave_out=leave_out).items():
            if part.is_attribute and (own := attributes_of(part.value)) is getattr(part.value, "__dict__", None):
                names = [name for name, value in own.items() if _can_hold_an_order(value)]
                self._slots |= {f"{path}.{name}": (vars(part.value), name) for name in names}
        self._built = {path: _copy_of(own[name]) for path, (own, name) in self._slots.items()}

    def changes(self) -> Values:
        """The values that are not as they were built, as ints and lists."""
        values = {path: own.get(name) for path, (own, name) in self._slots.items()}
        changed = {path: value for path, value in values.items() if not _is_same(value, self._built[path])}
        return {path: _plain(value) for path, value in changed.items() if _can_hold_an_order(value)}

    def reset(self, changes: Mapping[str, Any]) -> None:
        """Give the attributes these values, and the others those that they were built with."""
        now = self.changes()
        for path, (own, name) in self._slots.items():
            if changes.get(path) == now.get(path):
                continue
            value, live = changes[path] if path in changes else _plain(self._built[path]), own.get(name)
            if type(live) is list and type(value) is list:
                live[:] = value
            elif isinstance(live, np.ndarray):
                own[name] = np.array(value, live.dtype)
            elif isinstance(live, torch.Tensor):
                own[name] = live.new_tensor(value)
            else:
                own[name] = copy.copy(value)


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else copy.copy(value)


def _copy_of(value: object) -> object:
    return value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)

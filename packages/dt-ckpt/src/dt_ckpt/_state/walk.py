"""One walk over the user's live objects: it finds what is where, and turns it into values that can be stored."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import SWALR

from .._files.trees import DICTS, SCALARS, Where, children, dotted, holds_only, values_of, with_children
from .._files.weights import bare_key, renamed
from . import generators, optimizers, records
from .layout import MAPPING, OBJECT, is_entry, name_of

DEEPEST = 100  # levels of nesting; pickle itself gives out at a few hundred
_STORABLE_FACTORIES = (None, list, dict, set, tuple, int, float, str, bool)


class Stateful(Protocol):
    """Anything that saves and loads itself."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def is_stateful(value: object) -> TypeGuard[Stateful]:
    """Whether ``value`` saves and loads itself. A class has the two methods too, but no state."""
    if values_of(value) is not None or isinstance(value, type):
        return False
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def is_mutable(value: object) -> bool:
    """Python's own convention: what can change is hashed by its identity, or not at all."""
    if isinstance(value, Tensor):
        return True
    if value is None or isinstance(value, type | tuple) or (records.is_record(value) and records.is_frozen(value)):
        return False
    has_content = hasattr(value, "__dict__") or hasattr(value, "__len__") or generators.kind_of(value) is not None
    return is_stateful(value) or (has_content and type(value).__hash__ in (None, object.__hash__))


def module_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers themselves, tied ones under each name, by their keys in a checkpoint."""
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return {bare_key(module, name): tensor for name, tensor in named}


class Walk:
    """Walks when it is made.

    Args:
        sections: The user's mappings, by ``"state"`` and ``"per_rank"``.
        ask: Whether to call ``state_dict()`` on the object at a place. That can have effects, such as starting a
            loader's workers, so it is done only where it is needed. An object that is not asked is stored as None.
        tolerant: Go on if such a call raises. Some objects have no state to give before their first step.

    Attributes:
        stored: The sections as storable values. They share memory, and containers of scalars, with the live objects.
        objects: Every place that holds something which can change, and that thing.
        owners: For each such place inside an object that saves itself, the place of that object.
        kinds: As in ``Layout``.
        record_classes: The dataclasses and named tuples that were seen.
    """

    def __init__(
        self,
        sections: Mapping[str, Mapping[str, object]],
        ask: Callable[[Where, object], bool],
        *,
        tolerant: bool = False,
    ) -> None:
        self.objects: dict[Where, Any] = {}
        self.owners: dict[Where, Where] = {}
        self.kinds: dict[Where, str] = {}
        self.record_classes: set[type] = set()
        self._ask = ask
        self._tolerated = (Exception,) if tolerant else ()
        self._open: dict[int, Where] = {}  # the containers that the walk is inside of, by id
        self._allowed_classes = [entry for entry in torch.serialization.get_safe_globals() if isinstance(entry, type)]
        self.stored: dict[str, dict[str, Any]] = {}
        for section, entries in sections.items():
            self.stored[section] = {name: self._entry(value, (section, name)) for name, value in entries.items()}

    def stateful(self) -> dict[Where, Any]:
        """The objects that save themselves, by place."""
        return {where: self.objects[where] for where, kind in self.kinds.items() if kind == OBJECT}

    def _entry(self, value: object, where: Where) -> object:
        stored = self._visit(value, where, owner=None)
        if isinstance(value, DICTS) and self.kinds.get(where) != OBJECT:
            return stored if type(stored) is dict else dict(stored)  # which stock torch.load reads, unlike some others
        return stored

    def _visit(self, value: Any, where: Where, owner: Where | None) -> Any:
        """The storable form of ``value``. What is not known here stays as it is, for ``check_saveable`` to judge."""
        if isinstance(value, Tensor | np.ndarray):
            self._add(value, where, owner)
            return value
        if type(value) in SCALARS:
            return value
        if values_of(value) is not None:
            if owner is None and type(value) is not tuple:
                self._add(value, where, owner)
            if owner is None and getattr(value, "default_factory", None) not in _STORABLE_FACTORIES:
                self.kinds[where] = MAPPING
                return self._visit_children(value, dict(value), where, owner)
            return self._visit_children(value, value, where, owner)
        if owner is None and is_mutable(value):
            self._add(value, where, owner)
        if owner is None and is_stateful(value):
            self.kinds[where] = OBJECT
            return self._visit_stateful(value, where)
        if kind := generators.kind_of(value):
            self.kinds[where] = kind
            return generators.get_state(value)
        if type(value) in self._allowed_classes and not is_entry(where):  # the user has told torch to store it as it is
            return value
        if records.is_record(value):
            self.kinds[where] = records.kind_of(type(value))
            self.record_classes.add(type(value))
            return self._visit_children(value, records.fields_of(value), where, owner)
        if owner is None and isinstance(value, MutableMapping):
            self.kinds[where] = MAPPING
            return self._visit_children(value, dict(value), where, owner)
        return value

    def _add(self, value: object, where: Where, owner: Where | None) -> None:
        self.objects[where] = value
        if owner is not None:
            self.owners[where] = owner

    def _visit_children(self, original: object, container: object, where: Where, owner: Where | None) -> object:
        if holds_only(container):
            return container
        if id(original) in self._open:
            raise ValueError(
                f"Cannot save {name_of(where)!r}: it is {name_of(self._open[id(original)])!r} again, which so "
                "contains itself. Keep that link outside the state."
            )
        if len(where) > DEEPEST:
            raise ValueError(
                f"Cannot save {dotted(where[1:6])}...: it is nested more than {DEEPEST} deep. Use a flat list instead."
            )
        self._open[id(original)] = where
        items = [
            (key, value if type(value) in SCALARS else self._visit(value, (*where, key), owner))
            for key, value in children(container) or ()
        ]
        del self._open[id(original)]
        return with_children(container, items)

    def _visit_stateful(self, value: Stateful, where: Where) -> object:
        stored = None
        if self._ask(where, value):
            with contextlib.suppress(*self._tolerated):
                stored = optimizers.own_share(value) if optimizers.is_zero(value) else value.state_dict()
        if stored is not None and isinstance(value, nn.Module):
            stored = renamed(stored, functools.partial(bare_key, value))
        if stored is not None and isinstance(value, SWALR):
            stored.pop("anneal_func", None)  # older versions of torch put this method among the values
        if values_of(stored) is not None:
            stored = self._visit_children(stored, stored, where, owner=where)
        elif isinstance(stored, Tensor):
            self._add(stored, (*where, None), owner=where)  # the place itself is the object's
        if isinstance(value, nn.Module):
            for key, tensor in module_tensors(value).items():  # its state dict holds only detached views of them
                self._add(tensor, (*where, key), owner=where)
        return stored

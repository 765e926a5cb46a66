"""Finds the objects that a user's dataset, sampler or ``collate_fn`` holds, by following its references."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import logging
import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

_MOST_PARTS = 10_000
_LONGEST_CONTAINER = 256  # a longer one probably holds data, so it is looked at last
_DATA = (torch.Tensor, np.ndarray, np.generic, str, bytes, int, float, type(None))
_NOT_PARTS = (*_DATA, types.ModuleType, logging.Logger, types.GeneratorType, types.FrameType, types.CodeType)
_WITHOUT_GENERATORS = {*sys.stdlib_module_names, "torch", "numpy"}  # packages whose code is not looked into


class Part(NamedTuple):
    """One object, and where it was found."""

    value: Any
    holder: Mapping[Any, object]
    key: object
    is_attribute: bool  # whether only attributes and short containers lead to it

    def current(self) -> object:
        """What is there now, since the user's code may have put another object in its place."""
        return self.holder.get(self.key) if type(self.holder) is dict else self.value


def find_parts(root: object, name: str, *, leave_out: object = None) -> dict[str, Part]:
    """``root`` and the nearest objects that it refers to, by path. No property is run.

    Attributes come first, and then closures, slots, classes, the globals that its code names, and long containers. A
    path seeds its generator, so the order is a stored format.
    """
    if isinstance(root, types.MethodType) and root.__self__ is not leave_out:
        root = root.__self__
    parts = {name: Part(root, {name: root}, name, is_attribute=True)}
    seen = {id(root), id(leave_out)}

    def follow(*ways: Callable[[Any], Mapping[Any, object]]) -> None:
        pending = collections.deque(parts)
        while pending and len(seen) < _MOST_PARTS:
            path = pending.popleft()
            for holder in (way(parts[path].value) for way in ways):
                for key, value in itertools.islice(holder.items(), _MOST_PARTS):
                    if not issubclass(type(value), _NOT_PARTS) and id(value) not in seen and len(seen) < _MOST_PARTS:
                        seen.add(id(value))
                        parts[f"{path}.{key}"] = Part(value, holder, key, is_attribute=len(ways) == 1)
                        pending.append(f"{path}.{key}")

    follow(attributes_of)
    global_rngs = (vars(random)["seed"].__self__, vars(np.random)["rand"].__self__, torch.default_generator)
    seen.update(map(id, global_rngs))  # which `from random import choice` would lead to
    follow(attributes_of, _other_references)
    follow(attributes_of, _other_references, _long_container)
    return parts


def attributes_of(part: Any) -> Mapping[Any, object]:
    """An object's attributes, or a short container's items."""
    kind = type(part)
    if issubclass(kind, list | tuple):
        return dict(enumerate(part)) if len(part) <= _LONGEST_CONTAINER else {}
    if issubclass(kind, dict):
        return dict(dict.items(part)) if len(part) <= _LONGEST_CONTAINER else {}
    if issubclass(kind, functools.partial):
        return {"args": part.args, **part.keywords}
    has_attributes = kind.__dictoffset__ and not issubclass(kind, type)
    return object.__getattribute__(part, "__dict__") if has_attributes else {}


def _long_container(part: Any) -> Mapping[Any, object]:
    if not issubclass(type(part), list | tuple | dict | collections.deque):
        return {}
    items = dict.items(part) if isinstance(part, dict) else enumerate(part)
    return dict(itertools.islice(items, _MOST_PARTS))


def _other_references(part: Any) -> Mapping[Any, object]:
    kind = type(part)
    if issubclass(kind, type):
        return {**vars(part), "bases": part.__bases__} if _may_hold_generators(part) else {}
    if kind is types.FunctionType:
        named = dict(_named_globals(part)) if _may_hold_generators(part) else {}
        return {**named, "closure": part.__closure__, "defaults": [part.__defaults__, part.__kwdefaults__]}
    if issubclass(kind, list | tuple | dict | collections.deque | set | frozenset):
        return {}
    references = [] if kind.__dictoffset__ and not hasattr(kind, "__slots__") else gc.get_referents(part)
    return {"class": kind, **dict(enumerate(references))}  # those of slots, cells and bound methods


def _may_hold_generators(code: type | types.FunctionType) -> bool:
    return str(code.__module__).partition(".")[0] not in _WITHOUT_GENERATORS


def _named_globals(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """Other modules' functions and classes are left out, or the search would spread over whole libraries."""
    codes = [function.__code__]
    for code in codes:  # it grows
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        for name in code.co_names:
            value = function.__globals__.get(name)
            is_code = issubclass(type(value), type | types.FunctionType)
            if not is_code or value.__module__ == function.__module__:
                yield name, value


def set_epoch(root: object, epoch: int, *, leave_out: object = None) -> None:
    """Call ``set_epoch`` on a loader, sampler or dataset and on those that it wraps, innermost first."""
    parts = [root]
    seen = {id(None), id(root), id(leave_out)}
    for part in parts:  # it grows
        attributes = vars(part) if type(part).__dictoffset__ else {}
        wrapped = [attributes.get(name) for name in ("sampler", "batch_sampler", "dataset")]
        wrapped += [value for value in attributes.values() if issubclass(type(value), torch.utils.data.DataLoader)]
        if isinstance(attributes.get("datasets"), list | tuple):
            wrapped += attributes["datasets"]
        for inner in wrapped:
            if id(inner) not in seen:
                seen.add(id(inner))
                parts.append(inner)
    for part in reversed(parts):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)

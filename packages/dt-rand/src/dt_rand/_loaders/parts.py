"""Finds the objects that a user's dataset, sampler or ``collate_fn`` holds, by following its references."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._core.rng_states import GLOBAL_GENERATORS
from .references import LONGEST_CONTAINER, Part, instance_dict, with_their_parts

_MOST_PARTS = 10_000
_WITHOUT_GENERATORS = {*sys.stdlib_module_names, "torch", "numpy"}  # packages whose code is not looked into


def attribute_parts(root: object, name: str = "", *, leave_out: object = None) -> dict[str, Part]:
    """``root`` and the nearest objects that only attributes and short containers lead to, by path."""
    if isinstance(root, types.MethodType) and root.__self__ is not leave_out:
        root = root.__self__
    return with_their_parts(
        {name: Part(root, {name: root}, name)}, [contents_of], leave_out=[leave_out], most=_MOST_PARTS
    )


def all_parts(root: object, name: str, *, leave_out: object = None) -> dict[str, Part]:
    """``root`` and the nearest objects that it refers to, by path.

    Attributes come first, and then closures, slots, classes, the globals that its code names, and long containers. A
    path seeds its generator, so the order is a stored format.
    """
    parts = attribute_parts(root, name, leave_out=leave_out)
    others = [leave_out, *GLOBAL_GENERATORS.values()]  # which `from random import choice` would lead to
    parts = with_their_parts(parts, [contents_of, _other_references], leave_out=others, most=_MOST_PARTS)
    return with_their_parts(
        parts, [contents_of, _other_references, _long_container], leave_out=others, most=_MOST_PARTS
    )


def contents_of(part: Any) -> Mapping[Any, object]:
    """An object's attributes, or a short container's items."""
    kind = type(part)
    if issubclass(kind, list | tuple):
        return dict(enumerate(part)) if len(part) <= LONGEST_CONTAINER else {}
    if issubclass(kind, dict):
        return dict(dict.items(part)) if len(part) <= LONGEST_CONTAINER else {}
    if issubclass(kind, functools.partial):
        return {"args": part.args, **part.keywords}
    return {} if issubclass(kind, type) else instance_dict(part)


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
        attributes: dict[str, Any] = instance_dict(part)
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

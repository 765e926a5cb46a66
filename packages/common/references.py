"""Finds the generators and other parts that an object holds. Several dt packages hold an identical copy of this file.

No property, and no other code of the user's, is run.
"""

from __future__ import annotations

import collections
import itertools
import logging
import random
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

LONGEST_CONTAINER = 256  # a longer one probably holds data
_DATA = (torch.Tensor, np.ndarray, np.generic, str, bytes, int, float, type(None))
_NOT_PARTS = (*_DATA, types.ModuleType, logging.Logger, types.GeneratorType, types.FrameType, types.CodeType)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

Way = Callable[[Any], Mapping[Any, object]]  # gives some of the objects that an object refers to, by key


class Part(NamedTuple):
    """One object, and where it was found."""

    value: Any
    holder: Mapping[Any, object]
    key: object


def is_generator(value: object) -> bool:
    """Whether it is a random generator that has a state."""
    return issubclass(type(value), _GENERATORS) and not issubclass(type(value), random.SystemRandom)


def instance_dict(value: object) -> dict[str, object]:
    """An object's own ``__dict__``, not copied. It is empty if the object has none."""
    try:
        return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    except AttributeError:  # from Python 3.12 on, a TypeVar has one that it does not show
        return {}


def with_their_parts(
    known: Mapping[str, Part], ways: Sequence[Way], *, leave_out: Iterable[object], most: int
) -> dict[str, Part]:
    """The known parts, and the nearest ones that these ways lead to, each under the first path that reaches it."""
    parts, pending = dict(known), collections.deque(known)
    seen = {*(id(part.value) for part in known.values()), *map(id, leave_out)}
    while pending and len(seen) < most:
        path = pending.popleft()
        for holder in (way(parts[path].value) for way in ways):
            for key, value in itertools.islice(holder.items(), most):
                if not issubclass(type(value), _NOT_PARTS) and id(value) not in seen and len(seen) < most:
                    seen.add(id(value))
                    parts[f"{path}.{key}"] = Part(value, holder, key)
                    pending.append(f"{path}.{key}")
    return parts

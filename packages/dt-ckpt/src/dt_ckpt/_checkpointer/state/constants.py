"""Values that hold nothing that can change. They are stored as they are, and replaced in their holder."""

from __future__ import annotations

import datetime
import operator
import pathlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from ..._torch_files.trees import SCALARS, are_all
from .digests import digest

_CONSTANTS = frozenset(
    {
        *SCALARS,
        *(bytes, complex, range, slice, np.str_, np.bytes_, torch.dtype, torch.device, torch.Size),
        *(datetime.date, datetime.datetime, datetime.timedelta, torch.torch_version.TorchVersion),
        *(pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
        *(type(np.dtype(code)) for code in np.typecodes["All"]),
    }
)


def is_constant(value: Any) -> bool:
    """Whether it is a number, text, a path or the like, or a tuple or frozenset of those."""
    return type(value) in _CONSTANTS or (type(value) in (tuple, frozenset) and are_constants(value))


def are_constants(values: Collection[object]) -> bool:
    """``is_constant`` for all of them, and quick for millions."""
    return are_all(values, _CONSTANTS) or all(map(is_constant, values))


def is_same(a: object, b: object) -> bool:
    """Whether they are one object, or equal constants of one type. NaN equals itself."""
    return a is b or (type(a) is type(b) and is_constant(a) and is_constant(b) and repr(a) == repr(b))


def are_same(a: Collection[object], b: Collection[object]) -> bool:
    """``is_same`` for each pair."""
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(is_same, a, b)))


def digest_of_constants(value: object) -> str:
    """A digest of a constant, or of lists and sets of them, that is the same in each process."""
    return digest(_with_sets_in_order(value))


def _with_sets_in_order(value: Any) -> object:
    if type(value) in (set, frozenset):
        return {"set": sorted(map(repr if are_all(value, _CONSTANTS) else digest_of_constants, value))}
    if type(value) in (list, tuple) and not are_all(value, _CONSTANTS):
        return list(map(_with_sets_in_order, value))
    return value

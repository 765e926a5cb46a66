"""Reads a generator's state as ``get_state`` does, but quickly enough for every batch.

Python and NumPy take tens of microseconds to unpack their global states, which most batches leave alone. So each is
cached under the bytes of the memory that holds it. That memory is only ever read.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from .._core.rng_states import GLOBAL_GENERATORS, Generator, get_state

_PYTHON, _NUMPY = GLOBAL_GENERATORS["python"], GLOBAL_GENERATORS["numpy"]
_TWISTER_BYTES = 625 * 4  # its words, and its position


def read_state(generator: Generator) -> object:
    """The state as plain values. Callers share the result, and must not change it."""
    if generator is _PYTHON:
        return _pythons_state(_fields_of(generator), vars(generator)["gauss_next"])
    if generator is _NUMPY:
        source = np.random.get_bit_generator()  # type: ignore[no-untyped-call, attr-defined, unused-ignore]
        if type(source) is np.random.MT19937:
            return _numpys_state(_fields_of(generator), ctypes.string_at(source.ctypes.state_address, _TWISTER_BYTES))
    return get_state(generator)


def _fields_of(instance: object) -> bytes:
    """The C fields of an object, without the header that holds its reference count."""
    header = object.__basicsize__
    return ctypes.string_at(id(instance) + header, type(instance).__basicsize__ - header)


@functools.lru_cache(maxsize=1)
def _pythons_state(fields: bytes, next_gaussian: float | None) -> object:
    return get_state(_PYTHON)


@functools.lru_cache(maxsize=1)
def _numpys_state(fields: bytes, twister: bytes) -> object:
    *words, position = memoryview(twister).cast("I").tolist()
    return _numpys_state_but_for_the_twister(fields) | {"state": {"key": words, "pos": position}}


@functools.lru_cache(maxsize=1)
def _numpys_state_but_for_the_twister(fields: bytes) -> dict[str, Any]:
    """The fields hold the Gaussian that NumPy keeps back for the next draw."""
    state: dict[str, Any] = get_state(_NUMPY)
    return state

"""Digests of single values. Nothing here draws from a generator."""

from __future__ import annotations

import enum
import hashlib
import random
import time
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from .._files.trees import is_sharded
from .records import Fingerprint

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
SCALARS = (type(None), bool, int, float, complex, str, bytes, range, np.generic, PurePath, enum.Enum, torch.dtype)
_LONGEST_BRIEF = 40
_WORDS = {1: torch.uint8, 2: torch.int16}  # by the size of an element
_CLOCKS = [(clock, clock()) for clock in (time.time, time.perf_counter) if clock() > 1000]  # less could be a loss
_START_UP_SECONDS = 60


def _digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def of_scalar(value: object) -> Fingerprint:
    """Fingerprint a scalar by its ``repr``, which tells all floats apart."""
    value = value.item() if issubclass(type(value), np.generic) else value  # type: ignore[attr-defined]
    text = repr(value)
    brief = text if len(text) <= _LONGEST_BRIEF else f"{text[: _LONGEST_BRIEF - 3]}..."
    if isinstance(value, float):
        brief = repr(float(f"{value:.6g}"))
    return Fingerprint(_digest(text.encode(errors="backslashreplace")), brief)


def local_part(value: Any) -> Any:
    """A tensor or an array, as this rank holds it and without autograd."""
    if not issubclass(type(value), torch.Tensor):
        return np.asarray(value)
    tensor = value.detach()
    return tensor.to_local() if is_sharded(tensor) else tensor


def first_part(array: Any, most_bytes: int) -> Any:
    """A view of its beginning."""
    while array.ndim and array.nbytes > most_bytes:
        rows = len(array) * most_bytes // array.nbytes
        array = array[:rows] if rows else array[0]
    return array


def of_array(array: Any, shape: tuple[int, ...]) -> Fingerprint:
    """Fingerprint the ``local_part`` of a tensor or an array, or the ``first_part`` of that."""
    label = f"{str(array.dtype).removeprefix('torch.')}{list(shape)}"
    if isinstance(array, np.ndarray):
        if array.dtype.kind not in "biufc":
            return Fingerprint(of_scalar(array.tolist()).digest, label)
        array = torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    if array.is_meta or array.numel() == 0:
        return Fingerprint(label, label)
    array = array.dequantize() if array.is_quantized else array.to_dense()
    flat = array.resolve_conj().resolve_neg().cpu().flatten().clone(memory_format=torch.contiguous_format)
    digest = _digest(flat.view(torch.uint8).numpy().data)
    if not shape:
        return Fingerprint(label + digest, of_scalar(flat.item()).brief)
    norm = torch.linalg.vector_norm(flat if flat.is_complex() else flat.float()).item()
    return Fingerprint(label + digest, f"{label} of norm {norm:.6g}")


def of_generator_state(state: object) -> Fingerprint:
    """Fingerprint what a generator's ``get_state`` or its like has returned."""
    with np.printoptions(threshold=10_000):
        data = state.numpy().tobytes() if isinstance(state, torch.Tensor) else repr(state).encode()
    return Fingerprint(_digest(data), f"state {_digest(data)[:6]}")


def of_generator(generator: Any) -> Fingerprint:
    """Fingerprint the state of one of the ``GENERATORS``."""
    if isinstance(generator, np.random.Generator):
        return of_generator_state(generator.bit_generator.state)
    return of_generator_state(generator.getstate() if isinstance(generator, random.Random) else generator.get_state())


def of_global_rngs() -> dict[str, Fingerprint]:
    """Fingerprint the global RNG states, by their names in a report."""
    states = {"torch": torch.get_rng_state(), "NumPy": np.random.get_state(), "Python": random.getstate()}
    if torch.cuda.is_initialized():
        states["CUDA"] = torch.cuda.get_rng_state()
    return {f"{name}'s global RNG state": of_generator_state(state) for name, state in states.items()}


def of_weights(tensors: Iterable[torch.Tensor]) -> str:
    """A checksum that is cheap enough for every step: each tensor's words are summed, on its own device."""
    sums: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in map(local_part, tensors):
        if tensor.layout == torch.strided and not tensor.is_meta:
            words = tensor.reshape(-1).view(_WORDS.get(tensor.itemsize, torch.int32))
            sums.setdefault(tensor.device, []).append(words.sum(dtype=torch.int32))
    return _digest(repr([torch.stack(each).tolist() for each in sums.values()]).encode())


def is_clock_reading(value: object) -> bool:
    """Whether it is a float that ``time.time`` or ``time.perf_counter`` has given since this module was loaded."""
    return type(value) is float and any(began - _START_UP_SECONDS < value <= clock() for clock, began in _CLOCKS)

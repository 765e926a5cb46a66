"""Digests of single values. Nothing here draws from a generator."""

from __future__ import annotations

import enum
import hashlib
import time
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from .._checkpointer.rng_states import GLOBAL_GENERATORS, device_generators, get_state
from .._checkpointer.tensor_checksum import checksum
from .._torch_files.trees import is_sharded
from .records import Fingerprint

SCALARS = (type(None), bool, int, float, complex, str, bytes, range, np.generic, PurePath, enum.Enum, torch.dtype)
_LONGEST_BRIEF = 40
_CLOCKS = [(clock, clock()) for clock in (time.time, time.perf_counter) if clock() > 1000]  # less could be a loss
_START_UP_SECONDS = 60


def _digest(data: bytes) -> str:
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
    flat = array.cpu().flatten()
    digest = f"{checksum([flat]):08x}"
    if not shape:
        return Fingerprint(label + digest, of_scalar(flat.item()).brief)
    norm = torch.linalg.vector_norm(flat if flat.is_complex() else flat.float()).item()
    return Fingerprint(label + digest, f"{label} of norm {norm:.6g}")


def of_generator(generator: object) -> Fingerprint:
    """Fingerprint a generator's state."""
    digest = _digest(repr(get_state(generator)).encode())
    return Fingerprint(digest, f"state {digest[:6]}")


def of_global_rngs() -> dict[str, Fingerprint]:
    """Fingerprint the global RNG states, by their names in a report."""
    generators: dict[str, object] = {name: GLOBAL_GENERATORS[name.lower()] for name in ("torch", "NumPy", "Python")}
    if torch.cuda.is_initialized():
        for index, generator in enumerate(device_generators(torch.cuda)):
            if index == torch.cuda.current_device():
                generators["CUDA"] = generator
            elif torch.cuda.memory_reserved(index):
                generators[f"cuda:{index}"] = generator
    return {f"{name}'s global RNG state": of_generator(generator) for name, generator in generators.items()}


def of_weights(tensors: Iterable[torch.Tensor]) -> str:
    """A checksum that is cheap enough for every step."""
    dense = (tensor for tensor in map(local_part, tensors) if tensor.layout == torch.strided and not tensor.is_meta)
    return f"{checksum(dense):08x}"


def is_clock_reading(value: object) -> bool:
    """Whether it is a float that ``time.time`` or ``time.perf_counter`` has given since this module was loaded."""
    return type(value) is float and any(began - _START_UP_SECONDS < value <= clock() for clock, began in _CLOCKS)

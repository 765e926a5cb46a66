"""Digests of single values. Nothing here draws from a generator."""

from __future__ import annotations

import enum
import hashlib
import json
import pickle
import random
import sys
import time
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import torch

from .records import Fingerprint
from .tensor_checksum import checksum

_numpy: Any = sys.modules.get("numpy")  # torch has imported it, if the script's Python has it
NUMPY_ARRAYS = (_numpy.ndarray,) if _numpy else ()
_NUMPY_SCALARS = (_numpy.generic,) if _numpy else ()
_GENERATORS = (
    torch.Generator,
    random.Random,
    *((_numpy.random.Generator, _numpy.random.RandomState) if _numpy else ()),
)
SCALARS = (type(None), bool, int, float, complex, str, bytes, range, PurePath, enum.Enum, torch.dtype, *_NUMPY_SCALARS)
OTHER_GLOBAL_RNGS = {  # beside torch's
    **({"NumPy": _numpy.random.rand.__self__} if _numpy else {}),
    "Python": vars(random)["seed"].__self__,
}
_LONGEST_BRIEF = 40
_CLOCKS = [(clock, clock()) for clock in (time.time, time.perf_counter) if clock() > 1000]  # less could be a loss
_START_UP_SECONDS = 60


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def of_scalar(value: object) -> Fingerprint:
    """Fingerprint a scalar by its ``repr``, which tells all floats apart."""
    value = value.item() if issubclass(type(value), _NUMPY_SCALARS) else value  # type: ignore[attr-defined]
    text = repr(value)
    brief = text if len(text) <= _LONGEST_BRIEF else f"{text[: _LONGEST_BRIEF - 3]}..."
    if isinstance(value, float):
        brief = repr(float(f"{value:.6g}"))
    return Fingerprint(_digest(text.encode(errors="backslashreplace")), brief)


def local_part(value: Any) -> Any:
    """A tensor or an array, as this rank holds it and without autograd."""
    if not issubclass(type(value), torch.Tensor):
        return _numpy.asarray(value)
    tensor = value.detach()
    return tensor.to_local() if hasattr(type(tensor), "to_local") else tensor


def first_part(array: Any, most_bytes: int) -> Any:
    """A view of its beginning."""
    while array.ndim and array.nbytes > most_bytes:
        rows = len(array) * most_bytes // array.nbytes
        array = array[:rows] if rows else array[0]
    return array


def of_array(array: Any, shape: tuple[int, ...]) -> Fingerprint:
    """Fingerprint the ``local_part`` of a tensor or an array, or the ``first_part`` of that."""
    label = f"{str(array.dtype).removeprefix('torch.')}{list(shape)}"
    if isinstance(array, NUMPY_ARRAYS):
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


def is_generator(value: object) -> bool:
    """Whether it is a random generator that has a state."""
    return issubclass(type(value), _GENERATORS) and not issubclass(type(value), random.SystemRandom)


def of_generator(generator: Any) -> Fingerprint:
    """Fingerprint a generator's state."""
    if isinstance(generator, torch.Generator):
        digest = f"{checksum([generator.get_state()]):08x}"
    elif isinstance(generator, random.Random):
        digest = _digest(pickle.dumps(generator.getstate()))
    else:
        state = (
            generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state(legacy=False)
        )
        digest = _digest(json.dumps(state, default=lambda array: array.tobytes().hex()).encode())
    return Fingerprint(digest, f"state {digest[:6]}")


def of_global_rngs() -> dict[str, Fingerprint]:
    """Fingerprint the global RNG states, by their names in a report."""
    generators: dict[str, object] = {"torch": torch.default_generator, **OTHER_GLOBAL_RNGS}
    if torch.cuda.is_initialized():
        for index, generator in enumerate(torch.cuda.default_generators):
            if index == torch.cuda.current_device():
                generators["CUDA"] = generator
            elif torch.cuda.memory_reserved(index):
                generators[f"cuda:{index}"] = generator
    return {f"{name}'s global RNG state": of_generator(generator) for name, generator in generators.items()}


def of_weights(tensors: Iterable[torch.Tensor]) -> str:
    """A checksum that is cheap enough for every step. The tensors' order does not count."""
    dense = (tensor for tensor in map(local_part, tensors) if tensor.layout == torch.strided and not tensor.is_meta)
    return _digest(repr(sorted(checksum([tensor]) for tensor in dense)).encode())


def is_clock_reading(value: object) -> bool:
    """Whether it is a float that ``time.time`` or ``time.perf_counter`` has given since this module was loaded."""
    return type(value) is float and any(began - _START_UP_SECONDS < value <= clock() for clock, began in _CLOCKS)

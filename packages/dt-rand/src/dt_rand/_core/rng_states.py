"""The states of random generators as plain values. Several dt packages hold an identical copy of this file.

These values are a stored format. JSON can hold them, and no ``map_location`` can move them to a device.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

ACCELERATORS = ("cuda", "xpu", "mps")  # modules of torch, each of which stands for its current device's generator
GLOBAL_GENERATORS: dict[str, Generator] = {
    "python": vars(random)["seed"].__self__,
    "numpy": vars(np.random)["rand"].__self__,
    "torch": torch.default_generator,
}


def get_state(generator: Any) -> Any:
    """Read the state of a ``Generator``, or of one of the ``ACCELERATORS``. That draws nothing."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return _without_arrays(generator.get_state(legacy=False))
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    state = generator.get_state() if isinstance(generator, torch.Generator) else generator.get_rng_state()
    return state.numpy().tobytes().hex()


def set_state(generator: Any, state: Any) -> None:
    """Continue from ``get_state``."""
    if isinstance(generator, random.Random):
        version, words, next_gaussian = state
        generator.setstate((version, tuple(words), next_gaussian))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(_as_tensor(state))
    else:
        generator.get_rng_state()  # it starts the device, whose lazy start would run a queued seed last
        generator.set_rng_state(_as_tensor(state))


def device_generators(accelerator: ModuleType) -> Sequence[torch.Generator]:
    """The generator of each device, by index. To use one takes no memory on its device. MPS, with one, lists none."""
    accelerator.get_rng_state()  # they exist once the accelerator has started
    return getattr(accelerator, "default_generators", ())


def _as_tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

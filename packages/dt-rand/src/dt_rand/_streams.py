"""Reads, writes and reseeds the global RNGs of Python, NumPy, torch and this process's accelerator."""

from __future__ import annotations

import contextlib
import functools
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ._common.checks import check_version
from ._common.conventions import when_resized
from ._derive import MASK64, mix64, scramble32

# Which of derive_words' words seeds which RNG. The CPU's three are all Mersenne Twisters, and would agree on a seed.
PYTHON_WORD, NUMPY_WORD, TORCH_WORD, DEVICE_WORD = range(4)


@functools.cache
def accelerator() -> ModuleType | None:
    """``torch.cuda`` or its like, or None on a machine without one."""
    for name in ("cuda", "xpu", "mps"):
        module: ModuleType = getattr(torch, name)
        if module.is_available():
            return module
    return None


def reseed_cpu(words: Sequence[int], counter: int) -> None:
    """Seed the CPU RNGs. ``words`` must be derived from ``counter >> 32`` too: only 32 bits of it count here."""
    random.seed((words[PYTHON_WORD] << 64) | counter)
    np.random.seed(scramble32(counter, words[NUMPY_WORD]))
    # torch.manual_seed would be 100 times slower.
    torch.default_generator.manual_seed(scramble32(counter, words[TORCH_WORD]))


def reseed(words: Sequence[int], counter: int) -> None:
    """Seed the CPU RNGs and the current device's, and no other device's."""
    reseed_cpu(words, counter)
    if module := accelerator():
        module.manual_seed(mix64(words[DEVICE_WORD] ^ (counter & MASK64)))


@contextlib.contextmanager
def cpu_rngs_kept() -> Iterator[None]:
    """Put the CPU RNG states back afterwards."""
    python = random.getstate()
    cpu = torch.get_rng_state()
    numpy = as_plain_values(np.random.get_state(legacy=False))  # NumPy takes a list back much faster than its own array
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


def state_to_text(state: torch.Tensor) -> str:
    """A generator's state as hex, which no ``map_location`` can move to a device."""
    return state.numpy().tobytes().hex()


def state_from_text(text: str) -> torch.Tensor:
    """The inverse of ``state_to_text``."""
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)


def as_plain_values(value: Any) -> Any:
    """NumPy's state with lists and Python numbers in place of arrays and NumPy scalars."""
    if isinstance(value, dict):
        return {key: as_plain_values(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


@when_resized("keep fresh")
class GlobalRNG:
    """The global RNG states behind ``state_dict()``, for checkpoints of your own. A ``Checkpointer`` saves them itself.

    Nothing may draw between loading the state and the first step, or between saving it and the next step.

    >>> state = GlobalRNG().state_dict()
    >>> first = torch.rand(1)
    >>> GlobalRNG().load_state_dict(state)
    >>> bool(torch.rand(1) == first)
    True
    """

    def state_dict(self) -> dict[str, Any]:
        """The RNG states as plain values. Of the accelerators, only the current device is read."""
        module = accelerator()
        return {
            "version": 1,
            "python": random.getstate(),
            "numpy": as_plain_values(np.random.get_state(legacy=False)),
            "torch": state_to_text(torch.get_rng_state()),
            "device": {module.__name__: state_to_text(module.get_rng_state())} if module else {},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the saved RNG states, the accelerator's on the current device."""
        check_version("GlobalRNG", state, version=1, package="dt-rand")
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words), gauss))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state_from_text(state["torch"]))
        module = accelerator()
        for name, text in state["device"].items():
            if module and module.__name__ == name:
                module.synchronize()  # it starts the device, whose lazy start would run a queued seed last
                module.set_rng_state(state_from_text(text))
            else:
                warnings.warn(
                    f"GlobalRNG: {name} is not available, so its saved RNG state is not restored.", stacklevel=2
                )

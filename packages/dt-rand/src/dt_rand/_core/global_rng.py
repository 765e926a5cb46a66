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

from .derive import MASK64, mix64, scramble32
from .rng_states import ACCELERATORS, GLOBAL_GENERATORS, device_generators, get_state, set_state
from .versions import check_version

# Which of derive_words' words seeds which RNG. The CPU's three are all Mersenne Twisters, and would agree on a seed.
PYTHON_WORD, NUMPY_WORD, TORCH_WORD, DEVICE_WORD = range(4)


@functools.cache
def accelerator() -> ModuleType | None:
    """``torch.cuda`` or its like, or None on a machine without one."""
    for name in ACCELERATORS:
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
    """Seed the CPU RNGs, and all devices' alike, as ``torch.manual_seed`` does. A model may be on any of them."""
    reseed_cpu(words, counter)
    if module := accelerator():
        getattr(module, "manual_seed_all", module.manual_seed)(mix64(words[DEVICE_WORD] ^ (counter & MASK64)))


@contextlib.contextmanager
def rngs_kept(accelerator: ModuleType | None = None) -> Iterator[None]:
    """Put the CPU RNG states back afterwards, and those of this accelerator's devices."""
    on_devices = [accelerator, *device_generators(accelerator)] if accelerator else []
    states = [(generator, get_state(generator)) for generator in (*GLOBAL_GENERATORS.values(), *on_devices)]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)


class GlobalRNG:
    """The global RNG states behind ``state_dict()``, for checkpoints of your own. A ``Checkpointer`` saves them itself.

    Nothing may draw between loading the state and the first step, or between saving it and the next step.

    >>> state = GlobalRNG().state_dict()
    >>> first = torch.rand(1)
    >>> GlobalRNG().load_state_dict(state)
    >>> bool(torch.rand(1) == first)
    True
    """

    __dt_resizing__ = "keep fresh"  # what a Checkpointer does at another world size

    def state_dict(self) -> dict[str, Any]:
        """The RNG states as plain values."""
        module = accelerator()
        return {
            "version": 1,
            **{name: get_state(generator) for name, generator in GLOBAL_GENERATORS.items()},
            "device": {module.__name__: get_state(module)} if module else {},
            "all_devices": list(map(get_state, device_generators(module))) if module else [],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the RNG states, each device's by its index. The current device gets the one that was current."""
        check_version("GlobalRNG", state, version=1, package="dt-rand")
        for name, generator in GLOBAL_GENERATORS.items():
            set_state(generator, state[name])
        module = accelerator()
        for name, text in state["device"].items():
            if module and module.__name__ == name:
                for generator, saved in zip(device_generators(module), state.get("all_devices", ()), strict=False):
                    set_state(generator, saved)
                set_state(module, text)
            else:
                warnings.warn(
                    f"GlobalRNG: {name} is not available, so its saved RNG state is not restored.", stacklevel=2
                )

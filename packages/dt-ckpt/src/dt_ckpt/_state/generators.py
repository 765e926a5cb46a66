"""Random generators of torch, NumPy and Python, to and from plain values."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from .._files.trees import map_leaves

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
FAMILIES = ("torch.Generator", "numpy.Generator", "numpy.RandomState", "random.Random")


def kind_of(value: object) -> str | None:
    """Such as ``"torch.Generator:cuda"``, or None for no generator. A state fits only a generator of its own kind."""
    if isinstance(value, torch.Generator):
        return f"torch.Generator:{value.device.type}"
    if isinstance(value, np.random.Generator):
        return f"numpy.Generator:{type(value.bit_generator).__name__}"
    if isinstance(value, np.random.RandomState):
        return f"numpy.RandomState:{value.get_state(legacy=False)['bit_generator']}"
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return "random.Random:"
    return None


def is_kind(kind: str) -> bool:
    """Whether ``kind_of`` gave this."""
    return kind.partition(":")[0] in FAMILIES


def rebuild(kind: str, state: Any) -> Generator:
    """A new generator of this kind that continues from ``get_state``."""
    generator = _new(kind)
    set_state(generator, state)
    return generator


def _new(kind: str) -> Generator:
    family, _, variant = kind.partition(":")
    if family == "torch.Generator":
        return torch.Generator(variant)
    if family == "random.Random":
        return random.Random()
    bit_generator = getattr(np.random, variant, None)
    if not (isinstance(bit_generator, type) and issubclass(bit_generator, np.random.BitGenerator)):
        raise ValueError(f"NumPy has no bit generator {variant!r}. Build that generator before resume().")
    if family == "numpy.Generator":
        return np.random.Generator(bit_generator())
    return np.random.RandomState(bit_generator())


def get_state(generator: Generator) -> object:
    """Values that stock ``torch.load`` reads."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, np.random.Generator):
        state = {"state": _without_arrays(generator.bit_generator.state), "spawned": 0}
        seeds = _seed_sequence(generator)
        if isinstance(seeds, np.random.SeedSequence):
            state["spawned"] = seeds.n_children_spawned
            state["seeds"] = _arguments_of(seeds)
        return state
    if isinstance(generator, np.random.RandomState):
        return _without_arrays(generator.get_state(legacy=False))
    return generator.getstate()


def set_state(generator: Generator, state: Any) -> None:
    """Continue from ``get_state``."""
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state["state"]
        seeds = _seed_sequence(generator)
        if isinstance(seeds, np.random.SeedSequence):  # which spawn() draws on. Its attributes cannot be set.
            arguments = state.get("seeds", _arguments_of(seeds))
            np.random.SeedSequence.__init__(seeds, **arguments, n_children_spawned=state["spawned"])
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def _seed_sequence(generator: np.random.Generator) -> object:
    return getattr(generator.bit_generator, "seed_seq", None)  # NumPy 1.24 has neither this nor spawn()


def _arguments_of(seeds: np.random.SeedSequence) -> dict[str, object]:
    return {"entropy": _ints(seeds.entropy), "spawn_key": _ints(seeds.spawn_key), "pool_size": seeds.pool_size}


def _ints(numbers: object) -> list[int]:
    return [int(number) for number in np.array(numbers, dtype=object).flat]  # they may have 128 bits


def _without_arrays(state: object) -> object:
    return map_leaves(state, lambda where, value: value.tolist() if isinstance(value, np.ndarray) else value)

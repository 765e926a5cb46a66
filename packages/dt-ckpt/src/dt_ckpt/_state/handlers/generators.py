"""Random generators of torch, NumPy and Python, to and from plain values."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from ..._files.trees import KeyPath, map_leaves
from ..collect import Collector
from ..plan import Item, Plan
from ..saved import GENERATOR, Record, name_of
from .base import Handler

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


class GeneratorHandler(Handler):
    """A state fits only a generator of the same algorithm and device type."""

    kind = GENERATOR

    def matches(self, value: object) -> bool:
        return isinstance(value, Generator) and not isinstance(value, random.SystemRandom)

    def describe(self, value: Generator) -> str:
        return _algorithm_of(value)

    def collect(self, value: Generator, path: KeyPath, record: Record, collector: Collector) -> object:
        record["kind"], record["class_name"] = GENERATOR, _algorithm_of(value)
        return get_state(value)

    def fits(self, live: Any, item: Item, plan: Plan) -> bool:
        return self.matches(live) and item.record.get("kind") == GENERATOR

    def build(self, item: Item, plan: Plan) -> Generator:
        return _new(item.record["class_name"])

    def check(self, live: Generator, item: Item, plan: Plan) -> object:
        if _algorithm_of(live) != item.record["class_name"]:
            raise ValueError(
                f"{name_of(item.path)!r} is a {_algorithm_of(live)} here but was a {item.record['class_name']}, whose "
                "state does not fit it. Build the same kind. Or give it a new name, and pass that name as "
                "allow_missing and the old one as allow_unexpected."
            )
        return item.stored

    def restore(self, live: Generator, content: object) -> None:
        set_state(live, content)


def _algorithm_of(value: Generator) -> str:
    """Name a generator's kind, as in ``"torch.Generator:cuda"`` or ``"numpy.Generator:PCG64"``."""
    if isinstance(value, torch.Generator):
        return f"torch.Generator:{value.device.type}"
    if isinstance(value, np.random.Generator):
        return f"numpy.Generator:{type(value.bit_generator).__name__}"
    if isinstance(value, np.random.RandomState):
        return f"numpy.RandomState:{value.get_state(legacy=False)['bit_generator']}"
    return "random.Random:"


def _new(algorithm: str) -> Generator:
    family, _, variant = algorithm.partition(":")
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

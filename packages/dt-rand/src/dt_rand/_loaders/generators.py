"""The generators that a user's dataset, sampler and ``collate_fn`` hold: reading, writing and reseeding them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from .._core.derive import MASK32, derive_seed, derive_words
from .._core.global_rng import reseed_cpu
from .._core.rng_states import GLOBAL_GENERATORS, Generator, set_state
from .parts import all_parts
from .quick_states import read_state
from .references import Part, is_generator

T = TypeVar("T")
States = dict[str, Any]  # by name. They can be compared, and are made of what JSON holds.

_GLOBALS = {  # under the names that a loader's state has for them
    "Python's": GLOBAL_GENERATORS["python"],
    "NumPy's": GLOBAL_GENERATORS["numpy"],
    "torch's": GLOBAL_GENERATORS["torch"],
}


def fingerprint(generator: Generator) -> int:
    """A number that tells how the user has seeded it."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed() & MASK32
    return int(copy.deepcopy(generator).random() * MASK32)


def reseed(generator: Generator, seed: int, *keys: int | str) -> None:
    """Seed it in place with ``derive_seed(seed, *keys)``."""
    seed = derive_seed(seed, *keys)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed & MASK32)


def reseed_each(held: Mapping[str, Generator], seed: int, *keys: int | str) -> None:
    """Seed each of these generators by the keys and its path."""
    for path, generator in held.items():
        reseed(generator, seed, *keys, path)


def reseed_for_collate(held: Mapping[str, Generator], seed: int, share: int, step: int) -> None:
    """Seed the global generators of the CPU and these, for one share of a step's batch."""
    reseed_cpu(derive_words(seed, "collate", share, step >> 32), step)
    reseed_each(held, seed, "collate", share, step)


class Generators:
    """The global generators of the CPU, and those that some objects hold, each under its path.

    Args:
        roots: The objects, by name.
        leave_out: An object that the search does not enter from another root.
    """

    def __init__(self, roots: Mapping[str, object], leave_out: object = None) -> None:
        self._roots, self._leave_out = roots, leave_out
        self._parts: dict[str, Part] = {}
        self._globals = dict(_GLOBALS)
        self._batches, self._next_search = 0, 1
        self.search()

    def include_device(self) -> None:
        """Count the GPUs' generators among the global ones, if the program has started CUDA."""
        if torch.cuda.is_initialized():
            for index, generator in enumerate(torch.cuda.default_generators):
                if index != torch.cuda.current_device():
                    self._globals[f"GPU {index}'s"] = generator
            self._globals["the device's"] = torch.cuda.default_generators[torch.cuda.current_device()]

    def search(self) -> bool:
        """Look for the held generators again. Returns whether there are new ones."""
        known, self._parts = self._parts, {}
        for name, root in self._roots.items():
            parts = all_parts(root, name, leave_out=self._leave_out)
            self._parts |= {path: part for path, part in parts.items() if is_generator(part.value)}
        return not self._parts.keys() <= known.keys()

    def search_if_due(self) -> bool:
        """Count a batch, and ``search`` after batches 1, 4, 16 and so on: generators may be made at first use."""
        self._batches += 1
        if self._batches < self._next_search:
            return False
        self._next_search *= 4
        return self.search()

    def held(self) -> dict[str, Any]:
        """The generators that the objects hold now."""
        found = {path: holder.get(key) for path, (_, holder, key) in self._parts.items()}  # it may have been replaced
        return {path: generator for path, generator in found.items() if is_generator(generator)}

    def read(self, *, only_held: bool = False) -> States:
        """Read the generators' states."""
        generators = self.held() if only_held else self._globals | self.held()
        return {name: read_state(generator) for name, generator in generators.items()}

    def missing(self, states: Mapping[str, object]) -> States:
        """Return the given states whose generators do not exist, after another search if there are any."""
        if states.keys() - self._globals.keys() - self.held().keys():
            self.search()
        return {name: states[name] for name in states.keys() - self._globals.keys() - self.held().keys()}

    def write(self, states: Mapping[str, object]) -> None:
        """Set the states of those generators that exist."""
        for name, generator in (self._globals | self.held()).items():
            if name in states:
                set_state(generator, states[name])

    @contextlib.contextmanager
    def forked(self) -> Iterator[None]:
        """Put all states back afterwards. The loop may draw from one of the held generators too."""
        states = self.read()
        try:
            yield
        finally:
            self.write(states)

    def load_seeded(self, make: Callable[[], T]) -> T:
        """Call ``make``, which seeds the generators and loads a batch. Call it again if it has created a generator."""
        with self.forked():
            batch = make()
            return make() if self.search_if_due() else batch

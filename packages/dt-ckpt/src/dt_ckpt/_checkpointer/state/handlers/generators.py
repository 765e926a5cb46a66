"""Random generators of torch, NumPy and Python, to and from plain values."""

from __future__ import annotations

import copy
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ... import rng_states
from ...references import is_generator
from ...rng_states import Generator
from ..nodes import WHOLE, Built, Handler, Match, Node, Role, Write, refuse_to_roll_back
from ..saved import ABSENT, GENERATOR, Record

_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


class GeneratorHandler(Handler):
    """A state fits only a generator of the same algorithm and device type."""

    kind = GENERATOR

    def matches(self, value: object) -> bool:
        return is_generator(value)

    def describe(self, value: Generator) -> str:
        return _algorithm_of(value)

    def remember(self, node: Node, built: Built) -> None:
        built.is_data = node.role is Role.DATA
        built.content = None if node.role in WHOLE else get_state(node.value)

    def has_changed(self, node: Node, baseline: Built) -> bool:
        return node.origin is None or get_state(node.value) != baseline.content

    def is_stored_whole(self, node: Node) -> bool:
        return node.baseline is None or not node.baseline.is_data

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        record["kind"], record["class_name"] = GENERATOR, _algorithm_of(node.value)
        state = get_state(node.value)
        if node.origin is not None and state == node.origin.content:
            record["is_unchanged"] = True
        return state

    def fits(self, live: Any, match: Match) -> bool:
        return self.matches(live) and match.record.get("kind") == GENERATOR

    def new(self, match: Match) -> object:
        if "changes_only" in match.record:
            refuse_to_roll_back(match)
            return ABSENT
        return _new(match.record["class_name"])

    def check(self, match: Match) -> Iterator[Write]:
        here, saved = _algorithm_of(match.target), match.record["class_name"]
        if here != saved:
            raise ValueError(
                f"{match.name!r} is a {here} here but was a {saved}, whose state does not fit it. Build the same kind. "
                "Or give it a new name, and pass that name as allow_missing and the old one as allow_unexpected."
            )
        set_state(copy.deepcopy(match.target), match.stored)  # which raises if it is no such state
        yield Write(functools.partial(set_state, match.target, match.stored))

    def check_changes(self, match: Match, baseline: Built) -> Iterator[Write]:
        if baseline.content is not None:
            yield Write(functools.partial(set_state, match.target, baseline.content))


def _algorithm_of(value: Generator) -> str:
    """Name a generator's kind, as in ``"torch.Generator:cuda"`` or ``"numpy.Generator:PCG64"``."""
    if isinstance(value, torch.Generator):
        return f"torch.Generator:{value.device.type}"
    if isinstance(value, np.random.Generator):
        return f"numpy.Generator:{type(value.bit_generator).__name__}"
    if isinstance(value, np.random.RandomState):
        return f"numpy.RandomState:{rng_states.get_state(value)['bit_generator']}"
    return "random.Random:"


def _new(algorithm: str) -> Generator:
    family, _, variant = algorithm.partition(":")
    if family == "torch.Generator":
        return torch.Generator(variant)
    if family == "random.Random":
        return random.Random()
    if variant not in _BIT_GENERATORS:
        raise ValueError(f"NumPy has no bit generator {variant!r}. Build that generator before resume().")
    if family == "numpy.Generator":
        return np.random.Generator(_BIT_GENERATORS[variant]())
    return np.random.RandomState(_BIT_GENERATORS[variant]())


def get_state(generator: Generator) -> object:
    """Its state, and for a NumPy ``Generator`` also what its ``spawn()`` draws on."""
    state = rng_states.get_state(generator)
    if not isinstance(generator, np.random.Generator):
        return state
    seeds = _seed_sequence(generator)
    if isinstance(seeds, np.random.SeedSequence):
        return {"state": state, "spawned": seeds.n_children_spawned, "seeds": _arguments_of(seeds)}
    return {"state": state, "spawned": 0}


def set_state(generator: Generator, state: Any) -> None:
    """Continue from ``get_state``."""
    if not isinstance(generator, np.random.Generator):
        rng_states.set_state(generator, state)
        return
    rng_states.set_state(generator, state["state"])
    seeds = _seed_sequence(generator)
    if isinstance(seeds, np.random.SeedSequence):  # whose attributes cannot be set
        arguments = state.get("seeds", _arguments_of(seeds))
        np.random.SeedSequence.__init__(seeds, **arguments, n_children_spawned=state["spawned"])


def _seed_sequence(generator: np.random.Generator) -> object:
    return getattr(generator.bit_generator, "seed_seq", None)  # NumPy 1.24 has neither this nor spawn()


def _arguments_of(seeds: np.random.SeedSequence) -> dict[str, object]:
    return {"entropy": _ints(seeds.entropy), "spawn_key": _ints(seeds.spawn_key), "pool_size": seeds.pool_size}


def _ints(numbers: object) -> list[int]:
    return [int(number) for number in np.array(numbers, dtype=object).flat]  # they may have 128 bits

"""The global RNG states of Python, NumPy, torch and this rank's accelerator, each as text under its name."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..rng_states import ACCELERATORS, GLOBAL_GENERATORS, get_state, set_state

States = dict[str, str]

_AS_JSON = ("python", "numpy")  # the others' states are text already


class Seed(NamedTuple):
    """Stands in for a state that a rank does not have at a new world size."""

    value: int


Continuation = dict[str, str | Seed]


def accelerator_in_use() -> str | None:
    """``"cuda"`` or its like, if the program has started one. Asking starts none."""
    for name in ACCELERATORS:
        module = getattr(torch, name)
        if getattr(module, "is_initialized", module.is_available)():
            return name
    return None


def capture() -> States:
    """Read the states. That draws nothing."""
    states = {name: get_state(generator) for name, generator in GLOBAL_GENERATORS.items()}
    if name := accelerator_in_use():
        states[name] = get_state(getattr(torch, name))
    return states | {name: json.dumps(states[name], separators=(",", ":")) for name in _AS_JSON}


def for_rank(saved: Sequence[States | None], rank: int, world_size: int) -> Continuation:
    """The states that a rank continues with, given those of all the ranks that saved.

    At another world size, no two ranks get the same state. The exception is an RNG that several ranks had all kept
    in step, as for a shuffle that each takes its share of: it stays in step.
    """
    if len(saved) == world_size:
        return dict(saved[rank] or {})
    chosen: Continuation = {}
    for name, first in (saved[0] or {}).items():
        states = [(each or {}).get(name) for each in saved]
        own = states[rank] if rank < len(states) else None
        if len(states) > 1 and set(states) == {first}:
            chosen[name] = first
        elif own is not None and states.index(own) == rank:
            chosen[name] = own
        else:  # torch's CPU generator keeps 32 bits of a seed, so the ranks are counted on and not hashed
            chosen[name] = Seed((int.from_bytes(hashlib.sha256(first.encode()).digest()[:4], "little") + rank) % 2**32)
    return chosen


def restore(states: Continuation) -> None:
    """Set the states. One for an accelerator that this machine lacks is left out."""
    accelerators = [name for name in ACCELERATORS if name in states and getattr(torch, name).is_available()]
    generators: dict[str, Any] = GLOBAL_GENERATORS | {name: getattr(torch, name) for name in accelerators}
    for name, generator in generators.items():
        state = states.get(name)
        if isinstance(state, Seed):
            (generator.seed if name in _AS_JSON else generator.manual_seed)(state.value)
        elif state is not None:
            set_state(generator, json.loads(state) if name in _AS_JSON else state)

"""The global RNG states of Python, NumPy, torch and the accelerator's devices, each as text under its name."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..rng_states import ACCELERATORS, GLOBAL_GENERATORS, device_generators, get_state, set_state

States = dict[str, str]

_AS_JSON = ("python", "numpy")  # the others' states are text already


class Seed(NamedTuple):
    """Stands in for a state that a rank does not have at a new world size."""

    value: int


Continuation = dict[str, str | Seed]


def _device_generators(accelerator: str, devices: Sequence[torch.device]) -> dict[str, Any]:
    """An accelerator's generators by name. One may have several, of which the last counts in a restore.

    A rank may come back on another GPU. So a generator is known by its index, by being the current one, and by its
    place among the ``devices`` that hold the state.
    """
    module = getattr(torch, accelerator)
    by_index = device_generators(module)
    holding = [by_index[device.index] for device in devices if device.type == accelerator and by_index]
    return {
        **{f"{accelerator}:{index}": generator for index, generator in enumerate(by_index)},
        accelerator: module,
        **{f"{accelerator} {place} of {len(holding)}": generator for place, generator in enumerate(holding, 1)},
    }


def capture(devices: Sequence[torch.device]) -> States:
    """Read the states, given the devices that hold the run's. That draws nothing, and starts no accelerator."""
    generators: dict[str, Any] = dict(GLOBAL_GENERATORS)
    for accelerator in ACCELERATORS:
        module = getattr(torch, accelerator)
        if getattr(module, "is_initialized", module.is_available)():
            generators |= _device_generators(accelerator, devices)
    states = {name: get_state(generator) for name, generator in generators.items()}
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


def restore(states: Continuation, devices: Sequence[torch.device]) -> None:
    """Set the states. Those for an accelerator that this machine lacks are left out."""
    generators: dict[str, Any] = dict(GLOBAL_GENERATORS)
    for accelerator in ACCELERATORS:
        if accelerator in states and getattr(torch, accelerator).is_available():
            generators |= _device_generators(accelerator, devices)
    for name, generator in generators.items():
        state = states.get(name)
        if isinstance(state, Seed):
            (generator.seed if name in _AS_JSON else generator.manual_seed)(state.value)
        elif state is not None:
            set_state(generator, json.loads(state) if name in _AS_JSON else state)

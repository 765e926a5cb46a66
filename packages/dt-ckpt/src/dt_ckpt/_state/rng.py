"""The global RNG states of Python, NumPy, torch and this rank's accelerator, each as text under its name."""

from __future__ import annotations

import hashlib
import json
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

States = dict[str, str]

_ACCELERATORS = ("cuda", "xpu", "mps")


class Seed(NamedTuple):
    """Stands in for a state that a rank does not have at a new world size."""

    value: int


Continuation = dict[str, str | Seed]


def accelerator_in_use() -> str | None:
    """``"cuda"`` or its like, if the program has started one. Asking starts none."""
    for name in _ACCELERATORS:
        module = getattr(torch, name)
        if getattr(module, "is_initialized", module.is_available)():
            return name
    return None


def capture() -> States:
    """Read the states. That draws nothing."""
    states = {
        "python": json.dumps(random.getstate(), separators=(",", ":")),
        "numpy": json.dumps(np.random.get_state(legacy=False), separators=(",", ":"), default=lambda x: x.tolist()),
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
    }
    if name := accelerator_in_use():
        states[name] = getattr(torch, name).get_rng_state().numpy().tobytes().hex()
    return states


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
    for name, state in states.items():
        if name == "python":
            _restore_python(state)
        elif name == "numpy":
            if isinstance(state, Seed):
                np.random.seed(state.value)
            else:
                np.random.set_state(json.loads(state))
        elif name == "torch":
            if isinstance(state, Seed):
                torch.default_generator.manual_seed(state.value)
            else:
                torch.set_rng_state(_as_tensor(state))
        elif name in _ACCELERATORS and (module := getattr(torch, name)).is_available():
            module.synchronize()  # it starts the device, whose lazy start would run a queued seed after set_rng_state
            if isinstance(state, Seed):
                module.manual_seed(state.value)
            else:
                module.set_rng_state(_as_tensor(state))


def _restore_python(state: str | Seed) -> None:
    if isinstance(state, Seed):
        random.seed(state.value)
    else:
        version, words, next_gaussian = json.loads(state)
        random.setstate((version, tuple(words), next_gaussian))


def _as_tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)

"""What the dt packages tell each other without an import. Several of them hold an identical copy of this file."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Literal, TypeVar

T = TypeVar("T")

# For an object whose state differs between ranks, when a run resumes at another world size: either every rank
# loads rank 0's state, or every rank keeps the state that the program has built.
Resizing = Literal["load rank 0's", "keep fresh"]

_RESIZING = "__dt_resizing__"
_RESEEDS = "dt_step_reseeds"  # it is kept on the sys module, where vendored copies find it too


def when_resized(policy: Resizing) -> Callable[[type[T]], type[T]]:
    """A class decorator that lets a ``Checkpointer`` resume the class's objects at another world size."""

    def mark(kind: type[T]) -> type[T]:
        setattr(kind, _RESIZING, policy)
        return kind

    return mark


def resizing_policy(value: object) -> Resizing | None:
    """What ``when_resized`` has declared for this object's class."""
    policy: Resizing | None = getattr(type(value), _RESIZING, None)
    return policy


def note_step_reseed() -> None:
    """Record that the loop has seeded the global RNGs from its step, so that a checkpoint need not hold them."""
    vars(sys)[_RESEEDS] = step_reseeds() + 1


def step_reseeds() -> int:
    """How often this process has called ``note_step_reseed``."""
    count: int = vars(sys).get(_RESEEDS, 0)
    return count

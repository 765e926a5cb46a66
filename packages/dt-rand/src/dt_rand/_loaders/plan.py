"""The checked arguments of ``step_loader``, and what a resume compares of them."""

from __future__ import annotations

import abc
import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal

from .shares import Share
from .stages import BatchSizes


@dataclasses.dataclass(frozen=True)
class Plan:
    """Which batches this rank is to get, and how they are made."""

    sizes: BatchSizes
    seed: int
    start_step: int
    shares: list[Share]  # one for the rank's batch, or one for each of its microbatches
    has_microbatches: bool
    seeding: Literal["sample", "batch"] | None
    collate: Callable[[Any], object]
    with_index: bool
    verify: bool
    options: dict[str, Any]  # for the DataLoader

    def settings_before(self, step: int) -> dict[str, int]:
        """What the batches before a step depend on, apart from the data."""
        return {"the seed": self.seed, "the number of samples so far": self.sizes.used_before(step)}


class SequentialSource(abc.ABC):
    """Data that takes no index, and so brings a loader of its own."""

    @abc.abstractmethod
    def _loader(self, plan: Plan) -> Any: ...


def refuse_other_settings(step: int, saved: Mapping[str, int], now: Mapping[str, int]) -> None:
    """Raise if a setting that has decided the batches before a step has changed."""
    for name, was in saved.items():
        if now.get(name) != was:
            raise ValueError(
                f"step_loader cannot continue at step {step}: {name} was {was} and is now {now.get(name)}. Give a "
                f"new batch size or weights by their first step, as in {{0: old, {step}: new}}, and add new data "
                f"as a source of its own. To leave out batches, pass skip={{{step}: count}}, and keep that in later "
                "starts. Or accept another order: take the loader out of the state, and pass start_step= to it and "
                "allow_unexpected= to resume()."
            )


def refuse_other_start(start_step: int, step: int) -> None:
    """Raise if ``start_step`` asks for something that the saved state would silently undo."""
    if start_step not in (0, step):
        raise ValueError(
            f"step_loader was given start_step={start_step}, but its saved state continues at step {step}. Remove "
            f"start_step. To leave out batches, pass skip={{{step}: count}}."
        )


class Lead:
    """Which of a loader's iterators its state follows: the oldest, so that a look at a batch moves nothing."""

    def __init__(self) -> None:
        self._iterator: weakref.ref[object] | None = None

    def is_held_by(self, iterator: object) -> bool:
        """An iterator takes the lead if that is free."""
        if self._iterator is None or self._iterator() is None:
            self._iterator = weakref.ref(iterator)
        return self._iterator() is iterator

"""Settings that change at given steps."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from .._core.checks import whole_number

T = TypeVar("T")


def _by_step(name: str, values: Mapping[Any, T]) -> dict[int, T]:
    """The values in order. A step may be text, which is what JSON makes of a key."""
    checked = {}
    for key, value in values.items():
        is_digits = isinstance(key, str) and key.strip().isdecimal()
        step = whole_number(f"a first step in {name}", int(key) if is_digits else key, 0)
        if step in checked:
            raise ValueError(f"{name} has two stages for step {step}. Remove one.")
        checked[step] = value
    return dict(sorted(checked.items()))


def by_first_step(name: str, stages: Mapping[Any, T]) -> dict[int, T]:
    """The stages in order, from step 0."""
    checked = _by_step(name, stages)
    if 0 not in checked:
        raise ValueError(f"{name} has no stage for step 0, only for {list(checked)}. Its keys are first steps.")
    return checked


class _Stage(NamedTuple):
    first_step: int
    first_position: int
    size: int


class BatchSizes:
    """Where each step's global batch lies in the stream of samples. ``skip`` leaves gaps before some steps."""

    def __init__(self, global_batch_size: int | Mapping[int, int], skip: Mapping[int, int] | None = None) -> None:
        if isinstance(global_batch_size, Mapping):
            sizes = {
                step: whole_number(f"global_batch_size at step {step}", size, 1)
                for step, size in by_first_step("global_batch_size", global_batch_size).items()
            }
        else:
            sizes = {0: whole_number("global_batch_size", global_batch_size, 1)}
        if not isinstance(skip, Mapping | None):
            raise TypeError(f"skip gives numbers of batches by step, as in skip={{4000: 200}}, got {skip!r}.")
        gaps = {step: whole_number(f"skip at step {step}", n, 0) for step, n in _by_step("skip", skip or {}).items()}
        self.by_step = sizes
        self._stages: list[_Stage] = []
        for step in sorted({*sizes, *gaps}):
            size = sizes.get(step) or self._stages[-1].size
            self._stages.append(_Stage(step, self.used_before(step) + gaps.get(step, 0) * size, size))

    def positions(self, step: int) -> range:
        """The positions of a step's global batch."""
        stage = self._stages[bisect.bisect(self._stages, step, key=lambda stage: stage.first_step) - 1]
        first = stage.first_position + (step - stage.first_step) * stage.size
        return range(first, first + stage.size)

    def used_before(self, step: int) -> int:
        """How many samples the earlier steps have taken or skipped. Nothing that is set for this step changes it."""
        return self.positions(step - 1).stop if step else 0

"""Settings that change at given steps."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from .._core.checks import whole_number

T = TypeVar("T")


def by_first_step(name: str, stages: Mapping[Any, T]) -> dict[int, T]:
    """The stages in order. A step may be text, which is what JSON makes of a key."""
    checked = {}
    for key, value in stages.items():
        is_digits = isinstance(key, str) and key.strip().isdecimal()
        step = whole_number(f"a first step in {name}", int(key) if is_digits else key, 0)
        if step in checked:
            raise ValueError(f"{name} has two stages for step {step}. Remove one.")
        checked[step] = value
    if 0 not in checked:
        raise ValueError(f"{name} has no stage for step 0, only for {sorted(checked)}. Its keys are first steps.")
    return dict(sorted(checked.items()))


class _Stage(NamedTuple):
    first_step: int
    first_position: int
    size: int


class BatchSizes:
    """Where each step's global batch lies in the stream of samples."""

    def __init__(self, global_batch_size: int | Mapping[int, int]) -> None:
        if isinstance(global_batch_size, Mapping):
            sizes = {
                step: whole_number(f"global_batch_size at step {step}", size, 1)
                for step, size in by_first_step("global_batch_size", global_batch_size).items()
            }
        else:
            sizes = {0: whole_number("global_batch_size", global_batch_size, 1)}
        self.by_step = sizes
        self._stages = [_Stage(0, 0, sizes[0])]
        for step in list(sizes)[1:]:
            self._stages.append(_Stage(step, self.positions(step).start, sizes[step]))

    def positions(self, step: int) -> range:
        """The positions of a step's global batch."""
        stage = self._stages[bisect.bisect(self._stages, step, key=lambda stage: stage.first_step) - 1]
        first = stage.first_position + (step - stage.first_step) * stage.size
        return range(first, first + stage.size)

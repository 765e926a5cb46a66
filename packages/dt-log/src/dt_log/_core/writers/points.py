"""A map from (step, name) to a value. It takes 24 bytes for each point."""

from __future__ import annotations

import array
import bisect
import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Point(NamedTuple):
    """Values by name at one step."""

    step: int
    time: float
    values: dict[str, float]


class _Series(NamedTuple):
    steps: array.array[int]  # rising
    times: array.array[float]
    values: array.array[float]


class Points:
    """The points of one writer."""

    def __init__(self) -> None:
        self._series: dict[str, _Series] = collections.defaultdict(
            lambda: _Series(array.array("q"), array.array("d"), array.array("d"))
        )

    def put(self, step: int, time: float, values: Mapping[str, float]) -> None:
        """Add points, or replace them."""
        for name, value in values.items():
            steps, times, numbers = self._series[name]
            if not steps or steps[-1] < step:
                numbers.append(value)  # first, since it refuses what is not a number
                steps.append(step)
                times.append(time)
            elif steps[index := bisect.bisect_left(steps, step)] == step:
                numbers[index], times[index] = value, time
            else:
                numbers.insert(index, value)
                steps.insert(index, step)
                times.insert(index, time)

    def last_steps(self) -> dict[str, int]:
        """Each name's highest step."""
        return {name: series.steps[-1] for name, series in self._series.items() if series.steps}

    def of(self, name: str, first: float, last: float) -> range:
        """Where a name's points from one step to another lie in its series."""
        steps = self._series[name].steps
        return range(bisect.bisect_left(steps, first), bisect.bisect_right(steps, last))

    def at(self, step: int, names: Mapping[str, object]) -> dict[str, float]:
        """The values that these names have at a step."""
        reached = (name for name in names if (steps := self._series[name].steps) and steps[-1] >= step)
        return {name: self._series[name].values[index] for name in reached for index in self.of(name, step, step)}

    def select(self, spans: Mapping[str, range]) -> Iterator[Point]:
        """The points in these results of ``of``, by rising step."""
        found = sorted((self._series[name].steps[index], name, index) for name in spans for index in spans[name])
        for step, group in itertools.groupby(found, key=lambda each: each[0]):
            indices = {name: index for _, name, index in group}
            time = max(self._series[name].times[index] for name, index in indices.items())
            yield Point(step, time, {name: self._series[name].values[index] for name, index in indices.items()})

    def drop(self, name: str, first_step: int) -> None:
        """Forget a name's points from a step on."""
        index = bisect.bisect_left(self._series[name].steps, first_step)
        for column in self._series[name]:
            del column[index:]

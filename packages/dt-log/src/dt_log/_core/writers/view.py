"""Serves a log to a store that can only add points, and drop a name's points from a step on."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping

from .point_log import PointLog
from .points import Point

_MOST_RECORDED_AGAIN = 500  # points, after one write


class View:
    """To replace a point, the store drops the name's later ones too. They are *owed* until it has them again.

    A replay replaces one point after another. So that this does not take quadratic time, a long tail stays owed until
    the steps have passed it.

    Args:
        log: The truth.
        last_steps: Each name's last step in the store.
        record: Adds a point to the store.
        drop: Takes a step and names, and returns the names whose points it has dropped.
        needs_rising_steps: Whether the store cannot take a point that is new, after a later one of its name.
    """

    def __init__(
        self,
        log: PointLog,
        last_steps: Mapping[str, int],
        record: Callable[[Point], None],
        drop: Callable[[int, list[str]], list[str]],
        *,
        needs_rising_steps: bool,
    ) -> None:
        self._log, self._record, self._drop, self._needs_rising_steps = log, record, drop, needs_rising_steps
        self.last_steps = dict(last_steps)
        self.owed: dict[str, int] = {}  # up to which step, by name

    def put(self, step: int, values: dict[str, float], changed: Mapping[str, float], *, is_replay: bool) -> None:
        """Give the log and the store those of ``values`` that have ``changed``, or that the store is not up to."""
        points = self._log.points
        fresh = {name: value for name, value in values.items() if step > self.last_steps.get(name, -math.inf)}
        if behind := [name for name in changed if name not in fresh and points.of(name, step, math.inf)]:
            if names := [name for name in behind if self._needs_rising_steps or points.of(name, step, step)]:
                self.drop(step, names)
            fresh |= {
                name: values[name] for name in behind if step > self.last_steps[name] or not points.of(name, step, step)
            }
        if fresh:
            self._log.put(step, fresh)
        waiting = {name for name in fresh.keys() & self.owed.keys() if step > self.last_steps[name]}
        self.owed |= {name: max(step, self.owed[name]) for name in waiting}
        if direct := {name: value for name, value in fresh.items() if name not in waiting}:
            self._add(Point(step, time.time(), direct))
        if self.owed:
            count = sum(len(points.of(name, step + 1, last)) for name, last in self.owed.items())
            self.record_owed(step if is_replay or count > _MOST_RECORDED_AGAIN else math.inf)

    def drop(self, step: int, names: list[str]) -> None:
        """Have the store drop these names' points from a step on."""
        for name in self._drop(step, names):
            self.owed[name] = max(self.last_steps[name], self.owed.get(name, step))
            self.last_steps[name] = step - 1

    def names_from(self, step: float) -> list[str]:
        """Those that the store has at this step or later."""
        return [name for name, last in self.last_steps.items() if last >= step]

    def record_from(self, step: float) -> None:
        """Give the store the log's points from a step on that it is not up to."""
        for name, last in self._log.points.last_steps().items():
            if last >= step:
                self.owed[name] = last
                self.last_steps[name] = max(self.last_steps.get(name, -1), int(step) - 1)
        self.record_owed(math.inf)

    def record_owed(self, until: float) -> None:
        """Give the store what it is owed up to a step."""
        points = self._log.points
        spans = {name: points.of(name, self.last_steps[name] + 1, min(last, until)) for name, last in self.owed.items()}
        for point in points.select(spans):
            self._add(point)
        self.owed = {name: last for name, last in self.owed.items() if last > until}

    def _add(self, point: Point) -> None:
        self.last_steps |= {name: max(point.step, self.last_steps.get(name, point.step)) for name in point.values}
        self._record(point)

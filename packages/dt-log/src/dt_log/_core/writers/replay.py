"""Compares what a restarted run logs with what its earlier starts logged, so that each restart checks itself."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Collection, Mapping

from .point_log import PointLog

MEDIA = "media:"  # begins the name under which a checksum of an image, a histogram or a text is logged
ROUNDING = 1e-3  # the largest relative difference that other kernels or another order of sums explain
_TIMINGS = "perf/"
_MOST_POINTS = 10_000  # that are compared of each name

_last_line = ""  # several writers find the same


def _say(line: str) -> None:
    global _last_line
    if line != _last_line:
        print(f"dt-log: {line}", file=sys.stderr, flush=True)
    _last_line = line


def _relative_difference(before: float, now: float) -> float:
    if before == now or (math.isnan(before) and math.isnan(now)):
        return 0.0
    return abs(before - now) / max(abs(before), abs(now)) if math.isfinite(before - now) else math.inf


class Replay:
    """What earlier starts have logged of the steps that this one logs again.

    Attributes:
        last_steps: Each recalled name's last step in the log.
    """

    def __init__(self, log: PointLog) -> None:
        self._log = log
        self._highest_step = log.highest_step
        self._earlier: dict[str, dict[int, float]] = {}  # by name and step
        self._has_recalled_all = False
        self.last_steps: dict[str, int] = {}
        self._matched_steps: list[int] = []
        self._has_reported = False

    def recall(self, first_step: int, names: Collection[str] | None) -> None:
        """Read the points from a step on of all names, or of those that this start logs for the first time."""
        new = set() if names is None else {name for name in names if name not in self._earlier}
        self._earlier |= {name: {} for name in new}
        if first_step <= self._highest_step and not self._has_recalled_all and (new or names is None):
            for point in self._log.points(first_step):
                for name in point.values if names is None else new.intersection(point.values):
                    self.last_steps[name] = max(point.step, self.last_steps.get(name, -1))
                    if len(earlier := self._earlier.setdefault(name, {})) < _MOST_POINTS:
                        with contextlib.suppress(TypeError, ValueError):  # another tool's column
                            earlier[point.step] = float(point.values[name])
        self._has_recalled_all |= names is None

    def compare(self, step: int, values: Mapping[str, float]) -> float:
        """The largest relative difference from the earlier points. It is infinite if they are at other steps."""
        self.recall(step, values)
        before = {name: self._earlier[name].pop(step) for name in values if step in self._earlier[name]}
        differences = {
            name: _relative_difference(value, values[name])
            for name, value in before.items()
            if not name.startswith(_TIMINGS)
        }
        scalars = [name for name in differences if not name.startswith(MEDIA)]
        if scalars and not self._has_reported:
            name = max(scalars, key=differences.__getitem__)
            self._report(step, name, before[name], values[name], differences[name])
        elif step > self._highest_step:
            self.conclude()
        if any(name not in before and step <= self.last_steps.get(name, -1) for name in values):
            return math.inf
        return max(differences.values(), default=0.0)

    def _report(self, step: int, name: str, before: float, now: float, difference: float) -> None:
        """Only the first difference counts, since even one of rounding grows from step to step."""
        if difference == 0:
            self._matched_steps.append(step)
            return
        self._has_reported = True
        if difference <= ROUNDING:
            _say(
                f"this restart repeats the earlier run up to rounding: {name!r} differs by {difference:.1g} of its "
                f"value at step {step}. That is usual without deterministic kernels."
            )
        else:
            _say(
                f"this restart differs from the earlier run at step {step}: {name!r} was {before:.6g} and is now "
                f"{now:.6g}. Unless you have changed the run, dt-ckpt check can tell what the resume has lost."
            )

    def conclude(self) -> None:
        """Say so if all has matched."""
        if self._matched_steps and not self._has_reported:
            self._has_reported = True
            first, last = min(self._matched_steps), max(self._matched_steps)
            steps = f"step {first}" if first == last else f"steps {first} to {last}"
            _say(f"this restart has logged {steps} again, and the values match the earlier run's exactly.")

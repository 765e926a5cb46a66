"""Compares what a restarted run logs with what its earlier starts logged, so that each restart checks itself."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping

ROUNDING = 1e-3  # the largest relative difference that other kernels or another order of sums explain
_TIMINGS = "perf/"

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


def differences(before: Mapping[str, float], now: Mapping[str, float]) -> dict[str, float]:
    """The relative difference of each name in ``before``, apart from timings."""
    return {name: _relative_difference(before[name], now[name]) for name in before if not name.startswith(_TIMINGS)}


class Replay:
    """Says once how this start's points compare with those that the log had up to ``highest_step``."""

    def __init__(self, highest_step: int) -> None:
        self._highest_step = highest_step
        self._matched_steps: list[int] = []
        self._has_reported = False

    def compare(self, step: int, before: Mapping[str, float], now: Mapping[str, float]) -> None:
        """``before`` holds those of the names that had a value at this step."""
        if step > self._highest_step:
            self.conclude()
        elif (found := differences(before, now)) and not self._has_reported:
            name = max(found, key=found.__getitem__)
            self._report(step, name, before[name], now[name], found[name])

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

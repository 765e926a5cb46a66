"""How fast a loop runs, as numbers for the writers and as words for the log line."""

from __future__ import annotations

import sys
import time
from typing import NamedTuple

from ..clock import clock_time


def peak_memory() -> float | None:
    """The most MiB that torch has held on any one GPU, if it uses one."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    return float(max(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))) / 2**20


class Timings(NamedTuple):
    """The speed of the steps that one log line covers."""

    steps_per_second: float
    data_wait_seconds: float  # per step
    peak_memory_mib: float | None

    def by_name(self) -> dict[str, float]:
        """The timings under the names that the writers get."""
        return {f"perf/{name}": value for name, value in self._asdict().items() if value is not None}

    def in_words(self, steps_left: int | None) -> list[str]:
        """The timings as the parts of a log line."""
        rate = self.steps_per_second
        parts = [f"{rate:.1f} steps/s" if rate >= 1 else f"{1 / rate:.1f} s/step"]
        if steps_left is not None:
            parts.append(f"eta {clock_time(max(steps_left, 0) / rate)}")
        parts.append(f"data {self.data_wait_seconds * rate:.0%}")
        if self.peak_memory_mib:
            parts.append(f"mem {self.peak_memory_mib:.0f} MiB")
        return parts


class Throughput:
    """Counts the steps that this process has run since the last line, and their wait for data."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.steps = 0
        self.waited = 0.0

    def timings(self) -> Timings | None:
        """The timings since the last line, or None if no step ran."""
        if not self.steps:
            return None
        elapsed = max(time.perf_counter() - self.began, 1e-9)
        return Timings(self.steps / elapsed, self.waited / self.steps, peak_memory())

"""A download's progress bar."""

from __future__ import annotations

import sys
from typing import NoReturn

from tqdm import tqdm


class Progress:
    """One bar for all tries. It appears with the first byte."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._bar: tqdm[NoReturn] | None = None
        self.peak = 0  # the most bytes that any try has had

    def show(self, count: int, size: int | None) -> None:
        if self._bar is None:
            interval = 0.2 if sys.stderr and sys.stderr.isatty() else 30
            self._bar = tqdm(
                desc=self._name,
                total=size,
                initial=count,
                mininterval=interval,
                maxinterval=60,
                unit="B",
                unit_scale=True,
                unit_divisor=1024,
                disable=not sys.stderr,
            )
        self._bar.total = size
        self._bar.update(count - self._bar.n)
        self.peak = max(self.peak, count)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

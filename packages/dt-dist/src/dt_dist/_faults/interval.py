"""Work that is due by the clock, at the same step on all ranks."""

from __future__ import annotations

import contextlib
import math
import time

import torch.distributed as dist

from .._core.durations import Duration, seconds
from .._core.sync.sync import Sync
from .same_call import POLL_SECONDS, SameCall

_POLLS_PER_PERIOD = 200  # the first rank waits for the others' next poll, so for 0.5% of a period at most
_SHORTEST_POLL_SECONDS = 0.002


class Interval:
    """A block in which ``due()`` is true once per ``period``. All ranks must enter it.

    Args:
        period: Seconds or a timedelta, counted from the block's start and then from each due call, on rank 0's clock.
        group: The default is all ranks.

    >>> with Interval(600) as interval:
    ...     interval.due()
    False
    """

    def __init__(self, period: Duration, *, group: dist.ProcessGroup | None = None) -> None:
        self._period = seconds("period", period)
        self._group = group
        self._undo: contextlib.ExitStack | None = None

    def __enter__(self) -> Interval:
        if self._undo is not None:
            raise RuntimeError("This Interval is already in use. Make a new one for a nested block.")
        sync = Sync("Interval", self._group)
        self._has_the_clock = sync.index == 0
        self._same_call = None if sync.is_alone else SameCall(sync, "agree on a step", repeats=True)
        self._undo = contextlib.ExitStack()
        if self._same_call is not None:
            poll_seconds = min(max(self._period / _POLLS_PER_PERIOD, _SHORTEST_POLL_SECONDS), POLL_SECONDS)
            self._undo.enter_context(self._same_call.watching(lambda: False, poll_seconds))
        self._deadline = time.monotonic() + self._period
        return self

    def __exit__(self, *exc: object) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()

    def due(self) -> bool:
        """Call it once per step on all ranks. It is true on all at the same call."""
        if self._undo is None:
            raise RuntimeError("due needs an open block: with dt_dist.Interval(600) as interval: ...")
        is_due = self._has_the_clock and time.monotonic() >= self._deadline
        if self._same_call is not None:
            if is_due:
                self._deadline = math.inf  # until the chosen call
                self._same_call.request()
            is_due = self._same_call.count_call()
        if is_due:
            self._deadline = time.monotonic() + self._period
        return is_due

"""The DETR / MAE family's meters."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

from .._core import rank as _rank
from .._core.checks import whole_number
from .._core.clock import clock_time
from .._core.metrics import logger as _metrics
from .._core.metrics import meter as _meter
from .._core.metrics.gathering import merge_over_ranks
from .._core.metrics.throughput import peak_memory

T = TypeVar("T")


class SmoothedValue(_meter.SmoothedValue):
    """The core's meter, with totals that can take in the other ranks'."""

    def __init__(self, window_size: int = 30, fmt: str | None = "{median:.4f} ({global_avg:.4f})") -> None:
        self._others = [0.0, 0.0]  # the other ranks' sums, kept apart so that a second sync does not count them twice
        super().__init__(window_size, fmt)

    def _reported_sums(self) -> _meter.Sums:
        return self._own_sums().plus(_meter.Sums(*self._others))

    def _set_sums(self, sums: _meter.Sums) -> None:
        self._end_interval()
        self._earlier, self._others = sums, [0.0, 0.0]

    @property
    def total(self) -> float:
        """The weighted sum of all values. It may be set."""
        return super().total

    @total.setter
    def total(self, total: float) -> None:
        self._set_sums(_meter.Sums(float(total), float(self.count)))

    @property
    def count(self) -> float:
        """The sum of all weights. It may be set."""
        return super().count

    @count.setter
    def count(self, count: float) -> None:
        self._set_sums(_meter.Sums(self.total, float(count)))

    @property
    def deque(self) -> collections.deque[float]:
        """A copy of the window."""
        return collections.deque(self._window_values(), self._window.maxlen)

    def synchronize_between_processes(self) -> None:
        """Make ``count``, ``total`` and ``global_avg`` cover all ranks. All ranks must call."""
        _synchronize({"": self})

    def time_preds(self, counts: int) -> tuple[float, str, str]:
        """``counts`` times the median, as seconds, as ``H:MM:SS``, and as the time at which they will have passed."""
        seconds = 0.0 if math.isnan(self.median) else counts * self.median
        return seconds, clock_time(seconds), time.strftime("%Y-%m-%d %H:%M", time.localtime(time.time() + seconds))


def _synchronize(meters: Mapping[str, SmoothedValue]) -> None:
    """A name that only other ranks have is looked up too, so a ``defaultdict`` gains it."""
    own_sums = {name: meter._own_sums() for name, meter in meters.items()}
    by_rank = merge_over_ranks("synchronize_between_processes", own_sums, list, None)
    del by_rank[_rank.rank()]
    for name, others in _meter.merge_by_name(by_rank).items():
        meters[name]._others = list(others)


class MetricLogger(_metrics.MetricLogger):
    """The core's logger, with meters as attributes and ``log_every``."""

    _meter_type = SmoothedValue

    def __init__(self, delimiter: str = "  ") -> None:
        super().__init__()
        self.meters = collections.defaultdict(SmoothedValue)
        self.delimiter = delimiter
        self.log_iters: set[int] = set()
        self.iter_end_t = time.time()
        self.iter_time = SmoothedValue(fmt="{avg:.4f}")
        self.data_time = SmoothedValue(fmt="{avg:.4f}")

    def _new_meter(self) -> _meter.SmoothedValue:
        """``meters.default_factory`` may be set, for another window."""
        return (getattr(self.meters, "default_factory", None) or SmoothedValue)()

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("meters", ()):
            return self.meters[name]
        raise AttributeError(f"{type(self).__name__} has no attribute or meter {name!r}")

    def __str__(self) -> str:
        self._read()
        return self.delimiter.join(f"{name}: {meter}" for name, meter in self.meters.items() if meter.count)

    def add_meter(self, name: str, meter: _meter.SmoothedValue) -> None:
        """Use ``meter`` for ``name``."""
        if not isinstance(meter, SmoothedValue):
            raise TypeError("This MetricLogger takes the SmoothedValue of dt_log.compat, which can be synchronized.")
        super().add_meter(name, meter)

    def synchronize_between_processes(self) -> None:
        """Make every meter's totals cover all ranks, matched by name. All ranks must call."""
        self._read()
        _synchronize(cast(Mapping[str, SmoothedValue], self.meters))

    def log_every(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Loop and print, in either of two forms.

        ``log_every(iterable, print_freq, header=None)`` yields items, and prints every ``print_freq`` steps.

        ``log_every(start_it, max_iters, itrt, print_freq, header=None)`` yields ``(i, item)``, and prints
        ``print_freq`` lines in all. A plain iterator is taken to be at ``start_it``; anything else starts at 0.
        """
        starts_with_number = bool(args) and hasattr(args[0], "__index__") and not hasattr(args[0], "__len__")
        if starts_with_number or "start_it" in kwargs:
            return self._log_some_lines(*args, **kwargs)
        return self._log_every_nth_step(*args, **kwargs)

    def _log_every_nth_step(self, iterable: Iterable[T], print_freq: int, header: str | None = None) -> Iterator[T]:
        print_freq = whole_number("print_freq", print_freq, 1)
        total = _metrics.length_if_known(iterable)

        def is_due(index: int) -> bool:
            return index % print_freq == 0 or index + 1 == total

        return (item for _, item in self._timed_loop(enumerate(iterable), total, is_due, header))

    def _log_some_lines(
        self, start_it: int, max_iters: int, itrt: int | Iterable[object], print_freq: int, header: str | None = None
    ) -> Iterator[tuple[int, object]]:
        gaps = max(print_freq - 1, 1)
        evenly_spaced = {line * (max_iters - 1) // gaps for line in range(print_freq)}
        self.log_iters = {start_it} | evenly_spaced
        numbered: Iterable[tuple[int, object]]
        if isinstance(itrt, int):
            numbered = enumerate(range(itrt))
        elif isinstance(itrt, Iterator) and not (hasattr(itrt, "set_epoch") or hasattr(itrt, "preload")):
            numbered = zip(range(start_it, max_iters), itrt, strict=False)
        else:
            numbered = enumerate(itrt)
        return self._timed_loop(numbered, max_iters, self.log_iters.__contains__, header)

    def _timed_loop(
        self, numbered: Iterable[tuple[int, T]], total: int | None, is_due: Callable[[int], bool], header: str | None
    ) -> Iterator[tuple[int, T]]:
        self.iter_time = SmoothedValue(fmt="{avg:.4f}")
        self.data_time = SmoothedValue(fmt="{avg:.4f}")
        began = self.iter_end_t = time.time()
        for index, item in numbered:
            self.data_time.update(time.time() - self.iter_end_t)
            yield index, item
            self.iter_time.update(time.time() - self.iter_end_t)
            if is_due(index):
                print(self._progress_line(index, total, header), flush=True)
            self.iter_end_t = time.time()
        elapsed = time.time() - began
        each = elapsed / max(self.iter_time.count, 1)
        print(f"{header or ''} Total time: {clock_time(elapsed)} ({each:.4f} s / it)".lstrip(), flush=True)

    def _progress_line(self, index: int, total: int | None, header: str | None) -> str:
        parts = [header, f"[{index:{len(str(total or 0))}}/{total or '?'}]"]
        if total is not None:
            steps_left = max(total - index - 1, 0)
            parts.append(f"eta: {clock_time(self.iter_time.global_avg * steps_left)}")
        parts += [str(self), f"time: {self.iter_time}", f"data: {self.data_time}"]
        if peak := peak_memory():
            parts.append(f"max mem: {peak:.0f}")
        return self.delimiter.join(part for part in parts if part)

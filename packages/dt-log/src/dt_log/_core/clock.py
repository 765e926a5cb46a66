"""Times of day and stopwatches."""

from __future__ import annotations

import sys
import time
from datetime import datetime, tzinfo


class TimerError(RuntimeError):
    """A timer was started twice, or stopped without being started."""


def time_zone(tz: str | tzinfo | None) -> tzinfo | None:
    """The time zone with this name. None is local time."""
    if not isinstance(tz, str):
        return tz
    import pytz

    try:
        return pytz.timezone(tz.strip())
    except pytz.UnknownTimeZoneError:
        raise ValueError(f"Unknown time zone {tz!r}. Use a name like 'UTC' or 'Asia/Shanghai'.") from None


def time_str(fmt: str = "[%m-%d %H:%M:%S]", tz: str | tzinfo | None = None) -> str:
    """The time now, in ``strftime``'s format: local, or in the zone ``tz``.

    >>> time_str("%Z", "UTC")
    'UTC'
    """
    return datetime.now().astimezone(time_zone(tz)).strftime(fmt)


def clock_time(seconds: float) -> str:
    """``H:MM:SS``."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


class Timer:
    """A stopwatch, for ``with`` or ``start`` and ``stop``. With ``sync`` it waits for the GPU at both ends.

    >>> with Timer() as timer:
    ...     pass
    >>> timer.elapsed < 60
    True
    """

    def __init__(self, *, sync: bool = False) -> None:
        self._sync = sync
        self._started: float | None = None
        self._elapsed = 0.0

    def _now(self) -> float:
        torch = sys.modules.get("torch")
        if self._sync and torch is not None and torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return time.perf_counter()

    @property
    def elapsed(self) -> float:
        """Seconds since the start or, once stopped, from start to stop."""
        return self._elapsed if self._started is None else self._now() - self._started

    def start(self) -> None:
        """Start from zero."""
        if self._started is not None:
            raise TimerError("The timer is already running. Call stop() first.")
        self._started = self._now()

    def stop(self) -> float:
        """Stop, and return the seconds since the start."""
        if self._started is None:
            raise TimerError("The timer is not running. Call start() first.")
        self._elapsed = self.elapsed
        self._started = None
        return self._elapsed

    def __enter__(self) -> Timer:
        self.start()
        return self

    def __exit__(self, *exc: object) -> None:
        if self._started is not None:
            self.stop()

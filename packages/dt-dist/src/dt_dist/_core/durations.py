"""Durations as users give them."""

from __future__ import annotations

import math
import numbers
from datetime import timedelta

Duration = float | timedelta


def seconds(name: str, duration: Duration) -> float:
    """A positive duration in seconds."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number of seconds or a timedelta, got {duration!r}.")
    return float(value)

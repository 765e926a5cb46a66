"""One metric over time."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

from ..checks import whole_number
from ..versions import check_version
from .scalars import Scalar, Weighted, add_up, read, snapshot_scalars

_MOST_PENDING = 256  # updates that wait before they are added up on their device
_FIELDS = ("median", "avg", "global_avg", "max", "value", "count", "total")


class Sums(NamedTuple):
    """A weighted sum and the sum of its weights."""

    total: float = 0.0
    weight: float = 0.0

    def plus(self, other: Sums) -> Sums:
        """The sums over both."""
        return Sums(self.total + other.total, self.weight + other.weight)

    def mean(self) -> float:
        """The weighted mean, or NaN if there is no weight."""
        return self.total / self.weight if self.weight else math.nan


def merge_by_name(by_rank: Iterable[Mapping[str, Sequence[float]]]) -> dict[str, Sums]:
    """Each rank's (total, weight) matched by name, over the union of the names."""
    merged: dict[str, Sums] = {}
    for sums_by_name in by_rank:
        for name, (total, weight) in sums_by_name.items():
            merged[name] = merged.get(name, Sums()).plus(Sums(total, weight))
    return merged


def snapshot_weight(n: object) -> Scalar:
    """A copy of a weight. One that is a tensor cannot be checked without reading it."""
    weight = snapshot_scalars({"n": n}).get("n", math.nan)
    if type(weight) is float and not 0 <= weight < math.inf:
        raise ValueError(f"The weight n must be 0 or more, and finite; got {n!r}.")
    return weight


class _Printable(float):
    """Values are kept as floats, but a meter of ints may have a format such as ``{value:d}``."""

    def __format__(self, spec: str) -> str:
        if spec.endswith("d"):
            spec = f"{spec[:-1]}.0f"
        return super().__format__(spec)


class SmoothedValue:
    """A series of numbers: statistics over the last ``window_size``, and a weighted mean over all of them.

    Tensors stay on their device until a property is read. The statistics of an empty meter are NaN. ``fmt`` is a
    format string over the properties' names.

    >>> meter = SmoothedValue(fmt="{value:.0f} ({global_avg:.1f})")
    >>> meter.update(1, n=3)
    >>> meter.update(5)
    >>> print(meter)
    5 (2.0)
    """

    __dt_resizing__ = "load rank 0's"  # what a Checkpointer does at another world size

    def __init__(self, window_size: int = 30, fmt: str | None = None) -> None:
        window_size = whole_number("window_size", window_size, 1)
        self.fmt = fmt
        self._window: collections.deque[Weighted] = collections.deque(maxlen=window_size)
        # All updates, in three parts. An *interval* is the time from one log line to the next.
        self._earlier = Sums()  # the intervals that have ended
        self._carry = Weighted()  # this interval's updates that have been added up, perhaps on a device
        self._pending: list[Weighted] = []  # and those that have not
        try:
            SmoothedValue.__str__(self)
        except (KeyError, IndexError, ValueError) as error:
            raise ValueError(f"fmt={fmt!r} may use only {', '.join(_FIELDS)}, like '{{avg:.4f}}': {error!r}") from None

    def update(self, value: SupportsFloat | None, n: SupportsFloat = 1) -> None:
        """Add ``value``, which is the mean of ``n`` samples. None is skipped."""
        if value is not None:
            self._add(snapshot_scalars({"value": value})["value"], snapshot_weight(n))

    def _add(self, value: Scalar, weight: Scalar) -> None:
        entry = Weighted(value, weight)
        if weight != 0.0:  # true of every cell; one that turns out to be 0 is left out when the window is read
            self._window.append(entry)
        self._pending.append(entry)
        if len(self._pending) >= _MOST_PENDING:
            self._carry = add_up(self._carry, self._pending)
            self._pending = []

    def _entries(self) -> list[Weighted]:
        """All entries that may hold a value which is still on a device."""
        return [self._carry, *self._pending, *self._window]

    def _interval_sums(self) -> Sums:
        read([self._carry, *self._pending])
        return Sums(*add_up(self._carry, self._pending).as_floats())

    def _own_sums(self) -> Sums:
        """The sums over all of this rank's updates."""
        return self._earlier.plus(self._interval_sums())

    def _reported_sums(self) -> Sums:
        """What the properties report. A subclass may add the other ranks'."""
        return self._own_sums()

    def _end_interval(self) -> Sums:
        """Start the next interval, and return the sums of this one."""
        interval = self._interval_sums()
        self._earlier = self._earlier.plus(interval)
        self._carry = Weighted()
        self._pending = []
        return interval

    def _window_values(self) -> list[float]:
        read(self._entries())
        return [value for value, weight in map(Weighted.as_floats, self._window) if weight]

    def _sorted_window(self) -> list[float]:
        """The window in order. It is a single NaN if the window is empty or holds a NaN."""
        values = self._window_values()
        if not values or any(map(math.isnan, values)):
            return [math.nan]
        return sorted(values)

    @property
    def median(self) -> float:
        """The median of the window."""
        values = self._sorted_window()
        return (values[(len(values) - 1) // 2] + values[len(values) // 2]) / 2

    @property
    def avg(self) -> float:
        """The weighted mean of the window."""
        read(self._entries())
        return Sums(*add_up(Weighted(), self._window).as_floats()).mean()

    @property
    def max(self) -> float:
        """The largest value in the window."""
        return self._sorted_window()[-1]

    @property
    def value(self) -> float:
        """The latest value."""
        values = self._window_values()
        return values[-1] if values else math.nan

    @property
    def global_avg(self) -> float:
        """The weighted mean of all values."""
        return self._reported_sums().mean()

    @property
    def total(self) -> float:
        """The weighted sum of all values."""
        return float(self._reported_sums().total)

    @property
    def count(self) -> float:
        """The sum of all weights; an int if it is whole."""
        count = float(self._reported_sums().weight)
        return int(count) if count.is_integer() else count

    def __str__(self) -> str:
        values = {name: getattr(self, name) for name in _FIELDS}
        fields = {name: _Printable(value) if isinstance(value, float) else value for name, value in values.items()}
        return (self.fmt or "{median:.4f} ({global_avg:.4f})").format(**fields)

    def state_dict(self) -> dict[str, Any]:
        """The meter as plain values."""
        read(self._entries())
        return {
            "version": 1,
            "window_size": self._window.maxlen,
            "fmt": self.fmt,
            "window": [entry.as_floats() for entry in self._window],
            "earlier": list(self._earlier),
            "carry": self._carry.as_floats(),
            "pending": [entry.as_floats() for entry in self._pending],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from ``state_dict()``. This meter keeps its own window size and format."""
        check_version("SmoothedValue", state, version=1, package="dt-log")
        self._window = collections.deque(map(_from_stored, state["window"]), self._window.maxlen)
        self._earlier = Sums(*state["earlier"])
        self._carry = _from_stored(state["carry"])
        self._pending = [_from_stored(pair) for pair in state["pending"]]

    @staticmethod
    def __dt_merged_state__(states: Sequence[Mapping[str, Any]], rank: int) -> dict[str, Any]:
        """For a Checkpointer at another world size: rank 0 gets the sums of all ranks, so that each counts once."""
        if "carry" not in states[0]:  # a subclass has laid its state out in its own way
            return dict(states[0])
        earlier, interval = Sums(), Sums()
        for state in states if rank == 0 else ():
            pending = [_from_stored(pair) for pair in state["pending"]]
            earlier = earlier.plus(Sums(*state["earlier"]))
            interval = interval.plus(Sums(*add_up(_from_stored(state["carry"]), pending).as_floats()))
        return {**states[0], "earlier": list(earlier), "carry": Weighted(*interval).as_floats(), "pending": []}

    # A pickled meter is a stored format too. It holds plain lists, so that the classes here are free to change.

    def __getstate__(self) -> dict[str, object]:
        state = SmoothedValue.state_dict(self)
        plain = {"_earlier": state["earlier"], "_carry": state["carry"], "_pending": state["pending"]}
        return {**vars(self), **plain, "_window": collections.deque(state["window"], self._window.maxlen)}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        state = {name: attributes[f"_{name}"] for name in ("window", "earlier", "carry", "pending")}
        SmoothedValue.load_state_dict(self, {"version": 1, **state})


def _from_stored(pair: Sequence[Any]) -> Weighted:
    """From ``[value, weight]``. A pickle may hold an unread one as ``(vector, (dtype, device, length, position))``."""
    numbers = []
    for stored in pair:
        if isinstance(stored, tuple):
            vector, (*_, position) = stored
            stored = vector[position].item()
        numbers.append(float(stored))
    return Weighted(*numbers)

"""Named meters: their means over ranks, and the log lines of a loop."""

from __future__ import annotations

import contextlib
import math
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, SupportsFloat, TypeVar

from .. import rank as _rank
from ..checks import whole_number
from ..console.printing import print0
from ..versions import check_version
from .gathering import check_group, merge_over_ranks
from .meter import SmoothedValue, Sums, merge_by_name, snapshot_weight
from .scalars import Scalar, read, snapshot_scalars
from .throughput import Throughput, Timings

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")

_SYNCED_TRACK = "track(sync=True)"


class Writable(Protocol):
    """Anything that takes a log line's values."""

    def write(self, step: int, values: Mapping[str, float], /) -> object:
        """Record ``values`` at ``step``."""


class _Loop(NamedTuple):
    """The settings of one ``track``."""

    start: int
    stop: int | None  # where the caller wants it to end
    expected_end: int | None  # for the lines: that, or where the iterable's length says it will
    every: int
    header: str
    is_synced: bool  # whether the means are over all ranks of the group
    group: ProcessGroup | None


def length_if_known(iterable: object) -> int | None:
    """``len``, which a ``DataLoader`` over a stream has but cannot answer."""
    if isinstance(iterable, Sized):
        with contextlib.suppress(TypeError):
            return len(iterable)
    return None


def _sum_over_ranks(call: str, own_sums: dict[str, Sums], group: ProcessGroup | None) -> dict[str, Sums]:
    """Add up each name's sums, in the order of the ranks."""
    return {name: Sums(*sums) for name, sums in merge_over_ranks(call, own_sums, merge_by_name, group).items()}


class MetricLogger:
    """Meters by name. Updating never waits for a device.

    >>> meters = MetricLogger()
    >>> meters.update_weighted(3, loss=1.0)
    >>> meters.update(loss=5.0)
    >>> meters.reduce()
    {'loss': 2.0}
    """

    __dt_resizing__ = "load rank 0's"  # what a Checkpointer does at another world size

    _meter_type = SmoothedValue

    def __init__(self) -> None:
        self.meters: dict[str, SmoothedValue] = {}
        self._writers: list[Writable] = []
        self._unwritten: int | None = None  # the label of the latest step that no line has covered yet
        self._written = -1  # the step of the latest line
        self._warned: set[str] = set()  # names that have been reported as not finite

    def update(self, /, **values: SupportsFloat | None) -> None:
        """Add numbers or one-element tensors by name. None is skipped."""
        self._update(1.0, values)

    def update_weighted(self, /, n: SupportsFloat, **values: SupportsFloat | None) -> None:
        """Add values that are each the mean of ``n`` samples. ``n`` may be a tensor."""
        self._update(snapshot_weight(n), values)

    def _update(self, weight: Scalar, values: Mapping[str, object]) -> None:
        meters = self.meters
        for name, value in snapshot_scalars(values).items():
            if name not in meters:
                meters[name] = self._new_meter()
            meters[name]._add(value, weight)

    def _new_meter(self) -> SmoothedValue:
        return self._meter_type()

    def add_meter(self, name: str, meter: SmoothedValue) -> None:
        """Use ``meter`` for ``name``, to choose its window or its format. It takes over the name's values so far."""
        if name in self.meters and not meter.count:
            meter.load_state_dict(self.meters[name].state_dict())
        self.meters[name] = meter

    def add_writer(self, writer: Writable) -> None:
        """Give each line of ``track`` to ``writer.write(step, values)``."""
        if not callable(getattr(writer, "write", None)):
            raise TypeError(f"A writer needs a write(step, values) method, and {type(writer).__name__} has none.")
        self._writers.append(writer)

    def _read(self) -> None:
        """Bring all meters to the host in one transfer, rather than one each."""
        read(entry for meter in self.meters.values() for entry in meter._entries())

    def reduce(self, *, group: ProcessGroup | None = None) -> dict[str, float]:
        """Each name's weighted mean over all updates on all ranks. All ranks must call. The meters do not change."""
        self._read()
        own_sums = {name: meter._own_sums() for name, meter in self.meters.items()}
        return {name: sums.mean() for name, sums in _sum_over_ranks("reduce", own_sums, group).items()}

    def track(
        self,
        iterable: Iterable[T],
        *,
        start: int = 0,
        total: int | None = None,
        every: int = 100,
        header: str = "",
        sync: bool = False,
        group: ProcessGroup | None = None,
    ) -> Iterator[tuple[int, T]]:
        """Yield ``(step, item)``, with a log line after every ``every`` finished steps and at the end.

        A line holds the means since the last line. The main rank prints it, and the writers get it.

        Args:
            iterable: Already positioned at ``start``. It is never read ahead.
            start: The first step.
            total: Stop before this step. The default is the iterable's end.
            every: Steps per line.
            header: Text to start each line with.
            sync: Take the means over all ranks, which must then all run the same steps.
            group: The ranks to sync over.
        """
        start = whole_number("start", start, 0)
        every = whole_number("every", every, 1)
        expected_end: int | None
        if total is not None:
            expected_end = total = whole_number("total", total, 0)
        elif (length := length_if_known(iterable)) is not None:
            expected_end = start + length
        else:
            expected_end = None
        if sync:
            check_group(_SYNCED_TRACK, group)
        # The generator is a method of its own, so that the checks above run at the call and not at the first step.
        return self._steps(iterable, _Loop(start, total, expected_end, every, header, sync, group))

    def _steps(self, iterable: Iterable[T], loop: _Loop) -> Iterator[tuple[int, T]]:
        step = loop.start
        throughput = Throughput()
        items = None  # made at the first step, so that a run with nothing left to do starts no loader workers
        while True:
            if self._unwritten == step and step % loop.every == 0:  # also a line that was due at the checkpoint
                self._log_line(step, loop, throughput)
                throughput = Throughput()
            if loop.stop is not None and step >= loop.stop:
                break
            asked = time.perf_counter()
            if items is None:
                items = iter(iterable)
            try:
                item = next(items)
            except StopIteration:
                break
            throughput.waited += time.perf_counter() - asked
            throughput.steps += 1
            self._unwritten = step + 1  # for a checkpoint that the loop's body takes
            yield step, item
            step += 1
            self._unwritten = step  # the body may have run an inner track(), or loaded a state
        if self._unwritten == step:
            self._log_line(step, loop, throughput)

    def _log_line(self, step: int, loop: _Loop, throughput: Throughput) -> None:
        self._read()
        self._unwritten = None
        interval = {name: meter._end_interval() for name, meter in self.meters.items()}
        for name, sums in interval.items():
            if not math.isfinite(sums.total) and name not in self._warned:
                self._warned.add(name)
                message = f"{name!r} is {sums.total} on rank {_rank.rank()}, at or before step {step}."
                warnings.warn(message, stacklevel=3)
        if loop.is_synced:
            interval = _sum_over_ranks(_SYNCED_TRACK, interval, loop.group)
        means = {name: sums.mean() for name, sums in interval.items() if sums.weight}
        timings = throughput.timings()
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # a metric's name may have letters that it lacks
        line = self._line_text(step, loop, means, timings).encode(encoding, "backslashreplace").decode(encoding)
        print0(line, flush=True)
        if self._writers and step <= self._written:
            warnings.warn(
                f"The writers get step {step} after step {self._written}. Pass track() the global step as start=.",
                stacklevel=3,
            )
        self._written = step
        for writer in self._writers:
            writer.write(step, means | (timings.by_name() if timings else {}))

    def _line_text(self, step: int, loop: _Loop, means: dict[str, float], timings: Timings | None) -> str:
        end = loop.expected_end
        parts = [loop.header] if loop.header else []
        parts.append(f"step {step}" if end is None else f"step {step}/{end}")
        for name, mean in means.items():
            meter = self.meters.get(name)  # another rank may have names that this one lacks
            if meter is not None and meter.fmt:
                parts.append(f"{name} {meter}")
            else:
                parts.append(f"{name} {mean:.4g}")
        if timings is not None:
            parts += timings.in_words(steps_left=None if end is None else end - step)
        return "  ".join(parts)

    def __str__(self) -> str:
        self._read()
        return "  ".join(f"{name} {meter}" for name, meter in self.meters.items())

    def state_dict(self) -> dict[str, Any]:
        """This rank's meters and the open interval, as plain values."""
        self._read()
        meters = {name: meter.state_dict() for name, meter in self.meters.items()}
        return {"version": 1, "meters": meters, "unwritten": self._unwritten}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from ``state_dict()``. Writers, and meters given to ``add_meter``, stay in place."""
        check_version("MetricLogger", state, version=1, package="dt-log")
        for name, meter in self.meters.items():
            meter.load_state_dict(state["meters"].get(name) or SmoothedValue().state_dict())
        for name, saved in state["meters"].items():
            if name not in self.meters:
                self.meters[name] = self._meter_type(saved["window_size"], saved["fmt"])
                self.meters[name].load_state_dict(saved)
        self._unwritten = state["unwritten"]
        self._written = -1

    @staticmethod
    def __dt_merged_state__(states: Sequence[Mapping[str, Any]], rank: int) -> dict[str, Any]:
        """For a Checkpointer at another world size. Meters are matched by name."""
        if "meters" not in states[0]:  # a subclass has laid its state out in its own way
            return dict(states[0])
        by_name: dict[str, list[Any]] = {}
        for state in states:
            for name, meter in state["meters"].items():
                by_name.setdefault(name, []).append(meter)
        merged = {name: SmoothedValue.__dt_merged_state__(meters, rank) for name, meters in by_name.items()}
        return {**states[0], "meters": merged}

"""Sends a journal to a tracker, beside the loop."""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Container, Mapping
from typing import BinaryIO, NamedTuple, Protocol

from .._core.writers import writer
from .._core.writers.endings import Status
from .._core.writers.points import Point
from .journal import Journal, as_point

_BATCH_LINES = 500
_CLOSE_SECONDS = 30  # without any progress


class Held(NamedTuple):
    """The points that a tracker's run has, by name."""

    last_steps: dict[str, int]
    late_steps: Mapping[str, Container[int]]  # at least those that have come after a higher one


class Tracker(Protocol):
    """One run of a tracker. Its methods may block and raise."""

    def connect(self) -> Held:
        """Find or create the run."""

    def name_for(self, name: str) -> str:
        """A metric's name there."""

    def send(self, points: list[Point]) -> None:
        """Add points, in order."""

    def finish(self, status: Status) -> None:
        """Mark the run as no longer running."""


class Sender:
    """After a failure it asks the tracker what it has, and goes through the journal again. So nothing is sent twice."""

    def __init__(self, journal: Journal, tracker: Tracker, label: str) -> None:
        self._journal = journal
        self._size = journal.size
        self._tracker = tracker
        self._label = label
        self._has_news = threading.Event()
        self._is_closing = threading.Event()
        self._is_finished = False
        self._has_warned = False
        self._batches_sent = 0
        self._status: Status = "finished"
        self.has_tried = threading.Event()  # to connect
        file = open(journal.path, "rb")  # noqa: SIM115  # here, since a new history replaces the file
        self._thread = threading.Thread(target=self._run, args=(file,), name="dt-tracker", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """The journal has grown."""
        self._size = self._journal.size
        self._has_news.set()

    def close(self, status: Status) -> bool:
        """Wait as long as the tracker takes points, and return whether all have been sent."""
        self._status = status
        self._is_closing.set()
        self._has_news.set()
        sent = -1
        while self._thread.is_alive() and sent != (sent := self._batches_sent):
            self._thread.join(_CLOSE_SECONDS)
        return self._is_finished

    def _run(self, file: BinaryIO) -> None:
        with file:
            while not self._is_finished:
                is_last_attempt = self._is_closing.is_set()
                try:
                    self._send_until_closed(file)
                except Exception as error:
                    self._warn(error)
                    self.has_tried.set()
                    if is_last_attempt:
                        return
                    self._is_closing.wait(writer.RETRY_SECONDS)

    def _send_until_closed(self, file: BinaryIO) -> None:
        held = self._tracker.connect()
        highest: dict[str, int] = {}  # by name, in the part of the journal that has been read
        self.has_tried.set()
        file.seek(0)
        while True:
            self._has_news.clear()
            is_closing = self._is_closing.is_set()
            while file.tell() < self._size:
                if points := self._next_batch(file, held, highest):
                    self._tracker.send(points)
                    self._batches_sent += 1
            if is_closing:
                break
            self._has_news.wait()
        self._tracker.finish(self._status)
        self._is_finished = True

    def _next_batch(self, file: BinaryIO, held: Held, highest: dict[str, int]) -> list[Point]:
        points: list[Point] = []
        while len(points) < _BATCH_LINES and file.tell() < self._size:
            if point := as_point(file.readline()):
                values = {}
                for own_name, value in point.values.items():
                    name = self._tracker.name_for(own_name)
                    highest[name] = max(point.step, highest.get(name, point.step))
                    is_late = point.step < highest[name] and point.step not in held.late_steps.get(name, ())
                    if is_late or point.step > held.last_steps.get(name, -1):
                        values[name] = value
                if values:
                    points.append(point._replace(values=values))
        return points

    def _warn(self, error: Exception) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        message = f"Cannot send to {self._label} ({error}). The run continues, and its points are sent later."
        with contextlib.suppress(Warning):  # under -W error; the thread must continue
            warnings.warn(message, stacklevel=1)
            return
        print(message, file=sys.stderr)

"""What the writers for experiment trackers share. A tracker cannot take points back, so replayed ones are skipped."""

from __future__ import annotations

import atexit
import os
import warnings
from collections.abc import Iterator

from .._core.writers.endings import Status
from .._core.writers.point_log import Point, Selection
from .._core.writers.replay import ROUNDING, Replay
from .._core.writers.writer import Writer
from .journal import Identity, Journal
from .sender import Sender, Tracker

_CONNECT_SECONDS = 10  # that the start waits for a tracker


def _new_id() -> str:
    return os.urandom(8).hex()


class TrackerWriter(Writer):
    """Points go into a journal in the run's folder, and a thread sends the tracker those that it lacks.

    One journal is one history and one run of the tracker. A new one begins, with a copy of the shared past, when the
    job has rolled back, or has started from step 0 and logs other values than before.
    """

    _label: str
    _log: Journal

    def __init__(self, directory: str | os.PathLike[str], start_step: int | None, run_id: str | None) -> None:
        self._given_id = run_id
        self._sender: Sender | None = None
        self._matching_steps: dict[str, int] | None = None  # by name, while a start from step 0 repeats the old run
        super().__init__(directory, start_step=start_step)

    def _tracker(self, run_id: str) -> Tracker:
        raise NotImplementedError

    def _new_log(self) -> Journal:
        return Journal(self.path / f"{self._label.lower()}-journal.jsonl")

    def open(self) -> dict[str, int]:
        """Lock the journal."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock(self.path / f".{self._new_log().path.name}.lock")
        return {}

    def _holds(self, step: int, name: str) -> bool:
        return step <= self._log.last_steps.get(name, -1)

    def _read_log(self, step: int) -> Replay:
        """Continue the folder's run of the tracker, or begin one."""
        self._stop_sending("finished")
        journal, resume = self._log, self._resume
        if journal.path.exists():
            journal.refresh()
        else:
            journal.switch_to(
                Identity(self._given_id or _new_id(), self._given_id, resume.branch if resume else None), []
            )
        if self._has_start_step:
            start = self.start_step
        elif resume is not None:
            start = resume.step
        elif self._given_id not in (None, journal.identity.given_id):
            start = 0  # nothing says that the earlier id's points are this run's past
        else:
            start = step - 1 if any(point.step < step for point in journal.points()) else 0

        def is_past(step: int, name: str) -> bool:
            return start > 0 and step <= start

        was = journal.identity
        if self._given_id not in (None, was.given_id, was.run_id):
            self._switch(
                Identity(self._given_id, self._given_id, resume.branch if resume else None),
                is_past,
                "The id has changed",
            )
        elif start > 0 and resume is not None and resume.branch != was.branch:
            self._switch(was._replace(branch=resume.branch), is_past, f"The run has rolled back to step {start}")
        elif (start == 0 and was.branch) or ((resume is None or start == 0) and start < journal.last_start):
            self._switch(Identity(_new_id(), self._given_id), is_past, f"The run has rolled back to step {start}")
        journal.append_row({"start": start})
        self._matching_steps = {} if start == 0 and journal.last_steps else None
        self._start_sending()
        return Replay(journal)

    def _switch(self, identity: Identity, is_shared: Selection, reason: str) -> None:
        def past() -> Iterator[Point]:
            for point in self._log.points():
                if values := {name: value for name, value in point.values.items() if is_shared(point.step, name)}:
                    yield point._replace(values=values)

        is_new = self._log.switch_to(identity, past())
        is_findable = self._given_id in (None, identity.id)
        advice = "" if is_findable else " Pass that as id=, or a lost folder leads back to the old one."
        warnings.warn(
            f"{reason}, so {self._label} gets {'a new' if is_new else 'its earlier'} run, {identity.run_id}.{advice}",
            stacklevel=5,
        )

    def _handle_divergence(self, step: int, values: dict[str, float], difference: float) -> None:
        """After a start from step 0, begin a new tracker run if the values or steps differ from the old run's."""
        if (matching := self._matching_steps) is None:
            return
        has_skipped_old_points = any(
            -1 < self._log.last_steps.get(name, -1) < step for name in values.keys() - matching.keys()
        )
        if difference > ROUNDING or has_skipped_old_points:
            self._stop_sending("finished")
            reason = f"Step {step} differs from the folder's earlier run"
            self._switch(Identity(_new_id(), self._given_id), lambda step, name: step <= matching.get(name, -1), reason)
            self._start_sending()
            self._matching_steps = None
        elif step > self._log.highest_step and matching:
            self._matching_steps = None
        else:
            matching |= dict.fromkeys(values, step)

    def _start_sending(self) -> None:
        if "DT_CKPT_CHECK" not in os.environ:  # the runs of dt-ckpt check reach no tracker
            self._sender = Sender(self._log, self._tracker(self._log.identity.run_id), self._label)
            self._sender.has_tried.wait(_CONNECT_SECONDS)
            atexit.register(self._close_at_exit)  # again after the tracker's own, so that it runs before them

    def _stop_sending(self, status: Status) -> None:
        sender, self._sender = self._sender, None
        if sender is not None and not sender.close(status):
            message = f"{self._label} may lack some points. Once it can be reached, run the same command again."
            warnings.warn(message, stacklevel=2)

    def record(self, step: int, values: dict[str, float]) -> None:
        """Have the journal's new point sent."""
        if self._sender is not None:
            self._sender.wake()

    def finish(self, status: Status) -> None:
        """Send the rest, and set the run's status."""
        self._stop_sending(status)

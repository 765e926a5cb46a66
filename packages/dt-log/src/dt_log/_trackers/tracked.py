"""What the writers for experiment trackers share. A tracker cannot take points back, so replayed ones are skipped."""

from __future__ import annotations

import atexit
import math
import os
import sys
import warnings

from .._core.writers.branches import Run, last_shared_step
from .._core.writers.endings import Status
from .._core.writers.replay import ROUNDING, Replay, differences
from .._core.writers.writer import Writer
from .journal import Identity, Journal
from .sender import Sender, Tracker

_CONNECT_SECONDS = 10  # that the start waits for a tracker


def _new_id() -> str:
    return os.urandom(8).hex()


class TrackerWriter(Writer):
    """Points go into a journal in the run's folder, and a thread sends the tracker those that it lacks.

    One journal is one history and one run of the tracker. A new one begins, with a copy of the shared past, when the
    run has been rolled back or forked, or has started from step 0 and logs other values than before.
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

    def _load(self, run: Run | None, step: int | None) -> None:
        """Continue the folder's run of the tracker, or begin one."""
        journal, branch = self._log, run.branches[-1].id if run and run.branches else None
        start = run.step if run and run.is_this_job else None
        if self._sender is None and self.first_replayed < sys.maxsize:
            start = self.start_step
        if start is None and step is None:  # a resume may yet bring the journal back from a mirror
            return
        if start is None and journal.is_current() and (run is None or branch == journal.identity.branch):
            return
        self._stop_sending("finished")
        self._run = run
        if journal.path.exists():
            journal.load()
        else:
            journal.switch_to(
                Identity(self._given_id or _new_id(), self._given_id, branch), run.branches if run else [], []
            )
        was = journal.identity
        if self._given_id not in (None, was.given_id, was.run_id):
            self._switch(Identity(self._given_id, self._given_id, branch), self._up_to(start), "The id has changed")
        elif run is not None and branch != was.branch:
            shared = int(min(last_shared_step(journal.branches(run.branches), run.branches), run.step))
            reason = f"The run has been forked or rolled back to step {shared}"
            self._switch(was._replace(branch=branch), self._up_to(shared), reason)
        elif start is not None and (run is None or start == 0) and start < journal.last_start:
            identity = Identity(_new_id(), self._given_id, branch)
            self._switch(identity, self._up_to(start), f"The run has rolled back to step {start}")
        if start is not None:
            journal.append({"start": start})
        names = journal.points.last_steps()
        has_past = start or (step is not None and any(journal.points.of(name, -math.inf, step - 1) for name in names))
        self._matching_steps = {} if names and not has_past else None
        self._replay = Replay(journal.highest_step)
        self._start_sending()

    def _up_to(self, step: int | None) -> dict[str, int]:
        return dict.fromkeys(self._log.points.last_steps(), step) if step else {}

    def _switch(self, identity: Identity, last_shared_steps: dict[str, int], reason: str) -> None:
        points = self._log.points
        past = points.select({name: points.of(name, -math.inf, last) for name, last in last_shared_steps.items()})
        is_new = self._log.switch_to(identity, self._run.branches if self._run else [], past)
        is_findable = self._given_id in (None, identity.id)
        advice = "" if is_findable else " Pass that as id=, or a lost folder leads back to the old one."
        warnings.warn(
            f"{reason}, so {self._label} gets {'a new' if is_new else 'its earlier'} run, {identity.run_id}.{advice}",
            stacklevel=5,
        )

    def _store(self, step: int, values: dict[str, float]) -> None:
        earlier = self._earlier(step, values)
        if not self._is_settled(step):
            self._replay.compare(step, earlier, values)
        if (matching := self._matching_steps) is not None:
            if max(differences(earlier, values).values(), default=0) > ROUNDING:
                self._stop_sending("finished")
                identity = self._log.identity._replace(id=_new_id(), given_id=self._given_id)
                self._switch(identity, matching, f"Step {step} differs from the folder's earlier run")
                self._start_sending()
                self._matching_steps, earlier = None, {}
            elif step > self._log.highest_step and matching:
                self._matching_steps = None
            else:
                matching |= dict.fromkeys(values, step)
        if new := {name: value for name, value in values.items() if name not in earlier}:
            self._log.put(step, new)
            if self._sender is not None:
                self._sender.wake()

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

    def finish(self, status: Status) -> None:
        """Send the rest, and set the run's status."""
        self._stop_sending(status)

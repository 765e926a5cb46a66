"""The base of the metric writers."""

from __future__ import annotations

import atexit
import errno
import functools
import operator
import os
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import SupportsFloat

from .. import lock
from ..checks import whole_number
from ..console.printing import is_main_rank
from ..metrics.scalars import read_by_name, snapshot_scalars
from ..paths import local_path
from ..switch import Switch
from . import endings, rollbacks
from .point_log import PointLog
from .replay import Replay
from .resumes import Resume, resume_for

RETRY_SECONDS = 30  # after a failure that a new attempt might get past
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Writer(Switch):
    """Writes on the main rank only, and keeps each (step, name) once across restarts.

    A subclass defines ``open`` and ``record``, and may define ``drop`` and ``finish``. The constructor calls ``open``,
    so set your own attributes before it. The points also go into a log beside ``path``, with which a restart's are
    compared.

    Args:
        path: Where the points are kept.
        start_step: If given, all points after this step are dropped at once; with 0, all points.

    Attributes:
        first_replayed: The first step that ``open`` is to drop. Without ``start_step``, it is beyond all steps.
    """

    def __init__(self, path: str | os.PathLike[str], *, start_step: int | None = None) -> None:
        super().__init__()
        self.path = Path(local_path(path)).resolve()
        self._has_start_step = start_step is not None
        self.start_step = whole_number("start_step", start_step or 0, 0)
        # What was logged at start_step itself stays, because the checkpoint may have been taken after that.
        self.first_replayed = sys.maxsize if start_step is None else self.start_step + bool(start_step)
        self._last_steps: dict[str, int] = {}
        self._recorded: dict[str, int] = {}  # each name's last step since the log was read
        self._replay: Replay | None = None
        self._resume: Resume | None = None  # under which that was
        self._active = is_main_rank()
        self._closed = self._warned = self._is_open = self._is_at_exit = False
        self._next_try = time.monotonic()
        self._undo.callback(setattr, self, "_closed", True)
        self._try_to_open()

    def open(self) -> Mapping[str, int]:
        """Get ready, and drop the points from ``first_replayed`` on if that can be done.

        Returns:
            Each name's last step among the points that stay. Up to there, ``record`` does not get the name again.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an open() method.")

    def record(self, step: int, values: dict[str, float]) -> None:
        """Store new points. An ``OSError`` costs a warning, and not the run."""
        raise NotImplementedError(f"{type(self).__name__} needs a record(step, values) method.")

    def drop(self, step: int, names: list[str]) -> bool:
        """Remove these names' points from ``step`` on, which the run now logs with other values.

        Returns:
            Whether that could be done. If not, the earlier points stay and the new ones are skipped.
        """
        return False

    def finish(self, status: endings.Status) -> None:
        """Called once, by ``close`` or at the program's exit, with ``"finished"``, ``"failed"`` or ``"preempted"``."""

    def write(self, step: int, values: Mapping[str, SupportsFloat | None]) -> None:
        """Log numbers or one-element tensors. Every rank checks them, so that a bad one raises on all."""
        step, scalars = operator.index(step), snapshot_scalars(values)
        if self._can_write() and scalars:
            self._attempt(lambda: self._store(step, read_by_name(scalars), functools.partial(self.record, step)))

    def _store(self, step: int, values: dict[str, float], record: Callable[[dict[str, float]], object]) -> None:
        replay = self._current_replay(step)
        if self._resume is not None and step < self._resume.step and not self._resume.is_rollback:
            replay.recall(step, values)  # such as a baseline at step 0, which must not replace what came after it
        else:
            self._handle_divergence(step, values, replay.compare(step, values))
        if new := {name: value for name, value in values.items() if not self._holds(step, name)}:
            self._log.append(step, new)
            self._recorded |= dict.fromkeys(new, step)
            record(new)

    def _handle_divergence(self, step: int, values: dict[str, float], difference: float) -> None:
        held = [name for name in values if self._holds(step, name)]
        if held and difference and not self._has_start_step and self.drop(step, held):
            self._log.remove(step, lambda _, name: name in held)
            for name in held:
                del self._earlier_steps()[name]

    def _holds(self, step: int, name: str) -> bool:
        """Whether an earlier start has stored the name at this step or a later one."""
        return self.start_step <= step <= self._earlier_steps().get(name, -1)

    def _earlier_steps(self) -> dict[str, int]:
        return self._last_steps

    def _new_log(self) -> PointLog:
        name = f"{type(self).__name__.lower()}-points.jsonl"
        return PointLog(self.path / name if self.path.is_dir() else Path(f"{self.path}.{name}"))

    def _read_log(self, step: int) -> Replay:
        """``step`` is the first that this start logs."""
        self._log.refresh()
        replay = Replay(self._log)
        if self._has_start_step and self._replay is None:
            replay.recall(self.start_step, None)
            self._log.remove(self.first_replayed, lambda step, name: True)
            kept = self._log.points(self.start_step)
            replay.last_steps = {name: point.step for point in kept for name in point.values}
        return replay

    def _current_replay(self, step: int) -> Replay:
        """Until there has been a resume, which may bring the log back from a mirror, it is not read needlessly."""
        resume = resume_for(self.path) or self._resume
        has_resumed_again = self._replay is not None and resume is not self._resume
        self._resume = resume
        if has_resumed_again:  # all that has been logged so far is now an earlier start's
            self._has_start_step, self.start_step = False, 0
            self._last_steps |= self._recorded
        if self._replay is None or has_resumed_again or not self._log.is_current():
            self._replay = self._read_log(step)
        return self._replay

    def _lock(self, path: Path) -> None:
        advice = "Two writers would mix their points. Give this job's writer another path."
        self._undo.enter_context(lock.hold(path, doing=f"writing metrics to {self.path}", advice=advice))

    def _try_to_open(self) -> bool:
        """Whether this rank can write. On a full disk it cannot yet: new points must not join the dead run's."""
        if self._active and not self._is_open and time.monotonic() >= self._next_try:
            try:
                self._open()
            except BaseException as error:
                if not (isinstance(error, OSError) and error.errno in _DISK_IS_FULL):
                    self._undo.close()
                    raise
                self._next_try = time.monotonic() + RETRY_SECONDS
                self._warn_of_gaps(error)
        return self._is_open

    def _open(self) -> None:
        last_steps = self.open()
        if not isinstance(last_steps, Mapping):
            raise TypeError(f"{type(self).__name__}.open must return each name's last step, as a dict.")
        self._last_steps, self._log = dict(last_steps), self._new_log()
        if self._has_start_step or resume_for(self.path):
            self._current_replay(self.start_step)
        self._is_open = True
        self._undo.callback(self._end)
        if type(self).finish is not Writer.finish:
            endings.watch_sys_exit()
            atexit.register(self._close_at_exit)

    def _close_at_exit(self) -> None:
        self._is_at_exit = True
        self.close()

    def _end(self) -> None:
        atexit.unregister(self._close_at_exit)
        if self._replay is not None:
            self._replay.conclude()
        self.finish(endings.status(is_at_exit=self._is_at_exit))

    def _can_write(self) -> bool:
        if self._closed:
            raise ValueError(f"This {type(self).__name__} is closed.")
        return self._try_to_open()

    def _attempt(self, write: Callable[[], object]) -> None:
        """A full disk costs metrics, not the run."""
        try:
            write()
        except OSError as error:
            self._warn_of_gaps(error)

    def _warn_of_gaps(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"Cannot write to {self.path} ({error}). The run continues with gaps there.", stacklevel=4)


class FileWriter(Writer):
    """A writer whose log tells which points it holds, so that ``open`` need not."""

    _first_restored: int | None = None  # the step from which the log has been put back

    def _read_log(self, step: int) -> Replay:
        self._first_restored = rollbacks.settle(self._log.path, self._resume) if self._resume else None
        return super()._read_log(step)

    def _earlier_steps(self) -> dict[str, int]:
        return {} if self._replay is None else self._replay.last_steps

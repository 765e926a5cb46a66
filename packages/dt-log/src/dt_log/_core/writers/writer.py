"""The base of the metric writers."""

from __future__ import annotations

import atexit
import contextlib
import errno
import math
import operator
import os
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import SupportsFloat

from .. import lock
from ..checks import whole_number
from ..console.printing import is_main_rank
from ..metrics.scalars import read_by_name, snapshot_scalars
from ..paths import local_path
from ..switch import Switch
from . import endings
from .branches import Run, Versions, read_run
from .point_log import PointLog
from .points import Point
from .replay import Replay, differences
from .view import View

RETRY_SECONDS = 30  # after a failure that a new attempt might get past
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Writer(Switch):
    """A map from (step, name) to a value, which the main rank keeps across restarts.

    The points go into a log beside ``path``, and from there to a subclass. That defines ``open`` and ``record``, and
    may define ``drop`` and ``finish``. The constructor calls ``open``, so set your own attributes before it.

    Args:
        path: Where the points are kept. Within a ``Checkpointer``'s folder, they follow that run's rollbacks.
        start_step: If given, all points after this step are dropped at once; with 0, all points.

    Attributes:
        first_replayed: The first step that ``open`` is to drop. Without ``start_step``, it is beyond all steps.
    """

    _log: PointLog
    _view: View
    _needs_rising_steps = False

    def __init__(self, path: str | os.PathLike[str], *, start_step: int | None = None) -> None:
        super().__init__()
        typed = Path(local_path(path)).absolute()  # it may lead out of the run's folder through a link
        self.path = typed.resolve()
        self.start_step = whole_number("start_step", start_step or 0, 0)
        # What was logged at start_step itself stays, because the checkpoint may have been taken after that.
        self.first_replayed = sys.maxsize if start_step is None else self.start_step + bool(start_step)
        places = [Path(os.path.normpath(typed)), self.path]
        self._folders = list(dict.fromkeys(str(folder) for place in places for folder in (place, *place.parents)))
        self._run: Run | None = None  # as it was when the log was last brought up to date
        self._replay = Replay(-1)
        self._closed = self._warned = self._is_open = False
        self._next_try = time.monotonic() if is_main_rank() else math.inf
        self._undo.callback(setattr, self, "_closed", True)
        self._try_to_open()

    def open(self) -> Mapping[str, int]:
        """Get ready, and drop the points from ``first_replayed`` on if that can be done.

        Returns:
            Each name's last step among the points that stay. ``record`` does not get those points again.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an open() method.")

    def record(self, step: int, values: dict[str, float]) -> None:
        """Store new points. An ``OSError`` costs a warning, and not the run."""
        raise NotImplementedError(f"{type(self).__name__} needs a record(step, values) method.")

    def drop(self, step: int, names: list[str]) -> bool:
        """Remove these names' points from ``step`` on. ``record`` then gets those again that are to stay.

        Returns:
            Whether that could be done. If not, a point that is logged again keeps its first value.
        """
        return False

    def finish(self, status: endings.Status) -> None:
        """Called once, by ``close`` or at the program's exit, with ``"finished"``, ``"failed"`` or ``"preempted"``."""

    def write(self, step: int, values: Mapping[str, SupportsFloat | None]) -> None:
        """Log numbers or one-element tensors. Every rank checks them, so that a bad one raises on all."""
        step, scalars = operator.index(step), snapshot_scalars(values)
        if abs(step) >= sys.maxsize:
            raise ValueError(f"A step must be below 2**63, got {step}.")
        if self._can_write() and scalars:
            with self._sparing_the_run():
                self._catch_up(step)
                self._store(step, read_by_name(scalars))

    # The map

    def _new_log(self) -> PointLog:
        name = f"{type(self).__name__.lower()}-points.jsonl"
        return PointLog(self.path / name if self.path.is_dir() else Path(f"{self.path}.{name}"))

    def _catch_up(self, step: int | None = None) -> None:
        """Follow a resume or a rollback, which may also have brought the log back from a mirror."""
        run = read_run(self._folders)
        if not self._is_open or run != self._run or not self._log.is_current():
            self._load(run, step)
            self._run = run

    def _load(self, run: Run | None, step: int | None) -> None:
        """``step`` is that of the write that has prompted it, if any."""
        log, first_changed = self._log, math.inf
        if is_new := not log.is_current():
            log.load()
        if run is not None:
            versions = Versions(log, run)
            first_changed = max(versions.last_unchanged + 1, 0)
            if not self._forget_from(first_changed):
                warnings.warn(
                    f"{self.path} keeps what the run has rolled back, since its writer cannot drop points.",
                    stacklevel=2,
                )
            versions.follow()
        if not self._is_open and self.first_replayed < sys.maxsize:
            first_changed = min(first_changed, self.first_replayed)
            self._forget_from(self.first_replayed)
            log.drop(self.first_replayed)
        if is_new or first_changed < math.inf:
            self._serve_again(first_changed)
        if is_new or (run is not None and run.is_this_job):
            self._replay = Replay(log.highest_step)

    def _earlier(self, step: int, values: dict[str, float]) -> dict[str, float]:
        return self._log.points.at(step, values)

    def _is_settled(self, step: int) -> bool:
        """A job has resumed after this step, so what it logs there, such as a baseline, is not what the run had."""
        if self._run is not None and self._run.is_this_job and step < self._run.step:
            return True
        return step < self.first_replayed < sys.maxsize

    def _changed(self, step: int, values: dict[str, float]) -> dict[str, float]:
        """The values that are new, or that replace others. Timings alone replace nothing."""
        earlier = self._earlier(step, values)
        if not self._is_settled(step):
            self._replay.compare(step, earlier, values)
            if any(differences(earlier, values).values()):
                return {name: value for name, value in values.items() if value != earlier.get(name)}
        return {name: value for name, value in values.items() if name not in earlier}

    # Serving the subclass

    def _store(self, step: int, values: dict[str, float]) -> None:
        is_replay = self._run is not None and self._run.is_this_job and step >= self._run.step
        self._view.put(step, values, self._changed(step, values), is_replay=is_replay)

    def _record(self, point: Point) -> None:
        self.record(point.step, point.values)

    def _drop(self, step: int, names: list[str]) -> list[str]:
        return [] if self.drop(step, names) is False else names

    def _forget_from(self, step: float) -> bool:
        """Before the log loses its later points. Returns whether the subclass has dropped them too."""
        if names := self._view.names_from(step):
            self._view.drop(int(step), names)
        return not self._view.names_from(step)

    def _serve_again(self, first_changed: float) -> None:
        """After the log has been read, or has changed from a step on."""
        self._view.record_from(first_changed)

    # Opening and closing

    def _lock(self, path: Path) -> None:
        advice = "Two writers would mix their points. Give this job's writer another path."
        self._undo.enter_context(lock.hold(path, doing=f"writing metrics to {self.path}", advice=advice))

    def _try_to_open(self) -> bool:
        """Whether this rank can write. On a full disk it cannot yet: new points must not join the dead run's."""
        if not self._is_open and time.monotonic() >= self._next_try:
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
        self._log = self._new_log()
        self._view = View(self._log, last_steps, self._record, self._drop, needs_rising_steps=self._needs_rising_steps)
        self._catch_up()
        self._is_open = True
        self._undo.callback(self._end, is_at_exit=False)
        if type(self).finish is not Writer.finish:
            endings.watch_sys_exit()
            atexit.register(self._close_at_exit)

    def _close_at_exit(self) -> None:
        self._end(is_at_exit=True)
        self.close()

    def _end(self, *, is_at_exit: bool) -> None:
        atexit.unregister(self._close_at_exit)
        if self._is_open:
            self._replay.conclude()
            with self._sparing_the_run():
                if self._log.path.exists():
                    self._catch_up()
                self._view.record_owed(math.inf)
            self._is_open = False
            self.finish(endings.status(is_at_exit=is_at_exit))

    def _can_write(self) -> bool:
        if self._closed:
            raise ValueError(f"This {type(self).__name__} is closed.")
        return self._try_to_open()

    @contextlib.contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        """A full disk costs metrics, not the run."""
        try:
            yield
        except OSError as error:
            self._warn_of_gaps(error)

    def _warn_of_gaps(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"Cannot write to {self.path} ({error}). The run continues with gaps there.", stacklevel=4)

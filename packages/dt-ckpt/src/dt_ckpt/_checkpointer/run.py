"""Where a run's checkpoints are and which of them is current: what lasts from one save or resume to the next."""

from __future__ import annotations

import contextlib
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from .._core.checkpoint import Checkpoint
from .._torch_files.run_format.history import History, Leg
from .folder import RunFolder, Stored, by_step
from .records import tell_the_writers, unless_the_disk_is_full
from .retention import Retention, Summary
from .sync.sync import Sync

if TYPE_CHECKING:
    from .._mirror.mirroring import Mirroring


class Run:
    """The folder, its mirror and the rules for what to keep. Only rank 0 changes them."""

    def __init__(self, folder: RunFolder, retention: Retention, mirroring: Mirroring | None) -> None:
        self.folder = folder
        self.retention = retention
        self.mirroring = mirroring
        self.history: History | None = None  # up to this job's leg, from its resume or first save on
        self.known_index: dict[bytes, bytes] = {}  # what one sharded save keeps for the next
        self._step: int | None = None  # the last one resumed or saved
        self._resumed_at: int | None = None
        self._abandoned: set[Checkpoint] = set()  # those after the step that was resumed

    def best(self) -> Checkpoint | None:
        """The checkpoint on disk with the best metric."""
        summaries = self.folder.summaries()
        ranked = self.retention.ranked(by_step(summaries))
        return next(checkpoint for checkpoint in summaries if checkpoint.step == ranked[0]) if ranked else None

    def continue_from(self, checkpoint: Checkpoint | None) -> None:
        """Record a resume, or with None a start from step 0. Later checkpoints are set aside at the next save."""
        present = self.folder.checkpoints()
        self._step = checkpoint.step if checkpoint else None
        self._abandoned = {later for later in present if checkpoint is None or later.step > checkpoint.step}
        stored = self.folder.read(checkpoint) if checkpoint else None
        newest = self._newest()
        at_step_0 = History((Leg(newest.run_id, 0),)) if newest.legs else History()
        self._resumed_at = self._step or 0
        self._begin_leg(stored.history if stored else at_step_0)

    def close(self) -> None:
        """Unlock the folder. The writers that this process has from now on are no longer the job's."""
        if self.history is not None and self._resumed_at is not None and self.folder.path.exists():
            with contextlib.suppress(OSError):
                tell_the_writers(self.folder.path, self.history, self._resumed_at)
        self._resumed_at = None
        self.folder.release()

    def newest_histories(self) -> list[History]:
        """The folder's, and then the mirror's."""
        return list(filter(None, [self.folder.newest_history(), self.mirroring.newest if self.mirroring else None]))

    def _newest(self) -> History:
        """The history of the newest checkpoint, in the folder or the mirror, that no rollback has abandoned."""
        both = self.newest_histories()
        valid = (each for each in both if not any(other.has_abandoned(each.last) for other in both))
        return max(valid, key=lambda each: each.last.last_step, default=History())

    def _begin_leg(self, past: History) -> History:
        self.history = past.with_new_leg(self.mirroring.id if self.mirroring else "", self.newest_histories())
        self.folder.note_run(self.history.run_id)
        step = past.last.last_step if past.legs else 0
        with unless_the_disk_is_full():
            tell_the_writers(self.folder.path, self.history, step, is_this_job=self._resumed_at is not None)
        return self.history

    def history_at(self, step: int) -> History:
        """The history to save at this step. A job that has not resumed continues from the newest checkpoint."""
        return (self.history or self._begin_leg(self._newest())).at(step)

    def admit(self, step: int, sync: Sync) -> list[Path]:
        """Refuse a save that would mix two runs in one folder. Returns the checkpoints to set aside."""
        self.folder.claim()
        present = self.folder.checkpoints() if self._abandoned else self.folder.newest()
        kept_steps = [checkpoint.step for checkpoint in present if checkpoint not in self._abandoned]
        if kept_steps:
            newest = kept_steps[-1]
            saving_again = step == newest == self._step
            if step <= newest and not saving_again:
                raise ValueError(
                    f"Cannot save step {step}: {self.folder.path} already holds step {newest}. Call resume() and "
                    "count on from the step that it returns, or run dt-ckpt rollback, or use a new folder."
                )
        if self.mirroring is not None:
            self.folder.note_run()
            self.mirroring.admit(step, sync)
        return [checkpoint.path for checkpoint in present if checkpoint in self._abandoned]

    def earlier_metric(self, step: int) -> float | None:
        """The metric of a step that is saved again, say on preemption after an evaluation."""
        summaries = [self.folder.summary(found) for found in self.folder.for_step(step)] if step == self._step else []
        return next((summary.metric for summary in summaries if summary is not None), None)

    def commit(
        self, temporary: Path, checkpoint: Checkpoint, summary: Summary, superseded: list[Path], sync: Sync
    ) -> None:
        """Give a written checkpoint its name, have it uploaded, and prune."""
        self.folder.note_run(self.history_at(checkpoint.step).run_id)  # again, if the disk was full at the start
        self.folder.commit(temporary, checkpoint, superseded)
        self.folder.remember(checkpoint, Stored(summary, self.history_at(checkpoint.step)))
        self._step = checkpoint.step
        self._abandoned = set()
        if self.mirroring is not None:
            self.mirroring.offer(checkpoint, sync)
        self.prune()

    def prune(self) -> None:
        """Delete the checkpoints that no rule keeps and no upload needs."""
        self.folder.prune(self.retention, () if self.mirroring is None else self.mirroring.needed_paths())

    def advice_on_nan(self) -> str:
        """The sentence that ends a warning about NaN in the parameters."""
        steps = [step for step, summary in by_step(self.folder.summaries()).items() if not summary.has_nan]
        if not steps:
            return "Every checkpoint in the folder contains NaN."
        return (
            f"The newest checkpoint without NaN is kept, and resume({steps[-1]}) rolls back to it. "
            f"To do that once, run: {self.rollback_command(steps[-1])}"
        )

    def rollback_command(self, step: int) -> str:
        """What to type."""
        return f"dt-ckpt rollback {shlex.quote(str(self.folder.path))} --step {step}"

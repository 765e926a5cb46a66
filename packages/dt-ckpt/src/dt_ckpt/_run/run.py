"""Where a run's checkpoints are and which of them is current: what lasts from one save or resume to the next."""

from __future__ import annotations

from pathlib import Path

from .._common.meeting import Meeting
from .._files.lookup import Checkpoint
from .folder import RunFolder, by_step
from .mirroring import Mirroring
from .retention import Retention, Summary


class Run:
    """The folder, its mirror and the rules for what to keep. Only rank 0 changes them."""

    def __init__(self, folder: RunFolder, retention: Retention, mirroring: Mirroring | None) -> None:
        self.folder = folder
        self.retention = retention
        self.mirroring = mirroring
        self._step: int | None = None  # the last one resumed or saved
        self._abandoned: set[Checkpoint] = set()  # those after the step that was resumed

    def best(self) -> Checkpoint | None:
        """The checkpoint on disk with the best metric."""
        summaries = self.folder.summaries()
        ranked = self.retention.ranked(by_step(summaries))
        return next(checkpoint for checkpoint in summaries if checkpoint.step == ranked[0]) if ranked else None

    def continue_from(self, checkpoint: Checkpoint) -> None:
        """Record a resume. Later checkpoints are set aside at the next save."""
        self._step = checkpoint.step
        self._abandoned = {later for later in self.folder.checkpoints() if later.step > checkpoint.step}

    def admit(self, step: int) -> list[Path]:
        """Refuse a save that would mix two runs in one folder. Returns the checkpoints to set aside."""
        self.folder.claim()
        present = self.folder.checkpoints()
        kept_steps = [checkpoint.step for checkpoint in present if checkpoint not in self._abandoned]
        if kept_steps:
            newest = kept_steps[-1]
            saving_again = step == newest == self._step
            if step <= newest and not saving_again:
                raise ValueError(
                    f"Cannot save step {step}: {self.folder.path} already holds step {newest}. Call resume() and "
                    "count on from the step that it returns, or resume(step) to go back, or use a new folder."
                )
        if self.mirroring is not None:
            self.mirroring.admit(step)
        return [checkpoint.path for checkpoint in present if checkpoint in self._abandoned]

    def earlier_metric(self, step: int) -> float | None:
        """The metric of a step that is saved again, say on preemption after an evaluation."""
        earlier = by_step(self.folder.summaries()).get(step) if step == self._step else None
        return None if earlier is None else earlier.metric

    def commit(
        self, temporary: Path, checkpoint: Checkpoint, summary: Summary, superseded: list[Path], meeting: Meeting
    ) -> None:
        """Give a written checkpoint its name, have it uploaded, and prune."""
        self.folder.commit(temporary, checkpoint, superseded)
        self.folder.remember(checkpoint, summary)
        self._step = checkpoint.step
        self._abandoned = set()
        if self.mirroring is not None:
            self.mirroring.offer(checkpoint, meeting)
        self.prune()

    def prune(self) -> None:
        """Delete the checkpoints that no rule keeps and no upload needs."""
        self.folder.prune(self.retention, () if self.mirroring is None else self.mirroring.needed_paths())

    def advice_on_nan(self) -> str:
        """For a warning about NaN in the parameters."""
        steps = [step for step, summary in by_step(self.folder.summaries()).items() if not summary.has_nan]
        if not steps:
            return "Every checkpoint in the folder contains NaN."
        return f"The newest checkpoint without NaN is kept, and resume({steps[-1]}) goes back to it."

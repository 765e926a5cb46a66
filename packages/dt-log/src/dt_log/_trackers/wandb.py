"""Metrics for Weights & Biases."""

from __future__ import annotations

import inspect
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from .._core.writers.endings import Status
from .._core.writers.points import Point
from .sender import Held
from .tracked import TrackerWriter

if TYPE_CHECKING:
    from wandb import Run

# W&B drops a row whose own step is not above the last, and holds a row back until a later step comes. So each write is
# a row of its own, and the charts take their x axis from this value in it.
_STEP = "step"
_LAST_STEPS = "dt/last_steps"  # in the summary, which a resumed run gets back from the server
_LATE_STEPS = "dt/late_steps"  # likewise: those that have come after a higher one


class WandbWriter(TrackerWriter):
    """Logs to one W&B run from the main rank, however often the job is restarted. It closes an earlier one.

    Args:
        directory: The run's folder.
        start_step: The step that the run has resumed at. A ``Checkpointer`` tells it by itself.
        init: For ``wandb.init``. With an ``id``, the run is found again if the folder is lost.
    """

    _label = "wandb"
    _latest: ClassVar[WandbWriter | None] = None

    def __init__(self, directory: str | os.PathLike[str], *, start_step: int | None = None, **init: Any) -> None:
        try:
            import wandb
        except ImportError as error:
            raise ImportError("WandbWriter needs dt-log's [wandb] extra: pip install wandb") from error
        inspect.signature(wandb.init).bind(**init)  # a mistyped argument is an error now, on all ranks
        if own := sorted(init.keys() & {"resume", "resume_from", "fork_from"}):
            raise ValueError(f"WandbWriter resumes the run itself. Leave out {own[0]}=.")
        if WandbWriter._latest is not None:  # W&B has one run at a time, and a sweep may make its runs in one process
            WandbWriter._latest.close()
        if wandb.run is not None:
            raise RuntimeError("A W&B run is open already. Give wandb.init's arguments to WandbWriter instead.")
        self._init = init
        given_id = None if os.environ.get("WANDB_SWEEP_ID") else init.get("id")  # a sweep's agent chooses the id
        super().__init__(directory, start_step, given_id or os.environ.get("WANDB_RUN_ID"))
        WandbWriter._latest = self

    def _tracker(self, run_id: str) -> _Run:
        return _Run(self.path, self._init | {"id": run_id, "resume": "allow"})


class _Run:
    def __init__(self, directory: Path, init: dict[str, Any]) -> None:
        self._init = {"dir": str(directory)} | init
        self._run: Run
        self._last_steps: dict[str, int] | None = None
        self._late_steps: dict[str, list[int]] = {}

    def connect(self) -> Held:
        import wandb

        if self._last_steps is None:  # once it has begun, W&B's own process sits out an outage
            self._run = wandb.init(**self._init)
            self._run.define_metric("*", step_metric=_STEP)
            self._last_steps = json.loads(self._run.summary.get(_LAST_STEPS, "{}"))
            self._late_steps = json.loads(self._run.summary.get(_LATE_STEPS, "{}"))
        if self._run.id != self._init["id"]:
            raise RuntimeError(f"a sweep allows only its run {self._run.id}, which has another history. Run outside it")
        return Held(dict(self._last_steps), {name: set(steps) for name, steps in self._late_steps.items()})

    def name_for(self, name: str) -> str:
        return f"{name}_" if name == _STEP else name

    def send(self, points: list[Point]) -> None:
        last_steps = self._last_steps = self._last_steps or {}
        for point in points:
            self._run.log({_STEP: point.step, **point.values})
            for name in point.values:
                if point.step < last_steps.get(name, point.step):
                    self._late_steps.setdefault(name, []).append(point.step)
                else:
                    last_steps[name] = point.step
        self._run.summary.update({_LAST_STEPS: json.dumps(last_steps), _LATE_STEPS: json.dumps(self._late_steps)})

    def finish(self, status: Status) -> None:
        if status == "preempted":
            self._run.mark_preempting()
        self._run.finish(exit_code={"finished": 0, "failed": 1, "preempted": 75}[status])

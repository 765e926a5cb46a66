"""Metrics as JSON Lines."""

from __future__ import annotations

from collections.abc import Mapping
from typing import SupportsFloat

from .point_log import FlatPointLog, PointLog
from .writer import FileWriter


class JsonlWriter(FileWriter):
    """Appends ``{"step": 100, "loss": 0.5}`` to ``path`` for each ``write``, on the main rank.

    NaN and the infinities are the strings ``"NaN"``, ``"Infinity"`` and ``"-Infinity"``, which ``float`` reads. Points
    that a restart replaces, and a torn last line, are moved to ``<path>.dropped``.
    """

    def open(self) -> dict[str, int]:
        """Lock the file, and refuse one that holds something else."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._lock(self.path.with_name(f".{self.path.name}.lock"))
        self._new_log().refresh()
        return {}

    def _new_log(self) -> PointLog:
        return FlatPointLog(self.path)

    def write(self, step: int, values: Mapping[str, SupportsFloat | None]) -> None:
        """Append one line."""
        if "step" in values:
            raise ValueError("JsonlWriter uses the name 'step' for the step. Give the metric another name.")
        super().write(step, values)

    def record(self, step: int, values: dict[str, float]) -> None:
        """Nothing is left to do, since the file is the writer's log."""

    def drop(self, step: int, names: list[str]) -> bool:
        """Allow the drop. The base class removes the points from the log, which is the file."""
        return True

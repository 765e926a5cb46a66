"""Metrics as JSON Lines."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import SupportsFloat

from .point_log import PointLog, Row
from .writer import Writer


class _FlatLog(PointLog):
    """Its rows are ``{"step": 600, "loss": 0.5}``, in strict JSON, and each point stands once."""

    def _is_valid(self, row: object) -> bool:
        step = row.get("step") if type(row) is dict else None
        return type(step) is int or (type(step) is float and step.is_integer())  # other tools save it again as 1.0

    def _values_in(self, row: Row) -> Row:
        values = row.copy()
        del values["step"]
        return values

    def _time_of(self, row: Row) -> float:
        return 0.0

    def _with_values(self, row: Row, values: Row) -> Row:
        unwritable = {name: json.dumps(x) for name, x in values.items() if type(x) is float and not math.isfinite(x)}
        return {"step": row["step"]} | values | unwritable

    def put(self, step: int, values: dict[str, float]) -> None:
        if replaced := {name: values[name] for name in self.points.at(step, values)}:

            def edit(at: int, row: Row) -> Row:
                return {name: replaced.get(name, value) for name, value in row.items()} if at == step else row

            self._rewrite(self._mark_before(step), edit)
            self.points.put(step, 0.0, replaced)
        if new := {name: value for name, value in values.items() if name not in replaced}:
            super().put(step, new)


class JsonlWriter(Writer):
    """Appends ``{"step": 100, "loss": 0.5}`` to ``path`` for each ``write``, on the main rank.

    NaN and the infinities are the strings ``"NaN"``, ``"Infinity"`` and ``"-Infinity"``, which ``float`` reads. Values
    that are replaced, and a torn last line, are moved to ``<path>.dropped``.
    """

    def open(self) -> dict[str, int]:
        """Lock the file."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._lock(self.path.with_name(f".{self.path.name}.lock"))
        return {}

    def _new_log(self) -> PointLog:
        return _FlatLog(self.path)

    def write(self, step: int, values: Mapping[str, SupportsFloat | None]) -> None:
        """Append one line."""
        if "step" in values:
            raise ValueError("JsonlWriter uses the name 'step' for the step. Give the metric another name.")
        super().write(step, values)

    def _serve_again(self, first_changed: float) -> None:
        """The file is the log."""

    def _store(self, step: int, values: dict[str, float]) -> None:
        if changed := self._changed(step, values):
            self._log.put(step, changed)

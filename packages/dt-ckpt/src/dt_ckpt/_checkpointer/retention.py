"""Which checkpoints to keep. No I/O."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from .._core.checks import whole_number


class Summary(NamedTuple):
    """What decides whether a checkpoint is kept."""

    metric: float | None
    has_nan: bool


@dataclasses.dataclass
class Retention:
    """With no rule, all are kept. Otherwise the newest is, the newest without NaN, and what any rule asks for."""

    keep_last: int | None
    keep_every: int | None
    keep_best: int
    best_mode: str

    def __post_init__(self) -> None:
        if self.keep_last is not None:
            self.keep_last = whole_number("keep_last", self.keep_last, 1)
        if self.keep_every is not None:
            self.keep_every = whole_number("keep_every", self.keep_every, 1)
        if self.keep_best is not None:
            self.keep_best = whole_number("keep_best", self.keep_best, 0)
        if self.best_mode not in ("min", "max"):
            raise ValueError(f"best_mode must be 'min' or 'max', got {self.best_mode!r}.")

    @property
    def keeps_all(self) -> bool:
        """Whether there is no rule."""
        return not (self.keep_last or self.keep_every or self.keep_best)

    def ranked(self, summaries: Mapping[int, Summary]) -> list[int]:
        """The steps that have a metric, best first. Of two equals the earlier is better."""
        scores = {step: score for step, summary in summaries.items() if (score := self._score(summary)) is not None}
        return sorted(scores, key=lambda step: (scores[step], step))

    def surplus(self, steps: Iterable[int], summary_of: Callable[[int], Summary | None]) -> list[int]:
        """The steps to delete. Only the summaries that decide are asked for, and a step without one stays."""
        if self.keeps_all:
            return []
        newest_first = sorted(steps, reverse=True)
        older = newest_first[self.keep_last or 1 :]
        candidates = [step for step in older if not (self.keep_every and step % self.keep_every == 0)]

        def summaries() -> Iterator[tuple[int, Summary]]:
            return ((step, summary) for step in newest_first if (summary := summary_of(step)))

        surplus = []
        for step in candidates:
            summary = summary_of(step)
            if summary is None or (not summary.has_nan and step == _newest_without_nan(summaries())):
                continue
            if not self._is_among_best(step, summary, summaries()):
                surplus.append(step)
        return surplus

    def _is_among_best(self, step: int, summary: Summary, rivals: Iterable[tuple[int, Summary]]) -> bool:
        score = self._score(summary)
        if not self.keep_best or score is None:
            return False
        better = 0
        for rival_step, rival in rivals:
            rival_score = self._score(rival)
            if rival_score is not None and (rival_score, rival_step) < (score, step):
                better += 1
            if better == self.keep_best:
                return False
        return True

    def _score(self, summary: Summary) -> float | None:
        """The metric with a sign that makes lower better, or None if there is no usable metric."""
        if summary.metric is None or math.isnan(summary.metric):
            return None
        return summary.metric if self.best_mode == "min" else -summary.metric


def _newest_without_nan(newest_first: Iterable[tuple[int, Summary]]) -> int | None:
    return next((step for step, summary in newest_first if not summary.has_nan), None)

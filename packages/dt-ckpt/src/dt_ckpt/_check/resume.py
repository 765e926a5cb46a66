"""One resumed run, lined up with the unbroken one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import suspects as _suspects
from .first_difference import FirstDifference, RunNames, explain
from .graphs import Labels, pairs
from .records import FORWARD, UPDATED, Moment, Records, Save, Script
from .runs import Runner, Start
from .suspects import Evidence, Suspect, Views


class Divergence(NamedTuple):
    """The first update in which two runs differ."""

    update: int
    how: str
    is_in_the_weights: bool = False


class Resume:
    """It runs until just after the next save that is tried, so all resumes together cover the unbroken run once."""

    def __init__(self, runner: Runner, unbroken: Start, stop: Save, following: Save | None) -> None:
        self.stop = stop
        self.left_out: list[str] = []
        self._runner, self._unbroken = runner, unbroken.records
        self._last_update = None if unbroken.ending == "finished" else len(self._unbroken.events("update"))
        if following is not None:
            self._last_update = following.update + 1
        self._second: Records | None = None
        self.first = self._start(f"resuming from step {stop.step}")

    def _start(self, title: str) -> Start:
        return self._runner.resume(title, self._unbroken, self.stop, last_update=self._last_update)

    @property
    def loaded(self) -> Save:
        """The save whose weights the script has begun with. Its resume arguments may name an earlier one."""
        first = self.first.records.updates()[:1]
        earlier = [save for save in self._unbroken.saves() if first and save.update == first[0].number - 1]
        return earlier[-1] if earlier and earlier[-1].update < self.stop.update else self.stop

    def trace(self, update: int) -> FirstDifference | None:
        """Run both again up to this update, and trace it. The resume is from the new run, which may have no seed."""
        title = "tracing the step that differs"
        options: dict[str, Any] = {"last_update": update, "traced_after": update - 1}
        unbroken = self._runner.start(f"{title}, unbroken", resume_at=[self.stop.step], **options).records
        if not (saves := [save for save in unbroken.saves() if save.number == self.stop.number and save.is_chosen]):
            return None
        if self.first.records.updates()[0].number == update:
            options["traced_after"] = 0
        resumed = self._runner.resume(f"{title}, resumed", unbroken, saves[0], **options).records
        ours, theirs = (
            [records.updates(rank)[-1:] for rank in unbroken.ranks_with("update")] for records in (unbroken, resumed)
        )
        labels = RunNames("the unbroken run", "the resumed run")
        return explain(unbroken.traces(), resumed.traces(), labels) if ours != theirs else None

    def began_again(self, *, has_resume_words: bool) -> bool:
        """With no seed, new weights match nothing. Then it has begun again if it has not even opened a file."""
        if not (updates := self.first.records.updates()):
            return False
        if updates[0].before == self._unbroken.updates()[updates[0].number - 1].before:
            return updates[0].number == 1
        return not (has_resume_words or self.first.records.ranks_with("read"))

    def step_of(self, divergence: Divergence) -> int:
        """The step of the first save that would show a difference."""
        return next(
            (save.step for save in self._unbroken.saves() if save.update >= divergence.update), self.stop.step + 1
        )

    def step_with(self, update: int) -> int:
        """The step that makes an update, as the user counts. A step may have one for each of several optimizers."""
        return self.stop.step + math.ceil((update - self.stop.update) * min(self.stop.step / self.stop.update, 1))

    def divergence(self) -> Divergence | None:
        """Where it diverges from the unbroken run, on any rank."""
        return min(self._divergences(self._unbroken, self.first.records), default=None)

    def _divergences(self, expected: Records, actual: Records) -> Iterator[Divergence]:
        for rank in expected.ranks_with("update"):
            by_number = {update.number: update for update in expected.updates(rank)}
            last = min(self._last_update or max(by_number), max(by_number))
            updates = [update for update in actual.updates(rank) if self._last_update is None or update.number <= last]
            for update in updates:
                if update.number not in by_number:
                    yield Divergence(update.number, "it trains on where the unbroken run has ended")
                elif update.before != by_number[update.number].before and update is updates[0]:
                    yield Divergence(update.number, "the weights are not those that the run had", True)
                elif update != by_number[update.number]:
                    steps = update.number - updates[0].number + 1
                    yield Divergence(update.number, f"the weights differ after {steps} optimizer step(s)", True)
            if (reached := updates[-1].number if updates else self.stop.update) < last:
                yield Divergence(reached + 1, "it ends before the unbroken run does")

    def repeat(self) -> str | None:
        """Resume from the same save again. If the weights then differ, returns the first value that does, in words."""
        first = self.first.records
        second = self._second = self._start(f"resuming from step {self.stop.step} again, to see what is random").records
        if (divergence := min(self._divergences(first, second), default=None)) is None:
            return None
        for moment in (moment for moment in first.moments(0) if moment in second.moments(0)):
            for pair in pairs(first.variables(0, moment).graph, second.variables(0, moment).graph):
                if pair.first.kind == "tensor" and pair.first.digest != pair.second.digest:
                    return f"{pair.name} is {pair.first.brief} in one and {pair.second.brief} in the other"
        return divergence.how

    def suspects(self, script: Script, *, has_diverged: bool) -> list[Suspect]:
        """Find the suspects of all ranks, with one entry for those that several ranks share."""
        merged: dict[Labels, Suspect] = {}
        for rank in self._unbroken.ranks_with("update"):
            evidence = self._evidence(rank, script, has_diverged)
            for suspect in _suspects.find(evidence) if evidence else ():
                suspect.step = self.stop.step
                merged.setdefault(suspect.labels, suspect).ranks.append(rank)
        return list(merged.values())

    def _views(self, rank: int, expected: Moment, actual: Moment) -> Views:
        variables, second = self._unbroken.variables(rank, expected), self._second
        self.left_out += variables.left_out
        repeated = second.variables(rank, actual).graph if second and actual in second.moments(rank) else []
        return Views(expected.name, variables.graph, self.first.records.variables(rank, actual).graph, repeated)

    def _is_after_the_save(self, moment: Moment) -> bool:
        stop = self.stop
        is_later = moment.pause > stop.pause or (moment.pause == stop.pause and moment.name not in stop.moments_before)
        return is_later and moment.update == stop.update

    def _evidence(self, rank: int, script: Script, has_diverged: bool) -> Evidence | None:
        resumed = self.first.records
        expected, actual, updates = self._unbroken.moments(rank), resumed.moments(rank), resumed.updates(rank)
        early = []
        if not updates or updates[0].number == self.stop.update + 1:  # and it does not redo earlier steps
            by_name = {moment.name: moment for moment in reversed(actual) if moment.update < 0}
            for moment in filter(self._is_after_the_save, expected):
                if moment.name in by_name:
                    early.append(self._views(rank, moment, by_name.pop(moment.name)))
        ends = {moment.update: moment for moment in expected if moment.name == UPDATED}
        ours = [moment for moment in actual if moment.name == UPDATED and moment.update in ends]
        late = [self._views(rank, ends[moment.update], moment) for moment in ours]
        if not early and (has_diverged or not late):  # what differs after an update may follow from the weights
            return None
        first_forward = [moment for moment in expected if (moment.update, moment.name) == (0, FORWARD)]
        return Evidence(
            moments=early + late[:1],
            at_end=late[-1] if late and not has_diverged else None,
            at_start=self._unbroken.variables(rank, first_forward[0]).graph if first_forward else [],
            at_restart=resumed.variables(rank, actual[0]).graph,
            loops=script.loops,
            has_gradients=self.stop.has_gradients,
            is_repeatable=self._second is not None and not any(self._divergences(resumed, self._second)),
        )

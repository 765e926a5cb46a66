"""Runs two commands until their weights differ, and then again, to trace that step and to see that they repeat."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from .first_difference import FirstDifference, RunNames, explain
from .records import Records
from .report import ONLY_THE_STEP, as_divergence
from .runs import RunError, Runner, Start

_NAMES = RunNames("the first command", "the second command")


@dataclasses.dataclass
class Comparison:
    """What the comparison has found."""

    verdict: Literal["equal", "different", "not deterministic"]
    equal_steps: int
    operation: FirstDifference | None = None
    remark: str = ""
    has_ranks: bool = False

    def as_json(self) -> dict[str, object]:
        divergence = None if self.verdict == "equal" else as_divergence(self.equal_steps + 1, self.operation)
        return {
            "verdict": self.verdict,
            "equal_steps": self.equal_steps,
            "divergence": divergence,
            "remark": self.remark,
        }

    def as_lines(self) -> list[str]:
        step = self.equal_steps + 1
        sentences = [f"Equal for {self.equal_steps} step{'' if self.equal_steps == 1 else 's'}."]
        if self.operation is not None:
            sentences.append(self.operation.in_words(step, has_ranks=self.has_ranks))
        elif self.verdict != "equal":
            sentences.append(f"Step {step} differs.")
        return list(filter(None, [" ".join(sentences), self.remark]))


class _Agreement:
    """How far two starts have the same weights. Each rank is compared, unless the world sizes differ."""

    def __init__(self) -> None:
        self.records: dict[int, Records] = {}
        self.equal_steps = 0

    def differs(self) -> bool:
        """Whether the step after the equal ones is known to differ."""
        if len(self.records) < 2:
            return False
        first, second = self.records.values()
        sizes = [script.world_size if (script := records.script()) else 0 for records in (first, second)]
        logs = [
            (first.events("update", rank), second.events("update", rank))
            for rank in range(sizes[0] if sizes[0] == sizes[1] else 1)
        ]
        while logs and all(len(log) > self.equal_steps for pair in logs for log in pair):
            if any(a[self.equal_steps] != b[self.equal_steps] for a, b in logs):
                return True
            self.equal_steps += 1
        return False


def _first_unequal_step(first: Records, second: Records) -> int | None:
    agreement = _Agreement()
    agreement.records = {0: first, 1: second}
    return agreement.equal_steps + 1 if agreement.differs() else None


def _run_both(
    runners: Sequence[Runner], title: str, *, one_at_a_time: bool, may_stop_early: bool, **options: Any
) -> list[Start]:
    agreement, lock, is_interrupted = _Agreement(), threading.Lock(), threading.Event()
    ended: dict[int, Start] = {}

    def run(index: int) -> Start:
        def is_enough(records: Records) -> bool:
            with lock:
                agreement.records[index] = records
                other = ended.get(1 - index)
                is_ahead = other is not None and len(records.events("update")) > len(other.records.events("update"))
                has_failed = other is not None and other.ending == "failed" and not other.records.events("update")
                return is_interrupted.is_set() or (may_stop_early and (agreement.differs() or is_ahead or has_failed))

        runners[index].is_enough = is_enough
        ended[index] = start = runners[index].start(f"{title} {_NAMES[index]}", is_compared=True, **options)
        is_enough(start.records)
        return start

    if one_at_a_time:
        return [run(0), run(1)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        try:
            futures = [pool.submit(run, index) for index in range(2)]
            for future in concurrent.futures.as_completed(futures):
                future.result()
            return [future.result() for future in futures]
        finally:
            is_interrupted.set()


def compare(commands: Sequence[Sequence[str]], *, steps: int | None, one_at_a_time: bool, timeout: float) -> Comparison:
    """Raises ``RunError`` if there is no answer."""
    with tempfile.TemporaryDirectory(prefix="dt-check-") as scratch:
        runners = []
        for name, command in zip("ab", commands, strict=True):
            (folder := Path(scratch, name).resolve()).mkdir()
            runners.append(Runner(command, (), folder, timeout, "compare"))
        starts = _run_both(runners, "running", one_at_a_time=one_at_a_time, may_stop_early=True, last_update=steps)
        if (step := _first_unequal_step(starts[0].records, starts[1].records)) is None:
            return _without_a_difference(starts)
        scripts = [script for start in starts if (script := start.records.script())]
        found = Comparison("different", step - 1, has_ranks=scripts[0].world_size > 1)
        if scripts[0].world_size != scripts[1].world_size:
            found.remark = "Only the step can be named, since the world sizes differ."
        elif any(script.is_compiled for script in scripts):
            found.remark = ONLY_THE_STEP
        options = {"last_update": step, "traced_after": None if found.remark else step - 1}
        again = _run_both(runners, "repeating", one_at_a_time=one_at_a_time, may_stop_early=False, **options)
        for name, runner, start, repeated in zip(_NAMES, runners, starts, again, strict=True):
            _check_that_it_repeats(found, name, runner, start.records, repeated.records)
        if _first_unequal_step(again[0].records, again[1].records) == step and (
            not found.remark or found.verdict != "different"
        ):
            found.operation = explain(again[0].records.traces(), again[1].records.traces(), _NAMES)
        if found.operation is None and not found.remark:
            found.remark = "Only the step can be named: the difference has come from outside torch's operations."
        return found


def _check_that_it_repeats(found: Comparison, name: str, runner: Runner, first: Records, again: Records) -> None:
    step, unequal = found.equal_steps + 1, _first_unequal_step(first, again)
    if found.verdict == "not deterministic" or (unequal is None and len(again.events("update")) >= step):
        return
    if unequal in (None, step):  # the tracing itself may be to blame
        runner.is_enough = lambda records: False
        untraced = runner.start(f"repeating {name} with no tracing", is_compared=True, last_update=step).records
        if (unequal := _first_unequal_step(first, untraced)) is None:
            found.remark = found.remark or f"Only the step can be named, since tracing changes what {name} does."
            return
    found.verdict = "not deterministic"
    found.remark = (
        f"But {name} does not repeat itself: two of its runs differ in step {unequal}. Seed every generator, and use "
        "deterministic kernels."
    )


def _without_a_difference(starts: Sequence[Start]) -> Comparison:
    counts = [len(start.records.events("update")) for start in starts]
    equal = min(counts)
    behind = [(name, start) for name, start, count in zip(_NAMES, starts, counts, strict=True) if count == equal]
    for name, start in sorted(behind, key=lambda each: each[1].ending != "failed"):
        if start.ending == "failed":
            advice = "If it lacks the other's memory or port, pass --one-at-a-time."
            raise RunError(f"After {equal} equal steps, {name} has failed. {advice} {start.output}")
        if not equal:
            advice = "It must call step() on a torch optimizer, in a Python that keeps PYTHONPATH."
            raise RunError(f"No optimizer step of {name} was seen. {advice} {start.output}")
        if start.ending == "timed out":
            raise RunError(f"After {equal} equal steps, the time is up. Pass --steps {equal}, or raise --timeout.")
    if counts[0] != counts[1]:
        return Comparison("different", equal, remark=f"By then {behind[0][0]} has ended, and the other has not.")
    return Comparison("equal", equal)

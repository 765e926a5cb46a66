"""The resume check: two unbroken runs, and one that is stopped after a save and resumed, twice over."""

from __future__ import annotations

import dataclasses
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from . import suspects as _suspects
from .records import Fingerprint, Node, Records, Variables
from .runs import RunError, Runner
from .suspects import Moments, Suspect

_RESUMES = 2
_ABSENT = Fingerprint("", "nothing")


class Difference(NamedTuple):
    """The first save at which two runs differ."""

    step: int
    entries: list[str]
    first: str  # the first value that differs, in words


@dataclasses.dataclass
class Findings:
    """All that the check has found out."""

    outcome: Literal["exact", "diverges", "not deterministic"]
    steps: list[int]  # at which the unbroken run has saved
    difference: Difference | None = None
    suspects: list[Suspect] = dataclasses.field(default_factory=list)  # most likely first
    left_out: list[str] = dataclasses.field(default_factory=list)
    world_size: int = 1
    error: str | None = None  # of the resumed run


def check(command: Sequence[str], *, saves: int, timeout: float) -> Findings:
    """Raises ``RunError`` if an unbroken run does not get as far as two saves."""
    with tempfile.TemporaryDirectory(prefix="dt-check-") as scratch:
        runner = Runner(command, Path(scratch).resolve(), timeout)
        unbroken = runner.start("the first unbroken run", saves)
        steps = _usable_steps(runner, unbroken)
        shutil.rmtree(runner.out)
        repeated = runner.start("the second unbroken run", len(steps))
        if difference := _first_difference(unbroken, repeated, steps):
            return Findings("not deterministic", steps, difference)
        shutil.rmtree(runner.out)
        findings = Findings("exact", steps, world_size=len(unbroken.read("resumed")))
        stopped = runner.start(f"a run that stops at step {steps[0]}", 1)
        if difference := _first_difference(unbroken, stopped, steps[:1]):
            return Findings("not deterministic", steps, difference)
        for number, step in enumerate(steps[:-1][:_RESUMES], 1):
            next_steps = steps[number:] if number == _RESUMES else [steps[number]]
            must_end = len(steps) < saves and next_steps[-1] == steps[-1]  # as the unbroken run did, by itself
            try:
                resumed = runner.start(f"resuming from step {step}", saves if must_end else len(next_steps))
                _compare_variables(findings, step, unbroken, repeated, resumed)
                if (resumed_steps := set(resumed.read("resumed").values())) != {step}:
                    raise runner.error(f"It began at step {min(resumed_steps, default=0)}, and not at {step}.")
                findings.difference = _first_difference(unbroken, resumed, next_steps) or _overrun(resumed, steps[-1])
            except RunError as error:
                findings.difference, findings.error = Difference(step, [], ""), str(error)
            if findings.difference:
                findings.outcome = "diverges"
                break
    if findings.outcome == "exact":
        findings.suspects = [suspect for suspect in findings.suspects if not suspect.needs_a_divergence]
    return findings


def _usable_steps(runner: Runner, records: Records) -> list[int]:
    steps = records.steps()
    if not records.read("resumed"):
        raise runner.error(
            "The command never called Checkpointer.resume(), or it has a copy of dt_ckpt that is older than this check."
        )
    if not steps:
        raise runner.error("The command never saved after its first step. Have it call Checkpointer.save().")
    if len(steps) == 1:
        raise runner.error(f"The command saved only at step {steps[0]}. Have it save more often, twice at least.")
    return steps


def _first_difference(expected: Records, actual: Records, steps: list[int]) -> Difference | None:
    actual_steps = actual.steps()
    for number, step in enumerate(steps):
        if actual_steps[number : number + 1] != [step]:
            instead = f"at step {actual_steps[number]}" if number < len(actual_steps) else "no more"
            return Difference(step, [], f"one saved at step {step}, and the other {instead}")
        actual_by_rank = actual.saved(step)
        differing: dict[str, str] = {}
        for rank, first in expected.saved(step).items():
            second = actual_by_rank.get(rank, {})
            for key in first | second:
                a, b = first.get(key, _ABSENT), second.get(key, _ABSENT)
                if a.digest != b.digest:
                    differing.setdefault(
                        key, f"{key} is {a.brief} and {b.brief}" + (f" on rank {rank}" if rank else "")
                    )
        if differing:
            entries = list(dict.fromkeys(key.partition(".")[0] for key in differing))
            return Difference(step, entries, next(iter(differing.values())))
    return None


def _overrun(resumed: Records, last_step: int) -> Difference | None:
    """For a run that trains on where the unbroken one has ended."""
    for step in resumed.steps():
        if step > last_step:
            return Difference(step, [], f"it trains on, and the unbroken run has ended after step {last_step}")
    return None


def _compare_variables(findings: Findings, step: int, unbroken: Records, repeated: Records, resumed: Records) -> None:
    """Add the suspects of all ranks that have not been named for an earlier step."""
    earlier = {(suspect.where, suspect.name) for suspect in findings.suspects}
    merged: dict[tuple[str, str], Suspect] = {}
    begun = f"begun-{step}"
    ranks = list(unbroken.read("resumed"))
    on_rank0 = unbroken.variables(begun, ranks[0])
    for rank in ranks:
        first, second, after_resume = (records.variables(begun, rank) for records in (unbroken, repeated, resumed))
        if first is None or second is None or after_resume is None:
            findings.left_out.append(f"all variables at step {step}, which no forward or backward pass followed")
            continue
        graphs = Moments(
            unbroken=first.graph,
            repeated=second.graph,
            resumed=after_resume.graph,
            at_save=_graph_of(unbroken.variables(f"at-save-{step}", rank)),
            at_start=_graph_of(unbroken.variables("begun-0", rank)),
            on_rank0=[] if rank == ranks[0] else _graph_of(on_rank0),
        )
        for suspect in _suspects.find(graphs, step):
            if (suspect.where, suspect.name) not in earlier:
                merged.setdefault((suspect.where, suspect.name), suspect).ranks.append(rank)
        findings.left_out += first.left_out
    findings.left_out = list(dict.fromkeys(findings.left_out))
    findings.suspects = sorted([*findings.suspects, *merged.values()], key=lambda suspect: suspect.likelihood)


def _graph_of(variables: Variables | None) -> list[Node]:
    return [] if variables is None else variables.graph

"""The resume check: one unbroken run, and a resumed one from each of some of its saves."""

from __future__ import annotations

import dataclasses
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from .advice import advice_on
from .first_difference import FirstDifference
from .graphs import Labels
from .records import Save, Script
from .resume import Divergence, Resume
from .runs import RunError, Runner, Start, waiting_for
from .suspects import Suspect

Outcome = Literal["exact", "incomplete", "not deterministic", "diverges"]  # from best to worst


class Difference(NamedTuple):
    """Where a resumed run first diverges from the unbroken one."""

    resumed_from: int  # the save's step
    step: int  # that of the next save, which would show it
    how: str


@dataclasses.dataclass
class Findings:
    """All that the check has found out."""

    script: Script
    last_step: int  # of the unbroken run's saves
    outcome: Outcome = "exact"
    tried: list[Save] = dataclasses.field(default_factory=list)
    difference: Difference | None = None
    noise: str | None = None  # the first value in which two resumes from one save differ
    suspects: list[Suspect] = dataclasses.field(default_factory=list)
    cleared: set[Labels] = dataclasses.field(default_factory=set)  # those that have turned out to be timers or random
    left_out: list[str] = dataclasses.field(default_factory=list)
    error: str | None = None  # of the resumed run
    first_operation: FirstDifference | None = None
    traced_step: int = 0  # in which that operation is
    not_loaded: list[int] = dataclasses.field(default_factory=list)  # the steps of saves that the script passed over

    @property
    def is_explained(self) -> bool:
        """Whether there is something that the user can act on."""
        has_advice = self.first_operation is not None and advice_on(self.first_operation.cause, self.script)
        return bool(self.error or has_advice or any(suspect.explains_a_divergence for suspect in self.suspects))


def check(
    command: Sequence[str],
    *,
    resume_with: Sequence[str] = (),
    resume_at: list[int] | Literal["all"] | None = None,
    saves: int | None = None,
    ignore: Sequence[str] = (),
    timeout: float,
) -> Findings:
    """Run the command unbroken and resumed, and compare. Raises ``RunError`` if it cannot be checked."""
    with tempfile.TemporaryDirectory(prefix="dt-check-") as scratch:
        runner = Runner(command, resume_with, Path(scratch).resolve(), timeout)
        unbroken = runner.start("the unbroken run", saves=saves, resume_at=resume_at)
        script, stops = _usable_stops(unbroken, resume_at)
        findings = Findings(script, unbroken.records.saves()[-1].step)
        began_again = []
        for stop, following in itertools.zip_longest(stops, stops[1:]):
            resume = Resume(runner, unbroken, stop, following)
            if resume.began_again(has_resume_words=bool(resume_with)):
                began_again.append(resume.first.output)  # or that save was of something else, such as samples
            else:
                _judge(resume, findings, ignore)
            if findings.outcome == "diverges" or (len(began_again) > 1 and not findings.tried):
                break
    if not findings.tried:
        advice = "check --resume-with" if resume_with else "pass --resume-with, with the script's resume arguments"
        raise RunError(f"The resumed run began again from the start: {advice}. {began_again[0]}")
    return findings


def _usable_stops(unbroken: Start, resume_at: list[int] | Literal["all"] | None) -> tuple[Script, list[Save]]:
    records = unbroken.records
    script, updates = records.script(), len(records.events("update"))
    if unbroken.ending == "failed":
        raise RunError(f"The command failed. {unbroken.output}")
    followed = [save for save in records.saves() if save.update < updates and records.copy_of(save.number).exists()]
    or_wait = ", or raise --timeout" if unbroken.ending == "timed out" else ""
    if script is None:
        advice = f"The script must call step() on a torch optimizer, in a Python that keeps PYTHONPATH{or_wait}"
        raise RunError(f"{waiting_for(records)}. {advice}. {unbroken.output}")
    if not followed:
        problem = "No step followed the save" if records.saves() else waiting_for(records)
        raise RunError(f"{problem}. Have the script save there every few steps{or_wait}. {unbroken.output}")
    stops = [save for save in followed if save.is_chosen or (resume_at is None and save is followed[-1])]
    if isinstance(resume_at, list) and (missing := sorted({*resume_at} - {save.step for save in stops})):
        steps = ", ".join(str(save.step) for save in records.saves() if save.update < updates)
        raise RunError(f"There is no save at step {missing[0]} that a step follows. There are saves at {steps}.")
    return script, stops


def _is_ignored(name: str, ignored: Sequence[str]) -> bool:
    return any(name == each or name.startswith((f"{each}.", f"{each}[")) for each in ignored)


def _judge(resume: Resume, findings: Findings, ignore: Sequence[str]) -> None:
    """Add what one resume shows."""
    if resume.loaded != resume.stop:
        findings.not_loaded.append(resume.stop.step)
    if resume.loaded not in findings.tried:
        findings.tried.append(resume.loaded)
    divergence = resume.divergence()
    if resume.first.ending in ("failed", "timed out"):
        findings.error = f"The resumed run has {resume.first.ending}. {resume.first.output}"
        divergence = divergence or Divergence(resume.stop.update + 1, f"it has {resume.first.ending}")

    def find_suspects() -> list[Suspect]:
        found = resume.suspects(findings.script, has_diverged=divergence is not None)
        found = [each for each in found if each.labels not in findings.cleared and not _is_ignored(each.name, ignore)]
        return [suspect for suspect in found if suspect.is_lost or divergence]

    # A second resume from the same save tells a divergence from noise, and a lost value from a timer.
    suspects, known = find_suspects(), {suspect.labels for suspect in findings.suspects}
    is_news = any(suspect.explains_a_divergence and suspect.labels not in known for suspect in suspects)
    if not findings.error and (is_news or (divergence and not findings.noise)):
        findings.noise = resume.repeat() or findings.noise
        before, suspects = suspects, find_suspects()
        findings.cleared |= {suspect.labels for suspect in before} - {suspect.labels for suspect in suspects}
    findings.left_out = list(dict.fromkeys([*findings.left_out, *resume.left_out]))

    if findings.noise or findings.error or any(suspect.explains_a_divergence for suspect in suspects):
        suspects = [suspect for suspect in suspects if suspect.explains_a_divergence]
    for suspect in suspects:
        if divergence is None and suspect.cause == "differs later":
            divergence = Divergence(resume.stop.update + 1, f"{suspect.name} differs")
    if divergence is None:
        findings.suspects += [suspect for suspect in suspects if suspect.labels not in known]
        if suspects and findings.outcome == "exact":
            findings.outcome = "incomplete"
    elif findings.noise and not suspects and not findings.error:
        findings.outcome = "not deterministic"
        findings.difference = findings.difference or Difference(
            resume.stop.step, resume.step_of(divergence), divergence.how
        )
    else:
        findings.outcome = "diverges"
        findings.difference = Difference(resume.loaded.step, resume.step_of(divergence), divergence.how)
        if divergence.is_in_the_weights and not findings.script.is_compiled:
            found = resume.trace(divergence.update)
            if found and not (findings.noise and found.cause in ("kernel", "collective")):
                findings.first_operation, findings.traced_step = found, resume.step_with(divergence.update)
        again = {suspect.labels for suspect in suspects}
        findings.suspects = suspects + [earlier for earlier in findings.suspects if earlier.labels not in again]
        findings.suspects = _beside_the_evidence(findings)


def _beside_the_evidence(findings: Findings) -> list[Suspect]:
    """Leave out what only follows from the first operation that differs, since its advice would mislead."""
    suspects = findings.suspects
    if findings.is_explained:  # what each start sets once, such as its first step, is then beside the point
        suspects = [suspect for suspect in suspects if suspect.explains_a_divergence]
    if findings.first_operation is None:
        return suspects
    cause = findings.first_operation.cause
    if cause == "batch":
        return sorted(suspects, key=lambda suspect: suspect.cause != "batch")
    if cause == "draw":
        suspects = [suspect for suspect in suspects if suspect.cause != "global RNG"]
    if cause == "rounding":
        suspects = [suspect for suspect in suspects if not suspect.is_in_a_module]
    return [suspect for suspect in suspects if suspect.cause != "batch"]

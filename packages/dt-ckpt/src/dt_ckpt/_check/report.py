"""The resume check's findings, for people and as JSON."""

from __future__ import annotations

import os

from .._core.errors import truncated_list
from .advice import advice_for, advice_on
from .check import Findings
from .first_difference import FirstDifference
from .stops import END_OF_EPOCH
from .suspects import Suspect

ONLY_THE_STEP = "Only the step can be named, since tracing would change what torch.compile has compiled."
_MOST_SUSPECTS = 12  # that are printed


def _listed(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]


def _fix(suspect: Suspect, findings: Findings) -> str:
    return advice_for(suspect.cause, suspect.owner, findings.script.framework)


def as_divergence(step: int, found: FirstDifference | None) -> dict[str, object]:
    """For JSON. If only the step is known, the other fields are None."""
    return {"step": step, **(found._asdict() if found else dict.fromkeys(FirstDifference._fields))}


def as_json(findings: Findings) -> dict[str, object]:
    """The suspects are in the order of the text."""
    difference = findings.difference
    suspects = [
        {
            "name": suspect.name,
            "where": suspect.where,
            "file": suspect.line and suspect.line[0],
            "line": suspect.line and suspect.line[1],
            "unbroken": suspect.unbroken,
            "resumed": suspect.resumed,
            "fix": _fix(suspect, findings),
            "step": suspect.step,
            "ranks": suspect.ranks,
        }
        for suspect in findings.suspects
    ]
    return {
        "verdict": findings.outcome,
        "resumed_at": [save.step for save in findings.tried],
        "step": difference and difference.step,
        "first_difference": findings.noise
        if findings.outcome == "not deterministic"
        else difference and difference.how,
        "divergence": findings.first_operation and as_divergence(findings.traced_step, findings.first_operation),
        "not_loaded": findings.not_loaded,
        "suspects": suspects,
        "left_out": findings.left_out,
        "error": findings.error,
    }


def as_lines(findings: Findings) -> list[str]:
    """What was tried, the outcome, the suspects, and what was not looked at."""
    steps = list(
        dict.fromkeys(
            f"{save.step} ({END_OF_EPOCH})" if save.ends_an_epoch else str(save.step) for save in findings.tried
        )
    )
    saves = "save after step" if len(steps) == 1 else "saves after steps"
    lines = [
        f"Resumed from the {saves} {_listed(steps)}.",
        *_outcome(findings),
        *_evidence(findings),
        *_table(findings),
    ]
    if findings.outcome == "diverges" and not findings.is_explained:
        lines.append(_without_suspects(findings))
        if findings.left_out:
            lines.append(f"Left out of the search: {truncated_list(findings.left_out)}.")
    if findings.not_loaded:
        lines.append(
            f"Not tried: the saves after steps {truncated_list(findings.not_loaded)}, since the script has loaded an "
            "earlier one. To give it each save's path, write {save} in --resume-with."
        )
    return lines


def _outcome(findings: Findings) -> list[str]:
    difference = findings.difference
    if findings.outcome == "not deterministic":
        return [
            "The resume lost nothing that the check can see, but the script is not deterministic.",
            f"Two resumes from one save differ: {findings.noise}.",
            "For the same bits, seed every generator and use deterministic kernels.",
        ]
    if difference is None:
        if findings.outcome == "exact":
            return [
                f"The resume is exact, as far as the run was followed: past the save after step {findings.last_step}."
            ]
        return [
            "The weights agree so far, but the resume is incomplete. Save these, or accept them with --ignore NAME:"
        ]
    if findings.error:
        return [f"From step {difference.resumed_from}, it does not continue. {findings.error}"]
    if findings.noise is not None:
        return [f"From step {difference.resumed_from}, the resume loses state. The script is also not deterministic."]
    return [f"From step {difference.resumed_from}, the resumed run diverges: {difference.how}."]


def _evidence(findings: Findings) -> list[str]:
    if findings.first_operation is None:
        is_compiled = findings.outcome == "diverges" and findings.script.is_compiled and not findings.error
        return [ONLY_THE_STEP] if is_compiled else []
    lines = [findings.first_operation.in_words(findings.traced_step, has_ranks=findings.script.world_size > 1)]
    if advice := advice_on(findings.first_operation.cause, findings.script):
        lines.append(advice)
    if _other_suspects(findings):
        lines.append("These values differ too:")
    return lines


def _other_suspects(findings: Findings) -> list[Suspect]:
    """Without the global RNG state that the first operation has named."""
    detail = findings.first_operation.detail if findings.first_operation else ""
    return [each for each in findings.suspects if each.cause != "global RNG" or each.name not in detail]


def _without_suspects(findings: Findings) -> str:
    text = "No variable that the check can see was lost."
    if findings.script.is_compiled:
        text += " If shapes vary, torch.compile picks kernels by those that it has seen: pass it dynamic=True or False."
    if findings.script.world_size > 2:
        text += " DDP regroups its buckets after its first step, which changes the order of its sums: see dt_dist.ddp."
    return text


def _table(findings: Findings) -> list[str]:
    lines, suspects = [], _other_suspects(findings)
    for suspect in suspects[:_MOST_SUSPECTS]:
        where = f"{os.path.basename(suspect.line[0])}, line {suspect.line[1]}" if suspect.line else suspect.where
        ranks = f", on rank {truncated_list(suspect.ranks)}" if findings.script.world_size > 1 else ""
        values = f"{suspect.unbroken} before, {suspect.resumed} after the resume"
        lines.append(f"  {suspect.name}: {'another state' if suspect.unbroken.startswith('state ') else values}")
        lines.append(f"      {where}{ranks}: {_fix(suspect, findings)}")
    if len(suspects) > _MOST_SUSPECTS:
        lines.append(f"  and {len(suspects) - _MOST_SUSPECTS} more, which --json lists")
    return lines

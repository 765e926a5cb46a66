"""The resume check's findings, for people and as JSON."""

from __future__ import annotations

from .._common.errors import truncated_list
from .._common.rank_errors import name_ranks
from .check import Findings

_MOST_SUSPECTS = 12  # that are printed


def _listed(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]


def as_json(findings: Findings) -> dict[str, object]:
    """The suspects are in the order of the text."""
    difference = findings.difference
    return {
        "verdict": findings.outcome,
        "step": difference and difference.step,
        "first_difference": difference and difference.first,
        "suspects": [
            {name: value for name, value in vars(suspect).items() if name != "likelihood"}
            for suspect in findings.suspects
        ],
        "left_out": findings.left_out,
        "error": findings.error,
    }


def as_lines(findings: Findings) -> list[str]:
    """The outcome, the suspects, and what was not looked at."""
    lines = _outcome(findings)
    if findings.suspects:
        when = f"when step {' or '.join(map(str, sorted({suspect.step for suspect in findings.suspects})))} began"
        if findings.difference:
            lines.append(f"These held other values {when}:")
        else:
            lines.append(f"Note: these held other values {when}. That has not reached a checkpoint yet:")
        lines += _table(findings)
    elif findings.outcome == "diverges" and not findings.error:
        lines.append("No variable that the check can see differed. On three or more ranks, use dt_dist.ddp.")
    if findings.left_out:
        lines.append(f"Left out of the search for suspects: {truncated_list(findings.left_out)}.")
    return lines


def _outcome(findings: Findings) -> list[str]:
    difference = findings.difference
    if difference is None:
        steps = _listed([str(step) for step in findings.steps])
        return [f"The resume is exact: two unbroken runs and a resumed one agree at steps {steps}."]
    if findings.outcome == "not deterministic":
        return [
            f"The script is not deterministic, resumed or not. Unbroken runs differ at step {difference.step}:",
            f"  {difference.first}",
            "Seed every generator, save by step, keep timings out of the state, and use deterministic kernels.",
        ]
    if findings.error:
        return [
            f"Two unbroken runs agree. The run that was to resume at step {difference.step} did not.",
            findings.error,
        ]
    what = f", in {_listed(difference.entries)}" if difference.entries else f": {difference.first}"
    return [f"Two unbroken runs agree. The resumed run differs from step {difference.step} on{what}."]


def _table(findings: Findings) -> list[str]:
    lines = []
    for suspect in findings.suspects[:_MOST_SUSPECTS]:
        ranks = f", on {name_ranks(suspect.ranks)}" if findings.world_size > 1 else ""
        lines.append(f"  {suspect.name}: {suspect.unbroken} unbroken, {suspect.resumed} resumed")
        lines.append(f"      {suspect.where}{ranks}: {suspect.fix}")
    if len(findings.suspects) > _MOST_SUSPECTS:
        lines.append(f"  and {len(findings.suspects) - _MOST_SUSPECTS} more, which --json lists")
    return lines

"""Finds checkpoints by the step in their names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from .checkpoint import Checkpoint
from .errors import truncated_list
from .paths import local_path
from .step_names import Certainty, parse

_EPOCH = re.compile(r"epoch[-_=]?(?P<epoch>[0-9]+)", re.IGNORECASE)  # epoch=3
_SAMPLE = re.compile(r"\A\.|\.(?:png|jpe?g|gif|webp|svg|pdf|mp4|wav|mp3|txt|log|csv|jsonl?|html)\Z", re.IGNORECASE)


def _holds_only_samples(folder: str) -> bool:
    """Whether it has files, and all are pictures, text and the like."""
    has_files = False
    for _, _, names in os.walk(folder):
        if not all(map(_SAMPLE.search, names)):
            return False
        has_files = has_files or any(not name.startswith(".") for name in names)
    return has_files


def _names_by_step(directory: str | os.PathLike[str], pattern: str | None) -> dict[int, str]:
    try:
        with os.scandir(directory) as scan:
            entries = [(entry.name, entry.is_dir()) for entry in scan if entry.is_file() or entry.is_dir()]
    except FileNotFoundError:
        return {}
    found = {}
    for name, is_folder in entries:
        parsed = parse(name, is_folder, pattern)
        if parsed and not (is_folder and not pattern and _holds_only_samples(os.path.join(directory, name))):
            found[name] = parsed
    certainty = max((parsed.certainty for parsed in found.values()), default=None)
    if certainty == Certainty.UNCLEAR:
        raise _unclear_step(directory, list(found))
    names: dict[int, str] = {}
    example_by_series: dict[str, str] = {}
    for name, parsed in found.items():
        if parsed.certainty != certainty:
            continue
        example_by_series.setdefault(parsed.series, name)
        if len(example_by_series) > 1:
            raise _several_series(directory, list(example_by_series.values()))
        if parsed.step in names:
            raise _several_series(directory, [names[parsed.step], name])
        names[parsed.step] = name
    unclear = [name for name, parsed in found.items() if parsed.certainty != certainty]
    for series in example_by_series:
        if may_be_newer := [name for name in unclear if _may_continue(name, series, max(names))]:
            raise _unclear_step(directory, may_be_newer)
    return dict(sorted(names.items()))


def _may_continue(name: str, series: str, last_step: int) -> bool:
    """Whether a name may be newer than a series, as ``model_1k.pt`` is after ``model_500.pt``."""
    start = re.escape(series.partition("{step}")[0])
    match = re.match(rf"{start}(?P<number>[0-9]+)(?P<unit>[kKmM](?![a-z]))?", name)
    return match is not None and (bool(match["unit"]) or int(match["number"]) > last_step)


def _unclear_step(directory: str | os.PathLike[str], names: list[str]) -> ValueError:
    return ValueError(
        f"Cannot tell the step of {truncated_list(sorted(names))} in {directory}. Mark it with a pattern= like "
        "'model_{step}_*.pt'."
    )


def _several_series(directory: str | os.PathLike[str], examples: list[str]) -> ValueError:
    return ValueError(
        f"{directory} holds more than one series of checkpoints, such as {truncated_list(sorted(examples))}. "
        "Choose one with pattern=, like 'model_{step}.pt'."
    )


def _epochs_rise(names: Iterable[str]) -> bool:
    epochs = [int(match["epoch"]) for name in names if (match := _EPOCH.search(name))]
    return epochs == sorted(epochs)


def list_checkpoints(
    directory: str | os.PathLike[str],
    pattern: str | None = None,
    *,
    min_step: int | None = None,
    max_step: int | None = None,
) -> list[Checkpoint]:
    """The checkpoints in ``directory``, by rising step, within the inclusive bounds. Files are not opened.

    Args:
        directory: One that does not exist holds none.
        pattern: A glob such as ``"ema_*.pt"``; ``{step}`` in it marks the number. It is needed for unusual names, and
            to choose when the folder holds two series.
        min_step: The lowest step to list.
        max_step: The highest.
    """
    directory = local_path(directory)
    names = _names_by_step(directory, pattern)
    if "{step}" not in (pattern or "") and not _epochs_rise(names.values()):
        raise ValueError(
            f"The steps in {directory} start again with each epoch. Use a pattern= like 'epoch_{{step}}_*'."
        )
    root = Path(directory)
    return [
        Checkpoint(step, root / name)
        for step, name in names.items()
        if (min_step is None or step >= min_step) and (max_step is None or step <= max_step)
    ]


def latest(directory: str | os.PathLike[str], pattern: str | None = None) -> Checkpoint | None:
    """The checkpoint with the highest step, or None. See ``list_checkpoints``."""
    found = list_checkpoints(directory, pattern)
    return found[-1] if found else None

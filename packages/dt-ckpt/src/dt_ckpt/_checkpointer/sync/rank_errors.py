"""Errors that name ranks, and exceptions that travel between them."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterable, Mapping
from typing import TypedDict

_MOST_VARIANTS = 8  # in one message
_LONGEST_TEXT = 100_000  # characters; the store refuses a value of 8 MiB


class RankError(RuntimeError):
    """Another rank failed, died, did not arrive, or is in a different call."""


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 2`` or ``ranks 0-1, 5``."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][-1] + 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def contrast(by_rank: Mapping[int, object]) -> str:
    """``A on ranks 0-1 but B on rank 2``."""
    holders: dict[str, list[int]] = {}
    for rank in sorted(by_rank):
        holders.setdefault(str(by_rank[rank]), []).append(rank)
    variants = [f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items()]
    text = f"{variants[0]} but {' and '.join(variants[1:_MOST_VARIANTS])}"
    if len(variants) > _MOST_VARIANTS:
        text += " and so on"
    return text


class Failure(TypedDict):
    """An exception on one rank, as plain values."""

    rank: int
    module: str
    name: str
    text: str
    errno: int | None
    traceback: str


def as_failure(error: BaseException, rank: int) -> Failure:
    """What the other ranks need to raise its like."""
    errno = error.errno if isinstance(error, OSError) and isinstance(error.errno, int) else None
    return Failure(
        rank=rank,
        module=type(error).__module__,
        name=type(error).__name__,
        text=str(error)[:_LONGEST_TEXT],
        errno=errno,
        traceback="".join(traceback.format_exception(error))[-_LONGEST_TEXT:],
    )


def as_exception(failure: Failure, call: str) -> Exception:
    """Another rank's exception, as the same type where possible, so that one ``except`` fits all ranks."""
    text = f"{call}: rank {failure['rank']} raised {failure['name']}: {failure['text']}"
    error: Exception = RankError(text)
    kind = getattr(sys.modules.get(failure["module"]), failure["name"], None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        with contextlib.suppress(Exception):
            error = kind(text)
    if isinstance(error, OSError):
        error.errno = failure["errno"]
    error.__cause__ = RankError(f"on rank {failure['rank']}:\n{failure['traceback']}")
    return error

"""What the ranks settle before a step's first microbatch: who has how many, and what they weigh."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, SupportsFloat

from .._core.sync.rank_errors import name_ranks
from .._core.sync.sync import Sync


class Opening(NamedTuple):
    """What a rank sends."""

    microbatches: int
    weight: str  # of them all, as a fraction: an exact sum does not depend on how they are shared out
    digest: list[object]  # of what has to be the same on all ranks


class Agreed(NamedTuple):
    """What all ranks hear. Its size does not grow with theirs."""

    runs: list[tuple[int, int]]  # a count of microbatches, and how many ranks in a row have it
    weight: str
    are_alike: bool

    def counts(self) -> list[int]:
        """The number of microbatches on each rank."""
        return [count for count, ranks in self.runs for _ in range(ranks)]


def merge_openings(sent: list[Any]) -> Agreed:
    """For ``Sync.reducing``."""
    openings = [Opening(*fields) for fields in sent]
    runs = [(count, len(list(run))) for count, run in itertools.groupby(each.microbatches for each in openings)]
    weight = sum(Fraction(each.weight) for each in openings)
    return Agreed(runs, str(weight), all(each.digest == openings[0].digest for each in openings))


def exact_weights(weights: Sequence[SupportsFloat] | None, count: int) -> list[Fraction] | None:
    """The argument ``weights``, checked."""
    if weights is None:
        return None
    try:
        numbers = [float(weight) for weight in weights]
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"accumulate: weights must have one number for each microbatch, got {weights!r}.") from None
    if len(numbers) != count:
        raise ValueError(f"accumulate: there are {len(numbers)} weights for this rank's {count} microbatches.")
    if not all(0 <= number < math.inf for number in numbers):
        raise ValueError(f"accumulate: the weights must be 0 or more, and finite; got {numbers}.")
    return list(map(Fraction, numbers))


def refuse_idle_ranks(counts: list[int], sync: Sync) -> None:
    """Each rank has to take part in the sums."""
    if idle := [rank for rank, count in zip(sync.ranks, counts, strict=True) if count == 0]:
        raise ValueError(
            f"accumulate: there is no microbatch for {name_ranks(idle)}. A step needs at least as many microbatches as "
            f"there are ranks, which is {sync.size}."
        )


def weight_of_the_step(of_each_shard: list[Any]) -> Fraction:
    """From what the ranks of one FSDP2 replica have each agreed with the other replicas: runs, and a weight."""
    if any(runs != of_each_shard[0][0] for runs, _ in of_each_shard):
        raise ValueError("accumulate: FSDP2 needs the same number of microbatches on all ranks of a replica.")
    return sum((Fraction(weight) for _, weight in of_each_shard), Fraction())

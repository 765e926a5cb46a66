"""Which equal parts of each global batch a rank takes."""

from __future__ import annotations

from typing import NamedTuple

from .._core import rank as _rank
from .._core.checks import whole_number
from .stages import BatchSizes


class Share(NamedTuple):
    """One of ``total`` equal parts of a global batch."""

    number: int
    total: int
    among: str = "ranks"  # what an error calls the parts


def share_of_rank(rank: int | None, world_size: int | None) -> Share:
    """The share of a data-parallel rank, which by default is the job's rank."""
    if (rank is None) != (world_size is None):
        raise ValueError(f"Give both rank and world_size, or neither; got rank={rank}, world_size={world_size}.")
    rank = _rank.rank() if rank is None else whole_number("rank", rank, 0)
    world_size = _rank.world_size() if world_size is None else whole_number("world_size", world_size, 1)
    if rank >= world_size:
        raise ValueError(f"rank={rank} must be below world_size={world_size}.")
    return Share(rank, world_size)


def microbatch_shares(of_rank: Share, count: int, part: int, parts: int) -> list[Share]:
    """A rank's contiguous run of microbatches. Each is what one of ``count`` ranks would get, or one part of that."""
    part, parts = whole_number("replica_rank", part, 0), whole_number("replica_size", parts, 1)
    if part >= parts:
        raise ValueError(f"replica_rank={part} must be below replica_size={parts}.")
    count, (rank, world_size, _) = whole_number("microbatches", count, 1), of_rank
    if count < world_size:
        raise ValueError(f"microbatches={count} is too few for {world_size} ranks. Each rank needs at least one.")
    among = "microbatches" if parts == 1 else "parts of microbatches"
    own = range(rank * count // world_size, (rank + 1) * count // world_size)
    return [Share(index * parts + part, count * parts, among) for index in own]


def check_batch_sizes(sizes: BatchSizes, count: int, among: str) -> None:
    """Refuse a global batch that does not divide into ``count`` parts."""
    for first_step, size in sizes.by_step.items():
        if size % count:
            stage = f" at step {first_step}" if first_step else ""
            raise ValueError(
                f"global_batch_size={size}{stage} does not divide among {count} {among}. "
                f"Use a multiple of {count}, such as {(size // count + 1) * count}."
            )

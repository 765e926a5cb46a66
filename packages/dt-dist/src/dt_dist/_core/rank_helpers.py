"""What follows from a process's rank alone. Nothing here needs a group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from . import rank as _rank


def local_rank() -> int:
    """This process's rank on its host. Where nothing says, all ranks are taken to share one host."""
    rank_info = _rank.current()
    return rank_info.rank if rank_info.local_rank is None else rank_info.local_rank


def is_main() -> bool:
    """Whether this is rank 0."""
    return _rank.rank() == 0


def is_local_main() -> bool:
    """Whether this is the first rank on its host."""
    return local_rank() == 0


def is_distributed() -> bool:
    """Whether there is more than one rank."""
    return _rank.world_size() > 1


def shard(sequence: Any, *, group: torch.distributed.ProcessGroup | None = None) -> Any:
    """This rank's contiguous slice, with no padding. Lengths differ by at most one. A dataset gives a ``Subset``.

    To evaluate on uneven shards, use ``unwrap(model)``. FSDP needs the same number of forward passes on all ranks.

    >>> shard(range(5))
    range(0, 5)
    """
    if group is None:
        rank, size = _rank.rank(), _rank.world_size()
    else:
        rank, size = group.rank(), group.size()
    length, longer_shards = divmod(len(sequence), size)  # the first ranks get one more
    start = rank * length + min(rank, longer_shards)
    stop = start + length + (1 if rank < longer_shards else 0)
    if not isinstance(sequence, Sequence | torch.Tensor | np.ndarray):
        return torch.utils.data.Subset(sequence, range(start, stop))
    return sequence[start:stop]

"""The data order as a ``batch_sampler`` for the user's own ``DataLoader``."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from torch.utils.data import Sampler

from .._core.checks import whole_number
from .order import DataOrder, PermutedIndices
from .shares import share_of_rank
from .stages import BatchSizes


class StepSampler(Sampler[list[int]]):
    """An endless ``batch_sampler`` that gives this rank's part of each step's global batch.

    The stream is one fresh permutation after another, cut into global batches, so nothing is dropped or padded.
    ``rank`` and ``world_size`` are the data-parallel ones; they default to the job's.

    >>> whole = StepSampler(10, 4, seed=0).indices(7)
    >>> StepSampler(10, 4, seed=0, rank=1, world_size=2).indices(7) == whole[2:]
    True
    """

    def __init__(
        self,
        length: int,
        global_batch_size: int | Mapping[int, int],
        *,
        seed: int,
        start_step: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        share = share_of_rank(rank, world_size)
        self._order = DataOrder(PermutedIndices(length, seed), BatchSizes(global_batch_size), seed, share)
        self._start_step = whole_number("start_step", start_step, 0)

    def indices(self, step: int) -> list[int]:
        """This rank's dataset indices at ``step``."""
        return self._order.indices(whole_number("step", step, 0))

    def __iter__(self) -> Iterator[list[int]]:
        return map(self.indices, itertools.count(self._start_step))

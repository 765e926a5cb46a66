"""A user's shards and the function that reads one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .._core.checks import whole_number
from .._loaders.plan import Plan, SequentialSource
from .loader import StreamLoader
from .shards import Shards


class Stream(SequentialSource):
    """Shards that ``step_loader`` reads in order. Its batches are the same at any world size and number of workers.

    Put the loader in a checkpoint's state. A resume then reads at most one shard again for each lane.

    Args:
        shards: A list of whatever ``read`` takes, such as paths or numbers, in the same order on all ranks.
        read: Takes a shard and yields its samples. It may shuffle and augment with the global generators, which are
            seeded from the seed, the epoch and the shard. It must carry nothing over from one shard to another.
        lanes: How many shards are read side by side, over all ranks. The batch size is a multiple of it, and it is a
            multiple of the number of microbatches, or else of ranks. It is fixed for the run.

    >>> from dt_rand import step_loader
    >>> stream = Stream([10, 20], lambda first: range(first, first + 5), lanes=2)
    >>> sorted(next(iter(step_loader(stream, 4, seed=0))).tolist())
    [10, 11, 20, 21]
    """

    def __init__(self, shards: Sequence[Any], read: Callable[[Any], Iterable[Any]], *, lanes: int) -> None:
        if isinstance(shards, str | bytes | Mapping) or not (
            hasattr(shards, "__len__") and hasattr(shards, "__getitem__")
        ):
            raise TypeError(
                f"Stream: shards must be a list with the same order in every process, got a {type(shards).__name__}. "
                "For files, pass sorted(folder.glob(pattern))."
            )
        if not callable(read):
            raise TypeError(f"Stream: read must be a function that takes a shard, got a {type(read).__name__}.")
        lanes = whole_number("lanes", lanes, 1)
        if len(shards) == 0:
            raise ValueError("Stream: there are no shards. Check their path and their pattern.")
        if len(shards) < lanes:
            raise ValueError(
                f"Stream: {len(shards)} shards are too few for lanes={lanes}. Pass lanes={len(shards)} or fewer, or "
                "split them: a shard can be a pair (file, i), for which read yields every n-th record from the i-th on."
            )
        self._shards = Shards(shards, read, lanes)

    def _loader(self, plan: Plan) -> StreamLoader:
        return StreamLoader(self._shards, plan)

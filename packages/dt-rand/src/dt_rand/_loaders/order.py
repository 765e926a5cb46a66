"""The order of the data, as a function of the seed and the step. It is a stored format: golden tests pin it.

All ranks read one endless stream of dataset indices: a permutation of the dataset, then another, and so on. A
*position* counts along that stream, and an *offset* counts within one epoch's permutation.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from .._core import rank as _rank
from .._core.checks import whole_number
from .._core.derive import Uint64Array, derive_words, mix64
from .stages import BatchSizes

_SORT_UP_TO = 1024  # a Feistel network on so few bits would favour some orders
_BLOCK_INDICES = 2048  # indices worked out at once: one by one they cost twenty times as much


class Stream(Protocol):
    """An endless sequence of dataset indices."""

    length: int  # of the dataset

    def indices(self, positions: list[int]) -> list[int]:
        """The indices at these positions, which must rise."""


class PermutedStream:
    """One permutation of ``range(length)`` after another."""

    def __init__(self, length: int, seed: int) -> None:
        self.length = whole_number("the dataset's length", length, 1)
        if self.length >= 2**63:
            raise ValueError(f"The dataset's length must be below 2**63, got {length}.")
        self._seed = whole_number("seed", seed)

    def indices(self, positions: list[int]) -> list[int]:
        """The indices at these positions, which must rise."""
        indices = []
        for epoch, in_epoch in itertools.groupby(positions, lambda position: position // self.length):
            indices += permuted(self._seed, self.length, epoch, [position % self.length for position in in_epoch])
        return indices


class _Block(NamedTuple):
    """This rank's indices for several steps in a row."""

    number: int
    indices_by_step: list[list[int]]


class DataOrder:
    """Which part of a stream one rank gets at each step."""

    def __init__(self, stream: Stream, sizes: BatchSizes, seed: int, rank: int | None, world_size: int | None) -> None:
        self._stream = stream
        self._sizes = sizes
        self.seed = whole_number("seed", seed)
        self.rank, world_size = _rank_and_size(rank, world_size)
        self.world_size = world_size
        _check_that_it_divides(sizes, world_size, "ranks")
        largest = max(sizes.by_step.values())
        steps_per_epoch = stream.length // largest  # no longer, so that a block touches two epochs at most
        self._steps_per_block = max(1, min(_BLOCK_INDICES // (largest // world_size), steps_per_epoch))
        self._latest_block: _Block | None = None

    def of_rank(self, rank: int, world_size: int) -> DataOrder:
        """Another rank's part of the same stream."""
        return DataOrder(self._stream, self._sizes, self.seed, rank, world_size)

    def positions(self, step: int) -> range:
        """This rank's part of the stream at ``step``."""
        whole = self._sizes.positions(step)
        share = len(whole) // self.world_size
        return whole[self.rank * share : (self.rank + 1) * share]

    def indices(self, step: int) -> list[int]:
        """The dataset indices at those positions."""
        number, step_in_block = divmod(step, self._steps_per_block)
        block = self._latest_block
        if block is None or block.number != number:
            block = self._latest_block = self._compute_block(number)
        return block.indices_by_step[step_in_block].copy()

    def _compute_block(self, number: int) -> _Block:
        steps = range(number * self._steps_per_block, (number + 1) * self._steps_per_block)
        positions_by_step = [self.positions(step) for step in steps]
        indices = iter(self._stream.indices(list(itertools.chain.from_iterable(positions_by_step))))
        return _Block(number, [list(itertools.islice(indices, len(positions))) for positions in positions_by_step])


def microbatch_orders(
    stream: Stream,
    sizes: BatchSizes,
    seed: int,
    rank: int | None,
    world_size: int | None,
    count: int,
    part: int,
    parts: int,
) -> list[DataOrder]:
    """A rank's contiguous run of microbatches. Each is what one of ``count`` ranks would get, or one part of that."""
    part, parts = whole_number("replica_rank", part, 0), whole_number("replica_size", parts, 1)
    if part >= parts:
        raise ValueError(f"replica_rank={part} must be below replica_size={parts}.")
    count, (rank, world_size) = whole_number("microbatches", count, 1), _rank_and_size(rank, world_size)
    if count < world_size:
        raise ValueError(f"microbatches={count} is too few for {world_size} ranks. Each rank needs at least one.")
    _check_that_it_divides(sizes, count * parts, "microbatches" if parts == 1 else "parts of microbatches")
    own = range(rank * count // world_size, (rank + 1) * count // world_size)
    return [DataOrder(stream, sizes, seed, index * parts + part, count * parts) for index in own]


def _rank_and_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if (rank is None) != (world_size is None):
        raise ValueError(f"Give both rank and world_size, or neither; got rank={rank}, world_size={world_size}.")
    rank = _rank.rank() if rank is None else whole_number("rank", rank, 0)
    world_size = _rank.world_size() if world_size is None else whole_number("world_size", world_size, 1)
    if rank >= world_size:
        raise ValueError(f"rank={rank} must be below world_size={world_size}.")
    return rank, world_size


def _check_that_it_divides(sizes: BatchSizes, count: int, among: str) -> None:
    for step, size in sizes.by_step.items():
        if size % count:
            stage = f" at step {step}" if len(sizes.by_step) > 1 else ""
            raise ValueError(
                f"global_batch_size={size}{stage} does not divide among {count} {among}. "
                f"Use a multiple of {count}, such as {(size // count + 1) * count}."
            )


def permuted(seed: int, length: int, epoch: int, offsets: list[int]) -> list[int]:
    """The indices at these offsets of an epoch's permutation, in time and memory that do not grow with ``length``.

    A small dataset is sorted by a keyed hash of each index. For a large one, a Feistel network permutes
    ``range(2**bits)``, the smallest such range that holds the dataset. Where that gives a number of ``length`` or more,
    the network is applied again until it does not ("cycle walking"). The walk ends, because a permutation's cycle
    returns to its start, which is below ``length``; and two offsets never meet, because each walk stops at the next
    valid number on its own cycle. Over half of the range is valid, so an offset takes under two passes on average.
    """
    keys = derive_words(seed, "order", length, epoch)
    if length <= _SORT_UP_TO:
        order = _sorted_by_hash(length, keys)
        return [order[offset] for offset in offsets]
    bits = (length - 1).bit_length()
    indices = np.array(offsets, np.uint64)
    walking = np.arange(len(offsets))
    while len(walking):
        indices[walking] = _feistel(indices[walking], bits, keys)
        walking = walking[indices[walking] >= np.uint64(length)]
    result: list[int] = indices.tolist()
    return result


@functools.lru_cache(maxsize=128)  # the next block of steps continues the epoch, in each source of a mixture
def _sorted_by_hash(length: int, keys: tuple[int, ...]) -> list[int]:
    return sorted(range(length), key=lambda index: mix64(mix64(index ^ keys[0]) ^ keys[1]))


def _feistel(numbers: Uint64Array, bits: int, keys: Sequence[int]) -> Uint64Array:
    """A keyed permutation of ``range(2**bits)``, with one round per key.

    A round XORs one half of the bits with a hash of the other half. Doing that again undoes it, so each round is a
    bijection whatever the hash is, and the halves need not be of one size.
    """
    low_bits = bits // 2
    low_mask = (1 << low_bits) - 1
    high_mask = (1 << (bits - low_bits)) - 1
    high, low = numbers >> low_bits, numbers & low_mask
    for key_for_high, key_for_low in zip(keys[::2], keys[1::2], strict=True):
        high ^= mix64(low ^ key_for_high) & high_mask
        low ^= mix64(high ^ key_for_low) & low_mask
    return (high << low_bits) | low

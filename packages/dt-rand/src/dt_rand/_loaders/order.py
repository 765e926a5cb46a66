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

from .._core.checks import whole_number
from .._core.derive import Uint64Array, derive_words, mix64
from .shares import Share, check_batch_sizes
from .stages import BatchSizes

_SORT_UP_TO = 1024  # a Feistel network on so few bits would favour some orders
_BLOCK_INDICES = 2048  # indices worked out at once: one by one they cost twenty times as much


class Indices(Protocol):
    """An endless sequence of dataset indices."""

    length: int  # of the dataset

    def indices(self, positions: list[int]) -> list[int]:
        """The indices at these positions, which must rise."""


class PermutedIndices:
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

    def __init__(self, stream: Indices, sizes: BatchSizes, seed: int, share: Share) -> None:
        self._stream = stream
        self._sizes = sizes
        self.seed = whole_number("seed", seed)
        self.rank, self.world_size = share.number, share.total
        check_batch_sizes(sizes, share.total, share.among)
        largest = max(sizes.by_step.values())
        steps_per_epoch = stream.length // largest  # no longer, so that a block touches two epochs at most
        self._steps_per_block = max(1, min(_BLOCK_INDICES // (largest // share.total), steps_per_epoch))
        self._latest_block: _Block | None = None

    def of_rank(self, rank: int, world_size: int) -> DataOrder:
        """Another rank's part of the same stream."""
        return DataOrder(self._stream, self._sizes, self.seed, Share(rank, world_size))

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

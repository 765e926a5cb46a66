"""Reads one lane, from its start or from a bookmark. Its order and seeds are a stored format: golden tests pin them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._core.derive import derive_words
from .._core.global_rng import reseed_cpu
from .._loaders.generators import Generators, reseed_each
from .._loaders.last_batch import Digest, LastBatch, are_alike
from .._loaders.order import permuted
from .shards import Shards

_MOST_EMPTY_SHARDS = 10_000  # in a row


class Bookmark(NamedTuple):
    """Where a lane is. It stays in a shard until it needs a sample from the next, so its last sample is there."""

    turn: int = 0  # how many shards the lane has finished
    offset: int = 0  # how many samples it has taken from the present one
    file_size: int | None = None


class Lane:
    """The samples of one lane.

    The RNGs are seeded before each sample. So nothing of them has to be kept while other lanes are read, and a sample
    is the same however many are taken at a time.

    Args:
        shards: The stream's.
        number: The lane's, among all ranks' lanes.
        seed: The loader's.
        generators: Those that ``read`` holds. With None, no RNG is seeded.
    """

    def __init__(self, shards: Shards, number: int, seed: int, generators: Generators | None) -> None:
        self._shards, self._number, self._seed, self._generators = shards, number, seed, generators
        self._turn = self._offset = self._epoch = self._index = 0
        self._file_size: int | None = None
        self._samples: Iterator[Any] = iter(())

    @property
    def bookmark(self) -> Bookmark:
        """Where the next sample is."""
        return Bookmark(self._turn, self._offset, self._file_size)

    def seek(self, bookmark: Bookmark, last_sample: Digest | None) -> None:
        """Read a shard again up to the bookmark. Given its last sample's digest, raise if the shard is another."""
        found = self._read_up_to(bookmark)
        if last_sample is None:
            return
        name = self._shards.name(self._index)
        if self._file_size != bookmark.file_size:
            raise _cannot_continue(f"{name} has changed: it had {bookmark.file_size} bytes, and has {self._file_size}")
        if found is not None and are_alike(last_sample, found):
            return
        if self._read_up_to(bookmark) != found:
            raise _cannot_continue(
                f"read does not repeat itself: two readings of {name} differ in sample {bookmark.offset - 1}. Have it "
                "draw from the global generators, and keep nothing from one shard to the next"
            )
        difference = f"ends before sample {bookmark.offset - 1}" if found is None else "gives other samples"
        raise _cannot_continue(
            f"{name} now {difference}. The shard or the code of read has changed, or read depends on the process, as "
            "hash() and the order of a set do"
        )

    def _read_up_to(self, bookmark: Bookmark) -> Digest | None:
        """Returns the digest of the sample before the bookmark, if the shard has one."""
        self._open(bookmark.turn)
        sample = None
        for sample in itertools.islice(self._samples, bookmark.offset):  # noqa: B007
            self._offset += 1
        return LastBatch(sample).digest() if 0 < self._offset == bookmark.offset else None

    def take(self, count: int) -> list[Any]:
        """The next samples, from as many shards as that needs."""
        samples: list[Any] = []
        empty: set[int] = set()
        while True:
            more = list(itertools.islice(self._samples, count - len(samples)))
            samples += more
            self._offset += len(more)
            if len(samples) == count:
                return samples
            if self._offset:
                empty.clear()
            else:
                empty.add(self._index)
            if len(empty) == min(len(self._shards.items), _MOST_EMPTY_SHARDS):
                raise ValueError(
                    f"Stream: read has yielded nothing for {len(empty)} shards in a row, the last of them "
                    f"{self._shards.name(self._index)}. Check its filters."
                )
            self._open(self._turn + 1)

    def _open(self, turn: int) -> None:
        count = len(self._shards.items)
        self._epoch, place = divmod(turn * self._shards.lanes + self._number, count)
        [self._index] = permuted(self._seed, count, self._epoch, [place])
        self._turn, self._offset, self._file_size = turn, 0, self._shards.file_size(self._index)
        self._samples = self._read()
        if self._generators is not None:
            first = list(itertools.islice(self._samples, 1))
            has_new_generator = self._generators.search_if_due()  # read has made it, so it has drawn unseeded
            self._samples = self._read() if has_new_generator else itertools.chain(first, self._samples)

    def _read(self) -> Iterator[Any]:
        return _seeded_samples(self._shards, self._index, self._epoch, self._seed, self._generators)


def _seeded_samples(shards: Shards, index: int, epoch: int, seed: int, generators: Generators | None) -> Iterator[Any]:
    words = derive_words(seed, "shard", epoch, index)

    def samples() -> Iterator[Any]:  # a read that is no generator runs under the first sample's seed too
        if isinstance(result := shards.read(shards.items[index]), str | bytes | Mapping):
            raise TypeError(f"it has returned a {type(result).__name__}, and must yield its samples")
        yield from result

    unread = samples()
    for offset in itertools.count():
        if generators is not None:
            reseed_cpu(words, offset)
            reseed_each(generators.held(), seed, "shard", epoch, index, offset)
        try:
            sample = next(unread)
        except StopIteration:
            return
        except Exception as error:
            raise RuntimeError(
                f"Stream: read has raised at sample {offset} of {shards.name(index)}: {type(error).__name__}: {error}"
            ) from error
        yield sample


def _cannot_continue(reason: str) -> ValueError:
    return ValueError(
        f"step_loader cannot continue its Stream: {reason}. To continue at the same offsets in the data as it now is, "
        "pass verify=False to step_loader."
    )

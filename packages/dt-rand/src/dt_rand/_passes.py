"""One seeded pass over a user's ``DataLoader``, from any position. It is a stored format: golden tests pin it.

A *position* counts the batches of an epoch. Both kinds of pass load through a ``DataLoader`` of their own, which has
the user's settings.
"""

from __future__ import annotations

import array
import collections
import dataclasses
import itertools
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from . import _parts
from ._batches import BatchDataset, BatchRequest, CpuLoader, MapDataset, cpu_as_default_device, fetch_samples, unchanged
from ._common import rank as _rank
from ._derive import derive_seed, derive_words
from ._streams import cpu_streams_kept, reseed_cpu

_BLOCK = 128  # batches that are taken from the sampler under one seed
_PROGRESS_SECONDS = 10


class Batch(NamedTuple):
    """A batch, and a checksum of its indices if they are ints."""

    content: object
    checksum: int


class ReplayError(Exception):
    """The epoch does not begin as it did."""


def _generators_of(dataset: object, collate: object) -> dict[str, _parts.Generator]:
    parts = _parts.find_parts(dataset, "dataset") | _parts.find_parts(collate, "collate_fn")
    return _parts.generators_among(parts | _parts.attributes_of_owner(collate, "collate_fn", leave_out=dataset))


def _worker_settings(loader: DataLoader[Any]) -> dict[str, Any]:
    names = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
    return {name: getattr(loader, name) for name in names}


@dataclasses.dataclass(frozen=True)
class _Request(BatchRequest):
    epoch: int
    position: int
    indices: Any  # one index, if the loader has no batches


@dataclasses.dataclass
class _BatchMaker:
    """Seeds, loads and collates, in a worker if there are any. So it does not matter which worker that is."""

    seed: int
    rank: int
    collate: Callable[[Any], object]
    is_batched: bool
    epoch: int | None = None  # that this process's dataset is set to
    generators: dict[str, _parts.Generator] | None = None  # looked for after a worker_init_fn has run

    def set_epoch(self, dataset: MapDataset, epoch: int) -> None:
        with cpu_streams_kept():
            reseed_cpu(derive_words(self.seed, "dataset", epoch), 0)
            for path, generator in _generators_of(dataset, self.collate).items():
                _parts.reseed_generator(generator, self.seed, path, epoch)
            _parts.set_epoch(dataset, epoch)
        self.epoch, self.generators = epoch, None

    def make(self, dataset: MapDataset, request: _Request) -> object:
        if request.epoch != self.epoch:  # in a persistent worker
            self.set_epoch(dataset, request.epoch)
        if self.generators is None:
            self.generators = _generators_of(dataset, self.collate)
        keys = (self.seed, "epoch batch", self.rank, request.epoch)
        with cpu_streams_kept():
            reseed_cpu(derive_words(*keys, request.position >> 32), request.position)
            for path, generator in self.generators.items():
                _parts.reseed_generator(generator, *keys, request.position, path)
            if self.is_batched:
                return self.collate(fetch_samples(dataset, request.indices))
            return self.collate(dataset[request.indices])


class _Requests:
    """The sampler of the inner loader, which outlives a pass if its workers do."""

    def __init__(self) -> None:
        self.current: Iterator[_Request] = iter(())

    def __iter__(self) -> Iterator[_Request]:
        return self.current


def _checksum(indices: Any) -> int:
    try:
        return zlib.crc32(array.array("q", [int(indices)] if isinstance(indices, int | np.integer) else indices))
    except (TypeError, OverflowError):  # keys of another kind
        return 0


def _own_copy(indices: object) -> object:
    """A sampler may fill one list or array again and again."""
    if isinstance(indices, torch.Tensor):
        return indices.clone()
    if isinstance(indices, list | np.ndarray):
        return indices.copy()
    return indices


class MapPasses:
    """Over a map-style dataset. The sampler is run again from the start, and the skipped batches are not loaded."""

    def __init__(self, loader: DataLoader[Any], seed: int, rank: int) -> None:
        self._seed = seed
        self._dataset: Any = loader.dataset
        is_batched = loader.batch_sampler is not None
        self._sampler: Any = loader.batch_sampler if is_batched else loader.sampler
        parts = _parts.find_parts(self._sampler, "sampler", leave_out=loader.dataset)
        self._generators = _parts.generators_among(parts)
        # A sampler that splits the data must shuffle alike on all ranks, or as its own generators' seeds say.
        # Any other must not, or all ranks would load the same.
        splits_data = _parts.splits_the_data(parts)
        self._sampler_key = "all ranks" if splits_data else rank
        self.generator_seeds = {
            path: _parts.fingerprint(generator) if splits_data else rank for path, generator in self._generators.items()
        }
        self._maker = _BatchMaker(seed, rank, loader.collate_fn, is_batched)
        self._requests = _Requests()
        self._loader = CpuLoader(
            BatchDataset(self._dataset, self._maker.make),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._requests,
            collate_fn=unchanged,
            generator=torch.Generator().manual_seed(derive_seed(seed, "workers", rank)),
            persistent_workers=loader.persistent_workers,
            **_worker_settings(loader),
        )

    def set_epoch(self, epoch: int) -> None:
        """Make the sampler and the dataset a function of the epoch."""
        self._maker.set_epoch(self._dataset, epoch)
        with cpu_streams_kept():
            reseed_cpu(derive_words(self._seed, "set_epoch", self._sampler_key, epoch), 0)
            for path, generator in self._generators.items():
                _parts.reseed_generator(generator, self._seed, path, self.generator_seeds[path], epoch)
            _parts.set_epoch(self._sampler, epoch, leave_out=self._dataset)

    def batches(self, epoch: int, start: int, checksum: int | None) -> Iterator[Batch]:
        """The epoch from ``start`` on. ``checksum`` is that of the batch before, or None if another rank counted."""
        all_indices = self._indices(epoch)
        if start > 0:
            last_skipped = next(itertools.islice(all_indices, start - 1, start), None)
            if checksum is not None and (last_skipped is None or _checksum(last_skipped) != checksum):
                raise ReplayError(f"the sampler now gives other indices for batch {start - 1}")
        checksums: collections.deque[int] = collections.deque()  # of the batches that are being loaded

        def requests() -> Iterator[_Request]:
            for position, indices in enumerate(all_indices, start):
                checksums.append(_checksum(indices))
                yield _Request(epoch, position, indices)

        self._requests.current = requests()
        for content in self._loader:
            yield Batch(content, checksums.popleft())

    def _indices(self, epoch: int) -> Iterator[Any]:
        """A sampler may draw at any time, and seeding is slow. So it is read in blocks."""
        words = derive_words(self._seed, "sampler", self._sampler_key, epoch)
        sampler = None
        for number in itertools.count():
            with cpu_streams_kept(), cpu_as_default_device():
                reseed_cpu(words, number)
                if sampler is None:
                    sampler = iter(self._sampler)
                block = [_own_copy(item) for item in itertools.islice(sampler, _BLOCK)]
            yield from block
            if len(block) < _BLOCK:
                return


class StreamPasses:
    """Over an iterable dataset, which is read again from the start of the epoch, so shuffle buffers fill as they did.

    Workers are started for each epoch, with seeds of that epoch. Persistent ones would carry on from the last.
    """

    def __init__(self, loader: DataLoader[Any], seed: int, rank: int) -> None:
        self._seed = seed
        self._rank = rank
        self._dataset = loader.dataset
        self._generators = _generators_of(loader.dataset, loader.collate_fn)
        self.generator_seeds = {path: _parts.fingerprint(generator) for path, generator in self._generators.items()}
        self._worker_seeds = torch.Generator()
        self._loader = CpuLoader(
            loader.dataset,
            batch_size=loader.batch_size,
            drop_last=loader.drop_last,
            collate_fn=loader.collate_fn,
            generator=self._worker_seeds,
            **_worker_settings(loader),
        )

    def set_epoch(self, epoch: int) -> None:
        """Make the dataset a function of the epoch."""
        self._worker_seeds.manual_seed(derive_seed(self._seed, "workers", self._rank, epoch))
        with cpu_streams_kept():
            reseed_cpu(derive_words(self._seed, "dataset", epoch), 0)
            for path, generator in self._generators.items():
                _parts.reseed_generator(generator, self._seed, path, self.generator_seeds[path], epoch)
            _parts.set_epoch(self._dataset, epoch)

    def batches(self, epoch: int, start: int, checksum: int | None) -> Iterator[Batch]:
        """As in ``MapPasses``."""
        batches = self._from_the_start(epoch)
        next_line = time.monotonic()
        for position in range(start):
            if time.monotonic() >= next_line and _rank.rank() == 0:
                next_line = time.monotonic() + _PROGRESS_SECONDS
                print(f"ResumableLoader: replaying epoch {epoch}, {position}/{start} batches", file=sys.stderr)
            if next(batches, None) is None and checksum is not None:
                raise ReplayError(f"the dataset now ends after {position} batches")
        yield from batches

    def _from_the_start(self, epoch: int) -> Iterator[Batch]:
        words = derive_words(self._seed, "epoch stream", self._rank, epoch)
        contents = None
        for position in itertools.count():
            with cpu_streams_kept():
                reseed_cpu(words, position)
                try:
                    if contents is None:
                        contents = iter(self._loader)
                    content = next(contents)
                except StopIteration:
                    return
            yield Batch(content, checksum=0)

"""Epochs that are a function of the seed and their number. They are a stored format: golden tests pin them.

Both kinds load through a ``DataLoader`` of their own, which has the user's settings.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader

from ..._core import rank as _rank
from ..._core.derive import derive_seed, derive_words
from ..._core.global_rng import reseed_cpu
from .. import parts as _parts
from ..batches import BatchDataset, BatchRequest, CpuLoader, MapDataset, cpu_as_default_device, fetch_samples, unchanged
from ..generators import Generators, States, fingerprint, reseed
from .base import Batch, Epoch, EpochSource, ReplayError, Start, index_checksum, own_copy, replay, worker_settings

_BLOCK = 128  # batches that are taken from the sampler under one seed
_ALL_RANKS = "all ranks"  # in the place of a rank, among the keys of a seed
_RANK_NAME = re.compile("(^|_)(rank|replicas|world_size|process_index|num_processes|shard_id|num_shards)($|_)")
_NEVER_SPLIT = (data.RandomSampler, data.SequentialSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def _cannot_tell(what: str) -> ValueError:
    return ValueError(
        f"ResumableLoader: the {what} uses random numbers, and dt cannot tell whether all ranks need the same seed. "
        "If it shuffles and then shards by rank, pass shared_shuffle=True. For a different seed on each rank, pass "
        "shared_shuffle=False. Or leave out seed=, to keep the DataLoader's own seeding."
    )


def _batch_generators(dataset: object, collate: object) -> Generators:
    return Generators({"dataset": dataset, "collate_fn": collate})


class _SeededSource(EpochSource):
    """Keeps the epoch's own states of the generators that a sampler or a stream holds."""

    def __init__(self, generators: Generators, seed: int, seed_for: Callable[[Any], int]) -> None:
        self._generators, self._seed = generators, seed
        self._seeds = {path: seed_for(generator) for path, generator in generators.held().items()}
        self._states: States = {}

    def _reseed_held(self, epoch: int) -> None:
        self._generators.search()
        for path, generator in self._generators.held().items():
            reseed(generator, self._seed, path, self._seeds.setdefault(path, 0), epoch)

    @contextlib.contextmanager
    def _own_states(self) -> Iterator[None]:
        with self._generators.forked():
            self._generators.write(self._states)
            try:
                yield
            finally:
                self._states = self._generators.read(only_held=True)

    def state(self, *, is_within_epoch: bool) -> dict[str, Any]:
        if not is_within_epoch:
            self._generators.search()
            self._seeds = dict.fromkeys(self._generators.held(), 0) | self._seeds
        return {"seeds": dict(self._seeds)}

    def load(self, state: Mapping[str, Any]) -> None:
        self._seeds |= state.get("seeds", {})  # so a generator that the user has not seeded does no harm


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
    generators: Generators | None = None  # looked for after a worker_init_fn has run

    def set_epoch(self, dataset: MapDataset, epoch: int) -> None:
        generators = _batch_generators(dataset, self.collate)
        with generators.forked():
            reseed_cpu(derive_words(self.seed, "dataset", epoch), 0)
            for path, generator in generators.held().items():
                reseed(generator, self.seed, path, epoch)
            _parts.set_epoch(dataset, epoch)
        self.epoch, self.generators = epoch, None

    def make(self, dataset: MapDataset, request: _Request) -> Batch:
        """Load and collate one batch, with the RNGs seeded from the seed, the rank, the epoch and the position."""
        if request.epoch != self.epoch:  # in a persistent worker
            self.set_epoch(dataset, request.epoch)
        generators = self.generators = self.generators or _batch_generators(dataset, self.collate)
        keys = (self.seed, "epoch batch", self.rank, request.epoch)

        def load() -> object:
            reseed_cpu(derive_words(*keys, request.position >> 32), request.position)
            for path, generator in generators.held().items():
                reseed(generator, *keys, request.position, path)
            return self.collate(
                fetch_samples(dataset, request.indices) if self.is_batched else dataset[request.indices]
            )

        return Batch(generators.load_seeded(load), index_checksum(request.indices))


class _Requests:
    """The sampler of the inner loader, which outlives an epoch if its workers do."""

    def __init__(self) -> None:
        self.current: Iterator[_Request] = iter(())

    def __iter__(self) -> Iterator[_Request]:
        return self.current


def _splits_the_data(sampler: object, dataset: object) -> tuple[bool, bool]:
    """Whether a sampler takes a share for its rank, and whether that is certain.

    It is for one that has an attribute such as ``rank``, and for torch's own. A name like that in a config that it
    holds, as ``lora_rank`` may be, says nothing for certain.
    """
    parts = [part.value for part in _parts.attribute_parts(sampler, leave_out=dataset).values()]
    with_a_rank = [part for part in parts if any(_RANK_NAME.search(str(key)) for key in _parts.contents_of(part))]
    if with_a_rank:
        return True, any(isinstance(part, Iterable) and not isinstance(part, Mapping) for part in with_a_rank)
    return False, type(sampler.sampler if type(sampler) is data.BatchSampler else sampler) in _NEVER_SPLIT


class SeededMapSource(_SeededSource):
    """Seeded epochs of a map-style dataset. A resume runs the sampler again, and loads no skipped batch."""

    def __init__(self, loader: DataLoader[Any], seed: int, rank: int, shared_shuffle: bool | None) -> None:
        self._dataset: Any = loader.dataset
        is_batched = loader.batch_sampler is not None
        self._sampler: Any = loader.batch_sampler if is_batched else loader.sampler
        # A sampler that splits the data must shuffle alike on all ranks, or as its own generators' seeds say.
        # Any other must not, or all ranks would load the same.
        is_known = shared_shuffle is not None
        if shared_shuffle is None:
            shared_shuffle, is_known = _splits_the_data(self._sampler, loader.dataset)
        self._may_draw = is_known or (_rank.world_size() == 1 and rank == 0)
        self._sampler_key = _ALL_RANKS if shared_shuffle else rank
        generators = Generators({"sampler": self._sampler}, leave_out=loader.dataset)
        super().__init__(generators, seed, fingerprint if shared_shuffle else lambda generator: rank)
        self._maker = _BatchMaker(seed, rank, loader.collate_fn, is_batched)
        self._requests = _Requests()
        self._loader = CpuLoader(
            BatchDataset(self._dataset, self._maker.make),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._requests,
            collate_fn=unchanged,
            generator=torch.Generator().manual_seed(derive_seed(seed, "workers", rank)),
            persistent_workers=loader.persistent_workers,
            **worker_settings(loader),
        )

    @contextlib.contextmanager
    def _refusing_unclear_draws(self) -> Iterator[None]:
        before = None if self._may_draw else self._generators.read()
        yield
        if before is not None and self._generators.read() != before:
            raise _cannot_tell("sampler")

    def set_epoch(self, epoch: int) -> None:
        """Make the sampler and the dataset a function of the epoch."""
        self._maker.set_epoch(self._dataset, epoch)
        with self._own_states():
            reseed_cpu(derive_words(self._seed, "set_epoch", self._sampler_key, epoch), 0)
            self._reseed_held(epoch)
            with self._refusing_unclear_draws():
                _parts.set_epoch(self._sampler, epoch, leave_out=self._dataset)

    def begin(self, start: Start) -> Epoch:
        self.set_epoch(start.epoch)
        first = start.position - 1 if start.wants_previous else start.position
        all_indices = enumerate(self._indices(start.epoch))
        self._requests.current = (_Request(start.epoch, *each) for each in itertools.islice(all_indices, first, None))
        batches = iter(self._loader)
        previous = next(batches, None) if start.wants_previous else None
        if start.wants_previous and previous is None:
            raise ReplayError("the sampler now ends earlier")
        return Epoch(batches.__next__, previous)

    def _indices(self, epoch: int) -> Iterator[Any]:
        """A sampler may draw at any time, and seeding is slow. So it is read in blocks."""
        words = derive_words(self._seed, "sampler", self._sampler_key, epoch)
        sampler = None
        for number in itertools.count():
            with self._own_states(), cpu_as_default_device():
                reseed_cpu(words, number)
                with self._refusing_unclear_draws():
                    sampler = iter(self._sampler) if sampler is None else sampler
                    block = [own_copy(item) for item in itertools.islice(sampler, _BLOCK)]
            yield from block
            if len(block) < _BLOCK:
                return


class _DrawGuard:
    """Stands in for the ``collate_fn`` and the ``worker_init_fn``, to see whether a stream draws between them."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._collate, self._init_worker = loader.collate_fn, loader.worker_init_fn
        self._states: States = {}

    def start(self) -> None:
        self._states = Generators({}).read()

    def init_worker(self, worker_id: int) -> None:
        if self._init_worker is not None:
            self._init_worker(worker_id)
        self.start()

    def collate(self, samples: Any) -> object:
        if Generators({}).read() != self._states:
            raise _cannot_tell("iterable dataset")
        try:
            return self._collate(samples)
        finally:
            self.start()


class SeededStreamSource(_SeededSource):
    """Seeded epochs of an iterable dataset. A resume reads it again, so shuffle buffers fill as they did.

    Workers are started for each epoch, with seeds of that epoch. Persistent ones would carry on from the last.
    """

    def __init__(self, loader: DataLoader[Any], seed: int, rank: int, shared_shuffle: bool | None) -> None:
        super().__init__(_batch_generators(loader.dataset, loader.collate_fn), seed, fingerprint)
        self._key = _ALL_RANKS if shared_shuffle else rank
        self._dataset = loader.dataset
        self._worker_seeds = torch.Generator()
        settings = {**worker_settings(loader), "collate_fn": loader.collate_fn}
        self._guard = None
        if shared_shuffle is None and (_rank.world_size() > 1 or rank > 0):
            self._guard = _DrawGuard(loader)
            settings |= {"collate_fn": self._guard.collate, "worker_init_fn": self._guard.init_worker}
        self._loader = CpuLoader(
            loader.dataset, loader.batch_size, drop_last=loader.drop_last, generator=self._worker_seeds, **settings
        )

    def prepare(self) -> None:
        """A generator that is made at its first use has to exist before it can be seeded."""
        if self._generators.missing(self._seeds):
            with self._generators.forked():
                self._open(epoch=0)()

    def set_epoch(self, epoch: int) -> None:
        """Make the dataset a function of the epoch."""
        self._worker_seeds.manual_seed(derive_seed(self._seed, "workers", self._key, epoch))
        with self._own_states():
            reseed_cpu(derive_words(self._seed, "dataset", epoch), 0)
            self._reseed_held(epoch)
            _parts.set_epoch(self._dataset, epoch)

    def begin(self, start: Start) -> Epoch:
        self.set_epoch(start.epoch)
        next_batch = self._open(start.epoch)
        return Epoch(next_batch, replay(next_batch, start))

    def _open(self, epoch: int) -> Callable[[], Batch]:
        words, positions = derive_words(self._seed, "epoch stream", self._key, epoch), itertools.count()
        contents = None

        def next_batch() -> Batch:
            nonlocal contents
            with self._own_states():
                reseed_cpu(words, next(positions))
                if self._guard is not None:
                    self._guard.start()
                contents = iter(self._loader) if contents is None else contents
                return Batch(next(contents))

        return next_batch

"""Reads a rank's lanes step by step, in this process or divided among a ``DataLoader``'s workers."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from .._loaders.batches import CpuLoader, unchanged
from .._loaders.generators import Generators
from .._loaders.last_batch import Digest, LastBatch
from .._loaders.stages import BatchSizes
from .lane import Bookmark, Lane
from .shards import Shards
from .torch_internals import as_main_process
from .transport import pack, unpack

_DISCARDED_AT_ONCE = 16


class Part(NamedTuple):
    """What one lane gives to one step."""

    samples: list[Any]
    bookmark: Bookmark  # after them


@dataclasses.dataclass(frozen=True)
class Position:
    """Where a rank's lanes are."""

    step: int  # of the next batch
    taken: int  # the samples that each lane has given. That is less than the step needs after a skip or a start_step.
    bookmarks: dict[int, Bookmark]  # by lane
    last_samples: dict[int, LastBatch | Digest]

    def digests(self) -> dict[int, Digest]:
        """Of each lane's last sample."""
        return {
            lane: last.digest() if isinstance(last, LastBatch) else last for lane, last in self.last_samples.items()
        }


@dataclasses.dataclass(eq=False)
class Reading(IterableDataset[object]):
    """Yields the parts of each step from a position on."""

    shards: Shards
    sizes: BatchSizes
    seed: int
    is_seeded: bool
    start: Position  # with digests for the samples that are to be verified

    def steps(self, options: dict[str, Any]) -> Iterator[list[Part]]:
        """For each step, all lanes' parts. The workers end when the result is dropped."""
        lanes = list(self.start.bookmarks)
        workers = min(options.get("num_workers", 0), len(lanes))
        # Without a generator of its own, iter(loader) draws the workers' base seed from the global one.
        options = options | {"num_workers": workers, "pin_memory": False, "generator": torch.Generator()}
        loader = CpuLoader(self, batch_size=None, collate_fn=unchanged, **options)  # it checks the options
        if not workers:
            return self._read(lanes)
        messages = iter(loader)  # from the workers in turn
        return ([part for _ in range(workers) for part in unpack(next(messages))] for _ in itertools.count())

    def __iter__(self) -> Iterator[object]:
        worker: Any = get_worker_info()
        lanes = list(self.start.bookmarks)
        first, last = (number * len(lanes) // worker.num_workers for number in (worker.id, worker.id + 1))
        return map(pack, self._read(lanes[first:last]))

    def _read(self, numbers: list[int]) -> Iterator[list[Part]]:
        generators = Generators({"read": self.shards.read}) if self.is_seeded else None
        rngs_kept = generators.forked if generators else contextlib.nullcontext
        lanes = [Lane(self.shards, number, self.seed, generators) for number in numbers]
        digests, taken = self.start.digests(), self.start.taken
        with as_main_process(), rngs_kept():
            for number, lane in zip(numbers, lanes, strict=True):
                lane.seek(self.start.bookmarks[number], digests.get(number))
        for step in itertools.count(self.start.step):
            positions = self.sizes.positions(step)
            first, last = positions.start // self.shards.lanes, positions.stop // self.shards.lanes
            with as_main_process(), rngs_kept():
                for lane in lanes:
                    for count in range(first - taken, 0, -_DISCARDED_AT_ONCE):
                        lane.take(min(count, _DISCARDED_AT_ONCE))
                parts = [Part(lane.take(last - first), lane.bookmark) for lane in lanes]
            taken = last
            yield parts

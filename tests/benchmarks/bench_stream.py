"""A Stream of text files that are shuffled, tokenised and packed: its resume, its throughput and its memory."""

import collections
import itertools
import logging
import random
import re
import sysconfig
import time
import tracemalloc
import zlib
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import dt_rand

from .measure import MIB, interleave
from .report import Row, compare

LANES, BATCH = 8, 32
WORDS = re.compile(r"\w+|[^\w\s]")
FILES = sorted(path for path in Path(sysconfig.get_path("stdlib")).glob("*.py") if path.stat().st_size > 30_000)


def read_text(file, context=1024):
    paragraphs = file.read_text().split("\n\n")
    random.shuffle(paragraphs)
    tokens = []
    for paragraph in paragraphs:
        tokens += [zlib.crc32(word.encode()) % 50_000 for word in WORDS.findall(paragraph)]
        while len(tokens) >= context:
            yield torch.tensor(tokens[:context])
            del tokens[:context]


def read_numbers(shard):
    """Costs next to nothing, so that a run can get to step 100,000."""
    records = list(range(3000))
    random.shuffle(records)
    return (zlib.crc32(bytes(200), record) for record in records)


class Bare(IterableDataset):
    def __init__(self, shards, read):
        self.shards, self.read = shards, read

    def __iter__(self):
        worker = get_worker_info()
        for shard in itertools.cycle(self.shards[worker.id :: worker.num_workers] if worker else self.shards):
            yield from self.read(shard)


def _loader(shards, read, size=BATCH, **options):
    return dt_rand.step_loader(dt_rand.Stream(shards, read, lanes=LANES), size, seed=0, **options)


def _consume(batches, count):
    collections.deque(itertools.islice(batches, count), maxlen=0)


def _throughput(name, shards, read, steps, workers, within):
    def timed(make):
        def case():
            _consume(batches := iter(make()), 3)
            began = time.perf_counter()
            _consume(batches, steps)
            return (time.perf_counter() - began) / steps

        return case

    cases = {
        "ours": timed(lambda: _loader(shards, read, num_workers=workers)),
        "a bare `DataLoader`": timed(lambda: DataLoader(Bare(shards, read), BATCH, num_workers=workers)),
    }
    within = {"a bare `DataLoader`": within} if within else {}
    return compare(f"{name}, {workers} workers", interleave(cases, 7), hand=["a bare `DataLoader`"], within=within)


def _state_at(loader, step):
    _consume(loader, step)
    return loader.state_dict()


def _resume_rows():
    from accelerate import skip_first_batches
    from torchdata.stateful_dataloader import StatefulDataLoader

    logging.disable(logging.WARNING)  # StatefulDataLoader says that it replays

    def first_batch(make, state):
        def case():
            (loader := make()).load_state_dict(state)
            return next(iter(loader))

        return case

    def stateful():
        return StatefulDataLoader(Bare(range(64), read_numbers), LANES * 3)

    def ours():
        return _loader(range(64), read_numbers, LANES * 3)

    # The lanes are 300 samples into their shards at both steps.
    early, late = _state_at(ours(), 100), _state_at(ours(), 100_100)
    whole_shards = _loader(range(64), read_numbers, LANES * 3000)
    cases = {
        "ours": first_batch(ours, late),
        "at step 100": first_batch(ours, early),
        "a shard for each lane": lambda: next(iter(whole_shards)),
        "`StatefulDataLoader`": first_batch(stateful, _state_at(stateful(), 100_100)),
        "Accelerate": lambda: next(
            iter(skip_first_batches(DataLoader(Bare(range(64), read_numbers), LANES * 3), 100_100))
        ),
    }
    times = interleave(cases, 3)
    limits = {"at step 100": 1.2, "a shard for each lane": 1}
    yield compare(
        "The first batch after a resume at step 100,100",
        times,
        peers=["`StatefulDataLoader`"],
        limit=limits,
        within=limits,
    )
    yield compare("The same, beside `skip_first_batches`", times, peers=["Accelerate"])


def _peak(shards, steps):
    loader = _loader(range(shards), lambda shard: range(40))
    tracemalloc.start()
    _state_at(loader, steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / MIB


def rows():
    yield from _resume_rows()
    for workers in (0, 2):
        yield _throughput("A batch of 32 x 1,024 tokens", FILES, read_text, 50, workers, 1.1)
    yield _throughput("A batch of 32 numbers, which shows dt's own cost", range(64), read_numbers, 500, 0, None)
    _peak(10_000, 10)
    base = _peak(10_000, 50)
    for name, peak in (("shards", _peak(100_000, 50)), ("steps", _peak(10_000, 500))):
        yield Row(
            f"Peak memory with ten times the {name}",
            f"{peak:.2f} MiB",
            limit=f"{base:.2f} MiB",
            target="within 1.2x",
            met=peak < 1.2 * base,
        )

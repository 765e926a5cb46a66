"""Random loaders and loops: the bare one, the wrapped one, and one that is resumed at any stop all see the same."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from dt_rand import GlobalRNG, ResumableLoader

pytestmark = pytest.mark.cpu_only

LENGTH, EPOCHS = 10, 3


def global_draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


class Draws:
    """What a dataset draws from."""

    def __init__(self, kind):
        self.kind, self.lazy = kind, None
        own = random.Random(1)
        self.draw_own = lambda: own.random()

    def __reduce__(self):  # for spawned workers; nothing has drawn from it in their parent
        return Draws, (self.kind,)

    def __call__(self):
        if self.kind == "made at its first use":
            self.lazy = self.lazy or np.random.default_rng(2)
            return self.lazy.random()
        return {"global": global_draws, "own": self.draw_own, "none": int}[self.kind]()


class Rows(data.Dataset):
    def __init__(self, draws, bad):
        self.draws, self.bad, self.epoch = draws, bad, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        row = [int(index), self.epoch, self.draws()]
        if index == self.bad:
            raise OSError("truncated")
        return row


class Shards(data.IterableDataset):
    """It shuffles its list in place, and counts its own epochs."""

    def __init__(self, draws):
        self.draws, self.files, self.epochs = draws, list(range(LENGTH)), 0

    def __iter__(self):
        worker = data.get_worker_info()
        random.Random(self.epochs).shuffle(self.files)
        for file in self.files if worker is None else self.files[worker.id :: worker.num_workers]:
            yield [file, self.draws()]
        self.epochs += 1


class DrawsAsItGoes:
    def __iter__(self):
        return (random.randrange(LENGTH) for _ in range(LENGTH))


class EagerBatches:
    """It draws as soon as `iter` is called, which a DataLoader with workers does twice."""

    def __iter__(self):
        return iter(np.random.permutation(LENGTH).reshape(-1, 2).tolist())


class ShufflesInSetEpoch:
    def __init__(self):
        self.rng, self.order = np.random.RandomState(3), np.arange(LENGTH)

    def set_epoch(self, epoch):
        self.rng.shuffle(self.order)

    def __iter__(self):
        return iter(self.order.tolist())


class Prefetcher:
    """It reads one batch ahead."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        held = []
        for batch in self.loader:
            yield from held
            held = [batch]
        yield from held


def collate(samples):
    return samples


class Case:
    def __init__(self, seed, spawns):
        pick = random.Random(seed).choice
        self.seed = seed
        self.style = pick(["for", "zip", "islice", "next", "endless", "skip"])
        self.order = pick(
            ["shuffle", "generator", "distributed", "weighted", "lazy", "eager", "set_epoch"] + ["stream"] * 3
        )
        self.draws = pick(["global", "own", "made at its first use", "none"])
        self.workers = pick([1, 2] if spawns else [0, 0, 0, 1, 2, 3])
        self.context = "spawn" if spawns else None
        self.is_persistent = self.workers > 0 and (spawns or pick([False, True]))
        self.is_prefetched = self.style != "skip" and not spawns and pick([False, False, False, True])

    def loader(self, generator):
        draws = Draws(self.draws)
        dataset = Shards(draws) if self.order == "stream" else Rows(draws, 4 if self.style == "skip" else None)
        options = {
            "shuffle": {"shuffle": True},
            "generator": {"shuffle": True, "generator": generator},
            "distributed": {"sampler": data.DistributedSampler(range(LENGTH))},
            "weighted": {"sampler": data.WeightedRandomSampler(range(LENGTH), LENGTH)},
            "lazy": {"sampler": DrawsAsItGoes()},
            "eager": {"batch_sampler": EagerBatches(), "batch_size": 1},
            "set_epoch": {"sampler": ShufflesInSetEpoch()},
            "stream": {},
        }[self.order]
        options = {"batch_size": 2, "num_workers": self.workers, "persistent_workers": self.is_persistent, **options}
        loader = data.DataLoader(dataset, collate_fn=collate, multiprocessing_context=self.context, **options)
        return Prefetcher(loader) if self.is_prefetched else loader


class Bare:
    """The loader alone, in a loop that calls `set_epoch` itself."""

    position = 0

    def __init__(self, loader):
        self.loader, self.epoch = loader, 0

    def __iter__(self):
        inner = getattr(self.loader, "loader", self.loader)
        for part in (inner.dataset, inner.sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        self.epoch += 1
        return iter(self.loader)


def events(style, loader, other, done):
    """What the loop sees. A run may be saved after each."""
    if style == "endless":
        yield from itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 12 - done)
        return
    if style == "next":
        batches = iter(loader)
        yield from ["started"][done:]
        for _ in range(max(done, 1), 12):
            if (batch := next(batches, None)) is None:
                batch = next(batches := iter(loader))
            yield batch
        return
    for _ in range(loader.epoch, EPOCHS):
        if style == "skip":
            batches = iter(loader)
            while True:
                try:
                    yield next(batches)
                except StopIteration:
                    break
                except OSError:
                    yield "skipped"
        elif style == "zip":
            yield from zip(loader, other, strict=False)
        else:
            yield from itertools.islice(loader, 2 - loader.position) if style == "islice" else loader
        yield "validate"


def run(case, wrap, saved=None, done=0):
    """Each event with what the loop has drawn after it, and the state then."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(case.seed + dist.get_rank())
    generator = torch.Generator().manual_seed(4)
    state = {"loader": wrap(case.loader(generator)), "rng": GlobalRNG()}
    state["other"] = wrap(data.DataLoader(range(4), shuffle=True, collate_fn=collate))
    for name, value in state.items() if saved else ():
        value.load_state_dict(json.loads(saved)[name])
    for event in events(case.style, state["loader"], state["other"], done):
        drawn = [*global_draws(), torch.rand((), generator=generator).item() if case.order == "generator" else 0]
        states = {name: value.state_dict() for name, value in state.items() if hasattr(value, "state_dict")}
        yield (event, drawn), json.dumps(states)


def _compare(case, stride):
    bare = [seen for seen, _ in run(case, Bare)]
    wrapped, states = zip(*run(case, ResumableLoader), strict=True)
    assert list(wrapped) == bare
    for stop in range(case.seed % stride, len(bare), stride):
        resumed = list(itertools.islice(run(case, ResumableLoader, states[stop], stop + 1), 7))
        assert [seen for seen, _ in resumed] == bare[stop + 1 : stop + 8], stop
        if resumed:  # so a second stop is like the first
            assert json.loads(resumed[0][1]) == json.loads(states[stop + 1]), stop


def _compare_many(rank, seeds, spawns):
    for seed in seeds:
        case = Case(seed, spawns)
        try:
            if case.is_persistent and (case.order == "stream" or case.is_prefetched):
                with pytest.raises(ValueError, match="Pass persistent_workers=False"):
                    ResumableLoader(case.loader(None))
                case.is_persistent = False
            _compare(case, stride=99 if spawns else 1)
        except Exception as error:
            raise AssertionError(vars(case)) from error


LONG = [pytest.mark.optin("chaos"), pytest.mark.timeout(1500)]


@pytest.mark.parametrize(
    ("size", "seeds", "spawns"),
    [
        (1, range(12), False),
        pytest.param(1, range(12, 24), False, marks=LONG),
        (3, range(24, 27), False),
        (1, [103], True),
        pytest.param(1, range(200, 250), False, marks=LONG),
        pytest.param(1, range(250, 300), False, marks=LONG),
        pytest.param(3, range(400, 420), False, marks=LONG),
        pytest.param(1, range(597, 600), True, marks=LONG),
    ],
    ids=str,
)
def test_bare_equals_wrapped_equals_resumed(ranks, size, seeds, spawns):
    # A worker's exception leaves torch's iterator in a reference cycle, and freeing that can wait 5 s for each worker.
    deadline = 90 + len(seeds) * (150 if spawns else 15 * size)
    ranks.over_gloo().run(size, _compare_many, seeds, spawns, deadline=deadline)

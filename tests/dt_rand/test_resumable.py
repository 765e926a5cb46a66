import collections
import functools
import itertools
import json
import random
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)

import dt_rand
from dt_rand import ResumableLoader

EPOCHS = 3
pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork"),
]


def draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


class Augmented(torch.utils.data.Dataset):
    def __init__(self, length=11):
        self.length, self.epoch, self.loaded = length, None, []
        self.transforms = [{"rng": np.random.default_rng()}]

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return [int(index), self.epoch, *draws(), self.transforms[0]["rng"].random()]


def collate(samples):
    return [samples, draws()]


class OwnGenerator(torch.utils.data.Sampler):
    """Carries its generator from epoch to epoch, and splits by rank after shuffling."""

    def __init__(self, rank, size):
        self.rng, self.rank, self.size = np.random.default_rng(5), rank, size

    def __iter__(self):
        return iter(self.rng.permutation(9)[self.rank :: self.size])


class TokenBudget:
    """Draws as it goes, fills one list again and again, and has more batches in each epoch."""

    def set_epoch(self, epoch):
        self.batches = 2 + epoch

    def __len__(self):
        return self.batches

    def __iter__(self):
        batch = []
        for _ in range(self.batches):
            batch[:] = random.sample(range(11), random.randint(1, 4))
            yield batch


class Stream(IterableDataset):
    """A shuffle buffer that draws from a generator of its own and from the global RNGs."""

    def __init__(self):
        self.rng = random.Random(1)

    def __iter__(self):
        worker = get_worker_info()
        buffer = []
        for item in range(11) if worker is None else range(worker.id, 11, worker.num_workers):
            buffer.append(item)
            if len(buffer) == 3:
                yield [buffer.pop(self.rng.randrange(3)), *draws()]
        yield from ([item] for item in buffer)


ORDERS = {
    "shuffle": lambda *_: {"batch_size": 3, "shuffle": True},
    "drop_last": lambda *_: {"batch_size": 3, "shuffle": True, "drop_last": True},
    "torch generator": lambda *_: {"batch_size": 3, "shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "distributed": lambda rank, size: {"batch_size": 3, "sampler": DistributedSampler(range(11), size, rank)},
    "in a batch sampler": lambda rank, size: {
        "batch_sampler": BatchSampler(DistributedSampler(range(11), size, rank), 3, False)
    },
    "weighted": lambda *_: {"batch_size": 3, "sampler": WeightedRandomSampler(range(11), 8)},
    "own generator": lambda rank, size: {"batch_size": 2, "sampler": OwnGenerator(rank, size)},
    "token budget": lambda *_: {"batch_sampler": TokenBudget()},
    "no batches": lambda *_: {"batch_size": None, "sampler": torch.utils.data.SubsetRandomSampler([1, 5, 7])},
    "stream": lambda *_: {"batch_size": 3},
}


def make(order, rank=0, size=1, **options):
    ours = {"seed": 7, "shared_shuffle": False if order in ("token budget", "stream") else None}
    dataset = Stream() if order == "stream" else Augmented()
    return ResumableLoader(DataLoader(dataset, collate_fn=collate, **ORDERS[order](rank, size), **options), **ours)


def events(loader, limit=None, accumulate=1):
    """What an epoch loop does, each with the state that a save after it would store."""
    for epoch in range(loader.epoch, EPOCHS):
        pending = []
        for position, batch in enumerate(loader, loader.position):
            if position == limit:
                break
            pending.append(batch)
            if (position + 1) % accumulate == 0:
                yield (epoch, position, pending), loader.state_dict()
                pending = []
        yield (epoch, "validate", pending), loader.state_dict()


def check_every_stop(make_loader, make_resumed=None, stride=1, **loop):
    unbroken, states = zip(*events(make_loader(), **loop), strict=True)
    for stop in range(0, len(unbroken), stride):
        done, state = list(unbroken[: stop + 1]), states[stop]
        for count in (1 + stop % 2, None):  # stopped once more, and then run to the end
            if dist.is_initialized():  # a checkpoint's shared state is rank 0's
                dist.broadcast_object_list(shared := [state])
                [state] = shared
            loader = (make_resumed or make_loader)()
            loader.load_state_dict(json.loads(json.dumps(state)))
            for event, state in itertools.islice(events(loader, **loop), count):  # noqa: B007
                done.append(event)
        assert done == list(unbroken), stop
    return unbroken


@pytest.mark.parametrize("loop", [{}, {"limit": 2}, {"accumulate": 2}], ids=["plain", "break", "accumulation"])
@pytest.mark.parametrize("order", ORDERS)
def test_stopped_anywhere_and_resumed_twice(order, loop):
    unbroken = check_every_stop(lambda: make(order), **loop)
    assert [event[0] for event in unbroken if event[1] == "validate"] == [0, 1, 2]
    firsts = {epoch: str(batches) for epoch, _, batches in reversed(unbroken)}
    assert len(set(firsts.values())) == EPOCHS


def _with_workers(rank, order, options):
    with_workers = check_every_stop(lambda: make(order, num_workers=2, **options))
    if order != "stream":
        assert check_every_stop(lambda: make(order), lambda: make(order, num_workers=2, **options), 5) == with_workers


@pytest.mark.parametrize("persistent", [False, True], ids=["fresh", "persistent"])
@pytest.mark.parametrize("order", ["shuffle", "token budget", "stream"])
def test_with_workers(ranks, order, persistent):
    ranks.run(1, _with_workers, order, {"persistent_workers": persistent})


def _spawned(rank, order):
    options = {"num_workers": 2, "persistent_workers": True}
    unbroken, states = zip(*events(make(order, **options)), strict=True)
    loader = make(order, multiprocessing_context="spawn", **options)
    stop = -3 if order == "stream" else -7  # a stream's workers start again in each epoch, which is slow
    loader.load_state_dict(states[stop])
    assert [event for event, _ in events(loader)] == list(unbroken[stop + 1 :])


@pytest.mark.parametrize("order", ["shuffle", "stream"])
def test_with_spawned_workers(ranks, order):
    ranks.run(1, _spawned, order)


def _on_ranks(rank):
    first_epochs = {}
    for order in ORDERS:
        unbroken = check_every_stop(lambda: make(order, rank, 3))  # noqa: B023
        first_epochs[order] = [
            sample for epoch, _, batches in unbroken for batch in batches for sample in batch[0] if epoch == 0
        ]
    check_every_stop(lambda: make("distributed", rank, 3, num_workers=2), stride=2)
    return first_epochs


def test_three_ranks_split_or_differ(ranks):
    results = ranks.run(3, _on_ranks)
    assert sorted(sample[0] for result in results for sample in result["own generator"]) == list(range(9))
    assert {sample[0] for result in results for sample in result["distributed"]} == set(range(11))
    for order in ("shuffle", "weighted", "torch generator", "token budget"):
        assert len({tuple(sample[0] for sample in result[order]) for result in results}) == 3
    assert len({result["distributed"][0][2] for result in results}) == 3


@pytest.mark.parametrize("order", ORDERS)
def test_the_global_streams_are_left_alone(order):
    dt_rand.seed_everything(0)
    expected = draws()
    dt_rand.seed_everything(0)
    list(events(make(order)))
    assert draws() == expected


def state_after(loader, count):
    batches = iter(loader)
    collections.deque(itertools.islice(batches, count), 0)
    return loader.state_dict()


def plain(length=11, batch_size=3, seed=7, **options):
    return ResumableLoader(DataLoader(Augmented(length), batch_size, shuffle=True), seed=seed, **options)


def test_skipped_samples_are_not_loaded():
    state = state_after(plain(1000), 300)
    loader = plain(1000)
    loader.load_state_dict(state)
    assert (len(loader), len(list(loader)), len(loader.dataset.loaded)) == (
        334,
        34,
        103,
    )  # the last batch before the save is made again


def test_the_length_is_that_of_the_epoch():
    loader = make("token budget")
    assert [(len(loader), len(list(loader))) for _ in range(2)] == [(2, 2), (3, 3)]


def test_a_wrapped_dataset_learns_the_epoch():
    loader = ResumableLoader(DataLoader(Subset(Augmented(), [0]) + Augmented(1), 2), seed=0)
    assert [batch[1].tolist() for _ in range(2) for batch in loader] == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"length": 12}, r"len\(dataset\) was 11 and is now 12"),
        ({"batch_size": 2}, "batch_size was 3"),
        ({"seed": 8}, "seed was 7"),
        ({}, "world_size was 1 and is now 2"),
    ],
)
def test_a_change_within_an_epoch_is_refused_and_the_advice_works(change, message, monkeypatch, capsys):
    first = plain()
    list(first)
    between, within = first.state_dict(), state_after(first, 2)
    if not change:
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=f"{message}.* pass skip_rest_of_epoch=1 "):
        (changed := plain(**change)).load_state_dict(within)
        next(iter(changed))
    plain(**change).load_state_dict(between)
    loader = plain(**change, skip_rest_of_epoch=1)
    loader.load_state_dict(within)
    assert "skipping epoch 1 after batch 2" in capsys.readouterr().err
    assert (loader.epoch, list(loader), loader.epoch) == (1, [], 2)
    again = plain(**change, skip_rest_of_epoch=1)
    again.load_state_dict(state_after(loader, 1))
    assert len(list(again)) == len(again) - 1


def test_a_stream_refuses_other_workers():
    state = state_after(make("stream"), 1)
    with pytest.raises(ValueError, match="num_workers was 0 and is now 2"):
        make("stream", num_workers=2).load_state_dict(state)


@pytest.mark.parametrize("index", [int, np.int64])
@pytest.mark.parametrize("batch_size", [2, None])
def test_a_sampler_with_a_memory_is_found_out(batch_size, index):
    class Cursor:
        start = 0

        def __iter__(self):
            self.start += 4
            return map(index, range(self.start, self.start + 4))

    first, second = (ResumableLoader(DataLoader(range(99), batch_size, sampler=Cursor()), seed=0) for _ in range(2))
    list(first)
    second.load_state_dict(state_after(first, 1))
    with pytest.raises(ValueError, match="the sampler now gives other indices for batch 0"):
        list(second)


def add_noise(samples, rng):
    return [samples, rng.random()]


class Collator:
    def __init__(self):
        self.rng = random.Random(1)

    def collate(self, samples):
        return add_noise(samples, self.rng)


@pytest.mark.parametrize(
    "make_collate",
    [lambda: functools.partial(add_noise, rng=random.Random(1)), lambda: Collator().collate],
    ids=["partial", "bound method"],
)
def test_a_generator_that_the_collate_function_holds(make_collate):
    check_every_stop(lambda: ResumableLoader(DataLoader(range(6), 2, collate_fn=make_collate()), seed=0))


@pytest.mark.parametrize("batch", [np.zeros(2, int), torch.zeros(2, dtype=torch.int64)], ids=["array", "tensor"])
def test_a_sampler_that_fills_one_array_again_and_again(batch):
    class Refilling:
        def __iter__(self):
            for number in range(3):
                batch[:] = number
                yield batch

    loader = ResumableLoader(DataLoader(range(3), batch_sampler=Refilling()), seed=0)
    assert [found.tolist() for found in loader] == [[0, 0], [1, 1], [2, 2]]


class SplitsAfterShuffling(IterableDataset):
    def __init__(self, gpu):
        self.gpu, self.config = gpu, types.SimpleNamespace()

    def __iter__(self):
        return iter(torch.randperm(30)[self.gpu :: 2].tolist())


def _shares(rank):
    def share(kind, **options):
        torch.manual_seed(0)
        source = SplitsAfterShuffling(rank)
        if kind == "config":
            source.config.lora_rank = 8
        workers = {"stream": 0, "stream in a worker": 1}.get(kind)
        loader = DataLoader(range(30), sampler=source) if workers is None else DataLoader(source, num_workers=workers)
        return [int(index) for index in ResumableLoader(loader, **options)]

    found = []
    for kind in ("sampler", "config", "stream", "stream in a worker"):
        with pytest.raises(ValueError, match="cannot tell whether all ranks need the same seed.*shared_shuffle=True"):
            share(kind, seed=0)
        found += [share(kind), share(kind, seed=0, shared_shuffle=True)]
    return found


def test_ranks_shares_never_overlap(ranks):
    for first, second in zip(*ranks.run(2, _shares), strict=True):
        assert sorted(first + second) == list(range(30))


def test_looking_at_a_batch_warns_and_a_save_after_a_break_says_so(capsys):
    loader = plain()
    next(iter(loader))
    plain().load_state_dict(loader.state_dict())
    assert "To continue within an epoch, save before leaving the loop" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="an iteration that took one batch has counted as epoch 0"):
        list(loader)


def test_misuse():
    loader = plain()
    with pytest.raises(RuntimeError, match="was called again, or a state was loaded"):
        for position, _ in enumerate(loader):
            if position == 1:
                list(loader)
    with pytest.raises(TypeError, match="needs a DataLoader.* got a Augmented"):
        ResumableLoader(Augmented(), seed=0)
    with pytest.raises(ValueError, match="skip_rest_of_epoch"):
        plain(skip_rest_of_epoch=-1)
    with pytest.raises(ValueError, match="format version 4"):
        loader.load_state_dict({"version": 4})


def noisy(row):
    return {"noise": draws()}


def _hugging_face(rank, folder, workers):
    import datasets
    from datasets.distributed import split_dataset_by_node

    def make_loader():
        files = sorted(map(str, folder.glob("*.jsonl")))
        stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True, cache_dir=folder)
        stream = split_dataset_by_node(stream, rank, 2).shuffle(seed=3, buffer_size=5).map(noisy)
        return ResumableLoader(
            DataLoader(stream, 4, collate_fn=list, num_workers=workers), seed=7, shared_shuffle=False
        )

    unbroken = check_every_stop(make_loader, stride=3)
    return [
        [row["id"] for e, _, batches in unbroken for batch in batches for row in batch if e == epoch]
        for epoch in (0, 1)
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hugging_face_stream_with_a_shuffle_buffer(ranks, tmp_path, workers):
    for shard in range(4):
        (tmp_path / f"{shard}.jsonl").write_text("".join(f'{{"id": {6 * shard + row}}}\n' for row in range(6)))
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HOME": str(tmp_path),
    }
    first, second = ranks.run(2, _hugging_face, tmp_path, workers, env=lambda _: offline)
    assert first[0] != first[1]
    for epoch in (0, 1):
        assert sorted(first[epoch] + second[epoch]) == list(range(24))


class LeastSeenFirst:
    """A sampler that keeps a count for each of many samples."""

    def __init__(self):
        self.seen = dict.fromkeys(range(70_000), 0)

    def __iter__(self):
        for index in sorted(self.seen, key=self.seen.get)[:4]:
            self.seen[index] += 1
            yield index


@pytest.mark.parametrize("stop", [4, 6])
def test_a_sampler_that_counts_in_a_long_dict(stop):
    def new():
        return ResumableLoader(DataLoader(range(70_000), None, sampler=LeastSeenFirst()))

    first, second = new(), new()
    batches = itertools.chain.from_iterable(itertools.repeat(first))
    assert list(itertools.islice(batches, stop)) == list(range(stop))
    second.load_state_dict(first.state_dict())
    assert [*second, *second] == list(range(stop, 8 if stop == 4 else 12))

import collections
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import dt_rand
from dt_rand import StepSampler, step_loader
from dt_rand._loaders import order as _order

pytestmark = pytest.mark.cpu_only


class Augmented(torch.utils.data.Dataset):
    offset = 0

    def __len__(self):
        return 29

    def __getitem__(self, index):
        values = [index + self.offset, random.random(), np.random.rand(), torch.rand(()).item()]
        return torch.tensor(values, dtype=torch.float64)


def take(loader, count):
    return list(itertools.islice(loader, count))


def _batches(rank, options):
    loader = step_loader(Augmented(), 12, seed=3, start_step=2, **options)
    first = torch.stack(take(loader, 5))
    assert options.get("multiprocessing_context") or torch.equal(torch.stack(take(loader, 5)), first)
    return first


@pytest.mark.parametrize(
    ("size", "options"),
    [
        *[(size, {}) for size in (2, 3, 4)],
        *[(size, {"num_workers": 2, "persistent_workers": size % 2 == 1}) for size in (1, 2, 3, 4)],
        (1, {"num_workers": 2, "multiprocessing_context": "spawn"}),
    ],
)
def test_global_batches_ignore_ranks_and_workers(ranks, size, options):
    unbroken = torch.stack(take(step_loader(Augmented(), 12, seed=3), 7))
    assert torch.equal(torch.cat(ranks.run(size, _batches, options), dim=1), unbroken[2:])
    assert unbroken[..., 1:].unique().numel() == unbroken[..., 1:].numel()


@given(st.integers(1, 40) | st.integers(1020, 2100), st.integers(1, 300), st.integers())
def test_every_epoch_is_a_permutation(length, batch, seed):
    batches = take(StepSampler(length, batch, seed=seed), -(-2 * length // batch))
    stream = list(itertools.chain.from_iterable(batches))
    assert sorted(stream[:length]) == sorted(stream[length : 2 * length]) == list(range(length))
    assert length < 20 or stream[:length] != stream[length : 2 * length]


@pytest.mark.parametrize("seeds", [800, pytest.param(5000, marks=pytest.mark.optin("chaos"))])
def test_orders_are_evenly_spread(seeds):
    orders = collections.Counter(map(tuple, take(StepSampler(4, 4, seed=0), 4800)))
    assert len(orders) == 24
    assert stats.chisquare(list(orders.values())).pvalue > 0.001
    pairs = torch.tensor([StepSampler(1100, 2, seed=seed).indices(0) for seed in range(seeds)]) // 110
    assert stats.chisquare((pairs[:, 0] * 10 + pairs[:, 1]).bincount(minlength=100)).pvalue > 0.001


def test_far_into_a_huge_dataset():
    indices, batch = next(iter(step_loader(range(10**9), 32, seed=0, start_step=10**9, with_index=True)))
    assert step_loader("abc", 2, seed=0).dataset[1] == "b"
    assert indices.tolist() == batch.tolist() == StepSampler(10**9, 32, seed=0).indices(10**9)


@pytest.mark.parametrize("seeding", ["sample", "batch"])
def test_global_streams_are_untouched(seeding):
    before = dt_rand.GlobalRNG().state_dict()
    take(step_loader(Augmented(), 4, seed=0, seeding=seeding), 3)
    assert dt_rand.GlobalRNG().state_dict() == before


def _with_hooks(rank):
    def init(worker):
        torch.utils.data.get_worker_info().dataset.offset = 100

    def collate(samples):
        return int(min(sample[0] for sample in samples)), random.random()

    def loader(**options):
        return step_loader(Augmented(), 4, seed=0, collate_fn=collate, **options)

    plain = take(loader(), 4)
    assert take(loader(num_workers=2, worker_init_fn=init, start_step=1), 3) == [(i + 100, r) for i, r in plain[1:]]
    assert len({draw for _, draw in plain}) == 4


def test_the_users_hooks_are_kept(ranks):
    ranks.run(1, _with_hooks)


def test_seeding_modes():
    class Batched(Augmented):
        def __getitems__(self, indices):
            return [random.random() for _ in indices]

    batches = take(step_loader(Batched(), 4, seed=0, seeding="batch"), 3)
    assert batches[2].shape == (4,)
    assert torch.equal(next(iter(step_loader(Batched(), 4, seed=0, seeding="batch", start_step=2))), batches[2])
    random.seed(1)
    assert next(iter(step_loader(Batched(), 1, seed=0, seeding=None))).item() == random.Random(1).random()


class NoisyRows(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + random.random()


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (NoisyRows(torch.zeros(9)), {}),
        (torch.utils.data.Subset(NoisyRows(torch.zeros(9)), range(5)), {}),
        (torch.utils.data.TensorDataset(torch.zeros(9)), {"collate_fn": lambda rows: torch.rand(len(rows))}),
    ],
)
def test_user_code_around_plain_tensors_is_seeded(dataset, options):
    first, second = (next(iter(step_loader(dataset, 4, seed=0, **options))) for _ in range(2))
    assert torch.equal(first, second)
    assert len(first.unique()) == 4


@pytest.mark.parametrize("length", [7, 1025, 2**63 - 1])
def test_indices_do_not_depend_on_the_batch_size_or_the_order_of_asking(length):
    small, whole = StepSampler(length, 3, seed=1), StepSampler(length, 6000, seed=1).indices(0)
    for step in (1999, 0, 682, 681, 1400, 0):
        assert small.indices(step) == whole[3 * step : 3 * step + 3]
    assert max(whole) < length
    with pytest.raises(ValueError, match=r"below 2\*\*63"):
        StepSampler(2**63, 3, seed=1)


def test_a_step_orders_only_the_epochs_that_it_touches(monkeypatch):
    epochs, permuted = [], _order.permuted
    monkeypatch.setattr(_order, "permuted", lambda *args: epochs.append(args[2]) or permuted(*args))
    StepSampler(1000, 512, seed=0, rank=0, world_size=256).indices(4)
    assert epochs == [2]


def test_explicit_data_parallel_place():
    whole = next(iter(step_loader(Augmented(), 6, seed=0)))
    assert torch.equal(next(iter(step_loader(Augmented(), 6, seed=0, rank=2, world_size=3))), whole[4:])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(5))

    def __len__(self):
        return 5


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(9), {"rank": 0, "world_size": 3}, "does not divide among 3 ranks.*such as 6"),
        (range(9), {"rank": 0}, "both rank and world_size"),
        (range(9), {"rank": 2, "world_size": 2}, "must be below"),
        ([], {}, "empty"),
        (Stream(), {}, "iterable dataset"),
        (range(9), {"shuffle": True}, "Remove shuffle="),
        (range(9), {"in_order": False}, "Remove in_order="),
        (range(9), {"seeding": "step"}, "seeding must be"),
    ],
)
def test_bad_arguments(dataset, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        step_loader(dataset, 4, seed=0, **options)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_another_default_device(workers):
    data = torch.arange(10)
    expected = next(iter(dt_rand.step_loader(data, 4, seed=0)))
    with torch.device("meta"):
        batch = next(iter(dt_rand.step_loader(data, 4, seed=0, num_workers=workers)))
    assert torch.equal(batch, expected)


@pytest.mark.parametrize("world_size", [1, 2, 3, 5])
def test_microbatches_do_not_depend_on_the_world_size(world_size):
    def first(**options):
        loader = step_loader(range(99), 10, seed=0, collate_fn=lambda x: [*x, torch.rand(()).item()], **options)
        return next(iter(loader))

    parts = [part for rank in range(world_size) for part in first(microbatches=5, rank=rank, world_size=world_size)]
    assert parts == [first(rank=rank, world_size=5) for rank in range(5)]


@pytest.mark.parametrize(("count", "message"), [(1, "too few for 2 ranks"), (3, "among 3 microbatches"), (0, "1 or")])
def test_a_wrong_number_of_microbatches(count, message):
    with pytest.raises(ValueError, match=message):
        step_loader(range(99), 10, seed=0, microbatches=count, rank=0, world_size=2)


def test_the_ranks_of_a_replica_split_each_microbatch():
    def microbatches(**place):
        return [
            part.tolist() for part in next(iter(dt_rand.step_loader(range(99), 20, seed=0, microbatches=5, **place)))
        ]

    for rank in range(2):
        halves = [microbatches(rank=rank, world_size=2, replica_rank=half, replica_size=2) for half in range(2)]
        assert [first + second for first, second in zip(*halves, strict=True)] == microbatches(rank=rank, world_size=2)
    for place, message in [
        ({"replica_size": 2}, "count replicas"),
        ({"rank": 0, "world_size": 1, "replica_rank": 2, "replica_size": 2}, "must be below"),
        ({"rank": 0, "world_size": 1, "replica_size": 3}, "parts of microbatches"),
    ]:
        with pytest.raises(ValueError, match=message):
            microbatches(**place)


@pytest.mark.parametrize("mixed", [False, True])
def test_skip_leaves_out_batches_and_changes_no_earlier_one(mixed):
    def loader(**options):
        data = dt_rand.Mixture({"a": range(50), "b": range(50, 70)}, {"a": 2, "b": 1}) if mixed else range(100)
        return step_loader(data, 4, seed=0, collate_fn=lambda batch: batch, **options)

    def take(batches, count):
        return [batch for _, batch in zip(range(count), batches, strict=False)]

    plain = take(loader(), 40)
    assert take(loader(skip={"5": 20, 8: 2}), 18) == plain[:5] + plain[25:28] + plain[30:]
    take(saved := loader(), 5)
    skipping = loader(skip={5: 20})
    skipping.load_state_dict(saved.state_dict())
    assert take(skipping, 3) == plain[25:28]
    with pytest.raises(ValueError, match="keep that in later starts"):
        loader().load_state_dict(skipping.state_dict())
    with pytest.raises(ValueError, match=r"start_step=25.*skip=\{5: count\}"):
        loader(start_step=25).load_state_dict(saved.state_dict())
    with pytest.raises(TypeError, match="numbers of batches by step"):
        loader(skip=200)

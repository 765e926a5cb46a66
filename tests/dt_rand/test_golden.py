"""Seeded streams are a stored format. A failure here means that users' runs would no longer resume exactly."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import dt_rand

GOLDEN = Path(__file__).parent.parent / "fixtures" / "rand-v1.json"


def _draws(_=None):
    return [random.getrandbits(32), int(np.random.randint(2**31)), torch.default_generator.initial_seed()]


class _Draws:
    __getitem__ = staticmethod(_draws)

    def __len__(self):
        return 5


class _DrawnKeys:
    def __iter__(self):
        return iter(_draws())


class _DrawsStream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.own = random.Random(0)

    def __iter__(self):
        return ([*_draws(), self.own.getrandbits(32)] for _ in range(2))


def exact_values():
    noise = dt_rand.KeyedNoise(2**63 + 5, "golden")
    ids = [0, 2**32, 2**64 - 1]
    values = {"derive_seed": [dt_rand.derive_seed(0), dt_rand.derive_seed(-1, "é", 2**70)]}
    dt_rand.seed_everything(1)
    values["seed_everything"] = _draws()
    dt_rand.seed_step(1, 500)
    values["seed_step"] = _draws()
    with dt_rand.seeded(1):
        values["seeded"] = _draws()
    for length in (10, 1024, 1025, 10**9):
        values[f"order {length}"] = dt_rand.StepSampler(length, 6, seed=1).indices(1001)
    for seeding in ("sample", "batch"):
        loader = dt_rand.step_loader(
            _Draws(), 2, seed=1, start_step=7, seeding=seeding, collate_fn=lambda b: [*b, _draws()]
        )
        values[f"loader {seeding}"] = next(iter(loader))
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        values[f"rand {dtype}"] = noise.rand(ids, (5,), step=9, dtype=dtype).tolist()
    values["randint"] = noise.randint(-7, 10**12, ids, (2,), step=9).tolist()
    return values


def epoch_loaders():
    keys = torch.utils.data.BatchSampler(_DrawnKeys(), 1, drop_last=False)
    loaders = {
        "map": DataLoader(_Draws(), batch_sampler=keys, collate_fn=list),
        "stream": DataLoader(_DrawsStream(), collate_fn=list),
    }
    return {name: dt_rand.ResumableLoader(loader, seed=1) for name, loader in loaders.items()}


def mixture_values():
    sources = {"b": range(100, 2100), "a": range(5), "c": range(10, 20)}
    mixture = dt_rand.Mixture(sources, {0: {"a": 1, "b": 0.3}, 7: {"a": 1, "b": 2, "c": 4}})
    batches = dt_rand.step_loader(mixture, {0: 3, 5: 12}, seed=1, start_step=10**9, with_index=True)
    return [part.tolist() for part in next(iter(batches))]


def normal_values(dtype):
    return dt_rand.KeyedNoise(2**63 + 5, "golden").randn([0, 2**32], (5,), step=9, dtype=dtype)


@pytest.fixture
def golden():
    return json.loads(GOLDEN.read_text())


def test_exact_values(golden):
    assert exact_values() == golden["exact"]


def test_mixtures():
    assert mixture_values() == json.loads(GOLDEN.with_name("data-v1.json").read_text())["mixture"]


@pytest.mark.parametrize("name", ["map", "stream"])
def test_epoch_loaders_and_their_stored_states(name):
    batches, states = zip(*json.loads(GOLDEN.with_name("data-v1.json").read_text())[name], strict=True)
    loader = epoch_loaders()[name]
    list(loader)
    assert tuple(loader) == batches
    for position, state in enumerate(states, 1):
        (loader := epoch_loaders()[name]).load_state_dict(state)
        assert tuple(loader) == batches[position:]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_normals(golden, dtype):
    torch.testing.assert_close(normal_values(dtype), torch.tensor(golden[str(dtype)], dtype=dtype))

import os
import random

import numpy as np
import pytest
import torch

import dt_rand
from dt_rand._core import global_rng as _streams
from dt_rand._core.derive import scramble32

from ..ranks import device, patch


def draws():
    return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()


def test_derive_seed_tells_types_and_boundaries_apart():
    keys = [(), (1,), ("1",), (-1,), ("a", "b"), ("ab",), ("a", "b", ""), (1, 0), (0, 1), (2**64 + 1,), ("\udc80",)]
    assert len({dt_rand.derive_seed(0, *key) for key in keys}) == len(keys)
    assert dt_rand.derive_seed(np.int64(3), torch.tensor(4)) == dt_rand.derive_seed(3, 4)
    with pytest.raises(ValueError, match="got 0.5"):
        dt_rand.derive_seed(0, 0.5)


def test_any_integer_seeds_each_library_differently():
    values = []
    for seed in (0, 1, -1, 2**32, 2**64, 10**30):
        assert dt_rand.seed_everything(seed) == seed
        values += draws()
        dt_rand.seed_everything(seed)
        assert list(draws()) == values[-3:]
    assert len(set(values)) == len(values)


def test_a_bad_seed_changes_nothing():
    before = dt_rand.GlobalRNG().state_dict()
    for call in (
        lambda: dt_rand.seed_everything("1"),
        lambda: dt_rand.seed_step(0.5, 1),
        lambda: dt_rand.seed_step(0, -1),
    ):
        with pytest.raises((TypeError, ValueError), match="must be"):
            call()
    assert dt_rand.GlobalRNG().state_dict() == before


def test_seed_step_never_overlaps(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    values = []
    for seed, step, rank in [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 2**32, 0)]:
        monkeypatch.setenv("RANK", str(rank))
        dt_rand.seed_step(seed, step)
        values += draws()
    assert len(set(values)) == len(values)
    assert len({scramble32(counter, 2**64 - 59) for counter in range(400_000)}) == 400_000


def test_seeded_leaves_the_outer_streams():
    dt_rand.seed_everything(0)
    expected = draws()
    dt_rand.seed_everything(0)
    with dt_rand.seeded(3):
        inner = draws()
    with pytest.raises(KeyError), dt_rand.seeded(3):
        assert draws() == inner != expected
        raise KeyError
    assert draws() == expected


def _seed_ranks(rank, folder):
    seed = dt_rand.seed_everything(None, deterministic=True)
    assert torch.are_deterministic_algorithms_enabled()
    shared = draws()
    dt_rand.seed_everything(seed, per_rank=True)
    random.gauss(0, 1), np.random.randn()  # both now hold a cached second value
    torch.save(dt_rand.GlobalRNG().state_dict(), folder / f"{rank}.pt")

    def more():
        return random.gauss(0, 1), np.random.randn(), *draws(), torch.rand((), device=device()).item()

    own = more()
    dt_rand.GlobalRNG().load_state_dict(torch.load(folder / f"{rank}.pt", weights_only=True, map_location="meta"))
    assert more() == own
    return (seed, shared), own


def test_ranks_share_a_drawn_seed_and_continue_their_own_streams(ranks, tmp_path):
    results = ranks.run(ranks.fit(3), _seed_ranks, tmp_path, env=lambda _: {"NCCL_NVLS_ENABLE": "0"})
    assert len({shared for shared, _ in results}) == 1
    assert len({own for _, own in results}) == len(results)


def test_drawing_a_shared_seed_needs_a_group(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="2 ranks were launched but there is no process group"):
        dt_rand.seed_everything(None)


def test_only_the_current_device_is_touched(monkeypatch):
    class OneDevice:  # has none of the *_all functions, and takes no device argument
        __name__ = "torch.cuda"
        generator = torch.Generator()
        get_rng_state, set_rng_state, manual_seed = generator.get_state, generator.set_state, generator.manual_seed

    monkeypatch.setattr(_streams, "accelerator", OneDevice)
    dt_rand.seed_step(0, 5)
    state = dt_rand.GlobalRNG().state_dict()
    with dt_rand.seeded(1):
        assert dt_rand.GlobalRNG().state_dict()["device"] != state["device"]
    assert dt_rand.GlobalRNG().state_dict() == state
    dt_rand.seed_step(0, 6)
    dt_rand.GlobalRNG().load_state_dict(state)
    assert dt_rand.GlobalRNG().state_dict() == state
    monkeypatch.setattr(_streams, "accelerator", lambda: None)
    with pytest.warns(UserWarning, match="torch.cuda is not available"):
        dt_rand.GlobalRNG().load_state_dict(state)


def _worker_draws(rank):
    dt_rand.seed_everything(0)
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=2, worker_init_fn=dt_rand.seed_worker, collate_fn=lambda _: draws()
    )
    return [value for _ in range(2) for batch in loader for value in batch]


def test_seed_worker_separates_libraries_workers_epochs_and_ranks(ranks):
    size = ranks.fit(2)
    results = ranks.run(size, _worker_draws)
    assert len({value for values in results for value in values}) == 12 * size
    assert ranks.run(size, _worker_draws) == results


def _deterministic_after_the_group(rank):
    os.environ.pop("NCCL_NVLS_ENABLE", None)
    os.environ["NCCL_ALGO"] = "^NVLS"  # which leaves NVLSTree on
    patch(torch.distributed, "get_backend_config", lambda: "cuda:nccl")
    patch(torch.cuda, "get_device_capability", lambda: (9, 0))
    with pytest.raises(RuntimeError, match="export NCCL_NVLS_ENABLE=0"):
        dt_rand.seed_everything(0, deterministic=True)
    patch(torch.cuda, "get_device_capability", lambda: (8, 0))
    dt_rand.seed_everything(0, deterministic=True)
    return os.environ["NCCL_NVLS_ENABLE"], dt_rand.seed_everything(None), dt_rand.seed_everything(None)


def test_nvls_is_turned_off_or_refused_and_drawn_seeds_are_shared(ranks):
    [(is_enabled, first, second)] = set(ranks.over_gloo().run(2, _deterministic_after_the_group))
    assert (is_enabled, first == second) == ("0", False)

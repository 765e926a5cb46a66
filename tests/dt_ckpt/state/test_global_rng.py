"""The global RNG states, and what else differs between ranks, also at another world size."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from dt_ckpt import Checkpointer

from ...ranks import device


def seed(value):
    for seed_one in (random.seed, np.random.seed, torch.manual_seed):
        seed_one(value)


def draws():
    return random.gauss(0, 1), np.random.randn(), torch.rand(()).item(), torch.rand((), device=device()).item()


def saved_and_drawn(folder, **options):
    seed(1)
    with Checkpointer(folder, {}, **options) as ckpt:
        ckpt.resume()
        draws()  # each of the two Gaussians keeps a second value back
        ckpt.save(4)
    return draws()


def resumed_and_drawn(folder, **options):
    seed(2)
    with Checkpointer(folder, {}, **options) as ckpt:
        ckpt.resume()
    return draws()


def fresh_draws():
    seed(2)
    return draws()


def test_they_are_restored_unless_that_is_turned_off_or_the_job_only_reads(tmp_path):
    expected = saved_and_drawn(tmp_path)
    assert resumed_and_drawn(tmp_path) == expected
    assert resumed_and_drawn(tmp_path, global_rng=False) == resumed_and_drawn(tmp_path, read_only=True) == fresh_draws()


def _draw(rank, folder, is_in_step=False):
    seed(0 if is_in_step else rank)
    with Checkpointer(folder, {}) as ckpt:
        if not ckpt.resume():
            draws()
            ckpt.save(1)
    return draws()


@pytest.mark.parametrize("saved_on", [1, 2])
def test_no_two_ranks_get_one_state_at_another_world_size(ranks, tmp_path, saved_on):
    before = ranks.run(saved_on, _draw, tmp_path)
    after = ranks.run(4, _draw, tmp_path)
    assert after[:saved_on] == before
    assert [len(set(values)) for values in zip(*after, strict=True)] == [4] * 4
    assert ranks.run(4, _draw, tmp_path) == after


def test_states_that_all_ranks_kept_in_step_stay_so(ranks, tmp_path):
    before = ranks.run(2, _draw, tmp_path, True)
    assert ranks.run(3, _draw, tmp_path, True) == before[:1] * 3


def _own_state(rank, folder, argument, allowed):
    model, own = nn.BatchNorm1d(1), {"seen": -1}
    sections = {"state": {"model": model}, "per_rank": {}}
    sections[argument]["own"] = own
    with Checkpointer(folder, **sections) as ckpt:
        try:
            if not ckpt.resume(allow_missing=allowed):
                own["seen"] = rank
                model.running_mean += 10 + rank
                ckpt.save(1)
        except ValueError as error:
            return str(error)
    return own["seen"], model.running_mean.item()


@pytest.mark.parametrize(("argument", "name"), [("state", "own.seen"), ("per_rank", "own")])
def test_state_that_differs_by_rank_at_another_world_size(ranks, tmp_path, argument, name):
    for _ in range(2):
        assert ranks.run(2, _own_state, tmp_path, argument, []) == [(0, 10), (1, 11)]
    for message in ranks.run(3, _own_state, tmp_path, argument, []):
        assert f"Resume on 2 rank(s), or pass resume(allow_missing=['{name}'])" in message
    assert ranks.run(3, _own_state, tmp_path, argument, [name]) == [(-1, 10)] * 3


def test_other_surroundings_are_reported_in_one_line(tmp_path, capsys, monkeypatch):
    saved_and_drawn(tmp_path)
    resumed_and_drawn(tmp_path)
    assert capsys.readouterr().err == ""
    was = torch.get_num_threads()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.1"))
    resumed_and_drawn(tmp_path)
    (line,) = capsys.readouterr().err.splitlines()
    assert f"-> 2.1, threads {was} -> 99)" in line

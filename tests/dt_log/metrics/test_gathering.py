"""Reducing in a group that no other dt package has used."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import dt_log
from dt_log._core.metrics import gathering

from ...ranks import patch


def meters_of(rank):
    meters = dt_log.MetricLogger()
    meters.update(x=rank, **{"é" * 500 * rank: float("nan") if rank == 2 else 0.0})
    return meters


def _reduce_while_evaluating(rank):
    pair = dist.new_group([0, 2])
    with torch.inference_mode(), torch.device("meta"):
        assert meters_of(rank).reduce()["x"] == 1
        if rank == 1:
            with pytest.raises(ValueError, match="not in the given group"):
                meters_of(rank).reduce(group=pair)
        else:
            assert len(meters_of(rank).reduce(group=pair)) == 3


def test_under_inference_mode_and_in_a_subgroup(ranks):
    ranks.run(3, _reduce_while_evaluating)


def _late(rank):
    patch(gathering, "NOTICE_SECONDS", 0.5)
    dist.barrier()
    time.sleep(2 * rank)
    return meters_of(rank).reduce()["x"]


def test_a_long_wait_is_reported_once(ranks):
    outcomes = ranks.outcomes(2, _late)
    assert [outcome.value for outcome in outcomes] == [0.5, 0.5]
    assert outcomes[0].output.count("reduce has waited") == 1


def _mixed_up(rank):
    meters = meters_of(rank)
    with pytest.raises(RuntimeError, match="track.*reduce|reduce.*track"):
        meters.reduce() if rank else list(meters.track([0], sync=True))
    return meters.reduce()["x"]


def test_ranks_in_different_calls(ranks):
    assert ranks.run(2, _mixed_up) == [0.5, 0.5]


def _dead(rank):
    dist.barrier()
    if rank == 1:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    meters_of(rank).reduce()


def test_a_dead_rank(ranks):
    assert "RuntimeError: reduce: another rank has died" in ranks.over_gloo().outcomes(2, _dead)[0].error

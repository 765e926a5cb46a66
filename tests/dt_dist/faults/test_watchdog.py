import ctypes
import re
import socket
import time

import pytest
import torch
import torch.distributed as dist

import dt_dist
from dt_dist._faults import watchdog as watchdog_module

from ...ranks import device, patch


def stuck_in_user_code(hold_gil):
    (ctypes.PyDLL if hold_gil else ctypes.CDLL)(None).sleep(600)


def _stall(rank, hold_gil):
    patch(watchdog_module, "_ANSWER_SECONDS", 1.5)
    dt_dist.init()
    dist.barrier()
    with dt_dist.Watchdog(1.5) as watchdog:
        for step in range(5):
            if (rank, step) == (1, 3):
                stuck_in_user_code(hold_gil)
            total = torch.ones(1, device=device())
            dist.all_reduce(total)
            total.item()
            watchdog.tick()


@pytest.mark.parametrize("hold_gil", [False, True])
def test_the_watchdog_names_the_laggard_and_ends_the_job(ranks, hold_gil):
    outcomes = ranks.outcomes(3, _stall, hold_gil)
    assert outcomes[1].status == 1
    assert "stuck_in_user_code" in outcomes[1].output
    for outcome in outcomes[::2]:
        assert outcome.status == 1 or outcome.error  # or it lost its peers a moment before its own exit
        assert f"The laggard is rank 1 (on {socket.gethostname()})" in outcome.output
        assert "ranks 0, 2: tick 3" in outcome.output
        assert hold_gil or "stuck_in_user_code" in outcome.output


def _pause(rank):
    with dt_dist.Watchdog(1, abort=False) as watchdog:
        time.sleep(3)
        watchdog.tick()
    time.sleep(1.3)


def test_the_watchdog_can_just_report_once(ranks):
    [outcome] = ranks.outcomes(1, _pause)
    assert outcome.status == 0
    assert outcome.error == ""
    assert outcome.output.count("has stalled") == 1


def _stall_in_the_store(rank):
    with dt_dist.Watchdog(1):
        dist.barrier()
        time.sleep(600) if rank == 2 else dist.new_group([0, 1, 2], backend="gloo")


@pytest.mark.skipif(not hasattr(dist.Store, "clone"), reason="this torch has one store connection per process")
def test_ranks_that_wait_in_the_store_are_not_the_laggards(ranks):
    assert "The laggard is rank 2 " in ranks.outcomes(3, _stall_in_the_store)[0].output


def _skip_a_backward_pass(rank, layers):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(layers))).to(device())
    model = dt_dist.ddp(model, bucket_cap_mb=0.01)
    with dt_dist.Watchdog(1.5):
        loss = model(torch.ones(64, device=device())).sum()
        if rank == 0:
            loss.backward()
            loss.item()
        dt_dist.barrier()


@pytest.mark.parametrize("layers", [1, 4], ids=["one bucket", "several"])
def test_ranks_that_wait_in_different_calls(ranks, layers):
    for outcome in ranks.outcomes(2, _skip_a_backward_pass, layers):
        assert re.search("different calls: .*DDP.* on rank 0 but barrier on rank 1", outcome.output)

"""Every misuse ends in time, with a message on the other ranks that names the culprit."""

import datetime
import os
import re
import signal
import socket
import threading
import types
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import zeros

import dt_dist
from dt_dist import RankError, TensorMismatchError
from dt_dist._core.sync.store import Connection


class Mismatch(NamedTuple):
    call: Callable[[bool], object]  # takes whether this is the odd rank, rank 2
    message: str
    error: type[Exception] = TensorMismatchError


MISMATCHES = {
    "broadcast: shape of a parameter": Mismatch(
        lambda odd: dt_dist.broadcast_tensors(head(100 if odd else 10)),
        "'head.weight' is float32[10, 512] on ranks 0-1 but float32[100, 512] on rank 2.",
    ),
    "broadcast: count": Mismatch(
        lambda odd: dt_dist.broadcast_tensors([] if odd else [zeros(1)]),
        "number of tensors is 1 on ranks 0-1 but 0 on rank 2.",
    ),
    "broadcast: dtype": Mismatch(
        lambda odd: dt_dist.broadcast_tensors(zeros(2).int() if odd else zeros(2)),
        "float32[2] on ranks 0-1 but int32[2] on rank 2.",
    ),
    "broadcast: order": Mismatch(
        lambda odd: dt_dist.broadcast_tensors([zeros(size) for size in ([1, 2, 2, 1] if odd else [1, 2, 1, 2])]),
        "tensor 2 is float32[1] on ranks 0-1 but float32[2] on rank 2.",
    ),
    "broadcast: name": Mismatch(
        lambda odd: dt_dist.broadcast_tensors({"b" if odd else "a": zeros(1)}), "but 'b' float32[1] on rank 2."
    ),
    "broadcast: source": Mismatch(
        lambda odd: dt_dist.broadcast_tensors(zeros(1), int(odd)), "src is 0 on ranks 0-1 but 1 on rank 2."
    ),
    "all_reduce: shape": Mismatch(
        lambda odd: dt_dist.all_reduce(zeros(2 + odd)), "float32[2] on ranks 0-1 but float32[3] on rank 2."
    ),
    "all_reduce: op": Mismatch(
        lambda odd: dt_dist.all_reduce(zeros(1), "max" if odd else "sum"), "op is sum on ranks 0-1 but max on rank 2."
    ),
    "all_gather: row shape": Mismatch(
        lambda odd: dt_dist.all_gather(zeros(dt_dist.rank(), 2 + odd)),
        "float32[*, 2] on ranks 0-1 but float32[*, 3] on rank 2.",
    ),
    "another call": Mismatch(
        lambda odd: dt_dist.barrier() if odd else dt_dist.all_reduce(zeros(1)),
        "all_reduce on ranks 0-1 but barrier on rank 2",
        RankError,
    ),
    "broadcast_object: source": Mismatch(
        lambda odd: dt_dist.broadcast_object(0, int(odd)), "src is 0 on ranks 0-1 but 1 on rank 2", RankError
    ),
}

BAD_ARGUMENTS = {
    "not a tensor": Mismatch(
        lambda odd: dt_dist.broadcast_tensors([None if odd else zeros(1)]), "tensor 0 is a NoneType", TypeError
    ),
    "expanded view": Mismatch(
        lambda odd: dt_dist.broadcast_tensors(zeros(1).expand(2) if odd else zeros(2)), "expanded view", ValueError
    ),
    "meta tensor": Mismatch(
        lambda odd: dt_dist.broadcast_tensors(zeros(1, device="meta" if odd else "cpu")), "meta device", TypeError
    ),
    "source out of range": Mismatch(lambda odd: dt_dist.broadcast_tensors([], 9 if odd else 0), "src=9", ValueError),
    "mean of integers": Mismatch(
        lambda odd: dt_dist.all_reduce(zeros(1).long() if odd else zeros(1), "mean"), "cannot hold a mean", TypeError
    ),
    "unpicklable": Mismatch(
        lambda odd: dt_dist.all_gather_object(threading.Lock() if odd else 0), "cannot pickle", TypeError
    ),
}


def head(classes):
    return torch.nn.ModuleDict({"head": torch.nn.Linear(512, classes)})


def assert_the_group_works():
    assert dt_dist.all_reduce(torch.ones(1)).item() == 3


def _mismatch(rank, name):
    case = MISMATCHES[name]
    with pytest.raises(case.error, match=re.escape(case.message)):
        case.call(rank == 2)
    assert_the_group_works()


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch_raises_on_all_ranks(ranks, name):
    ranks.run(3, _mismatch, name)


def _bad_argument(rank, name):
    case = BAD_ARGUMENTS[name]
    with pytest.raises(case.error, match=case.message if rank == 2 else f"rank 2 raised.*{case.message}"):
        case.call(rank == 2)
    assert_the_group_works()


@pytest.mark.parametrize("name", BAD_ARGUMENTS)
def test_one_ranks_bad_argument_raises_on_all(ranks, name):
    ranks.run(3, _bad_argument, name)


def _refused_broadcast(rank):
    tensors = [torch.full((2,), rank), zeros(2 if rank == 2 else 1)]
    with pytest.raises(TensorMismatchError):
        dt_dist.broadcast_tensors(tensors)
    return tensors[0].tolist()


def test_a_refused_broadcast_writes_nothing(ranks):
    assert ranks.run(3, _refused_broadcast) == [[0, 0], [1, 1], [2, 2]]


def _out_of_sync(rank):
    with pytest.raises(TensorMismatchError, match=r"'b' .* on ranks 0-1 but .* on rank 2"):
        dt_dist.check_in_sync({"a": zeros(2), "b": zeros(2) + (rank == 2) * 1e-30})
    assert_the_group_works()


def test_check_in_sync_sees_the_smallest_difference(ranks):
    ranks.run(3, _out_of_sync)


def _skip_barrier(rank, culprit):
    dt_dist.init()
    dist.barrier()
    message = re.escape(f"rank {culprit} (on {socket.gethostname()}) did not arrive within 2 s")
    if rank != culprit:
        with pytest.raises(RankError, match=message):
            dt_dist.barrier(timeout=2)
    dist.barrier()
    if rank == culprit:
        with pytest.raises(RankError, match=message):
            dt_dist.barrier()
    dt_dist.barrier()


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_rank_that_skips_a_barrier(ranks, culprit):
    ranks.run(3, _skip_barrier, culprit)


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _killed(rank, how):
    dt_dist.init()
    if how == "barrier":
        _die() if rank == 1 else dt_dist.barrier()
    else:
        group = dist.new_group([1, 2]) if how == "subgroup leader" else None
        if rank or group is None:
            dt_dist.run_on_main(_die, group=group)


@pytest.mark.parametrize(
    ("how", "survivors", "message"),
    [
        ("barrier", [0, 2], r"rank 1 \(on .*\) died"),
        ("subgroup leader", [2], r"rank 1 \(on .*\) died"),
        ("leader", [1, 2], "rank 0 or its launcher has died"),
    ],
)
def test_a_killed_rank_is_named_long_before_the_timeout(ranks, how, survivors, message):
    outcomes = ranks.outcomes(3, _killed, how, group_timeout=1800)
    for rank in survivors:
        assert re.search(message, outcomes[rank].error), outcomes[rank].error


def _lose_the_server_while_connecting(rank):
    servers = [dist.TCPStore("127.0.0.1", 0, is_master=True)]
    client = dist.TCPStore("127.0.0.1", servers[0].port, timeout=datetime.timedelta(minutes=30))

    def clone():
        servers.clear()
        return client.clone()

    connection = Connection(types.SimpleNamespace(check=client.check, clone=clone), blocking=True)
    with pytest.raises(dist.DistError):
        connection.clone_store()


@pytest.mark.skipif(not hasattr(dist.TCPStore, "clone"), reason="this torch has one connection per process")
def test_a_server_that_dies_while_a_rank_opens_another_connection(ranks):
    ranks.run(1, _lose_the_server_while_connecting, deadline=30)


def _skip_for_good(rank):
    if rank < 2:
        with pytest.raises(RankError, match="rank 2"):
            dt_dist.barrier(timeout=0.5)
    dist.barrier()
    return [dt_dist.all_reduce(torch.tensor(10**power)).item() for power in range(3)]


def test_a_skipped_barrier_does_not_shift_later_calls(ranks):
    assert ranks.run(3, _skip_for_good) == [[3, 30, 300]] * 3

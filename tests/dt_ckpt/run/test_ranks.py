import contextlib
import errno
import itertools
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dt_ckpt
from dt_ckpt import Checkpointer
from dt_ckpt._checkpointer import finding as _resume
from dt_ckpt._checkpointer import saving as _saving
from dt_ckpt._checkpointer import transfer as _transfer

from ...disks import full_disk
from ...ranks import patch


def _node_local(rank, root):
    patch(_transfer, "PIECE_BYTES", 1000)
    folder, state, own = root / str(rank), {"x": torch.arange(1000)}, {"rank": rank}
    if rank == 2:  # another run's checkpoint, under the same name
        dt_ckpt.save({"step": 1}, folder / "step-00000001.pt")
    with pytest.raises(RuntimeError, match="Rank 0 sees no checkpoint in .* but rank 2 does"):
        Checkpointer(folder, {}).resume()
    Checkpointer(folder, {"state": state}, per_rank={"own": own}).save(1)
    state.clear()
    own.clear()
    assert Checkpointer(folder, {"state": state}, per_rank={"own": own}).resume() == 1
    return state["x"].sum().item(), own, folder.exists()


def test_node_local_disks(ranks, tmp_path):
    assert ranks.run(3, _node_local, tmp_path) == [(499500, {"rank": rank}, rank != 1) for rank in range(3)]


class Raises:
    failing = False

    def state_dict(self):
        return {"x": 1 / (not self.failing)}

    def load_state_dict(self, state):
        self.state_dict()


class Job:
    """A run with one checkpoint, about to fail at the next. Where a fault is on one rank only, that is the last."""

    def __init__(self, rank, folder, background):
        self.rank = rank
        self.last_rank = dist.get_world_size() - 1
        self.is_last = rank == self.last_rank
        self.own = {}
        self.fragile = Raises()
        state = {"big": {"x": torch.zeros(100_000)}, "fragile": self.fragile}
        self.ckpt = Checkpointer(folder, state, per_rank={"own": self.own}, keep_last=1, background=background)
        self.save(1)

    def save(self, step):
        self.ckpt.save(step)
        self.ckpt.wait()


def full_disk_in_the_write(job):
    with full_disk(50_000), pytest.raises(OSError, match="File too large.*step-00000002.pt"):
        job.save(2)


def full_disk_in_the_sync(job):
    failing_sync = mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space"))
    with failing_sync, pytest.raises(OSError, match="No space.*step-00000002.pt"):
        job.save(2)


def unsaveable_value(job):
    bad = itertools.count() if job.is_last else 0
    with mock.patch.dict(job.own, bad=bad), pytest.raises(TypeError, match="'own.bad'"):
        job.save(2)


def state_dict_raises(job):
    with mock.patch.object(job.fragile, "failing", job.is_last), pytest.raises(ZeroDivisionError) as caught:
        job.save(2)
    if not job.is_last:
        assert f"rank {job.last_rank} raised ZeroDivisionError" in str(caught.value)
        assert "in state_dict" in str(caught.value.__cause__)


def load_state_dict_raises(job):
    with mock.patch.object(job.fragile, "failing", job.is_last), pytest.raises(ZeroDivisionError):
        job.ckpt.resume()


def unreadable_file(job):
    unreadable = mock.patch.object(_resume, "_load", side_effect=OSError(errno.EIO, "I/O error"))
    with unreadable if job.is_last else contextlib.nullcontext(), pytest.raises(OSError, match="I/O error"):
        job.ckpt.resume()


def different_steps(job):
    with pytest.raises(ValueError, match="Rank 0 is saving step 2 but rank 1 step 3"):
        job.save(2 + job.rank)


def full_disk_on_the_way_out(job):
    with full_disk(50_000), pytest.raises(OSError, match="File too large"), job.ckpt:
        job.ckpt.save(2)
        raise SystemExit(75)


def _fail_and_go_on(rank, folder, background, fail):
    job = Job(rank, folder, background)
    fail(job)
    assert sorted(os.listdir(folder)) == [".dt-identity", ".dt-lock", ".dt-run", "step-00000001.pt"]
    dist.barrier()
    job.save(2)
    job.ckpt.close()
    assert job.ckpt.resume() == 2


@pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])
@pytest.mark.parametrize(
    "fail",
    [
        full_disk_in_the_write,
        full_disk_in_the_sync,
        unsaveable_value,
        state_dict_raises,
        load_state_dict_raises,
        unreadable_file,
        different_steps,
        full_disk_on_the_way_out,
    ],
)
def test_a_failure_on_one_rank_raises_on_all_and_loses_nothing(ranks, tmp_path, background, fail):
    size = ranks.fit(3, at_least=2 if fail is different_steps else 1)
    ranks.run(size, _fail_and_go_on, tmp_path, background, fail)


def _subgroup(rank, folder):
    group, own = dist.new_group([1, 2]), {"rank": rank}
    if rank:
        with Checkpointer(folder, {}, per_rank={"own": own}, group=group) as ckpt:
            ckpt.save(1)
            own.clear()
            ckpt.resume()
    return own["rank"]


def test_a_subgroup(ranks, tmp_path):
    assert ranks.run(3, _subgroup, tmp_path) == [0, 1, 2]


def test_launched_ranks_need_a_group(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="Checkpointer: 2 ranks were launched but there is no process group"):
        Checkpointer(tmp_path, {})


def _one_rank_leaves(rank, folder):
    dump = _saving.dump
    patch(_saving, "dump", lambda *args, **options: (time.sleep(0.5), dump(*args, **options)))
    ckpt = Checkpointer(folder, {}, config={"rank": rank}, background=True)
    with contextlib.suppress(SystemExit), ckpt:
        ckpt.save(1)
        if rank == 1:
            raise SystemExit("the loss is NaN")
        dist.barrier()
        raise SystemExit
    assert (folder / "step-00000001.pt").exists()
    if rank == 1:
        dist.barrier()
    return ckpt.resume()


def test_a_rank_that_exits_alone_waits_for_the_write_and_not_for_the_others(ranks, tmp_path):
    assert ranks.run(2, _one_rank_leaves, tmp_path) == [1, 1]


def _large_state(rank, folder, background):
    patch(_transfer, "PIECE_BYTES", 100_000)
    sent = []
    exchange = dist.all_to_all_single
    patch(dist, "all_to_all_single", lambda piece, *args: (sent.append(piece.nbytes), exchange(piece, *args)))
    own = {"buffer": torch.full((1 if rank == 2 else 70_000,), float(rank))}
    with Checkpointer(folder, {}, per_rank={"own": own}, background=background) as ckpt:
        ckpt.save(1)
        own["buffer"].fill_(-1)
        ckpt.resume()
    assert sum(sent) < 2 * 280_000 + 3 * 40_000  # two large buffers, and three ranks' RNG states
    return own["buffer"].unique().item(), max(sent)


@pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])
def test_large_per_rank_state_travels_in_bounded_pieces(ranks, tmp_path, background):
    assert ranks.run(4, _large_state, tmp_path, background) == [(0, 100_000), (1, 0), (2, 0), (3, 0)]


def _failing_transfer(rank, folder, culprit, after_sending):
    exchange = dist.all_to_all_single

    def fail(*args):
        if after_sending:
            exchange(*args)
        raise torch.OutOfMemoryError("no room for the piece")

    if rank == culprit:
        patch(dist, "all_to_all_single", fail)
    with pytest.raises(torch.OutOfMemoryError, match="no room for the piece"):
        Checkpointer(folder, {}).save(1)


@pytest.mark.parametrize(("culprit", "after_sending"), [(0, False), (1, False), (0, True)])
def test_a_failure_within_a_transfer_is_printed_and_reaches_all_ranks(ranks, tmp_path, culprit, after_sending):
    outcomes = ranks.outcomes(3, _failing_transfer, tmp_path, culprit, after_sending, deadline=20)
    assert [outcome.error for outcome in outcomes] == [""] * 3
    assert f"rank {culprit} cannot exchange data" in outcomes[culprit].output
    assert dt_ckpt.latest(tmp_path) is None

"""Training that is killed at random moments ends with the unbroken run's weights."""

import itertools
import os
import random
import re
import shutil
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import dt_ckpt
import dt_dist
import dt_rand
from dt_ckpt import Checkpointer

from ..ranks import device, needs_fsdp

# The only errors that a survivor may have: the backend's, the store's or dt's, that the killed rank has gone.
LOST_PEER = re.compile(
    r"RankError: .*(the store is gone|died or exited)|(RuntimeError|Dist\w*Error): .*"
    r"(closed by peer|reset by peer|Broken pipe|Connection refused|Connection was likely closed|remote process exited)",
    re.DOTALL,
)


def last_exception(traceback):
    """The type and message of the exception that ended a rank, without its causes and frames."""
    last_frames = traceback.rpartition("Traceback (most recent call last):\n")[2]
    return "\n".join(line for line in last_frames.splitlines() if not line.startswith(" "))


def _train(rank, folder, sharded, background, total, kill, mirror=None):
    """With `kill`, a (rank, seconds) pair, trains without end until that rank is killed."""
    from torch.distributed.fsdp import fully_shard

    dt_rand.seed_everything(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1)).to(device())
    model = (
        fully_shard(net, mesh=init_device_mesh(device().type, (dist.get_world_size(),)))
        if sharded
        else dt_dist.ddp(net)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    ckpt = Checkpointer(folder / "run", state, keep_last=1, background=background, mirror=mirror)
    start = ckpt.resume()
    promised = [int(path.suffix[1:]) for path in folder.glob("durable.*")]
    assert start >= max(promised, default=0), "a checkpoint was lost"
    dist.barrier()
    if kill and kill[0] == rank:
        threading.Timer(kill[1], os.kill, (os.getpid(), signal.SIGKILL)).start()
    for step in itertools.count(start) if kill else range(start, total):
        dt_rand.seed_step(0, step)
        model(torch.randn(4, 8, device=device())).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if kill:
            ckpt.save(step + 1)
            if not background or step % 2:
                ckpt.wait()
                (folder / f"durable.{step + 1}").touch()
    return [(p.full_tensor() if sharded else p).tolist() for p in net.parameters()]


def kill_and_compare(ranks, tmp_path, sharded, kills, mirror):
    if sharded:
        needs_fsdp(ranks)
    size, rng, killed = ranks.fit(3), random.Random(0), tmp_path / "killed"
    for number in range(kills):
        kill = rng.randrange(size), rng.uniform(0, 0.8 if sharded or mirror else 0.3)
        outcomes = ranks.outcomes(size, _train, killed, sharded, number % 2 == 1, 0, kill, mirror, until_first=True)
        assert outcomes[kill[0]].status == -signal.SIGKILL, outcomes
        for outcome in outcomes:
            if outcome.error:
                assert LOST_PEER.search(last_exception(outcome.error)), outcome.error
        newest = dt_ckpt.latest(killed / "run", "step-*")
        if mirror:
            shutil.rmtree(killed / "run")
    total = (newest.step if newest else 0) + 3
    print(f"{kills} kills over {total} steps")
    resumed = ranks.run(size, _train, killed, sharded, False, total, None, mirror, deadline=280)
    assert resumed == ranks.run(size, _train, tmp_path / "unbroken", sharded, False, total, None, deadline=280)


FORMATS = pytest.mark.parametrize("sharded", [False, True], ids=["file", "sharded"])


@FORMATS
@pytest.mark.parametrize("kills", [4, pytest.param(100, marks=[pytest.mark.optin("chaos"), pytest.mark.timeout(1200)])])
def test_random_kills(ranks, tmp_path, sharded, kills):
    kill_and_compare(ranks, tmp_path, sharded, kills, None)


@FORMATS
def test_random_kills_that_take_the_disk_too(ranks, tmp_path, sharded, mirror):
    kill_and_compare(ranks, tmp_path, sharded, 4, mirror)

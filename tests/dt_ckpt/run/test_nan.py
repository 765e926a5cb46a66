"""A run that has diverged does not prune its last good checkpoint."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import dt_ckpt
from dt_ckpt import Checkpointer

from ...ranks import device


def _diverge(rank, folder, holder, background):
    def warns(message):
        return pytest.warns(UserWarning, match=message) if rank == 0 else contextlib.nullcontext()

    model = nn.Linear(2, 1).to(device())
    values = model.weight.detach()
    state, per_rank = {"model": model}, {}
    if holder == "per_rank":
        state, per_rank = {}, {"model": model}
    elif holder == "shard":
        mesh = init_device_mesh(device().type, (dist.get_world_size(),))
        state = {"weights": [nn.Parameter(DTensor.from_local(values, mesh, [Shard(0)]))]}
    state["best"] = {"loss": torch.tensor(math.nan)}  # no parameter, so it does not count
    with Checkpointer(folder, state, per_rank=per_rank, keep_last=3, background=background) as ckpt:
        for step in (1, 2):
            ckpt.save(step)
        if holder == "state" or rank == dist.get_world_size() - 1:
            values[0, 1] = math.nan
        for step in (3, 4, 5, 6):
            with warns(rf"hold NaN at step {step}.*resume\(2\) rolls back"):
                ckpt.save(step)
                ckpt.wait()
        assert [found.step for found in dt_ckpt.list_checkpoints(folder)] == [2, 4, 5, 6]
        with warns(r"has NaN in its parameters.*resume\(2\)"):
            ckpt.resume()
        ckpt.resume(2)
    assert values.isfinite().all()


@pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])
@pytest.mark.parametrize("holder", ["state", "per_rank", "shard"])
def test_the_newest_checkpoint_without_nan_stays(ranks, tmp_path, holder, background):
    ranks.run(ranks.fit(2), _diverge, tmp_path, holder, background)


def test_infinities_that_add_up_to_nan_are_not_nan(tmp_path):
    with Checkpointer(tmp_path, {"bounds": nn.Parameter(torch.tensor([-math.inf, math.inf]))}) as ckpt:
        ckpt.save(1)
    assert dt_ckpt.load(dt_ckpt.latest(tmp_path).path)["__dt__"]["has_nan"] is False

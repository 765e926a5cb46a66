"""The examples with an epoch loop and a mixture, and a tensor-parallel model: killed and resumed equals unbroken."""

import itertools
import os
import runpy
import signal
import sys

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.optim.optimizer import register_optimizer_step_pre_hook

import dt_ckpt
import dt_dist
import dt_rand
from dt_ckpt._commands.inspection import differences

from ..programs import ROOT
from ..ranks import device


def _example(rank, name, out, kill_at):
    found = dt_ckpt.latest(out)
    steps = itertools.count(found.step if found else 0)

    def at_each_step(*args):
        if next(steps) == kill_at and rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_pre_hook(at_each_step)
    sys.argv = [name, str(out)]
    runpy.run_path(str(ROOT / "docs" / "examples" / name), run_name="__main__")


@pytest.mark.parametrize(("name", "kills"), [("train_epochs.py", [23, 30, 47]), ("train_mixture.py", [55, 130])])
def test_killed_and_resumed_equals_unbroken(ranks, tmp_path, name, kills):
    size = ranks.fit(2)
    ranks.run(size, _example, name, tmp_path / "unbroken", None, group=False)
    for step in kills:
        outcomes = ranks.outcomes(size, _example, name, tmp_path / "killed", step, group=False, until_first=True)
        assert outcomes[0].status == -signal.SIGKILL, outcomes
    for _ in range(2):  # a finished run stays as it is
        ranks.run(size, _example, name, tmp_path / "killed", None, group=False)
    unbroken, resumed = (
        {step: dt_ckpt.load(path) for step, path in dt_ckpt.list_checkpoints(tmp_path / run)}
        for run in ("unbroken", "killed")
    )
    assert unbroken.keys() == resumed.keys()
    assert [step for step in unbroken if differences(unbroken[step], resumed[step])["differences"]] == []
    if name == "train_epochs.py":
        assert resumed[max(resumed)]["progress"]["bad_epochs"] == 3


def test_a_stream_killed_on_3_ranks_and_finished_on_2_has_the_weights_of_1(ranks, tmp_path):
    ranks.run(1, _example, "train_stream.py", tmp_path / "unbroken", None, group=False)
    outcomes = ranks.outcomes(3, _example, "train_stream.py", tmp_path / "killed", 27, group=False, until_first=True)
    assert outcomes[0].status == -signal.SIGKILL, outcomes
    assert dt_ckpt.latest(tmp_path / "killed").step == 20
    ranks.run(2, _example, "train_stream.py", tmp_path / "killed", None, group=False)
    unbroken, resumed = (dt_ckpt.load(tmp_path / run) for run in ("unbroken", "killed"))
    assert unbroken["loader"]["step"] == resumed["loader"]["step"] == 60
    torch.testing.assert_close(unbroken["model"], resumed["model"], rtol=0, atol=0)


def _tensor_parallel(rank, out, stop, by_data_rank=True):
    mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("data", "model"))
    data_rank = mesh.get_local_rank("data")
    dt_rand.seed_everything(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), nn.Dropout(0.5), nn.Linear(4, 1)).to(device())
    parallelize_module(model, mesh["model"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    data = torch.randn(30, 4)
    with dt_ckpt.Checkpointer(out, {"model": model, "optimizer": optimizer}) as ckpt:
        start = ckpt.resume()
        loader = dt_rand.step_loader(data, 6, seed=0, start_step=start, rank=data_rank, world_size=2)
        for step, batch in zip(range(start, stop), loader, strict=False):
            dt_rand.seed_step(0, step, rank=data_rank if by_data_rank else None)
            model(batch.to(device())).square().mean().backward()
            for parameter in model.parameters():
                gradient = parameter.grad.to_local() if hasattr(parameter, "to_local") else parameter.grad
                dt_dist.all_reduce(gradient, "mean", group=mesh.get_group("data"))
            optimizer.step()
            optimizer.zero_grad()
        ckpt.save(stop)
    return model[4].weight.tolist(), model[0].weight.full_tensor().tolist()


def test_tensor_parallel_replicas_stay_equal_and_resume_exactly(ranks, tmp_path):
    unbroken = ranks.run(4, _tensor_parallel, tmp_path / "unbroken", 6)
    assert unbroken == unbroken[:1] * 4
    ranks.run(4, _tensor_parallel, tmp_path / "resumed", 3)
    assert ranks.run(4, _tensor_parallel, tmp_path / "resumed", 6) == unbroken
    drifted = ranks.run(4, _tensor_parallel, tmp_path / "drifted", 6, False)
    assert drifted[0] != drifted[1]

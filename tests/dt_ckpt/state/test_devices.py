"""Tensors return to the kind of device that they were saved from, on this rank's own device."""

import pytest
import torch
from torch import nn

import dt_ckpt
from dt_ckpt import Checkpointer
from dt_ckpt._checkpointer.state.devices import choose_device

from ...ranks import device
from .test_any_state import Assigns

CPU, META = torch.device("cpu"), torch.device("meta")
GPU, GPU1, GPU3 = torch.device("cuda"), torch.device("cuda:1"), torch.device("cuda:3")


@pytest.mark.parametrize(
    ("saved", "live", "moved", "has_gpu", "expected"),
    [
        pytest.param("cuda", None, {"cuda": GPU3}, True, GPU3, id="beside this rank's model"),
        pytest.param("cuda", GPU1, {"cuda": GPU3}, True, GPU1, id="where the live tensor is"),
        pytest.param("cuda", CPU, {"cuda": GPU3}, True, GPU3, id="the run had moved it"),
        pytest.param("cuda", None, {}, True, GPU, id="no model: the current device"),
        pytest.param("cuda", None, {"cuda": CPU}, True, CPU, id="the model is now on the CPU"),
        pytest.param("cuda", None, {}, False, CPU, id="there is no GPU"),
        pytest.param("tpu", None, {}, True, CPU, id="an unknown type"),
        pytest.param("cpu", GPU1, {"cuda": GPU3}, True, CPU, id="the run had offloaded it"),
        pytest.param(None, GPU1, {}, True, GPU1, id="an older checkpoint follows the live tensor"),
        pytest.param(None, None, {}, True, CPU, id="an older checkpoint and no live tensor"),
    ],
)
def test_the_decision(monkeypatch, saved, live, moved, has_gpu, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    assert choose_device(saved, live, moved) == expected


def test_the_decision_is_applied(tmp_path):
    """The meta device stands in for an accelerator, so only where tensors go can be seen."""
    state = {"ema": Assigns(torch.ones(1)), "extra": {"later": torch.ones(1), "host": torch.ones(1)}}
    Checkpointer(tmp_path, {"model": nn.Linear(1, 1), **state}).save(1)
    content = dt_ckpt.load(path := dt_ckpt.latest(tmp_path).path)
    ema = Assigns(torch.ones(1, device=META))
    Checkpointer(tmp_path, {"model": nn.Linear(1, 1), "ema": ema, "extra": {}}).resume()
    assert ema.tensor.is_meta  # no device is recorded, so it follows the live object

    records = content["__dt__"]["layout"]["records"]
    for where in [("model",), ("ema", "tensor"), ("extra", "later")]:
        records.setdefault(("state", *where), {})["device"] = "cuda"
    content["model"] = nn.Linear(1, 1, device=META).state_dict()
    dt_ckpt.save(content, path)
    ema, extra = Assigns(None), {"later": None}
    Checkpointer(tmp_path, {"model": nn.Linear(1, 1, device=META), "ema": ema, "extra": extra}).resume()
    assert ema.tensor.is_meta
    assert extra["later"].is_meta
    assert extra["host"].is_cpu


def _on_the_ranks_device(rank, folder, background):
    def build():
        model = nn.Linear(1, 1).to(device())
        optimizer = torch.optim.NAdam(model.parameters(), lr=torch.tensor(0.1), foreach=False)
        state = {"model": model, "optimizer": optimizer, "ema": Assigns(None), "extra": {"later": None}}
        return state, {"own": {"later": None, "rng": torch.Generator(device())}}

    def devices(state, per_rank):
        moments = state["optimizer"].state[state["model"].weight]
        tensors = [state["ema"].tensor, *state["extra"].values(), per_rank["own"]["later"], *moments.values()]
        return [tensor.device for tensor in tensors]

    state, per_rank = build()
    with Checkpointer(folder, state, per_rank=per_rank, background=background) as ckpt:
        state["model"](torch.ones(1, device=device())).backward()
        state["optimizer"].step()
        state["ema"].tensor = torch.ones(2, device=device())
        state["extra"].update(later=torch.ones(2, device=device()), host=torch.ones(2))
        per_rank["own"]["later"] = torch.rand(2, device=device(), generator=per_rank["own"]["rng"].manual_seed(rank))
        ckpt.save(1)
    resumed = build()
    with Checkpointer(folder, resumed[0], per_rank=resumed[1]) as ckpt:
        ckpt.resume()
    assert devices(*resumed) == devices(state, per_rank)
    assert resumed[1]["own"]["later"].tolist() == per_rank["own"]["later"].tolist()
    assert resumed[1]["own"]["rng"].get_state().tolist() == per_rank["own"]["rng"].get_state().tolist()


@pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])
def test_tensors_return_to_the_ranks_own_device(ranks, tmp_path, background):
    """Under nccl, each rank's is its own GPU."""
    ranks.run(ranks.fit(2), _on_the_ranks_device, tmp_path, background)

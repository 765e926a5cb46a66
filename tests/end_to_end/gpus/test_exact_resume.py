"""Loops on GPUs that are stopped and resumed end like unbroken ones, whichever devices they use."""

import os
import re
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import dt_ckpt
import dt_dist
import dt_log
import dt_rand

from ...dt_ckpt.check.forked import check_forked, compare_forked
from ...packaging.test_docs import blocks
from ...programs import ROOT, script
from ...ranks import zero

pytestmark = pytest.mark.gpus


def alone(ranks, program, *args):
    ranks.fit(2, at_least=2)
    return ranks.run(1, program, *args, group=False)[0]


class TwoStages(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.stages = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Dropout()).to(gpu) for gpu in (first, second))

    def forward(self, x):
        for stage in self.stages:
            x = stage(x.to(stage[0].weight.device))
        return x


def weights_of(model):
    return [(each.full_tensor() if hasattr(each, "full_tensor") else each).tolist() for each in model.parameters()]


def _one_process(rank, folder, stop, gpus, how="plain"):
    torch.manual_seed(0)
    model = TwoStages(*gpus)
    optimizer = torch.optim.AdamW(model.parameters(), fused=how == "fused" or None)
    scaler = torch.amp.GradScaler(growth_interval=2, enabled=how == "scaled")
    state = {"model": model, "optimizer": optimizer, "scaler": scaler}
    with dt_ckpt.Checkpointer(folder, state, background=how == "background") as ckpt:
        for step in range(ckpt.resume(), stop):
            scaler.scale(model(torch.randn(4, 8)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            ckpt.save(step + 1)
    return weights_of(model)


@pytest.mark.parametrize(
    ("before", "after", "how"),
    [
        *(((0, 0), (0, 0), how) for how in ("plain", "fused", "scaled", "background")),
        pytest.param((1, 1), (1, 1), "plain", id="not the current GPU"),
        pytest.param((0, 1), (0, 1), "background", id="two GPUs"),
        pytest.param((1, 1), (0, 0), "plain", id="back on another GPU"),
        pytest.param((0, 1), (1, 0), "fused", id="the two swapped"),
    ],
)
def test_one_process(ranks, tmp_path, before, after, how):
    unbroken = alone(ranks, _one_process, tmp_path / "unbroken", 5, before, how)
    assert alone(ranks, _one_process, tmp_path / "stopped", 2, before, how) != unbroken
    assert alone(ranks, _one_process, tmp_path / "stopped", 5, after, how) == unbroken


def _reseeded(rank):
    def draw():
        return [torch.rand(2, device=gpu).tolist() for gpu in (0, 1)]

    def accumulated():
        model = nn.Linear(1, 1).to(1)
        return [draw() for _ in dt_dist.accumulate(model, [0, 1], seed=0, step=3)]

    def stepped():
        dt_rand.seed_step(0, 3)
        return draw()

    def in_a_block():
        with dt_rand.seeded(3):
            return draw()

    for reseed in (accumulated, stepped, in_a_block):
        first = reseed()
        draw()
        assert reseed() == first
    state = dt_rand.GlobalRNG().state_dict()
    expected = draw()
    dt_rand.GlobalRNG().load_state_dict(state)
    in_a_block()
    assert draw() == expected


def test_every_gpu_is_reseeded_and_restored(ranks):
    alone(ranks, _reseeded)


def _several_ranks(rank, folder, stop, how, selects):
    if selects:
        gpu = dt_dist.init().device
    else:
        dist.init_process_group("nccl")
        gpu = torch.device("cuda", rank)
        assert dt_dist.broadcast_object(str(rank) * 1_000_000)[0] == "0"  # before anything is on a GPU
    torch.manual_seed(0)
    data = torch.randn(48, 8)
    net = model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 8)).to(gpu)
    if how == "fsdp":
        fully_shard(net, mesh=init_device_mesh("cuda", (dist.get_world_size(),)))
    elif how != "accumulate":
        model = dt_dist.ddp(net)
    optimizer = zero(net.parameters(), torch.optim.AdamW) if how == "zero" else torch.optim.AdamW(net.parameters())
    if how == "accumulate":
        loader = dt_rand.step_loader(data, 12, seed=0, microbatches=3, pin_memory=True)
    else:
        loader = dt_rand.ResumableLoader(DataLoader(data, 4, sampler=DistributedSampler(data), pin_memory=True))
    meters, state = dt_log.MetricLogger(), {"net": net, "optimizer": optimizer, "loader": loader}
    with dt_ckpt.Checkpointer(folder, state, background=True) as ckpt:
        for step, batch in zip(range(ckpt.resume(), stop), loader, strict=False):
            for part in dt_dist.accumulate(net, batch, seed=0, step=step) if how == "accumulate" else [batch]:
                (loss := model(part.to(gpu, non_blocking=True)).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            meters.update(loss=loss)
            ckpt.save(step + 1)
    assert meters.reduce()["loss"] > 0
    assert [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)] == [rank]
    return weights_of(net)


@pytest.mark.parametrize(
    ("how", "selects"),
    [("ddp", True), ("ddp", False), ("zero", False), ("fsdp", True), ("accumulate", False)],
    ids=lambda value: {True: "init", False: "its own group and no set_device"}.get(value, value),
)
def test_several_ranks(ranks, tmp_path, how, selects):
    def train(name, stop, size=2):
        return ranks.run(size, _several_ranks, tmp_path / name, stop, how, selects, group=False)[0]

    unbroken = train("unbroken", 5)
    assert train("stopped", 2) != unbroken == train("stopped", 5, size=1 if how == "accumulate" else 2)


def on_the_gpu(code):
    """The manual's loops name no device, so that they run anywhere."""
    code, count = re.subn(r"(?m)^((?:data|model|net) = torch\..*)$", r"\1.cuda()", code)
    assert count == 2
    return code.replace('init("gloo")', "init()")


def _page(rank, code, folder):
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    sys.argv[1:] = ["run"]
    exec(compile(on_the_gpu(code), "page", "exec"), names := {"__name__": "__main__"})
    return weights_of(names.get("net") or names["model"])


def test_the_readmes_loop_ends_as_it_does_without_dt(ranks, tmp_path):
    code = blocks(ROOT / "README.md")[0].replace("ckpt.resume(), 1000", "ckpt.resume(), 150")
    bare = re.sub(r"ckpt = .*|ckpt.save.*", "pass", code).replace("ckpt.resume()", "0")
    expected = ranks.run(1, _page, bare, tmp_path)
    assert ranks.run(1, _page, code.replace(", 150", ", 120"), tmp_path) != expected
    assert ranks.run(1, _page, code, tmp_path) == expected


@pytest.mark.parametrize("size", [1, 2])
def test_the_tutorial(ranks, tmp_path, size):
    code = blocks(ROOT / "docs/tutorial.md")[size]
    killed = ranks.outcomes(size, _page, code, tmp_path / "killed", group=False, env=lambda _: {"KILL_AT": "27"})
    assert killed[0].status == -signal.SIGKILL, killed
    resumed, unbroken = (ranks.run(size, _page, code, tmp_path / name, group=False) for name in ("killed", "unbroken"))
    assert resumed == unbroken


CAPTURES = """
    import sys, torch, dt_ckpt
    from tests.played_cuda import capturing
    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    ckpt = dt_ckpt.Checkpointer(sys.argv[1], {"model": model, "optimizer": optimizer})
    for step in range(ckpt.resume(), 6):
        model(torch.ones(8, device="cuda")).sum().backward()
        if step == 1:
            with capturing():
                optimizer.step()
        else:
            optimizer.step()
        optimizer.zero_grad()
        ckpt.save(step + 1)
"""


@pytest.mark.played
def test_the_check_refuses_a_captured_step(ranks, monkeypatch, tmp_path):
    with pytest.raises(Exception, match="Turn the capture off") as raised:
        check_forked(ranks, monkeypatch, [script(tmp_path, CAPTURES), "{out}"])
    assert "stream is capturing" not in str(raised.value)
    followed = script(tmp_path, CAPTURES.replace("step == 1", "False"))
    assert check_forked(ranks, monkeypatch, [followed, "{out}"])[0]["verdict"] == "exact"


ON_THE_SECOND_GPU = """
    import sys, torch, dt_ckpt
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout()).to("cuda:1")
    optimizer = torch.optim.AdamW(model.parameters())
    ckpt = dt_ckpt.Checkpointer(sys.argv[1], {"model": model, "optimizer": optimizer}, global_rng=KEEPS)
    for step in range(ckpt.resume(), 6):
        model(torch.ones(8, device="cuda:1")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        ckpt.save(step + 1)
"""


def test_the_check_sees_a_gpu_that_is_not_the_current_one(ranks, monkeypatch, tmp_path):
    def check(keeps):
        words = [script(tmp_path, ON_THE_SECOND_GPU.replace("KEEPS", keeps)), "{out}"]
        return check_forked(ranks, monkeypatch, words)[0]

    ranks.fit(2, at_least=2)
    assert check("True")["verdict"] == "exact"
    assert check("False")["suspects"][0]["name"] == "cuda:1's global RNG state"


ON_A_GPU = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1, 4):
    if step == 2 and sys.argv[1:]:
        torch.cuda.manual_seed(5)
    model(torch.ones(8, 4).cuda()).square().sum().backward()
    optimizer.step()
"""


def test_compare_names_a_gpus_rng(ranks, monkeypatch, tmp_path):
    path = script(tmp_path, ON_A_GPU, "train.py")
    assert "CUDA's global RNG state is not" in compare_forked(ranks, monkeypatch, [path], [path, "other"])[1]

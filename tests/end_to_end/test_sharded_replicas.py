"""`accumulate` over replicas that are each a group of ranks, and with ZeRO."""

import copy
import hashlib
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dt_ckpt
import dt_dist
import dt_log
import dt_rand

from ..ranks import device, needs_fsdp, zero

VOCABULARY = 32


def mesh_of(replica_size):
    shape = dist.get_world_size() // replica_size, replica_size
    return init_device_mesh(device().type, shape, mesh_dim_names=("replicate", "shard"))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(VOCABULARY, 8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.norm, self.dropout, self.head = nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, VOCABULARY)
        self.gain = nn.Parameter(torch.ones(1))  # one rank's shard of it is empty
        self.register_buffer("tokens", torch.zeros((), dtype=torch.int64))

    def forward(self, input_ids, labels):
        self.tokens += input_ids.numel()
        hidden = self.dropout(self.norm(self.down(self.up(self.embed(input_ids.flatten())).relu())))
        return nn.functional.cross_entropy(self.head(hidden * self.gain), labels.flatten())


def under_fsdp(mesh):
    model = Counting().to(device())
    fully_shard(model.up, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(mesh):
    return parallelize_module(Counting().to(device()), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def llama(mesh):
    from peft import LoraConfig, inject_adapter_in_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, attention_dropout=0.1, use_cache=False, **sizes))
    inject_adapter_in_model(LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"]), model)
    model.activation_checkpointing_enable()
    for part in (*model.to(device()).train().model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    return model


def samples():
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(VOCABULARY, (100, 10), generator=generator)
    prompts = torch.randint(1, 9, (100, 1), generator=generator)
    labels = rows.masked_fill(torch.arange(10) < prompts, -100)
    return [{"input_ids": row, "labels": answer} for row, answer in zip(rows, labels, strict=True)]


def _train(rank, build, folder, kill_at=None, replica_size=2):
    mesh = mesh_of(replica_size)
    torch.manual_seed(0)
    model = build(mesh["shard"])
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01, foreach=False)
    place = {"rank": mesh.get_local_rank("replicate"), "world_size": mesh.size(0)}
    if build is not tensor_parallel:
        place |= {"replica_rank": mesh.get_local_rank("shard"), "replica_size": replica_size}
    loader = dt_rand.step_loader(samples(), 20, seed=0, microbatches=5, **place)
    options = {"seed": 0, "group": mesh["replicate"].get_group(), "merge": {"tokens": "sum"}}
    with dt_ckpt.Checkpointer(folder, {"model": model, "optimizer": optimizer, "loader": loader}) as ckpt:
        for step, parts in zip(range(ckpt.resume(), 5), loader, strict=False):
            weights = [(part["labels"] != -100).sum() for part in parts]
            for part in dt_dist.accumulate(model, parts, step=step, weights=weights, **options):
                output = model(**{name: tensor.to(device()) for name, tensor in part.items()})
                getattr(output, "loss", output).backward()
                if (step, rank) == (kill_at, 1):
                    os.kill(os.getpid(), signal.SIGKILL)
            if build is not tensor_parallel:  # torch cannot clip plain tensors and DTensors together
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            ckpt.save(step + 1)
    assert getattr(model, "tokens", 1000) == 1000
    return hashlib.sha256(repr([whole(each).tolist() for each in model.state_dict().values()]).encode()).hexdigest()


@pytest.mark.parametrize(
    "build", [under_fsdp, tensor_parallel, pytest.param(llama, marks=pytest.mark.optin("libraries"))]
)
def test_killed_on_four_ranks_continued_on_two_and_ended_on_six(ranks, tmp_path, build):
    needs_fsdp(ranks)
    [unbroken] = set(ranks.run(2, _train, build, tmp_path / "unbroken"))
    for size, kill_at in (4, 2), (2, 3):
        outcomes = ranks.outcomes(size, _train, build, tmp_path / "killed", kill_at, until_first=True)
        assert outcomes[1].status == -signal.SIGKILL, outcomes
        assert dt_ckpt.latest(tmp_path / "killed").step == kill_at
    outcomes = ranks.outcomes(ranks.fit(6, at_least=4) // 2 * 2, _train, build, tmp_path / "killed", until_first=True)
    assert {(each.value, each.error) for each in outcomes} == {(unbroken, "")}
    assert "dt-ckpt" not in outcomes[0].output


def test_a_resume_says_that_replicas_have_another_size(ranks, tmp_path):
    needs_fsdp(ranks)
    ranks.run(2, _train, under_fsdp, tmp_path)
    [first, _] = ranks.outcomes(2, _train, under_fsdp, tmp_path, None, 1)
    assert (first.error, "(ranks in a replica 2 -> 1), so the run may differ" in first.output) == ("", True)


def _against_one_batch(rank):
    mesh = mesh_of(2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, 5), nn.Linear(5, VOCABULARY)).to(device())
    reference = copy.deepcopy(model)
    for part in ([model[1], model[2]], model):
        fully_shard(part, mesh=mesh["shard"])
    data = samples()[:12]
    data[3]["labels"][:] = -100
    batch = {name: tensor.to(device()) for name, tensor in torch.utils.data.default_collate(data).items()}
    nn.functional.cross_entropy(reference(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten()).backward()
    optimizer = torch.optim.SGD(model.parameters())
    group, draws = mesh["replicate"].get_group(), []
    parts = dt_dist.shard(data[mesh.get_local_rank("shard") :: 2], group=group)
    for step in range(2):  # the evaluation leaves the root's parameters gathered
        optimizer.zero_grad()
        weights = [(part["labels"] != -100).sum() for part in parts]
        for part in dt_dist.accumulate(model, parts, seed=0, step=step, group=group, weights=weights):
            loss = nn.functional.cross_entropy(model(part["input_ids"].to(device())), part["labels"].to(device()))
            loss.square().sqrt().backward()
            draws.append(torch.rand((), device=device()).item())
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
        with torch.no_grad():
            model(batch["input_ids"])
    return draws


def test_under_fsdp_the_gradient_is_that_of_one_batch_and_no_two_ranks_draw_alike(ranks):
    needs_fsdp(ranks)
    draws = [draw for each in ranks.run(4, _against_one_batch) for draw in each]
    assert len(set(draws)) == len(draws) == 24


def _misuse(rank):
    mesh = mesh_of(2)
    group = mesh["replicate"].get_group()

    def refused(message, model, parts=(0,), **options):
        with pytest.raises(ValueError, match=message):
            next(dt_dist.accumulate(model, parts, seed=0, step=0, **options))

    def layer(mesh):
        torch.manual_seed(0)
        return fully_shard(nn.Linear(2, 2).to(device()), mesh=mesh)

    refused("sharded over ranks of the group", layer(mesh["shard"]))
    refused("of one dimension", layer(mesh), group=group)
    refused("1.weight is trained but not sharded", [layer(mesh["shard"]), nn.Linear(2, 2)], group=group)
    refused("same number of microbatches", layer(mesh["shard"]), [0] * (1 + rank % 2), group=group)
    refused("0 or more", layer(mesh["shard"]), group=group, weights=[-1 if rank == 3 else 1])
    model = layer(mesh["shard"])
    for _ in dt_dist.accumulate(model, [0], seed=0, step=0, group=group):
        if rank == 0:
            raise KeyError("the others are in a collective by now")
        model(torch.ones(1, 2, device=device())).sum().backward()


def test_misuse_raises_on_all_ranks_and_a_crash_does_not_wait(ranks):
    needs_fsdp(ranks)
    assert "KeyError" in (outcomes := ranks.outcomes(4, _misuse, until_first=True, deadline=30))[0].error, outcomes


def _with_zero(rank, folder, stop):
    torch.manual_seed(0)
    model, meters = Counting().to(device()), dt_log.MetricLogger()
    optimizer = zero(model.parameters(), torch.optim.AdamW)
    loader = dt_rand.step_loader(samples(), 20, seed=0, microbatches=5)
    lines = []
    meters.add_writer(type("Writer", (), {"write": lambda self, step, values: lines.append((step, values["loss"]))})())
    with dt_ckpt.Checkpointer(
        folder, {"model": model, "optimizer": optimizer, "loader": loader, "meters": meters}
    ) as ckpt:
        for step, parts in meters.track(loader, start=ckpt.resume(), total=stop, every=4, sync=True):
            for part in dt_dist.accumulate(model, parts, seed=0, step=step, merge={"tokens": "sum"}):
                (loss := model(**{name: tensor.to(device()) for name, tensor in part.items()})).backward()
                meters.update_weighted((part["labels"] != -100).sum(), loss=loss)
            meters.update(**{f"of rank {rank}": 1})
            optimizer.step()
            optimizer.zero_grad()
            ckpt.save(step + 1)
    return [each.tolist() for each in model.parameters()], dict(lines), meters.reduce()


def test_zero_and_the_meters_continue_at_other_world_sizes(ranks, tmp_path):
    weights, lines, means = ranks.run(1, _with_zero, tmp_path / "unbroken", 8)[0]
    legs = [ranks.run(size, _with_zero, tmp_path / "moved", stop)[0] for size, stop in ((3, 2), (2, 4), (1, 6), (3, 8))]
    assert legs[-1][0] == weights
    assert [legs[1][1][4], legs[2][1][4], legs[3][1][8]] == pytest.approx([lines[4], lines[4], lines[8]], rel=1e-12)
    assert legs[-1][2]["loss"] == pytest.approx(means["loss"], rel=1e-12)
    assert legs[2][2]["of rank 2"] == 1

import contextlib
import os
import pickle
import shutil
import time
import zlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import dt_ckpt
from dt_ckpt import Checkpointer
from dt_ckpt._commands import cli as _cli

from ...disks import full_disk
from ...programs import ROOT
from ...ranks import device, needs_fsdp


def net():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 301), nn.Tanh(), nn.Linear(301, 301), nn.Linear(301, 1))
    model.register_buffer("calls", torch.tensor(0))
    return model


def sharded():
    model = fully_shard(net().to(device()), mesh=init_device_mesh(device().type, (dist.get_world_size(),)))
    return model, torch.optim.AdamW(model.parameters())


def _train(rank, folder, stop, background=False):
    model, optimizer = sharded()
    own = {"rank": rank}
    state = {"model": model, "optimizer": optimizer}
    with Checkpointer(folder, state, per_rank={"own": own} if stop else {}, background=background, keep_last=2) as ckpt:
        start = ckpt.resume(allow_unexpected=[] if stop else ["own"])
        for step in range(start, stop):
            batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(10 * step + rank))
            model(batch.to(device())).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            model.calls += 1
            ckpt.save(step + 1, metric=-step)
        if not stop:
            ckpt.save(start + 1)
    moments = [optimizer.state[p][key] for p in model.parameters() for key in ("exp_avg", "exp_avg_sq")]
    assert own == {"rank": rank}
    assert moments[4].to_local().shape == model[2].weight.to_local().shape
    return [t.full_tensor().tolist() for t in (*model.parameters(), *moments)], model.calls.item()


@pytest.mark.parametrize("background", [False, True])
def test_resumes_exactly(ranks, tmp_path, background):
    needs_fsdp(ranks)
    size = ranks.fit(3)
    unbroken = ranks.run(size, _train, tmp_path / "a", 5, background)
    ranks.run(size, _train, tmp_path / "b", 3, background)
    assert ranks.run(size, _train, tmp_path / "b", 5, background) == unbroken
    assert sorted(os.listdir(tmp_path / "b")) == [
        ".dt-identity",
        ".dt-lock",
        ".dt-run",
        "step-00000004",
        "step-00000005",
    ]
    assert Checkpointer(tmp_path / "b", {}).best.step == 5
    sizes = [path.stat().st_size for path in (tmp_path / "b" / "step-00000005").glob("*.distcp")]
    assert len(sizes) == size
    assert max(sizes) < 1.1 * sum(sizes) / size


def _accumulate(rank, folder, stop, syncs=True):
    model, optimizer = sharded()
    model.set_requires_gradient_sync(syncs)
    with Checkpointer(folder, {"model": model, "optimizer": optimizer}, background=True) as ckpt:
        for step in range(ckpt.resume(), stop):
            model(torch.randn(4, 5).to(device()) + rank).square().mean().backward()
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
            ckpt.save(step + 1)
    return [parameter.full_tensor().tolist() for parameter in model.parameters()]


def test_a_save_between_two_microbatches(ranks, tmp_path):
    needs_fsdp(ranks)
    size = ranks.fit(2)
    ranks.run(size, _accumulate, tmp_path / "a", 4)
    assert ranks.run(size, _accumulate, tmp_path / "a", 6) == ranks.run(size, _accumulate, tmp_path / "b", 6)
    for outcome in ranks.outcomes(size, _accumulate, tmp_path / "c", 1, False):
        assert "FSDP2 holds gradients that it has not reduced yet" in outcome.error


def test_two_to_three_to_one_ranks_and_export(ranks, tmp_path):
    import safetensors.torch

    needs_fsdp(ranks)
    folder = tmp_path / "run [1] é"
    expected = ranks.run(2, _train, folder, 2)[0]
    for size in (3, 1):
        assert ranks.run(size, _train, folder, 0) == [expected] * size
    last = folder / "step-00000004"
    listed = dict(reversed(line.split()) for line in (last / "CRC32SUMS").read_text().splitlines())
    assert listed == {
        name: f"{zlib.crc32((last / name).read_bytes()):08x}" for name in set(os.listdir(last)) - {"CRC32SUMS"}
    }
    assert dt_ckpt.load(last)["step"] == 4
    assert _cli.main(["export", str(last), str(tmp_path / "w.safetensors")]) == 0
    exported, resumed = net(), net()
    exported.load_state_dict(safetensors.torch.load_file(tmp_path / "w.safetensors"))
    Checkpointer(folder, {"model": resumed}, read_only=True).resume()
    for model in (exported, resumed):
        assert [parameter.tolist() for parameter in model.parameters()] == expected[0][:6]


def _failures(rank, folder, background):
    model, _ = sharded()
    with Checkpointer(folder, {"model": model}, background=background, keep_last=2) as ckpt:
        for step in (1, 2, 2):
            ckpt.save(step)
        ckpt.wait()
        disk = full_disk(10_000) if rank == dist.get_world_size() - 1 else contextlib.nullcontext()
        with disk, pytest.raises(OSError, match="File too large.*step-00000003"):
            ckpt.save(3)
            ckpt.wait()
        dist.barrier()  # rank 0 has then cleared up
        assert sorted(os.listdir(folder)) == [".dt-identity", ".dt-lock", ".dt-run", "step-00000001", "step-00000002"]
        dist.barrier()
        if rank == 0:
            os.truncate(max((folder / "step-00000002").glob("*.distcp")), 100)
        with pytest.warns(UserWarning, match="fails its checksum") if rank == 0 else contextlib.nullcontext():
            assert ckpt.resume() == 1
    with pytest.raises(TypeError, match="a DTensor is one rank's part"):
        dt_ckpt.save(model.state_dict(), folder / "w.pt")
    with pytest.raises(ValueError, match="sharded on one side only"):
        dt_ckpt.load_weights(model, net().state_dict())
    if dist.get_world_size() > 1:
        with pytest.raises(RuntimeError, match="need a shared filesystem"):
            Checkpointer(folder / f"node{rank}", {"model": model}).save(1)


@pytest.mark.parametrize("background", [False, True])
def test_failures_reach_all_ranks(ranks, tmp_path, background):
    ranks.run(ranks.fit(2), _failures, tmp_path, background)


class Wrapper:
    def __init__(self, inner):
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict


def _corner_cases(rank, folder):
    group = dist.new_group([0, 1])
    if rank == 2:
        return
    mesh = DeviceMesh.from_group(group, device().type)
    model, plain = fully_shard(net().to(device()), mesh=mesh), {str(n): torch.full((999,), rank) for n in range(9)}
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, 5, device=device())).sum().backward()
    optimizer.step()
    for step in (1, 2):
        with Checkpointer(folder, {"model": model, "plain": plain, "optimizer": optimizer}, group=group) as ckpt:
            ckpt.resume()
            time.sleep(0.3 * rank)
            ckpt.save(step)
    assert all((tensor == rank).all() for tensor in plain.values())
    wrapped = {"model": model, "optimizer": Wrapper(torch.optim.AdamW(model.parameters()))}
    with pytest.raises(ValueError, match="Cannot tell how to shard optimizer.state.0.exp_avg"):
        Checkpointer(folder, wrapped, group=group).resume()


def test_subgroups_whole_tensors_and_wrapped_optimizers(ranks, tmp_path):
    needs_fsdp(ranks)
    ranks.run(3, _corner_cases, tmp_path)


def _overlapping_groups(rank, folder):
    dist.new_group([0, 1])
    group = dist.new_group([1, 2])
    if rank > 0:
        mesh = DeviceMesh.from_group(group, device().type)
        table = distribute_tensor(torch.arange(6.0), mesh, [Shard(0)])
        with Checkpointer(folder, {"table": table}, group=group, background=True) as ckpt:
            ckpt.save(1)
            table.zero_()
            ckpt.resume()
        return table.to_local().tolist()


def test_a_group_that_overlaps_an_earlier_one(ranks, tmp_path):
    assert ranks.run(3, _overlapping_groups, tmp_path) == [None, [0, 1, 2], [3, 4, 5]]


def _two_dimensions(rank, folder):
    mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("data", "model"))
    whole = torch.arange(40_000.0).view(200, 200)
    state = {
        "hybrid": distribute_tensor(whole.clone(), mesh, [Replicate(), Shard(0)]),
        "both": distribute_tensor(whole.clone(), mesh, [Shard(0), Shard(1)]),
        "replicas": distribute_tensor(whole.clone(), mesh["model"], [Shard(1)]),
    }
    with Checkpointer(folder, state) as ckpt:
        ckpt.save(1)
        for tensor in state.values():
            tensor.zero_()
        ckpt.resume()
    for tensor in state.values():
        assert torch.equal(tensor.full_tensor().cpu(), whole)
    stage = {f"stage{rank // 2}": state["replicas"]}
    with pytest.raises(ValueError, match="Rank 2 holds .*stage1.* Give each pipeline stage a Checkpointer of its own"):
        Checkpointer(folder / "all", {"model": stage}).save(1)
    with Checkpointer(folder / str(rank // 2), {"model": stage}, group=mesh.get_group("model")) as ckpt:
        ckpt.save(1)
        assert ckpt.resume() == 1


def test_copies_of_a_shard_are_stored_once_and_pipeline_stages_apart(ranks, tmp_path):
    ranks.run(4, _two_dimensions, tmp_path)
    stored = sum(path.stat().st_size for path in (tmp_path / "step-00000001").glob("*.distcp"))
    assert stored == pytest.approx(3 * 160_000, rel=0.05)


class _Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_folders_index_cannot_run_code(tmp_path):
    folder = shutil.copytree(next((ROOT / "tests/fixtures/v2/sharded").glob("step-*")), tmp_path / "step-00000009")
    (folder / ".metadata").write_bytes(pickle.dumps(_Payload(str(tmp_path / "has run"))))
    names = sorted(set(os.listdir(folder)) - {"CRC32SUMS"})
    (folder / "CRC32SUMS").write_text("".join(f"{zlib.crc32((folder / n).read_bytes()):08x}  {n}\n" for n in names))
    for read in (lambda: dt_ckpt.load(folder), Checkpointer(tmp_path, {}).resume):
        with pytest.raises(pickle.UnpicklingError, match="posix.mkdir"):
            read()
    assert not (tmp_path / "has run").exists()


def _saves_of_changing_shapes(rank, folder):
    mesh, held = init_device_mesh(device().type, (2,)), {}
    with Checkpointer(folder, {"held": held}) as ckpt:
        for step, rows in enumerate([4, 4, 6, 6, 4]):
            held["values"] = distribute_tensor(torch.full((rows, 2), float(step)), mesh, [Shard(0)])
            ckpt.save(step)


def test_an_index_is_used_again_only_while_the_shapes_stay(ranks, tmp_path):
    ranks.run(2, _saves_of_changing_shapes, tmp_path)
    folders = sorted(tmp_path.glob("step-*"))
    stored = [dt_ckpt.load(folder)["held"]["values"] for folder in folders]
    assert [(len(each), each.unique().item()) for each in stored] == [(4, 0), (4, 1), (6, 2), (6, 3), (4, 4)]
    indices = [(folder / ".metadata").read_bytes() for folder in folders]  # one that is made anew has a new id
    assert [indices.index(each) for each in indices] == [0, 0, 2, 2, 4]

import os
import re
import signal
import socket
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dt_dist
from dt_dist._core.collectives import wire as _wire
from dt_dist._core.launch import world as _world

from ...ranks import device, patch


def test_one_process_needs_no_group():
    assert dt_dist.rank() == 0
    assert dt_dist.local_rank() == 0
    assert dt_dist.world_size() == 1
    assert dt_dist.is_main()
    assert dt_dist.is_local_main()
    assert not dt_dist.is_distributed()
    tensor = torch.tensor(2.0)
    dt_dist.barrier()
    dt_dist.broadcast_tensors([tensor])
    dt_dist.check_in_sync(tensor)
    with dt_dist.main_first():
        assert dt_dist.all_reduce(tensor) is tensor
    assert dt_dist.all_gather(tensor).tolist() == [2.0]
    assert dt_dist.all_gather_object("a") == [dt_dist.broadcast_object("a")] == [dt_dist.run_on_main(str, "a")]
    dt_dist.cleanup()


def test_launched_ranks_need_a_group_for_collectives_only(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    parts = []
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        parts.append((list(dt_dist.shard(range(5))), dt_dist.shard("a")))
    assert parts == [([0, 1], "a"), ([2, 3], ""), ([4], "")]
    assert dt_dist.shard(torch.utils.data.TensorDataset(torch.arange(5)))[0] == (4,)
    with pytest.raises(RuntimeError, match="3 ranks were launched but there is no process group"):
        dt_dist.barrier()


def _twice(rank, backend):
    before = dict(os.environ)
    for _ in range(2):
        world = dt_dist.init(backend)
        assert dt_dist.init() == world
        total = torch.ones(1, device=world.device)
        dist.all_reduce(total)
        assert world.device == device()
        assert total.item() == world.world_size
        assert dt_dist.local_rank() == rank
        dt_dist.barrier()
        dt_dist.cleanup()
        dt_dist.cleanup()
        assert not dist.is_initialized()
    assert dict(os.environ) == before
    return world


def test_init_finds_local_ranks_and_can_start_again(ranks):
    size = ranks.fit(3)
    unset = {"LOCAL_RANK": None, "LOCAL_WORLD_SIZE": None}
    for rank, world in enumerate(ranks.run(size, _twice, ranks.backend, group=False, env=lambda _: unset)):
        assert world == dt_dist.World(rank, rank, size, size, world.device, ranks.backend, "env")


def _alone_in_sbatch(rank, backend):
    with pytest.warns(UserWarning, match="srun"):
        world = dt_dist.init(backend)
    dt_dist.ddp(torch.nn.Linear(2, 2).to(world.device))(torch.ones(2)).sum().backward()
    return world.world_size, world.launcher


def test_sbatch_without_srun_is_one_process_with_a_real_group(ranks):
    env = {"RANK": None, "WORLD_SIZE": None, "SLURM_NTASKS": "2", "SLURM_PROCID": "0"}
    assert ranks.run(1, _alone_in_sbatch, ranks.backend, group=False, env=lambda _: env) == [(1, "none")]


def _adopt(rank):
    os.environ.update(RANK="7", WORLD_SIZE="9")
    with pytest.raises(RuntimeError, match="group is live"):
        dt_dist.init("mpi")
    world = dt_dist.init()
    return world.rank, world.world_size, world.launcher


def test_a_live_group_wins_over_the_environment(ranks):
    size = ranks.fit(2)
    assert ranks.run(size, _adopt) == [(rank, size, "external") for rank in range(size)]


def _init(rank, timeout):
    dt_dist.init("gloo", timeout=timeout)


def test_a_port_in_use_is_named(ranks):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"WORLD_SIZE": "2", "MASTER_PORT": str(taken.getsockname()[1])}
        [outcome] = ranks.outcomes(1, _init, 5, group=False, env=lambda _: env)
    assert f"cannot listen on 127.0.0.1, port {env['MASTER_PORT']}" in outcome.error


def test_a_rank_that_never_starts_is_named(ranks):
    [outcome] = ranks.outcomes(1, _init, 1, group=False, env=lambda _: {"WORLD_SIZE": "3"})
    assert re.search("RankError: init: ranks 1-2 .* 1 s", outcome.error)


def _cleanup_beside_a_dead_peer(rank, backend):
    dt_dist.init(backend)
    dt_dist.barrier()
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.3)
    dt_dist.cleanup()
    return "done"


def test_cleanup_does_not_wait_for_the_dead(ranks):
    outcomes = ranks.outcomes(2, _cleanup_beside_a_dead_peer, ranks.backend, group=False)
    assert [outcome.value for outcome in outcomes] == [None, "done"]


@pytest.mark.parametrize(("asked", "backend", "kind"), [(None, "nccl", "cuda"), ("xccl", "xccl", "xpu")])
def test_the_device_is_selected_before_the_group(monkeypatch, asked, backend, kind):
    calls, gpus = mock.Mock(), getattr(torch, kind)
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "3"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(gpus, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs a GPU"):
        dt_dist.init(backend)
    monkeypatch.setattr(gpus, "is_available", lambda: True)
    monkeypatch.setattr(gpus, "device_count", lambda: 4)
    monkeypatch.setattr(gpus, "set_device", calls.set_device)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "init_process_group", calls.init_process_group)
    monkeypatch.setattr(_world, "_prepare_syncs", mock.Mock())
    monkeypatch.setattr(_world, "_describe", lambda: None)
    dt_dist.init(asked)
    dt_dist.cleanup()
    assert [(name, args) for name, args, _ in calls.mock_calls] == [
        ("set_device", (3,)),
        ("init_process_group", (backend,)),
    ]
    if backend == "nccl":  # without it, dist.barrier() warns
        assert calls.init_process_group.call_args.kwargs["device_id"] == torch.device("cuda:3")


def _without_hash_store(rank):
    del dist.HashStore
    dt_dist.init("gloo")
    return dt_dist.all_gather_object(dt_dist.world_size())


def test_one_process_on_a_torch_without_a_hash_store(ranks):
    alone = {"RANK": None, "WORLD_SIZE": None}
    assert ranks.run(1, _without_hash_store, group=False, env=lambda _: alone) == [[1]]


def _on_two_hosts(rank):
    patch(socket, "gethostname", lambda: f"node{rank}")
    patch(dist, "init_process_group", mock.Mock(side_effect=RuntimeError("Gloo connectFullMesh failed")))
    with pytest.raises(RuntimeError, match=f"node{rank} .* set GLOO_SOCKET_IFNAME.*connectFullMesh"):
        dt_dist.init("gloo")


def test_gloo_that_cannot_join_two_hosts_names_the_setting(ranks):
    ranks.run(2, _on_two_hosts, group=False)


@pytest.mark.parametrize(
    ("backends", "tensors", "objects"),
    [
        ({"cpu": "gloo", "cuda": "gloo"}, "cpu", "cpu"),
        ({"cuda": "nccl"}, "cuda:2", "cuda:2"),
        ({"cpu": "gloo", "cuda": "nccl"}, "cuda:2", "cpu"),
    ],
)
def test_the_backend_decides_where_data_travels(backends, tensors, objects, monkeypatch):
    monkeypatch.setattr(_wire, "own_gpu", lambda group, device_type: torch.device(device_type, 2))
    monkeypatch.setattr(dist, "get_backend_config", lambda group: ",".join(map(":".join, backends.items())))
    assert str(_wire.wire_device(None)) == tensors
    assert str(_wire.wire_device(None, prefer_cpu=True)) == objects


def _in_capitals(rank):
    return [dt_dist.init("GLOO").backend for _ in range(2)]


def test_a_backend_in_capitals(ranks):
    assert ranks.run(1, _in_capitals, group=False) == [["gloo", "gloo"]]


def _restart(rank, keep_model):
    models = []
    for _ in range(2):
        dt_dist.init("gloo", timeout=30)
        models += [dt_dist.ddp(torch.nn.Linear(1, 1))] if keep_model else []
        dt_dist.barrier()
        time.sleep(0.5 * (rank == 0))
        dt_dist.cleanup()


@pytest.mark.parametrize("keep_model", [False, True])
def test_starting_again_while_the_old_store_lives(ranks, keep_model):
    ranks.run(2, _restart, keep_model, group=False)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: dt_dist.all_reduce(torch.ones(1), "median"), ValueError, "op must be one of sum, mean"),
        (lambda: dt_dist.all_reduce(torch.ones(1) * 1j, "max"), TypeError, "complex tensors take sum and mean"),
        (lambda: dt_dist.ddp(torch.nn.Linear(1, 1)), RuntimeError, r"Call dt_dist.init\(\) first"),
    ],
)
def test_mistakes_show_in_one_process_too(call, kind, message):
    with pytest.raises(kind, match=message):
        call()

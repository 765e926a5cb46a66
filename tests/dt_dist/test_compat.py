import argparse
import os
import socket
import threading
import time
from unittest.mock import ANY

import numpy as np
import pytest
import torch
import torch.distributed as dist

from dt_dist import compat as c
from dt_dist._core.sync.sync import Sync

from ..programs import python
from ..ranks import device


def _calls(rank, folder):
    size, first = c.get_world_size(), rank == 0
    assert (c.rank0(), c.local0(), c.is_master(), c.is_local_master()) == (first,) * 4
    assert c.get_rank() == rank
    assert c.get_local_rank() == rank
    assert c.world_size() == size
    assert c.is_distributed() == (size > 1)
    assert c.initialized() == dist.is_initialized() == (c.new_group(range(size)) is not None)

    tensors = [torch.tensor([rank], device=device()) for _ in range(3)]
    c.sync_params(tensor for tensor in tensors[:1])
    c.broadcast_tensors(iter(tensors[1:2]), src=size - 1)
    c.broadcast(tensors[2], src_rank=size - 1)
    assert [tensor.item() for tensor in tensors] == [0, size - 1, size - 1]
    assert c.all_reduce(torch.tensor(rank), op=dist.ReduceOp.MAX) == size - 1
    assert c.allreduce(total := torch.ones(1)) is None
    c.allreduce(total, async_op=True).wait()
    assert total == size**2
    assert c.allgather(torch.tensor([rank])).tolist() == list(range(size))
    assert [part.tolist() for part in c.allgather(torch.tensor(rank), cat=False)] == list(range(size))
    assert [part.shape for part in c.allgather_diff_shape(torch.ones(rank, 2), cat=False)] == [
        (r, 2) for r in range(size)
    ]
    assert c.dist_fmt_vals(rank + 0.5) == ["0.50", "1.50"][:size]
    assert c.dist_fmt_vals(rank, fmt=None).tolist() == list(range(size))

    for number, decorator in enumerate((c.master_only, c.local_master_only)):

        @decorator
        def work(name, decorator=decorator):
            time.sleep(0.2)
            (folder / name).touch()
            return decorator(threading.Lock)()

        assert (work(str(number)) is not None) == first
        assert (folder / str(number)).exists()
        assert work.__name__ == "work"
        assert decorator(lambda: rank)(force=True) == rank
    assert c.for_visualize(lambda x: x)(x=1) == (1 if first else None)
    with c.ddp_sync(torch.nn.Identity(), False):
        c.barrier()
    c.cleanup()
    c.finalize()
    c.barrier()
    assert not c.initialized()


def test_with_no_group(tmp_path):
    _calls(0, tmp_path)


def test_with_another_librarys_group(ranks, tmp_path):
    ranks.run(ranks.fit(2), _calls, tmp_path)


def _starts(rank, size):
    assert c.init_dist() == (rank, rank, size)
    c.finalize()
    c.initialize(fork=True, gpu_id_if_not_distibuted=0, timeout=2)
    assert c.get_device() == device()
    assert Sync("", None).timeout == 120
    c.finalize()
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    c.initialize()
    assert not c.initialized()
    sums = []

    def work(args):
        dist.all_reduce(total := torch.ones(1, device=device()))
        sums.append((total.item(), c.get_local_rank()))
        c.cleanup()

    os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + 1)
    c.setup(rank, size)
    work(None)
    os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + 1)
    c.init_processes(
        work, argparse.Namespace(master_address="127.0.0.1", local_rank=rank, global_rank=rank, global_size=size)
    )
    assert sums == [(size, rank)] * 2
    assert c.world_size() == 1


@pytest.mark.parametrize("size", [1, 2])
def test_ways_to_start(ranks, size):
    ranks.run(size, _starts, size, group=False)


def test_devices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert c.setup_dist(3) == c.dev() == torch.device("cpu")
    current = [0]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    assert [str(c.set_gpu_id(index)) for index in (-1, None, "2", None)] == ["cpu", "cpu", "cuda:2", "cuda:2"]


def test_tensors():
    assert c.mean_flat(torch.arange(8.0).view(2, 2, 2)).tolist() == [1.5, 5.5]
    assert c.mean_flat(torch.arange(2.0)).tolist() == [0, 1]
    assert c.to_numpy(torch.full((1,), 2.0**20, dtype=torch.bfloat16, requires_grad=True)).tolist() == [2**20]
    array, tensor = np.arange(3), torch.ones(1)
    assert c.to_numpy(array) is array
    assert c.to_torch(tensor) is tensor
    for value in (array[::-1], array.astype(">i4"), np.broadcast_to(array, (2, 3)), np.float32(2)):
        assert c.to_torch(value).tolist() == value.tolist()
    motion = torch.arange(6.0, requires_grad=True).view(1, 2, 1, 3)
    frozen = c.freeze_joints(motion, [1])
    assert frozen.flatten().tolist() == [0, 1, 2, 3, 3, 3]
    assert not frozen.requires_grad
    assert motion[0, 1, 0, 2] == 5


def test_process_helpers():
    with socket.create_server(("127.0.0.1", port := c.find_free_port())) as server:
        assert server.getsockname()[1] == port
    source = "import atexit, dt_dist.compat as c; atexit.register(print, 'late'); print('flushed'); c.cleanexit()"
    assert python(source) == "flushed\n"


def _detr(rank, size):
    c.init_distributed_mode(args := argparse.Namespace())
    if size > 1:
        assert vars(args) == {"distributed": True, "rank": rank, "world_size": size, "gpu": rank, "dist_backend": ANY}
        assert args.dist_backend == dist.get_backend()
    else:
        assert vars(args) == {"distributed": False}
    assert c.is_dist_avail_and_initialized() == (size > 1)
    assert c.is_main_process() == (rank == 0)
    assert (
        c.all_reduce_mean(torch.tensor(rank + 1.0, requires_grad=True)) == c.all_reduce_mean(rank + 1) == (size + 1) / 2
    )
    assert c.all_gather({rank}) == [{other} for other in range(size)]
    values = {
        "a": torch.tensor(rank + 1.0, requires_grad=True),
        "b": torch.tensor([10]),
        f"only {rank}": torch.ones(()),
    }
    values = dict(reversed(values.items())) if rank else values
    own = {f"only {other}": 1 for other in range(size)}
    assert c.reduce_dict(values) == {"a": (size + 1) / 2, "b": 10, **own}
    assert c.reduce_dict(values, average=False) == {"a": size * (size + 1) / 2, "b": 10 * size, **own}
    assert list(c.reduce_dict({"b": 1, "a": 1})) == (["b", "a"] if size == 1 else ["a", "b"])
    assert values["a"] == rank + 1
    with pytest.raises((ValueError, RuntimeError), match="'a' has shape"):
        c.reduce_dict({"a": torch.ones(1 if rank else 2)})


def test_the_detr_family_alone():
    _detr(0, 1)
    with pytest.raises(TypeError, match="dt_log.compat"):
        c.init_distributed_mode("runs/out")
    assert c.set_gpu_id(gpu_id=0) == c.set_gpu_id(id=0)


def test_the_detr_family_on_ranks(ranks):
    ranks.run(2, _detr, 2, group=False)


def _init_processes(rank, folder, fails):
    def work(args):
        if rank == 0 and fails:
            raise KeyError
        time.sleep(rank * (600 if fails else 0.5))
        (folder / str(rank)).touch()

    place = {"global_rank": rank, "local_rank": rank, "global_size": 2}
    c.init_processes(work, argparse.Namespace(master_address="127.0.0.1", **place))
    return sorted(os.listdir(folder))


def test_init_processes_waits_only_after_success(ranks, tmp_path):
    assert "KeyError" in ranks.outcomes(2, _init_processes, tmp_path, True, group=False, until_first=True)[0].error
    assert ranks.run(2, _init_processes, tmp_path, False, group=False) == [["0", "1"]] * 2

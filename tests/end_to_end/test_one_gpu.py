"""What one GPU can show: dt's payloads in NCCL on one rank, and CUDA tensors on two gloo ranks that share it.

Without `--backend=nccl` the same runs on the CPU.
"""

import collections
import contextlib
import dataclasses
import io
import signal
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, _dispatch, _random

import dt_ckpt
import dt_dist
import dt_log
import dt_rand
from dt_ckpt._checkpointer import transfer
from dt_ckpt._checkpointer.sync.sync import Sync
from dt_ckpt._commands.inspection import differences

from ..programs import script
from ..ranks import device, patch, send_even_if_alone


@pytest.fixture
def gpu(ranks):
    ranks.fit(1)
    return torch.device("cuda:0" if ranks.backend == "nccl" else "cpu")


def _payloads(rank):
    send_even_if_alone()
    sent = collections.Counter()

    def count(name):
        collective = getattr(dist, name)

        def counted(*args, **kwargs):
            tensor = next(arg for arg in args if isinstance(arg, torch.Tensor))
            assert tensor.device == device()
            sent[name] += tensor.nbytes
            return collective(*args, **kwargs)

        patch(dist, name, counted)

    for name in ("broadcast", "all_reduce", "all_gather"):
        count(name)

    def goes_through(name, at_least, call):
        sent.clear()
        result = call()
        assert sent[name] >= at_least, sent
        return result

    for where in (device(), torch.device("cpu")):
        strided = torch.arange(6_000_000.0, device=where).view(2000, 3000).T
        expected = strided.clone()
        goes_through("broadcast", strided.nbytes, lambda: dt_dist.broadcast_tensors([strided]))  # noqa: B023
        assert torch.equal(goes_through("all_reduce", strided.nbytes, lambda: dt_dist.all_reduce(strided)), expected)  # noqa: B023
        assert torch.equal(goes_through("all_gather", strided.nbytes, lambda: dt_dist.all_gather(strided)), expected)  # noqa: B023
    text = "x" * 1_000_000
    assert goes_through("broadcast", len(text), lambda: dt_dist.broadcast_object(text)) == text
    file, copy = io.BytesIO(text.encode()), io.BytesIO()
    goes_through("broadcast", len(text), lambda: transfer.broadcast(Sync("test"), 0, len(text), file.read, copy.write))
    assert copy.getvalue() == file.getvalue()


def test_one_rank_sends_its_payloads_through_the_backend(ranks):
    ranks.run(1, _payloads)


def _tensors_and_meters(rank, gpu):
    tensor = torch.full((3, 2), rank + 1.0, device=gpu).T
    assert dt_dist.all_reduce(tensor.clone()).tolist() == [[3] * 3] * 2
    assert dt_dist.all_gather(tensor)[:, 0].tolist() == [1, 1, 2, 2]
    dt_dist.broadcast_tensors(tensor, src=1)
    dt_dist.check_in_sync(tensor)
    assert (tensor.device, tensor.unique().item()) == (gpu, 2)
    assert dt_dist.broadcast_object(tensor).device == gpu
    meters = dt_log.MetricLogger()
    for step, _ in meters.track(range(300), sync=True):
        meters.update_weighted(torch.tensor(rank + 1, device=gpu), x=torch.tensor(step + 3.0 * rank, device=gpu))
    assert meters.reduce() == {"x": 151.5}


def test_tensors_and_meters_on_two_ranks(ranks, gpu):
    ranks.over_gloo().run(2, _tensors_and_meters, gpu)


def _snapshots(rank, gpu, folder):
    shared, own = torch.zeros(5_000_001, device=gpu), torch.zeros(100_000, device=gpu)
    with dt_ckpt.Checkpointer(folder, {"shared": shared}, per_rank={"own": own}, background=True) as ckpt:
        for step in range(3):
            ckpt.save(step)
            shared += 1
            own += rank + 1
        for step in range(3):
            ckpt.resume(step)
            assert (shared.unique().item(), own.unique().item()) == (step, step * (rank + 1))


def test_the_loop_cannot_change_a_snapshot(ranks, gpu, tmp_path):
    ranks.over_gloo().run(2, _snapshots, gpu, tmp_path)


def _default_device(rank, gpu):
    data = torch.arange(10)
    expected = next(iter(dt_rand.step_loader(data, 4, seed=0))).tolist()
    torch.set_default_device(gpu)
    assert next(iter(dt_rand.step_loader(data, 4, seed=0))).tolist() == expected


def test_the_loader_with_the_gpu_as_default_device(ranks, gpu):
    ranks.run(1, _default_device, gpu)


def _dropout(rank, gpu, folder, stop, recurrent):
    """The resume comes before any other use of the device's generator, while its seed is still queued."""
    dt_rand.seed_everything(0, deterministic=True)
    total = torch.zeros(())
    model = torch.nn.LSTM(4, 4, 2, dropout=0.5) if recurrent else torch.nn.Dropout()
    with dt_ckpt.Checkpointer(folder, {"total": total}) as ckpt:
        for step in range(ckpt.resume(), stop):
            if recurrent:  # cuDNN keeps a state of its own, which only a new seed resets
                dt_rand.seed_step(0, step)
            total += (model.to(gpu)(torch.ones(3, 64, 4, device=gpu))[0] * (step + 1)).sum().item()
            ckpt.save(step + 1)
    return total.item()


@pytest.mark.parametrize("recurrent", [False, True], ids=["restored RNG state", "RNN with seed_step"])
def test_dropout_on_the_device_resumes_exactly(ranks, gpu, tmp_path, recurrent):
    def train(name, stop):
        return ranks.over_gloo().run(1, _dropout, gpu, tmp_path / name, stop, recurrent, group=False)

    assert train("stopped", 2) != train("unbroken", 4) == train("stopped", 4)


def test_the_check_names_the_devices_rng_state(ranks, gpu, tmp_path, monkeypatch):
    from ..dt_ckpt.check.forked import check_forked
    from ..dt_ckpt.check.test_any_script import plain_script

    source = plain_script(
        seed=f"torch.manual_seed(0); torch.set_default_device('{gpu}'); data = data.to('{gpu}')", restore="pass"
    )
    words = [script(tmp_path, source, "train.py"), "{out}"]
    found, text = check_forked(ranks.over_gloo(), monkeypatch, words, resume_with=["resume"], resume_at=[2])
    assert found["suspects"][0]["name"].startswith("CUDA's" if gpu.type == "cuda" else "torch's"), text


def _tensor_parallel(rank, folder, stop):
    """On a CPU, its generator stands in for the device's. The tracker's creation and broadcast are torch's own."""
    if (gpu := device()).type == "cpu":
        for module in (_random, _dispatch):
            patch(module, "is_rng_supported_mesh", lambda mesh: True)
        tracker = _random.OffsetBasedRNGTracker
        patch(_random, "_resolve_device", lambda device_mesh: types.SimpleNamespace(type="cuda"))
        patch(
            tracker.__base__,
            "__init__",
            lambda self, device: vars(self).update(_device=device, _device_handle=1, _use_distribute_region=True),
        )
        patch(tracker, "_get_device_state", lambda self: torch.get_rng_state())
        patch(tracker, "_set_device_state", lambda self, state: torch.set_rng_state(state))
        patch(tracker, "_distribute_region", lambda *args, **kwargs: contextlib.nullcontext())
    mesh = init_device_mesh(gpu.type, (2, 1), mesh_dim_names=("data", "model"))
    total = torch.zeros(64, device=gpu)
    with dt_ckpt.Checkpointer(folder, {"total": total}) as ckpt:
        for step in range(ckpt.resume(), stop):
            dt_rand.seed_step(0, step)
            ones = DTensor.from_local(torch.ones(64, device=gpu), mesh["model"], [Shard(0)])
            total += torch.native_dropout(ones, 0.5, True)[0].to_local()
            ckpt.save(step + 1)
    return total.tolist()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="DTensor had an RNG state of its own")
def test_dropout_on_dtensors_resumes_exactly(ranks, tmp_path):
    def train(name, stop):
        return ranks.run(2, _tensor_parallel, tmp_path / name, stop)

    train("stopped", 2)
    assert train("unbroken", 4) == train("stopped", 4)


def _digits(rank, gpu, flags, interruption):
    from .test_example import _example

    init = dt_dist.init
    patch(dt_dist, "init", lambda backend: dataclasses.replace(init("gloo"), device=gpu))
    _example(rank, flags, interruption)


def test_the_digits_resume_exactly_on_two_ranks(ranks, gpu, tmp_path):
    from .test_example import FLAGS, record

    two = ranks.over_gloo()
    two.run(2, _digits, gpu, [*FLAGS, f"--out={tmp_path / 'unbroken'}"], None, group=False)
    flags = [*FLAGS, f"--out={tmp_path / 'killed'}"]
    outcomes = two.outcomes(2, _digits, gpu, flags, (1, 27, signal.SIGKILL), group=False, until_first=True)
    assert outcomes[1].status == -signal.SIGKILL, outcomes
    two.run(2, _digits, gpu, flags, None, group=False)
    assert differences(record(tmp_path / "unbroken"), record(tmp_path / "killed"))["differences"] == 0

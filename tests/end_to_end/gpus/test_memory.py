"""What a resume does to a GPU's memory, and how often a loop waits for the device."""

import gc

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dt_ckpt
import dt_dist
import dt_log

from ... import played_cuda
from ...ranks import device, zero

pytestmark = pytest.mark.gpus

WIDTH = 256
LARGEST_TENSOR = 4 * WIDTH**2


def layers(*gpus):
    return nn.ModuleList(nn.Linear(WIDTH, WIDTH).to(gpu) for gpu in gpus for _ in range(6))


def train(model, optimizer, *, keep_gradients=False):
    for layer in model:
        layer(torch.ones(1, WIDTH, device=layer.weight.device)).sum().backward()
    optimizer.step()
    if not keep_gradients:
        optimizer.zero_grad()


def _rollback_and_resume(rank, folder, kind):
    gpus = [0, 1] if kind == "two GPUs" else [rank]

    def build():
        model = layers(*gpus)
        if kind == "fsdp":
            for layer in model:
                fully_shard(layer, mesh=init_device_mesh("cuda", (2,)), reshard_after_forward=True)
        if kind == "zero":
            return model, zero(model.parameters(), torch.optim.AdamW)
        return model, torch.optim.AdamW(model.parameters())

    def assert_resumes_within(ckpt, sizes):
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        assert ckpt.resume() == 1
        for gpu, size in zip(gpus, sizes, strict=True):
            assert torch.cuda.max_memory_allocated(gpu) <= size + LARGEST_TENSOR
            assert torch.cuda.memory_allocated(gpu) <= size

    model, optimizer = build()
    with dt_ckpt.Checkpointer(folder, {"model": model, "optimizer": optimizer}) as ckpt:
        train(model, optimizer)
        ckpt.save(1)
        train(model, optimizer)
        sizes = list(map(torch.cuda.memory_allocated, gpus))
        assert_resumes_within(ckpt, sizes)
    del model, optimizer, ckpt
    gc.collect()
    model, optimizer = build()
    with dt_ckpt.Checkpointer(folder, {"model": model, "optimizer": optimizer}) as ckpt:
        assert_resumes_within(ckpt, sizes)


@pytest.mark.parametrize("kind", ["two GPUs", "zero", "fsdp"])
def test_a_resume_takes_the_states_size_and_one_tensor_more(ranks, tmp_path, kind):
    ranks.fit(2, at_least=2)
    ranks.run(1 if kind == "two GPUs" else 2, _rollback_and_resume, tmp_path, kind)


def _after_a_capture(rank, folder):
    """A graph knows the addresses that the tensors had when it was captured, after some steps to warm up."""
    model = layers(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.1, device=0), capturable=True)
    train(model, optimizer, keep_gradients=True)

    def tensors():
        weight = model[0].weight
        return [weight, weight.grad, optimizer.param_groups[0]["lr"], *optimizer.state[weight].values()]

    captured = [tensor.detach() for tensor in tensors()]
    with dt_ckpt.Checkpointer(folder, {"model": model, "optimizer": optimizer}) as ckpt:
        if ckpt.resume() == 0:
            train(model, optimizer, keep_gradients=True)
            ckpt.save(1)
    assert [tensor.data_ptr() for tensor in tensors()] == [tensor.data_ptr() for tensor in captured]
    del captured[1]  # the step has used the gradient, so its values are not stored
    return [tensor.tolist() for tensor in captured]


def test_a_resume_keeps_the_memory_that_a_graph_has_captured(ranks, tmp_path):
    assert ranks.run(1, _after_a_capture, tmp_path) == ranks.run(1, _after_a_capture, tmp_path)


def _with_settings(rank, folder, kind, settings):
    model = layers(0)
    optimizer = kind(model.parameters(), **settings)
    with dt_ckpt.Checkpointer(folder, {"model": model, "optimizer": optimizer}) as ckpt:
        step = ckpt.resume(keep_settings=["optimizer"])
        train(model, optimizer)
        ckpt.save(step + 1)
    count = optimizer.state[model[0].weight]["step"]
    return count.item(), count.device.type


@pytest.mark.parametrize(
    ("kind", "setting"),
    [(torch.optim.AdamW, "fused"), (torch.optim.AdamW, "capturable"), (torch.optim.NAdam, "capturable")],
)
def test_fused_or_capturable_is_turned_on_and_off(ranks, tmp_path, kind, setting):
    ends = [ranks.run(1, _with_settings, tmp_path, kind, {setting: is_on})[0] for is_on in (False, True, False)]
    assert ends == [(1, "cpu"), (2, "cuda"), (3, "cpu")]


def reads_in(action):
    before = played_cuda.host_reads()
    action()
    return played_cuda.host_reads() - before


def _host_reads(rank):
    meters, loss = dt_log.MetricLogger(), torch.ones((), device=device())
    assert reads_in(loss.item) == 1
    assert reads_in(lambda: [meters.update(loss=loss, scale=loss * 2) for _ in range(2000)]) == 0
    assert reads_in(lambda: [meters.update_weighted(loss, score=loss) for _ in range(2000)]) == 0

    def step(depth, microbatches):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(depth))).to(device())
        for part in dt_dist.accumulate(model, [torch.ones(2, 8, device=device())] * microbatches, seed=0, step=0):
            model(part).sum().backward()

    return reads_in(lambda: step(1, 1)), reads_in(lambda: step(20, 5))


@pytest.mark.played
@pytest.mark.parametrize("size", [1, 3])
def test_meters_never_read_from_the_device_and_accumulate_once(ranks, size):
    assert set(ranks.run(size, _host_reads)) == {(1, 1)}


def _pinned_buffers(rank, folder):
    model = layers(0)
    with dt_ckpt.Checkpointer(folder, {"model": model}, background=True) as ckpt:
        for step in range(3):
            ckpt.save(step)
        while_open = played_cuda.pinned_bytes()
    return while_open / sum(each.nbytes for each in model.parameters()), played_cuda.pinned_bytes()


@pytest.mark.played
def test_background_saves_pin_the_states_size_until_they_are_closed(ranks, tmp_path):
    assert ranks.run(1, _pinned_buffers, tmp_path) == [(pytest.approx(1, rel=0.05), 0)]


def _shared_moment(rank, folder):
    model = nn.Linear(2, 2).to(1)
    optimizer = torch.optim.SGD(model.parameters())
    with dt_ckpt.Checkpointer(folder, {"model": model, "optimizer": optimizer}) as ckpt:
        if ckpt.resume() == 0:
            optimizer.state[model.weight]["count"] = optimizer.state[model.bias]["count"] = torch.zeros(2, device=1)
            ckpt.save(1)
            ckpt.resume(1)
    optimizer.state[model.weight]["count"] += 1
    return optimizer.state[model.bias]["count"].tolist()


def test_a_tensor_that_two_parameters_share_stays_one(ranks, tmp_path):
    ranks.fit(2, at_least=2)
    assert ranks.run(1, _shared_moment, tmp_path) == ranks.run(1, _shared_moment, tmp_path) == [[1, 1]]

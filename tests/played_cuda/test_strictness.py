"""Each fault that the played CUDA is there to catch is planted in dt, whose own code then has to fail."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import dt_ckpt
import dt_dist
import dt_log
import dt_rand
from dt_ckpt._checkpointer.state.handlers import optimizers
from dt_dist._core import tensor_checksum
from dt_dist._core.collectives import broadcast, tensors
from dt_rand._core import seeding

from ..ranks import device, patch
from . import capturing

pytestmark = pytest.mark.played


def with_and_without(ranks, size, program, *args):
    """How rank 0 ends with the fault. Without it, the program must succeed."""
    ranks.run(size, program, False, *args)
    return ranks.outcomes(size, program, True, *args, until_first=True)[0]


def _moments_left_on_the_cpu(rank, is_planted, folder):
    model = torch.nn.Linear(2, 2).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    with dt_ckpt.Checkpointer(folder / str(is_planted), {"model": model, "optimizer": optimizer}) as ckpt:
        model(torch.ones(2).cuda()).sum().backward()
        optimizer.step()
        ckpt.save(1)
        if is_planted:
            patch(optimizers._CastUndoer, "_tensor", lambda self, loaded, stored, path: loaded.cpu())
        ckpt.resume()
        optimizer.step()


def test_mixed_devices(ranks, tmp_path):
    assert "on the same device" in with_and_without(ranks, 1, _moments_left_on_the_cpu, tmp_path).error


def _two_gpus_in_one_operation(rank):
    for other in (torch.ones(2, device="cuda:1"), torch.ones(2)):
        with pytest.raises(RuntimeError, match="on the same device"):
            torch.ones(2, device="cuda:0") + other
    assert (torch.tensor(2.0) * torch.ones(2, device="cuda:1")).device == torch.device("cuda:1")


def test_only_a_number_may_come_from_another_device(ranks):
    ranks.run(1, _two_gpus_in_one_operation)


def _checksum_on_the_host(rank, is_planted):
    if is_planted:
        patch(torch.Tensor, "is_cpu", True)
    tensor_checksum.checksum([torch.ones(100, device="cuda")])


def test_a_host_read_of_device_memory(ranks):
    assert with_and_without(ranks, 1, _checksum_on_the_host).status in (-signal.SIGSEGV, -signal.SIGBUS)


def _sum_from_the_cpu(rank, is_planted):
    if is_planted:
        patch(tensors, "wire_device", lambda group: torch.device("cpu"))
    assert dt_dist.all_reduce(torch.ones(1)).item() == 2


def test_a_cpu_tensor_in_a_collective(ranks):
    assert "device type cpu" in with_and_without(ranks, 2, _sum_from_the_cpu).error


def _strided_sum(rank, is_planted):
    if is_planted:
        for module in (tensors, broadcast):
            patch(module, "travels_as_it_is", lambda tensor, device: True)
    assert dt_dist.all_reduce(torch.ones(4, 4, device=device())[:, ::2]).unique().item() == 2


def test_a_strided_tensor_in_a_collective(ranks):
    assert "must be contiguous" in with_and_without(ranks, 2, _strided_sum).error


def _all_on_the_first_gpu(rank):
    dist.all_reduce(torch.ones(1, device="cuda:0"))


def test_two_ranks_on_one_gpu(ranks):
    outcomes = ranks.outcomes(2, _all_on_the_first_gpu, until_first=True)
    assert any("Duplicate GPU" in outcome.error for outcome in outcomes)


def _seeded_after_a_fork(rank, is_planted):
    if is_planted:
        patch(seeding, "is_in_bad_fork", lambda accelerator: False)
    on_gpu = torch.ones(1, device="cuda")
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(RuntimeError, match="forked"):
                on_gpu + 1
            with dt_rand.seeded(0):
                os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1]


def test_cuda_after_a_fork(ranks):
    assert ranks.run(1, _seeded_after_a_fork, False) == [0] != ranks.run(1, _seeded_after_a_fork, True)


def _snapshot_with_no_wait(rank, is_planted, folder):
    if is_planted:
        patch(torch.cuda.Stream, "synchronize", lambda stream: None)
    weights = torch.arange(100_000.0, device="cuda")
    with dt_ckpt.Checkpointer(folder / str(is_planted), {"weights": weights}, background=True) as ckpt:
        ckpt.save(1)
    return dt_ckpt.load(dt_ckpt.latest(folder / str(is_planted)).path)["weights"].sum(dtype=torch.float64).item()


def test_a_missing_wait_for_a_download_gives_wrong_bytes(ranks, tmp_path):
    assert [ranks.run(1, _snapshot_with_no_wait, each, tmp_path) for each in (False, True)] == [[4_999_950_000], [0]]


def _reused_buffer(rank, waits):
    buffer = torch.ones(2).pin_memory()
    on_gpu = buffer.to("cuda", non_blocking=True)
    if waits:
        torch.cuda.synchronize()
    buffer.zero_()
    return on_gpu.tolist()


def test_a_missing_wait_for_an_upload_gives_wrong_bytes(ranks):
    assert [ranks.run(1, _reused_buffer, waits) for waits in (True, False)] == [[[1, 1]], [[0, 0]]]


def _meter_in_a_capture(rank, is_planted):
    meters, loss = dt_log.MetricLogger(), torch.ones((), device="cuda")
    with capturing():
        meters.update(loss=loss.item() if is_planted else loss)


def test_a_host_read_during_a_capture(ranks):
    assert "stream is capturing" in with_and_without(ranks, 1, _meter_in_a_capture).error

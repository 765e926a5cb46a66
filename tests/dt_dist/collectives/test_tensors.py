import math
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import dt_dist
from dt_dist._core.collectives import broadcast as _broadcast
from dt_dist._core.collectives import wire as _wire
from dt_dist._core.sync.sync import Sync

from ...ranks import device, patch

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
]


def values(case, rank, shape, dtype):
    """Small whole numbers, so that every order of summing gives the same result."""
    generator = torch.Generator().manual_seed(case * 10 + rank)
    numbers = torch.randint(0, 3, shape, generator=generator)
    return (numbers * (1 + 2j) if dtype.is_complex else numbers).to(dtype)


def laid_out(tensor, rng):
    """The same values in a random layout, on the CPU or the backend's device."""
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    gap = rng.choice([1, 2])
    base = torch.zeros(
        [*(tensor.shape[d] for d in order), gap], dtype=tensor.dtype, device=rng.choice(["cpu", device()])
    )
    view = base[..., -1].permute([order.index(d) for d in range(tensor.ndim)])
    return (view.conj() if rng.random() < 0.3 else view).copy_(tensor)


def same(actual, expected):
    assert actual.dtype == expected.dtype
    assert actual.shape == expected.shape
    assert actual.cpu().tolist() == expected.tolist()


def _against_a_reference(rank, members, tiny):
    group = dist.new_group(members) if members else None
    members = members or list(range(dist.get_world_size()))
    if rank not in members:
        with pytest.raises(ValueError, match="not in the given group"):
            dt_dist.barrier(group=group)
        return
    if tiny:  # so that these small tensors are cut and packed the way large ones are
        patch(_wire, "PIECE_BYTES", 48)
        patch(_broadcast, "_SMALL_BYTES", 32)
        patch(_broadcast, "_PACKET_BYTES", 64)
    shared, own = random.Random(1), random.Random(rank)

    def draw_shape():
        return [shared.choice([0, 1, 2, 2, 3, 5]) for _ in range(shared.randrange(4))]

    for case, dtype in enumerate(DTYPES * 3):
        specs = shared.choices([(draw_shape(), shared.choice(DTYPES)) for _ in range(5)], k=shared.randrange(12))
        src = shared.choice(members)
        tensors = [laid_out(values(case + i, rank, *spec), own) for i, spec in enumerate(specs)]
        dt_dist.broadcast_tensors(iter(tensors), src, group=group)
        for i, spec in enumerate(specs):
            same(tensors[i], values(case + i, src, *spec))
        dt_dist.check_in_sync(tensors, group=group)

        shape = draw_shape()
        wide = torch.complex128 if dtype.is_complex else torch.float64
        everyone = torch.stack([values(case, member, shape, dtype).to(wide) for member in members])
        ops = ["sum"] + ["mean"] * (dtype.is_floating_point or dtype.is_complex)
        for op in ops + ["amin", "amax", "prod"] * (not dtype.is_complex):
            tensor = laid_out(values(case, rank, shape, dtype), own)
            assert dt_dist.all_reduce(tensor, op.removeprefix("a"), group=group, check=case % 2 == 0) is tensor
            torch.testing.assert_close(
                tensor.cpu().to(wide), getattr(everyone, op)(0).to(dtype).to(wide), rtol=1e-6, atol=0
            )

        parts = [values(case, member, [shared.randrange(3), *shape] if shape else [], dtype) for member in members]
        gathered = dt_dist.all_gather(laid_out(parts[members.index(rank)], own), group=group, check=case % 2 == 0)
        same(gathered, torch.cat(torch.atleast_1d(parts)))
    assert dt_dist.all_gather_object("x" * rank, group=group) == ["x" * member for member in members]
    assert dt_dist.broadcast_object({"from": rank}, members[-1], group=group) == {"from": members[-1]}


@pytest.mark.parametrize(("members", "tiny"), [(None, False), (None, True), ([1, 2], True)])
def test_random_tensors_against_a_one_process_reference(ranks, members, tiny):
    ranks.run(3 if members else ranks.fit(3), _against_a_reference, members, tiny)


def _special_cases(rank):
    size = dist.get_world_size()
    matrix = torch.tensor([[1, 2], [3, 4]]) * (rank == 0)
    dt_dist.broadcast_tensors(matrix[:, 0])
    assert rank == 0 or matrix.tolist() == [[1, 0], [3, 0]]

    torch.manual_seed(rank)
    model = torch.nn.Sequential(torch.nn.Conv2d(300, 300, 8), torch.nn.BatchNorm2d(3))
    model.to(device(), memory_format=torch.channels_last)[1].num_batches_tracked.fill_(rank + 5)
    dt_dist.broadcast_tensors(model)
    dt_dist.check_in_sync(model.state_dict())
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert model[1].num_batches_tracked == 5

    with torch.inference_mode():
        frozen = torch.tensor([rank + 1.0])
    assert dt_dist.all_reduce(frozen, dist.ReduceOp.PRODUCT).item() == math.factorial(size)
    assert dt_dist.all_reduce(torch.ones(1, requires_grad=True), dist.ReduceOp.AVG).item() == 1
    assert dt_dist.all_reduce(torch.tensor([True])).view(torch.uint8).item() == 1
    assert dt_dist.all_reduce(torch.tensor(60000.0).half(), "mean").item() == 60000
    assert dt_dist.all_reduce(torch.tensor([1 if rank else 2**63], dtype=torch.uint64), "max").item() == 2**63
    dt_dist.check_in_sync(torch.tensor(float("nan")))
    for op in ("min", "max"):
        assert dt_dist.all_reduce(torch.eye(size)[rank].neg().sqrt(), op).isnan().all()
    assert dt_dist.broadcast_object(torch.ones(1, device=device())).device == device()


def test_special_cases(ranks):
    ranks.run(ranks.fit(2), _special_cases)


def _control_traffic(rank):
    with mock.patch.multiple(dist, all_reduce=None, all_gather=None, broadcast=None, barrier=None):
        dt_dist.barrier()  # no collective, so nothing on a GPU
    with dt_dist.Watchdog(60):
        dt_dist.all_reduce(torch.ones(1))
    store = Sync("").state.connection.store
    store.check(["dt"])  # a write gets no answer, so this rank's last one could otherwise arrive after the count
    dist.barrier()
    before = store.num_keys()
    dist.barrier()
    for _ in range(50):
        dt_dist.barrier()
    for _ in range(5):
        with dt_dist.Preemption(), dt_dist.Watchdog(60):
            dt_dist.all_reduce(torch.ones(1))
    dist.barrier()
    assert store.num_keys() == before
    dist.barrier()


def test_syncs_leave_no_keys(ranks):
    ranks.run(ranks.fit(4), _control_traffic)


def _numpy_source(rank):
    tensor = torch.tensor([rank])
    dt_dist.broadcast_tensors(tensor, src=np.int64(0))
    return tensor.item(), dt_dist.broadcast_object(rank, src=np.int64(0))


def test_the_source_may_be_a_numpy_int(ranks):
    assert set(ranks.run(ranks.fit(2), _numpy_source)) == {(0, 0)}

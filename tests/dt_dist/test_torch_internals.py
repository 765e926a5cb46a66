"""Each private name of torch that the package uses still exists, and importing does not depend on any."""

import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from dt_dist._accumulate import torch_internals as of_accumulate
from dt_dist._core import buckets, torch_internals
from dt_dist._core.sync.torch_internals import group_store, group_timeout

from ..programs import python
from ..ranks import device


def _groups(rank):
    world = dist.group.WORLD
    assert isinstance(group_store(world), dist.Store)
    assert group_timeout(world) == timedelta(seconds=47)
    assert torch_internals.live_groups() == [world]
    dist.all_reduce(torch.zeros(1, device=device()))
    before = torch_internals.collectives_started(world)
    dist.all_reduce(torch.zeros(1, device=device()))
    assert torch_internals.collectives_started(world) == before + 1


def test_many_tensors_at_once():
    layer = nn.BatchNorm1d(2)
    tensors = [of_accumulate.own_parameters(layer)["weight"].data, of_accumulate.own_buffers(layer)["running_var"]]
    of_accumulate.add_each(tensors, [torch.zeros(2), torch.ones(2)])
    of_accumulate.multiply_each(tensors, 2)
    flat = of_accumulate.concatenate(tensors)
    assert [part.tolist() for part in of_accumulate.split_like(flat, tensors)] == [[2, 2], [4, 4]]


def test_groups(ranks):
    ranks.run(1, _groups, group_timeout=47)


def _buckets(rank):
    wrapped = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).to(device()))
    assert buckets.can_regroup(wrapped)
    assert wrapped._has_rebuilt_buckets is False
    hooked = []
    wrapped.module.bias.register_hook(hooked.append)
    wrapped.module.bias.register_post_accumulate_grad_hook(hooked.append)
    buckets.regroup(wrapped, list(wrapped.parameters()))
    assert hooked == []
    assert not wrapped.reducer._rebuild_buckets()  # there is nothing left to regroup


def test_buckets(ranks):
    ranks.run(1, _buckets)


def test_copy_each():
    targets = [torch.zeros(1), torch.zeros(1)]
    torch_internals.copy_each(targets, [torch.ones(1), torch.full((1,), 2.0)])
    assert torch.cat(targets).tolist() == [1, 2]


def test_the_compile_wrapper():
    layer = nn.Linear(1, 1)
    assert torch_internals.inside_compile_wrapper(torch.compile(layer, backend="eager")) is layer
    assert torch_internals.inside_compile_wrapper(layer) is None


def test_an_optimizer_in_the_backward_pass():
    layer = nn.Linear(1, 1)
    assert buckets.can_regroup(layer)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own deprecations
        from torch.distributed.optim import _apply_optimizer_in_backward

        _apply_optimizer_in_backward(torch.optim.SGD, [layer.bias], {"lr": 1})
    assert not buckets.can_regroup(layer)


def test_importing_needs_none_of_them():
    source = """
        import torch
        c10d = torch.distributed.distributed_c10d
        del c10d._get_process_group_store, torch._foreach_copy_
        import dt_dist, dt_dist.compat
        print(dt_dist.rank())
    """
    assert python(source) == "0\n"

"""Each private name of torch that the package uses still exists, and importing does not depend on any."""

import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from dt_dist._common import torch_internals

from ..programs import python
from ..ranks import device


def _groups(rank):
    world = dist.group.WORLD
    assert isinstance(torch_internals.group_store(world), dist.Store)
    assert torch_internals.group_timeout(world) == timedelta(seconds=47)
    assert torch_internals.live_groups() == [world]
    dist.all_reduce(torch.zeros(1, device=device()))
    before = torch_internals.collectives_started(world)
    dist.all_reduce(torch.zeros(1, device=device()))
    assert torch_internals.collectives_started(world) == before + 1


def test_many_tensors_at_once():
    layer = nn.BatchNorm1d(2)
    tensors = [torch_internals.own_parameters(layer)["weight"].data, torch_internals.own_buffers(layer)["running_var"]]
    torch_internals.add_each(tensors, [torch.zeros(2), torch.ones(2)])
    flat = torch_internals.concatenate(tensors)
    assert [part.tolist() for part in torch_internals.split_like(flat, tensors)] == [[1, 1], [2, 2]]


def test_groups(ranks):
    ranks.run(1, _groups, group_timeout=47)


def _buckets(rank):
    wrapped = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).to(device()))
    assert torch_internals.can_rebuild_buckets()
    assert wrapped._has_rebuilt_buckets is False
    wrapped(torch.ones(1, device=device())).backward()
    torch_internals.rebuild_buckets(wrapped)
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


def test_gradient_hooks():
    parameter = nn.Parameter(torch.zeros(1))
    parameter.register_hook(abs)
    parameter.register_post_accumulate_grad_hook(id)
    assert [list(hooks.values()) for hooks in torch_internals.gradient_hooks(parameter)] == [[abs], [id]]


def test_an_optimizer_in_the_backward_pass():
    parameter = nn.Parameter(torch.zeros(1))
    assert not torch_internals.has_optimizer_in_backward(parameter)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own deprecations
        from torch.distributed.optim import _apply_optimizer_in_backward

        _apply_optimizer_in_backward(torch.optim.SGD, [parameter], {"lr": 1})
    assert torch_internals.has_optimizer_in_backward(parameter)


def test_importing_needs_none_of_them():
    source = """
        import torch
        c10d = torch.distributed.distributed_c10d
        del c10d._get_process_group_store, torch._foreach_copy_
        import dt_dist, dt_dist.compat
        print(dt_dist.rank())
    """
    assert python(source) == "0\n"

import copy

import pytest
import torch
from torch import nn

import dt_dist
from dt_dist._core import buckets

from ..ranks import device, patch


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(61, 61) for _ in range(6))
        self.layers[4].weight = self.layers[1].weight
        self.layers[2].requires_grad_(False)

    def forward(self, x):
        for index in (3, 0, 1, 5, 2, 4):  # not the order of registration
            x = self.layers[index](x).tanh()
        return x.square().mean()


def train(rank, net, steps, options):
    model = dt_dist.ddp(net, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=10.0)
    for step in steps:
        for part in range(2):
            with dt_dist.ddp_sync(model, part == 1):
                generator = torch.Generator().manual_seed(step * 100 + rank * 10 + part)
                model(torch.randn(8, 61, generator=generator).to(device())).backward()
        optimizer.step()
        optimizer.zero_grad()
    return copy.deepcopy(net)


def _resumes_exactly(rank, options):
    torch.manual_seed(0)
    net = Net().to(device())
    unbroken = train(rank, copy.deepcopy(net), range(6), options)
    resumed = train(rank, train(rank, net, range(3), options), range(3, 6), options)
    dt_dist.check_in_sync(resumed)
    return all(map(torch.equal, unbroken.parameters(), resumed.parameters()))


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize(
    "options",
    [{}, {"bucket_cap_mb": 0.02}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}],
    ids=str,
)
def test_a_resumed_run_sums_in_the_same_order(ranks, size, options):
    assert all(ranks.run(ranks.fit(size), _resumes_exactly, options))


def test_stock_ddp_does_not(ranks):
    if ranks.backend != "gloo":
        pytest.skip("whether the order shows depends on the backend's algorithm")
    assert not any(ranks.run(3, _resumes_exactly, {"exact": False}))


def _fallback(rank):
    with pytest.warns(UserWarning, match="with static_graph"):
        dt_dist.ddp(Net().to(device()), static_graph=True)
    patch(buckets, "can_regroup", lambda module: False)
    with pytest.warns(UserWarning, match="find_unused_parameters=True"):
        return _resumes_exactly(rank, {})


def test_without_the_private_api(ranks):
    assert all(ranks.run(ranks.fit(3), _fallback))


def _leaves_no_trace(rank):
    net = nn.Sequential(nn.Embedding(5, 3, sparse=device().type == "cpu"), nn.Linear(3, 1)).to(device())
    calls = []
    net[1].weight.register_hook(lambda grad: calls.append("hook"))
    net[1].weight.register_post_accumulate_grad_hook(lambda parameter: calls.append("post"))
    net[1].bias.grad = torch.ones(1, device=device())
    streams = torch.get_rng_state()
    with torch.no_grad():
        model = dt_dist.ddp(net)
    assert calls == []
    assert net[1].weight.grad is None
    assert net[1].bias.grad.item() == 1
    assert torch.equal(streams, torch.get_rng_state())
    model(torch.tensor([rank], device=device())).sum().backward()
    assert calls == ["hook", "post"]
    assert net[1].bias.grad.item() == 2

    compiled = torch.compile(model, backend="eager")
    assert dt_dist.unwrap(compiled) is dt_dist.unwrap(net) is net
    with dt_dist.ddp_sync(compiled, False), dt_dist.ddp_sync(net, False):
        assert not model.require_backward_grad_sync
    assert model.require_backward_grad_sync


def test_settling_leaves_no_trace_and_wrappers_are_seen_through(ranks):
    ranks.run(ranks.fit(2), _leaves_no_trace)

"""Weights, and what a forward pass changes beside the gradients."""

import copy
import hashlib
import json
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import dt_dist
from dt_dist._accumulate import tree_sum

from ..ranks import device, patch
from .test_accumulate import hash_of


def on_each_size(case):
    """The results of `case(group)` in each group that this rank is in, of 1, 2, 3 and 5 ranks."""
    patch(tree_sum, "_BUCKET_BYTES", 200)
    groups = {size: dist.new_group(range(size)) for size in (1, 2, 3, 5) if size <= dist.get_world_size()}
    return [case(group) for size, group in groups.items() if dist.get_rank() < size]


def _masked_prompts(group):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 6), nn.Tanh(), nn.Linear(6, 11)).to(device())
    tokens, targets = torch.randint(11, (2, 7, 20)).to(device())
    for row, answer_length in zip(targets, [1, 20, 0, 3, 17, 2, 9], strict=True):
        row[: 20 - answer_length] = -100  # the third row's loss is NaN
    whole = copy.deepcopy(model)
    nn.functional.cross_entropy(whole(tokens.flatten()), targets.flatten()).backward()
    parts = dt_dist.shard(list(zip(tokens, targets, strict=True)), group=group)
    weights = [0.1 * (target != -100).sum().item() for _, target in parts]  # their sum as floats depends on its order
    for part, target in dt_dist.accumulate(model, parts, seed=0, step=0, group=group, weights=weights):
        (nn.functional.cross_entropy(model(part), target) * 1.0).square().sqrt().backward()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    return hashlib.sha256(repr([each.grad.tolist() for each in model.parameters()]).encode()).hexdigest()


class Experts(nn.Module):
    """Its router's bias is moved after each step, away from the experts that got the most tokens."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(4, 3), nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.register_buffer("bias", torch.zeros(3))
        self.register_buffer("tokens_per_expert", torch.zeros(3, dtype=torch.int64))
        self.tokens_seen = 0

    def forward(self, x):
        scores = self.router(x).sigmoid()
        chosen = nn.functional.one_hot((scores + self.bias).argmax(-1), 3)
        self.tokens_per_expert += chosen.sum(0)
        self.tokens_seen += len(x)
        self.balance_loss = scores.mean()
        return sum(expert(x) * (scores * chosen)[:, [number]] for number, expert in enumerate(self.experts))

    def update(self):
        self.bias += 0.01 * (self.tokens_per_expert.float().mean() - self.tokens_per_expert).sign()
        counted = self.tokens_per_expert.sum().item()
        self.tokens_per_expert.zero_()
        return counted


class Quantiser(nn.Module):
    """Its codebook is a running average, which it writes through `.data` and by assignment."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(5, 4))
        self.register_buffer("uses", torch.zeros(5))
        self.register_buffer("sums", torch.zeros(5, 4))
        self.scale = torch.ones(4).to(device())

    def forward(self, x):
        chosen = nn.functional.one_hot((x[:, None] - self.codes).square().sum(-1).argmin(-1), 5).float()
        self.uses.data += chosen.sum(0)
        self.sums = self.sums + chosen.T @ x.detach()
        self.scale.lerp_(x.detach().abs().mean(0), 0.1)
        return (x + (chosen @ self.codes - x).detach()) / self.scale.clone()

    def update(self):
        self.codes.lerp_((self.sums + self.codes) / (self.uses[:, None] + 1), 0.1)
        counted = self.uses.sum().item()
        self.uses.zero_(), self.sums.zero_()
        return counted


MERGE = {"*.tokens_*": "sum", "*.uses": "sum", "*.sums": "sum", "*.scale": "mean"}


def _counting_model(group):
    torch.manual_seed(0)
    model = nn.Sequential(Experts(), nn.BatchNorm1d(4), Quantiser(), Experts()).to(device())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(3):
        parts = dt_dist.shard(torch.randn(35, 4).to(device()).chunk(7), group=group)
        for part in dt_dist.accumulate(model, parts, seed=0, step=step, group=group, merge=MERGE):
            (model(part).square().mean() + model[0].balance_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert [model[number].update() for number in (0, 2, 3)] == [35] * 3
    assert (model[0].tokens_seen, type(model[0].tokens_seen), model[1].num_batches_tracked) == (105, int, 3)
    return hash_of(model, optimizer), *model[2].scale.tolist()


def _both(rank):
    return on_each_size(_masked_prompts), on_each_size(_counting_model)


def test_weighted_gradients_and_merged_buffers_have_the_same_bits_on_any_ranks(ranks):
    for of_one_case in zip(*ranks.run(ranks.fit(5), _both), strict=True):
        assert len({result for of_one_rank in of_one_case for result in of_one_rank}) == 1


def run(model, body=None, parts=None, **options):
    for part in dt_dist.accumulate(model, parts or torch.randn(32, 4).chunk(8), seed=0, step=0, **options):
        (body or model)(part).sum().backward()


def test_equal_weights_change_no_bit_and_no_weight_gives_no_gradient():
    def gradient(weights):
        torch.manual_seed(0)
        run(model := nn.Linear(4, 1), weights=weights)
        return None if model.weight.grad is None else model.weight.grad.tolist()

    assert gradient(None) == gradient([0.3] * 8) == gradient(torch.full((8,), 7)) == gradient(np.ones(8))
    assert gradient([0] * 8) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1] * 7}, "7 weights for this rank's 8"),
        ({"weights": [-1] * 8}, "0 or more"),
        ({"weights": [float("nan")] * 8}, "finite"),
        ({"weights": 8}, "one number for each"),
        ({"weights": [torch.ones(3)] * 8}, "one number for each"),
        ({"merge": "sum"}, "must be a dict"),
        ({"merge": {"count": "add"}}, '"sum", "mean" or "first"'),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(nn.Linear(4, 1), **options)


def test_a_change_with_no_rule_is_an_error_whose_line_can_be_pasted():
    def build():
        return nn.Sequential(nn.Sequential(Experts(), Experts()), Quantiser())

    with pytest.raises(ValueError, match="the inner loop changes") as raised:
        run(build(), merge={"*.scale": "mean"})
    merge = json.loads(str(raised.value).partition("merge=")[2])
    names = ["*.*.tokens_per_expert", "*.*.tokens_seen", "*.uses"]
    assert merge == {"*.scale": "mean", "*.sums": "sum or mean", **dict.fromkeys(names, "sum")}
    with pytest.raises(ValueError, match="got '..sums': 'sum or mean'"):
        run(build(), merge=merge)
    run(model := build(), merge=merge | {"*.sums": "sum"})
    assert model[0][1].tokens_per_expert.sum() == model[1].uses.sum() == 32
    run(model := Experts(), merge={"*.tokens_*": "first"})
    assert model.tokens_per_expert.sum() == model.tokens_seen == 4


def test_the_mean_is_that_of_the_changes_and_a_count_keeps_its_type():
    model = nn.Linear(1, 1)
    model.register_buffer("level", torch.tensor(10.0, dtype=torch.bfloat16))
    model.register_buffer("count", torch.tensor(10, dtype=torch.int32))

    model.register_buffer("floor", torch.tensor(-torch.inf))

    def body(number):
        model.level += number
        model.count += number
        return model.weight

    run(model, body, [1, 2, 6], merge={"*": "mean"})
    assert (model.level.item(), model.count.item(), model.count.dtype) == (13, 13, torch.int32)
    assert model.floor == -torch.inf
    with pytest.raises(ValueError, match="the inner loop changes level, count|changes count, level"):
        run(model, body, [1])


def test_a_sum_needs_a_value_to_start_from():
    class Lazy(nn.Linear):
        def forward(self, x):
            self.total = x.sum(0) + getattr(self, "total", 0)
            return super().forward(x)

    with pytest.raises(ValueError, match='"total": "first"'):
        run(Lazy(4, 1))
    with pytest.raises(ValueError, match="from the start"):
        run(model := Lazy(4, 1), merge={"total": "sum"})
    model.total = torch.zeros(4)
    run(model, parts=[torch.ones(2, 4)] * 3, merge={"total": "sum"})
    assert model.total.tolist() == [6] * 4


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (torch.Generator, lambda generator: torch.rand((), generator=generator)),
        (np.random.default_rng, np.random.Generator.random),
        (random.Random, random.Random.random),
    ],
)
def test_a_layers_own_generator_is_refused_if_it_draws(make, draw):
    model = Experts()
    model.generator = make()
    run(model, merge=MERGE)
    with pytest.raises(ValueError, match="draws from generator"):
        run(model, lambda part: model(part) * draw(model.generator), merge=MERGE)


def test_a_module_that_changes_has_to_be_listed():
    student, teacher = nn.Linear(4, 4), nn.utils.spectral_norm(nn.Linear(4, 4)).requires_grad_(False)
    with pytest.raises(ValueError, match=r"changes Linear.weight_[uv] in a module that is not listed"):
        run(student, lambda part: student(part) - teacher(part))
    run([student, teacher], lambda part: student(part) - teacher(part))
    other = nn.Linear(4, 4)
    run(other, lambda part: other(part) - teacher.eval()(part))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_torchs_layers_may_hold_a_count_and_work_out_their_weights():
    model = nn.Sequential(nn.Linear(4, 4), nn.utils.weight_norm(nn.Linear(4, 4)).requires_grad_(False))
    teacher = nn.utils.weight_norm(nn.Linear(4, 4)).requires_grad_(False)
    model[0].calls = 0
    model[0].register_forward_hook(lambda layer, inputs, output: setattr(layer, "calls", layer.calls + 1))
    with pytest.raises(ValueError, match='merge={"..calls": "sum"}'):
        run(model)
    run(model, lambda part: model(part) - teacher(part), merge={"*.calls": "sum"})
    assert model[0].calls == 8


def test_a_metric_counts_this_ranks_microbatches():
    from torchmetrics import SumMetric

    model, apart = Experts(), SumMetric()
    model.within = SumMetric()
    run(model, lambda part: (apart.update(1), model.within.update(1), model(part))[2], merge=MERGE)
    assert apart.compute() == model.within.compute() == 8


def _later_drift(rank):
    """After the first step, the weights take turns to be compared."""
    patch(tree_sum, "_BUCKET_BYTES", 100)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20))).to(device())
    list(dt_dist.accumulate(model, [0], seed=0, step=0))
    model[13].weight.data += rank
    with pytest.raises(dt_dist.TensorMismatchError, match="'13.weight'"):
        [list(dt_dist.accumulate(model, [0], seed=0, step=step)) for step in range(1, 9)]
    with pytest.raises(dt_dist.TensorMismatchError, match="weights is left out on rank 0 but given"):
        next(dt_dist.accumulate(nn.ReLU(), [0], seed=0, step=0, weights=[1] if rank else None))


def test_ranks_that_come_to_differ_are_named_within_eight_steps(ranks):
    ranks.run(2, _later_drift)

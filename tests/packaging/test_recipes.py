"""The manual's recipes for accumulation give the results that it claims."""

import os

import pytest
import torch

from ..programs import ROOT
from .test_docs import blocks


def run_blocks(page, folder, code=None):
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    exec(compile("\n".join(code or blocks(ROOT / "docs" / page)), page, "exec"), names := {"__name__": "__main__"})
    return names


def _any_world_size(rank, folder):
    names = run_blocks("any-world-size.md", folder)
    model, dt_dist = names["model"], names["dt_dist"]
    two_passes = [each.grad.clone() for each in model.parameters()]
    model.zero_grad()
    if dt_dist.world_size() == 1:  # one graph over all microbatches, with the same dropout
        outputs = [model(part) for part in dt_dist.accumulate(model, names["parts"], seed=0, step=21)]
        left, right = torch.cat(outputs).chunk(2)
        torch.nn.functional.cross_entropy(left @ right.T, torch.arange(32, device=left.device)).backward()
        torch.testing.assert_close(two_passes, [each.grad for each in model.parameters()])
    return (names["score"], repr([each.tolist() for each in two_passes])), names["meters"].reduce()["loss"]


def test_the_score_and_the_contrastive_gradient_have_the_same_bits_on_any_ranks(ranks, tmp_path):
    sizes = {ranks.fit(size) for size in (1, 2, 3)}
    results = [ranks.run(size, _any_world_size, tmp_path / str(size), group=False)[0] for size in sizes]
    assert len({bits for bits, _ in results}) == 1
    assert [loss for _, loss in results] == pytest.approx([results[0][1]] * len(sizes), rel=1e-12)


def _ddp_recipe(rank, folder):
    first = blocks(ROOT / "docs/accumulation.md")[0].replace("range(3)", "range(1)")
    names = run_blocks("accumulation.md", folder, [first.partition("    optimizer.step()")[0]])
    net, whole = names["dt_dist"].unwrap(names["model"]), names["dt_dist"].all_gather(names["batch"])
    whole = whole.to(net.weight.device)
    expected = torch.autograd.grad(net(whole)[whole[:, 0] > 0].square().mean(), [net.weight])
    torch.testing.assert_close([net.weight.grad], list(expected))


def test_the_ddp_recipe_gives_the_mean_over_all_tokens(ranks, tmp_path):
    ranks.run(ranks.fit(2), _ddp_recipe, tmp_path, group=False)

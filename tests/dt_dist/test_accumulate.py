"""The same bits on any number of ranks."""

import copy
import hashlib
import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import dt_dist
from dt_dist._accumulate import tree_sum

from ..played_cuda import is_playing
from ..programs import run, script, torchrun
from ..ranks import device, patch


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11)
        self.head.weight = self.embed.weight
        self.frozen, self.branch, self.unused = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6), nn.Linear(2, 2)
        self.norm, self.dropout = nn.BatchNorm1d(6), nn.Dropout(0.3)
        self.mix = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))  # its forward pass reads what it updates
        self.filter = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("ones", torch.ones(1).expand(6), persistent=False)

    def forward(self, tokens):
        hidden = self.dropout(self.norm(self.frozen(self.embed(tokens.flatten())))) * self.ones
        self.mean = 0.9 * self.mean + 0.1 * hidden.detach().mean().to(self.mean.dtype)
        if tokens[0, 0] < 3:
            hidden = self.branch(hidden)
        hidden = hidden + self.filter(hidden[:2, :4].reshape(1, 2, 2, 2)).sum()
        return self.head(self.mix(hidden) + self.mean)


def parts_of(step, count):
    generator = torch.Generator().manual_seed(step)
    return [torch.randint(11, (3, 2 + index % 3), generator=generator).to(device()) for index in range(count)]


def hash_of(*objects):
    tensors = []
    for each in objects:
        state = each.state_dict()
        tensors += (
            state.values() if isinstance(each, nn.Module) else [v for s in state["state"].values() for v in s.values()]
        )
    return hashlib.sha256(repr([tensor.tolist() for tensor in tensors]).encode()).hexdigest()


def train(count, group=None, *, dtype=torch.float32, scaled=False, compiled=False, where=None):
    torch.manual_seed(0)
    where = where or device()
    net = Net().to(where, dtype)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, eps=1e-3)
    # The scale begins too high, so that steps are skipped.
    scaler = torch.amp.GradScaler(where.type, init_scale=2.0**17, backoff_factor=0.01, enabled=scaled)
    model, update = net, optimizer.step
    if compiled:
        net.head.compile(backend="aot_eager", dynamic=True)
        model, update = torch.compile(net, backend="eager"), torch.compile(update, backend="eager")
    for step in range(4):
        factor = 1 + float(torch.rand(())) if step else 1
        for tokens in dt_dist.accumulate(
            model,
            dt_dist.shard(parts_of(step, count), group=group),
            seed=1,
            step=step,
            group=group,
            merge={"mean": "first"},
        ):
            tokens = tokens.to(where)
            with torch.autocast(where.type, torch.float16, enabled=scaled):
                loss = nn.functional.cross_entropy(net(tokens).float(), tokens.flatten())
            scaler.scale(loss * factor * (random.random() + np.random.rand())).backward()
        assert net.unused.weight.grad is None
        assert net.filter.weight.grad.stride() == net.filter.weight.stride()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        scaler.step(optimizer) if scaled else update()
        scaler.update()
        optimizer.zero_grad()
    assert net.norm.num_batches_tracked == 4
    assert optimizer.state
    assert all(parameter.isfinite().all() for parameter in net.parameters())
    assert not scaled or scaler.get_scale() < 2**17
    return hash_of(net, optimizer)


def train_two_models(count, group):
    torch.manual_seed(0)
    generator, critic = nn.Linear(2, 2).to(device()), nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)).to(device())
    optimizers = [torch.optim.Adam(each.parameters()) for each in (generator, critic)]
    for step in range(3):
        for phase, optimizer in enumerate(optimizers):
            parts = dt_dist.shard([4] * count, group=group)
            for size in dt_dist.accumulate([generator, critic], parts, seed=phase, step=step, group=group):
                critic(generator(torch.randn(size, 2, device=device()))).square().mean().backward()
            optimizer.step()
            for each in optimizers:
                each.zero_grad(set_to_none=False)
    return hash_of(generator, critic, *optimizers)


class Odd(nn.Module):
    """It has a cache that grows along with a number, buffers that swap, and gradients of unusual kinds."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
        self.z = nn.Parameter(torch.ones(2, dtype=torch.complex64))
        self.longest = 0
        for name, value in {"cache": None, "now": torch.zeros(()), "before": torch.zeros(())}.items():
            self.register_buffer(name, value)

    def forward(self, length, complex_too):
        if length > self.longest:
            self.longest, self.cache = torch.tensor(length), torch.rand(length, device=self.a.device)
        self.before, self.now = self.now, self.now + 1
        shared = (self.a.view(2, 2) + self.b.view(2, 2)).square().sum()
        return self.cache[length - 1] * shared + ((self.z.conj() * 1j).abs().sum() if complex_too else 0)


def train_odd(group, complex_too):
    model = Odd().to(device())
    if not complex_too:
        del model.z
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        lengths = dt_dist.shard([2 + step, 9, 5, 1, 7], group=group)
        for length in dt_dist.accumulate(model, lengths, seed=0, step=step, group=group, merge={"*": "first"}):
            model(length, complex_too).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (model.longest, len(model.cache), model.now, model.before) == (4, 4, 3, 2)
    return hash_of(model)


CASES = {
    "odd": lambda group: train_odd(group, False),
    "odd and complex": lambda group: train_odd(group, True),
    **{f"{count} microbatches": lambda group, count=count: train(count, group) for count in (5, 7, 8, 12)},
    "bfloat16": lambda group: train(7, group, dtype=torch.bfloat16),
    "float16": lambda group: train(7, group, dtype=torch.float16),
    "GradScaler": lambda group: train(7, group, scaled=True),
    "two models": lambda group: train_two_models(7, group),
}


def _on_each_size(rank):
    patch(tree_sum, "_BUCKET_BYTES", 200)
    groups = [dist.new_group(range(size)) for size in range(1, dist.get_world_size() + 1)]
    return {name: [case(group) for group in groups[rank:]] for name, case in CASES.items()}


def test_the_same_bits_on_one_to_five_ranks(ranks):
    results = ranks.run(ranks.fit(5), _on_each_size)
    hashes = {name: {each for result in results for each in result[name]} for name in CASES}
    assert {name: len(found) for name, found in hashes.items()} == dict.fromkeys(CASES, 1)
    assert len(set.union(*hashes.values())) == len(CASES)


def _train(rank, options):
    import warnings

    warnings.simplefilter("ignore")  # the compiler's own
    return train(5, **options)


def test_compiled(ranks):
    assert len({each for size in (1, 2) for each in ranks.run(ranks.fit(size), _train, {"compiled": True})}) == 1


def test_no_group_equals_ranks_that_share_a_device(ranks):
    ranks.fit(1)
    options = {"where": torch.device("cuda:0" if ranks.backend == "nccl" else "cpu")}
    gloo = ranks.over_gloo()
    assert len({*gloo.run(1, _train, options, group=False), *gloo.run(3, _train, options)}) == 1


def _against_one_batch(rank):
    torch.manual_seed(0)
    model, data = (
        nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).to(device()),
        torch.randn(28, 3).to(device()),
    )
    whole, draws = copy.deepcopy(model), []
    for step in range(2):  # with no zero_grad, the second adds to the first
        whole(data).square().mean().backward()
        for part in dt_dist.accumulate(model, dt_dist.shard(data.chunk(7)), seed=0, step=step):
            model(part).square().mean().backward()
            draws += [torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()]
        for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
    return draws


def test_the_gradient_is_that_of_one_batch_and_no_two_microbatches_draw_alike(ranks):
    draws = [draw for each in ranks.run(ranks.fit(3), _against_one_batch) for draw in each]
    assert len(set(draws)) == len(draws) == 2 * 7 * 3


def _misuse(rank):
    size = dist.get_world_size()
    is_last = rank == size - 1

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)).to(device())

    model, parts = build(), [torch.rand(3, 2, device=device())] * (2 + rank)
    optimizer = torch.optim.SGD(model.parameters())

    def run(body=None, model=model, parts=parts, step=0):
        for part in dt_dist.accumulate(model, parts, seed=0, step=step):
            (body or model)(part).sum().backward()

    def refused(message, *args, **options):
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            run(*args, **options)

    refused(f"no microbatch for rank {size - 1}", parts=[] if is_last else parts)
    refused("needs a list of microbatches", parts=parts[0])
    wrapped = nn.parallel.DistributedDataParallel(build())
    refused("cannot hold a DistributedDataParallel", model=wrapped)
    refused("has communicated", wrapped, model=wrapped.module)
    refused("cannot hold a SyncBatchNorm", model=nn.SyncBatchNorm(2))
    torch.manual_seed(0)
    table = nn.Embedding(2, 2, sparse=True).to(device())
    if not is_playing():  # which has no sparse tensors
        refused("sparse gradient", lambda part: table(part.long()), model=table)
    growing = build()
    refused("added the buffer 'cache'", lambda x: growing.register_buffer("cache", x) or growing(x), model=growing)
    refused("a module or a list", model=growing.children())
    refused("within the inner loop|left early", lambda part: optimizer.step())
    refused("needs all ranks|left early", lambda part: dt_dist.barrier() or model(part)) if size > 1 else None

    # What follows happens on one rank only. The step is dropped on all, and the next one works.
    with pytest.raises(ZeroDivisionError if is_last else dt_dist.RankError, match=None if is_last else "left early"):
        run(lambda part: model(part) * (1 // (not is_last)))

    def leave_early():
        for part in dt_dist.accumulate(model, parts, seed=0, step=0):
            model(part).sum().backward()
            if is_last:
                break
        optimizer.step()

    with pytest.raises(RuntimeError, match="left early"):
        leave_early()
    assert (model[0].num_batches_tracked, model[1].weight.grad) == (0, None)
    run()
    optimizer.step()

    scale = nn.Parameter(torch.ones(1, device=device()))
    optimizer.add_param_group({"params": [scale]})
    run(lambda part: model(part) * scale)
    with pytest.raises(RuntimeError, match=r"float32\[1\] whose gradient has not been averaged"):
        optimizer.step()
    optimizer.zero_grad()
    run(lambda part: model(part) * scale, model=[model, nn.ParameterList([scale])])
    optimizer.step()

    if size > 1:
        refused("step is 0 on rank 0 but 1", step=rank)
        model[1].bias.grad += rank
        refused("the gradient of '1.bias' is")
        model[1].weight.data += rank
        refused("'1.weight' is .* on rank 0 but")


@pytest.mark.parametrize("size", [1, 2])
def test_misuse_raises_on_all_ranks(ranks, size):
    ranks.run(size, _misuse)


def test_a_crash_with_the_iterator_in_a_variable_ends_the_job(tmp_path):
    source = """
        import torch, dt_dist
        dt_dist.init("gloo", timeout=600)
        inner = dt_dist.accumulate(torch.nn.ReLU(), [0], seed=0, step=0)
        for part in inner:
            1 / (1 - dt_dist.rank())
    """
    assert "ZeroDivisionError" in run([*torchrun(2), script(tmp_path, source)], status=1)


def test_the_seeds_are_pinned():
    draws = [torch.initial_seed() for _ in dt_dist.accumulate(nn.Linear(1, 1), [0, 1], seed=0, step=3)]
    key = int.from_bytes(hashlib.sha256(b"accumulate 1 0").digest()[4:8], "little")
    assert draws == [key + 9, key + 10]


def _other_weights(rank, change):
    torch.manual_seed(0)
    model = nn.Linear(4, 4, bias=False).to(device())
    if rank == 1:
        model.weight.data = change(model.weight.data).contiguous()
    with pytest.raises(dt_dist.TensorMismatchError, match="'weight'"):
        next(dt_dist.accumulate(model, [0], seed=0, step=0))


@pytest.mark.parametrize("change", [torch.neg, torch.t])
def test_weights_that_differ_only_in_sign_or_order(ranks, change):
    ranks.run(2, _other_weights, change)


def test_the_tree_above_the_ranks_is_that_of_one_rank():
    """Text stands in for the gradients, so the result shows each addition."""

    def by_halves(start, end):
        middle = start + (1 << (end - start - 1).bit_length() - 1 if end - start > 1 else 0)
        return f"({by_halves(start, middle)}+{by_halves(middle, end)})" if end - start > 1 else str(start)

    rng = random.Random(0)
    for _ in range(200):
        counts = [rng.randint(1, 9) for _ in range(rng.choice([1, 2, 7, 100]))]
        starts = []
        for rank, count in enumerate(counts):
            first, pushed = sum(counts[:rank]), []
            for index in range(first, first + count):
                tree_sum.push(pushed, tree_sum.Subtree(index, 1, []))
            assert list(tree_sum._starts_of_subtrees(first, count)) == [each.start for each in pushed]
            starts += [each.start for each in pushed]
        sums = [by_halves(start, end) for start, end in itertools.pairwise([*starts, sum(counts)])]
        for left, right in itertools.chain(*tree_sum._levels(starts)):
            sums[left] = f"({sums[left]}+{sums[right]})"
        assert sums[0] == by_halves(0, sum(counts))

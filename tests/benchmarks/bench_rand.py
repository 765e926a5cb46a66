import itertools
import statistics
from functools import partial

import torch
from accelerate import skip_first_batches
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import dt_rand

from .bench_loop import Rows
from .measure import extra_memory, interleave
from .report import bound, compare


def _stacked(rows, width):
    generators = [torch.Generator().manual_seed(seed) for seed in range(rows)]
    ours = dt_rand.StackedRandomGenerator("cpu", range(rows))
    cases = {
        "ours": lambda: ours.randn((rows, width)),
        "stack of `randn`": lambda: torch.stack([torch.randn(width, generator=g) for g in generators]),
        "plain `randn`": lambda: torch.randn(rows, width),
    }
    return interleave(cases, 101)


def _keyed(rows, width):
    noise, ids = dt_rand.KeyedNoise(0), torch.arange(rows)
    cases = {
        "ours": lambda: noise.randn(ids, (width,)),
        "a generator per row": lambda: torch.stack(
            [torch.randn(width, generator=torch.Generator().manual_seed(i)) for i in range(rows)]
        ),
        "plain `randn`": lambda: torch.randn(rows, width),
    }
    return interleave(cases, 31)


def _first_batch(length, step):
    return next(iter(dt_rand.step_loader(range(length), 32, seed=0, start_step=step)))


def _shuffled(kind, data):
    return kind(data, 64, shuffle=True)


def _resumed_at_90_percent():
    data = Rows(torch.zeros(1_000_000, 1))
    position = 9 * len(data) // 64 // 10
    first = (
        dt_rand.ResumableLoader(_shuffled(DataLoader, data)),
        StatefulDataLoader(range(len(data)), 64, shuffle=True),
    )
    passes = [iter(loader) for loader in first]
    for batches in passes:
        next(itertools.islice(batches, position - 1, None))
    our_state, their_state = (loader.state_dict() for loader in first)

    def resumed(loader, state):
        loader.load_state_dict(state)
        return next(iter(loader))

    cases = {
        "ours": lambda: resumed(dt_rand.ResumableLoader(_shuffled(DataLoader, data)), our_state),
        "Accelerate": lambda: next(iter(skip_first_batches(_shuffled(DataLoader, data), position))),
        "torchdata": lambda: resumed(_shuffled(StatefulDataLoader, data), their_state),
    }
    return interleave(cases, 15)


def _first_mixed_batch(step):
    mixture = dt_rand.Mixture({str(n): range(10**7) for n in range(100)}, {str(n): n + 1 for n in range(100)})
    return next(iter(dt_rand.step_loader(mixture, 256, seed=0, start_step=step)))


def _data_rows():
    peers = ["Accelerate", "torchdata"]
    name = "`ResumableLoader`, first batch at 90% of a million samples"
    yield compare(name, _resumed_at_90_percent(), peers=peers, within=dict.fromkeys(peers, 1.5))
    data = Rows(torch.zeros(40_000, 8))
    for size in (32, 8):
        plain = DataLoader(data, size, shuffle=True)
        ours = dt_rand.ResumableLoader(plain)
        times = interleave({"ours": partial(list, ours), "plain": partial(list, plain)}, 7)
        added = statistics.median(a - b for a, b in zip(times["ours"], times["plain"], strict=True)) / len(data)
        yield bound(f"`ResumableLoader` over its loader, per sample in batches of {size}", added * 1e6, 25, "µs")
    cases = {"ours": lambda: _first_mixed_batch(10**9), "step 0": lambda: _first_mixed_batch(0)}
    name = "A mixture of 100 sources, first batch at step 10^9"
    yield compare(name, interleave(cases, 21), limit=["step 0"], within={"step 0": 1.5})
    yield bound("The same mixture, memory", extra_memory(cases["ours"]), 2, "MiB")


def rows():
    torch.set_num_threads(1)
    for kind, times, hand, shape, target in (
        ("Stacked `randn`", _stacked, "stack of `randn`", (4096, 128), {"faster": {"stack of `randn`": 1.5}}),
        ("Stacked `randn`", _stacked, "stack of `randn`", (256, 4096), {"within": {"plain `randn`": 1.15}}),
        ("`KeyedNoise.randn`", _keyed, "a generator per row", (4096, 128), {"faster": {"a generator per row": 3}}),
        ("`KeyedNoise.randn`", _keyed, "a generator per row", (65536, 4), {"faster": {"a generator per row": 100}}),
        ("`KeyedNoise.randn`", _keyed, "a generator per row", (256, 4096), {"within": {"plain `randn`": 4}}),
    ):
        yield compare(f"{kind}, {shape[0]} x {shape[1]}", times(*shape), hand=[hand], limit=["plain `randn`"], **target)
    scratch = extra_memory(lambda: dt_rand.KeyedNoise(0).randn([0, 1], (2**26,))) - 512
    yield bound("`KeyedNoise.randn`, scratch memory for 512 MiB", max(scratch, 0), 16, "MiB")

    cases = {"ours": lambda: _first_batch(10**9, 10**9), "step 0 of 2,000": lambda: _first_batch(2000, 0)}
    yield compare(
        "`step_loader`, first batch at step 10^9 of 10^9 samples",
        interleave(cases, 41),
        limit=["step 0 of 2,000"],
        within={"step 0 of 2,000": 2},
    )
    yield bound("The same, memory", extra_memory(cases["ours"]), 1, "MiB")
    data = Rows(torch.zeros(40_000, 8))
    loaders = {
        "ours": dt_rand.step_loader(data, 32, seed=0),
        "plain": torch.utils.data.DataLoader(data, 32, shuffle=True),
    }
    times = interleave({k: lambda v=v: list(itertools.islice(v, 500)) for k, v in loaders.items()}, 7)
    added = statistics.median(a - b for a, b in zip(times["ours"], times["plain"], strict=True)) / (500 * 32)
    yield bound("`step_loader` over a shuffled `DataLoader`, per sample", added * 1e6, 50, "µs")
    yield from _data_rows()

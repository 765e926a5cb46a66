import collections
import itertools
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from dt_rand import Mixture, StepSampler, step_loader

from .test_loader import Augmented, take

pytestmark = pytest.mark.cpu_only

NAMES = "abcdefghi"
WEIGHTS = st.dictionaries(st.sampled_from(NAMES), st.integers(0, 9) | st.floats(0.001, 1000), min_size=1).filter(
    lambda weights: any(weights.values())
)


def staged(values):
    return st.tuples(values, st.dictionaries(st.integers(1, 29), values, max_size=3)).map(
        lambda both: {0: both[0], **both[1]}
    )


def at(stages, step):
    return stages[max(first for first in stages if first <= step)]


def length(name):
    return 3 + 2 * NAMES.index(name)


def mixture_of(stages):
    names = dict.fromkeys(name for weights in stages.values() for name in weights)
    return Mixture({name: [(name, index) for index in range(length(name))] for name in names}, stages)


def batches(stages, sizes, **options):
    return take(step_loader(mixture_of(stages), sizes, seed=1, collate_fn=list, seeding=None, **options), 30)


@given(staged(WEIGHTS), staged(st.integers(1, 20)))
def test_shares_are_within_the_stated_bound_and_counted(stages, sizes):
    used = {name for weights in stages.values() for name in weights if weights[name]}
    levels = math.ceil(math.log2(len(used)))
    mixture, total = mixture_of(stages), collections.Counter()
    for step, batch in enumerate(batches(stages, sizes)):
        if step in stages:
            in_stage, bound = collections.Counter(), levels if step else levels / 2
        assert len(batch) == at(sizes, step)
        in_stage.update(name for name, _ in batch)
        total.update(name for name, _ in batch)
        weights = {name: Fraction(weight) for name, weight in at(stages, step).items()}
        for name in used:
            share = in_stage.total() * weights.get(name, 0) / sum(weights.values())
            assert abs(in_stage[name] - share) <= (bound + 1e-9 if share else 0)
        assert collections.Counter(mixture.counts(step + 1, sizes)) == total


@given(staged(WEIGHTS), staged(st.integers(1, 20)))
def test_each_source_goes_through_whole_epochs(stages, sizes):
    seen = collections.defaultdict(list)
    for name, index in itertools.chain.from_iterable(batches(stages, sizes)):
        seen[name].append(index)
    for name, indices in seen.items():
        for start in range(0, len(indices), length(name)):
            epoch = indices[start : start + length(name)]
            assert len(set(epoch)) == len(epoch)


@given(staged(WEIGHTS), staged(st.integers(1, 20)), st.integers(1, 29), WEIGHTS, st.integers(1, 20))
def test_editing_a_stage_changes_nothing_before_it(stages, sizes, step, weights, size):
    edited = {first: dict(reversed(old.items())) for first, old in stages.items()} | {step: weights}
    before, after = batches(stages, sizes, with_index=True), batches(edited, sizes | {step: size}, with_index=True)
    for (old_ids, old), (new_ids, new) in zip(before[:step], after[:step], strict=True):
        assert (old_ids.tolist(), old) == (new_ids.tolist(), new)


def test_a_small_share_is_met_over_many_short_stages():
    mixture = Mixture({"a": [0], "b": [0], "c": [0]}, {step: {"a": 49, "b": 50, "c": 1} for step in range(1000)})
    assert mixture.counts(1000, 4) == {"a": 1960, "b": 2000, "c": 40}


@given(st.integers(1, 50), staged(st.integers(1, 20)))
def test_a_change_of_batch_size_repeats_and_skips_nothing(count, sizes):
    stream = list(itertools.chain.from_iterable(take(StepSampler(count, sizes, seed=0), 40)))
    assert stream == StepSampler(count, len(stream), seed=0).indices(0)


def _steps(rank, start):
    mixture = Mixture(
        {"a": Augmented(), "b": torch.utils.data.Subset(Augmented(), range(5))}, {0: {"a": 1}, "2": {"a": 1, "b": 2}}
    )
    loader = step_loader(mixture, {0: 12, 3: 24}, seed=3, start_step=start, num_workers=rank % 2)
    return take(loader, 5 - start)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_global_batches_and_augmentation_ignore_the_ranks(ranks, size):
    unbroken = _steps(0, 0)
    assert [len(batch) for batch in unbroken] == [12, 12, 12, 24, 24]
    for step, parts in enumerate(zip(*ranks.run(size, _steps, 1), strict=True), 1):
        assert torch.equal(torch.cat(parts), unbroken[step])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": 1, "c": 1}, "name 'c', which is not among the sources: a, b"),
        ({"a": 1}, "source 'b' has no weight"),
        ({"a": 1, "b": -1}, "give 'b' -1"),
        ({"a": 1, "b": math.nan}, "give 'b' nan"),
        ({"a": 1, "b": None}, "give 'b' None"),
        ({0: {"a": 1, "b": 1}, 5: {"a": 0}}, "the weights at step 5 are all 0"),
        ({0: {"a": 1, "b": 1}, 5: 1}, "at step 5 must be a dict"),
        ({5: {"a": 1, "b": 1}}, r"no stage for step 0, only for \[5\]"),
        ({0: {"a": 1, "b": 1}, 0.5: {"a": 1}}, "a first step in Mixture's weights must be a whole number.*0.5"),
        ({0: {"a": 1, "b": 1}, "0": {"a": 1}}, "two stages for step 0"),
        ({}, "are all 0"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        Mixture({"a": [0], "b": [0]}, weights)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({0: 4, 9: 0}, "global_batch_size at step 9 must be"),
        ({0: 4, 9: 5}, "global_batch_size=5 at step 9 does not divide"),
        ({}, "no stage for step 0"),
    ],
)
def test_bad_batch_sizes(sizes, message):
    with pytest.raises(ValueError, match=message):
        step_loader(range(9), sizes, seed=0, rank=0, world_size=2)


def test_bad_sources_and_a_loader_that_would_ignore_the_weights():
    with pytest.raises(ValueError, match="source 'a' is empty"):
        Mixture({"a": []}, {"a": 1})
    with pytest.raises(TypeError, match="source 'a' needs __len__"):
        Mixture({"a": iter([1])}, {"a": 1})
    with pytest.raises(TypeError, match="Pass it to step_loader"):
        list(DataLoader(Mixture({"a": [0]}, {"a": 1})))

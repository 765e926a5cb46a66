"""What a ResumableLoader says when a resume cannot be exact. Each error's advice is followed."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, random_split

import dt_rand
from dt_rand import ResumableLoader

BOTH = pytest.mark.parametrize("seed", [None, 0], ids=["recorded", "seeded"])


def stopped_and_resumed(make, stop, change=lambda batch: None):
    """The rest of the second epoch, unbroken and resumed."""
    first = make()
    list(first)
    batches = iter(first)
    for batch in itertools.islice(batches, stop):
        change(batch)
    state, rng = first.state_dict(), dt_rand.GlobalRNG().state_dict()
    expected = repr(list(batches))
    second = make()
    second.load_state_dict(state)
    dt_rand.GlobalRNG().load_state_dict(rng)
    return expected, repr(list(second))


class Rows:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.function(index)


@BOTH
def test_cycle_is_refused_at_the_first_save_or_the_end_of_the_first_epoch(seed):
    for act in (lambda loader, batches: loader.state_dict(), lambda loader, batches: [next(batches) for _ in range(3)]):
        batches = itertools.cycle(loader := ResumableLoader(DataLoader(range(3)), seed=seed))
        next(batches)
        with pytest.raises(RuntimeError, match=r"Use itertools.chain.from_iterable\(itertools.repeat\(loader\)\)"):
            act(loader, batches)


@BOTH
def test_an_iterator_that_is_never_advanced_is_not_an_epoch(seed):
    loader = ResumableLoader(DataLoader(range(3)), seed=seed)
    iter(loader)
    assert (len(list(loader)), loader.epoch) == (3, 1)


@BOTH
def test_a_batch_that_raises_is_followed_by_the_next(seed):
    batches = iter(ResumableLoader(DataLoader(Rows(lambda index: 1 // (index - 1))), seed=seed))
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert len(list(batches)) == 6


@BOTH
def test_content_that_cannot_be_made_again(seed):
    def make(**options):
        return ResumableLoader(DataLoader(Rows(lambda index: (index, time.time_ns()))), seed=seed, **options)

    with pytest.raises(ValueError, match="batch 2 is not what it was.*verify=False"):
        stopped_and_resumed(make, 3)
    assert stopped_and_resumed(lambda: make(verify=False), 3)[1].count("[tensor(") == 5


@BOTH
def test_the_loop_may_change_a_batch_in_place(seed):
    def make():
        rows = Rows(lambda index: {"a": torch.rand(2), "b": np.random.rand(2), "c": [index]})
        return ResumableLoader(DataLoader(rows, None, collate_fn=dict), seed=seed)

    def change(batch):
        batch["a"].zero_(), batch["b"].fill(0), batch["c"].clear(), batch.clear()

    expected, resumed = stopped_and_resumed(make, 3, change)
    assert resumed == expected


def test_a_stream_that_draws_in_turns_with_the_loop():
    class Stream(IterableDataset):
        def __iter__(self):
            return (random.random() for _ in range(400))

    def make(**options):
        return ResumableLoader(DataLoader(Stream()), **options)

    with pytest.raises(ValueError, match="cannot be saved .* Python's global generator in turns .* pass seed="):
        stopped_and_resumed(make, 300, lambda batch: random.random())
    expected, resumed = stopped_and_resumed(lambda: make(seed=0), 300, lambda batch: random.random())
    assert resumed == expected


@BOTH
def test_a_save_on_the_last_batch_says_why_the_epoch_is_empty(seed, capsys):
    assert stopped_and_resumed(lambda: ResumableLoader(DataLoader(range(2)), seed=seed), 2) == ("[]", "[]")
    (line,) = capsys.readouterr().err.splitlines()
    assert "on the last batch of epoch 1" in line


def test_what_cannot_be_wrapped(monkeypatch):
    with pytest.raises(TypeError, match="Wrap the loader itself"):
        ResumableLoader(iter(DataLoader(range(2))))
    with pytest.raises(TypeError, match="this is a list. Leave out seed="):
        ResumableLoader([1, 2], seed=0)
    assert stopped_and_resumed(lambda: ResumableLoader([1, 2]), 1) == ("[2]", "[2]")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    state = ResumableLoader([1, 2]).state_dict()
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ValueError, match="Each rank must save and load its own"):
        ResumableLoader([1, 2]).load_state_dict(state)


MODULE_RNG = np.random.default_rng(0)


def _in_a_closure():
    rng = random.Random(0)
    return lambda index: rng.random()


def _on_a_class():
    class Transform:
        R = np.random.RandomState(0)

        def __call__(self, index):
            return self.R.rand()

    return Transform()


def _in_a_slot_far_down():
    class Link:
        __slots__ = ("inner",)

        def __init__(self, inner):
            self.inner = inner

        def __call__(self, index):
            return self.inner(index) if callable(self.inner) else self.inner.random()

    link = random.Random(0)
    for _ in range(20):
        link = Link(link)
    return link


def _in_a_global():
    MODULE_RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
    return lambda index: MODULE_RNG.random()


def _made_at_its_first_use():
    made = {}
    return lambda index: made.setdefault("rng", random.Random(0)).random()


HIDING_PLACES = [_in_a_closure, _on_a_class, _in_a_slot_far_down, _in_a_global, _made_at_its_first_use]


def _split(transform):
    return random_split(Rows(transform), [6, 2], torch.Generator().manual_seed(0))[0]


@BOTH
@pytest.mark.parametrize("transform", HIDING_PLACES)
def test_generators_are_found_wherever_they_are(transform, seed):
    expected, resumed = stopped_and_resumed(lambda: ResumableLoader(DataLoader(_split(transform()), 2), seed=seed), 1)
    assert resumed == expected


@pytest.mark.parametrize("transform", HIDING_PLACES)
def test_a_step_loader_seeds_them_too(transform):
    def batches(start):
        loader = dt_rand.step_loader(_split(transform()), 2, seed=0, start_step=start)
        return [batch.tolist() for batch in itertools.islice(loader, 4 - start)]

    assert batches(0)[2:] == batches(2)
    assert len({value for batch in batches(0) for value in batch}) == 8


def test_a_step_loader_in_the_state():
    def make(length=9, size=2, seed=0):
        return dt_rand.step_loader(range(length), size, seed=seed)

    batches = iter(first := make())
    list(itertools.islice(batches, 3))
    state, expected = first.state_dict(), next(batches).tolist()
    for changed, message in [
        (make(10), r"len\(dataset\) was 9"),
        (make(size=3), "so far was 6"),
        (make(seed=1), "seed"),
    ]:
        with pytest.raises(ValueError, match=f"{message}.*{{0: old, 3: new}}"):
            changed.load_state_dict(state)
    for same in (make(), make(size={0: 2, 3: 4})):
        same.load_state_dict(state)
        assert next(iter(same)).tolist()[:2] == expected


def test_a_mixture_in_the_state_may_gain_a_source_but_not_grow_one():
    def make(length, **later):
        mixture = dt_rand.Mixture({"a": range(length), "b": range(5)}, {0: {"a": 1}, 9: {"a": 1, "b": 0, **later}})
        return dt_rand.step_loader(mixture, 2, seed=0)

    next(iter(first := make(4)))
    make(4, b=1).load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="the length of 'a' was 4 and is now 5"):
        make(5).load_state_dict(first.state_dict())

"""Random nested objects, edited between starts and resumed on other numbers of ranks.

A resume must give what the edited program would hold if it had made the run's changes itself.
"""

import argparse
import collections
import contextlib
import copy
import dataclasses
import io
import pathlib
import random
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from dt_ckpt import Checkpointer

from .test_kinds import bytes_in

pytestmark = pytest.mark.cpu_only

MARKER = "do-not-store"
STEPS = 15  # in each start


class Plain:
    pass


@dataclasses.dataclass
class Fields:
    pass


class Scores(dict):
    pass


class Layer(nn.Module):
    pass


class Descent(torch.optim.SGD):
    def __init__(self):
        super().__init__([nn.Parameter(torch.zeros(1))])


HOLDERS = (Plain, Fields, argparse.Namespace, Layer, Descent, dict, collections.OrderedDict, Scores)


def slots(holder):
    """The mapping that holds a holder's values. Their keys begin with an underscore and a digit."""
    return holder if isinstance(holder, dict) else vars(holder)


def own(holder):
    return {key: value for key, value in slots(holder).items() if key[:1] == "_" and key[1:2].isdigit()}


def within(value):
    if isinstance(value, HOLDERS):
        return list(own(value).items())
    return list(enumerate(value)) if isinstance(value, list | tuple | collections.deque) else []


def reachable(roots):
    found = {id(root): root for root in roots}
    for value in (pending := list(roots)):
        for _, inner in sorted(within(value), key=lambda item: item[0]):
            if isinstance(inner, (*HOLDERS, list, tuple, collections.deque)) and id(inner) not in found:
                pending.append(found.setdefault(id(inner), inner))
    return pending


def content(value, numbers):
    """Values and types, and which objects are one."""
    if isinstance(value, (*HOLDERS, list, collections.deque, torch.Tensor, np.ndarray, random.Random)):
        if id(value) in numbers:
            return "the same as", numbers[id(value)]
        numbers[id(value)] = len(numbers)
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, random.Random):
        return hash(value.getstate()[1])
    if isinstance(value, (*HOLDERS, list, tuple, collections.deque)):
        is_in_order = isinstance(value, dict)  # the place of a key that an edit has added is the program's choice
        inner = sorted(within(value), key=lambda item: "added" in item[0] if is_in_order else item[0])
        return type(value), [(key, content(each, numbers)) for key, each in inner]
    return "a lock" if hasattr(value, "acquire") else value


class Program:
    """Its shape and its run follow from the seed. Its settings depend on the edition, the rank and the world size."""

    def __init__(self, seed, edition):
        self.rng, self.keys = random.Random(seed), iter(range(10**6))
        self.text = f"{MARKER} {edition} {dist.get_rank()} of {dist.get_world_size()}"
        self.seed, self.edition, self.settings = seed, edition, set()
        self.state = {f"entry{number}": self.holder(3, self.rng.choice([Plain, Layer, Descent])) for number in range(2)}
        self.built = [each for each in reachable(list(self.state.values())) if isinstance(each, HOLDERS)]
        for number, holder in enumerate(self.built):
            if edition and number % 3 == 0:
                self.settings.add(key := f"_{edition}added")
                slots(holder)[key] = self.text

    def holder(self, depth, kind):
        holder = kind()
        for _ in range(self.rng.randrange(2, 6)):
            key = f"_{next(self.keys)}"
            if self.rng.random() < 0.4:
                self.settings.add(key)
            slots(holder)[key] = self.setting() if key in self.settings else self.variable(depth)
        return holder

    def setting(self):
        text, size = self.text, dist.get_world_size()
        values = [text, pathlib.Path(text), self.edition + dist.get_rank() / 8, (text, size), {text, size}]
        values += [[text] * (size + self.edition), [[text, 1], [self.edition]], None if self.edition else text]
        return self.rng.choice([*values, threading.Lock()])

    def variable(self, depth):
        if depth and self.rng.random() < 0.5:
            inner = self.holder(depth - 1, self.rng.choice(HOLDERS))
            return self.rng.choice([inner, inner, [self.text, inner], (inner, self.text)])
        makers = [int, lambda: None, list, lambda: torch.zeros(2), lambda: np.zeros(2), lambda: random.Random(0)]
        return self.rng.choice([*makers, lambda: collections.deque([1], 3)])()

    def run(self, steps):
        for step in steps:
            self.rng = random.Random(f"{self.seed} {step}")
            holders = [each for each in reachable(list(self.state.values())) if isinstance(each, HOLDERS)]
            holder = self.rng.choice(holders)
            keys = sorted(own(holder).keys() - self.settings)
            if not keys or self.rng.random() < 0.2:
                shared = self.rng.choice([each for each in holders if any(each is built for built in self.built)])
                slots(holder)[f"_{step} of the run"] = self.rng.choice([7, [1, [2]], torch.ones(1), shared])
            else:
                self.change(slots(holder), self.rng.choice(keys))

    def change(self, mapping, key):
        value, choice = mapping[key], self.rng.random()
        if choice < 0.1:
            del mapping[key]
        elif choice < 0.2 and not isinstance(value, HOLDERS):
            mapping[key] = self.rng.random()
        elif isinstance(value, torch.Tensor | np.ndarray):
            mapping[key] = value + 1 if choice < 0.6 else value.__iadd__(1)
        elif isinstance(value, random.Random):
            value.random()
        elif isinstance(value, list | collections.deque) and self.text not in value:
            value.append(choice)
        elif isinstance(value, HOLDERS) and not isinstance(value, Layer | Descent) and "run" not in key:
            mapping[key] = copy.copy(value)  # as dataclasses.replace does
        elif not isinstance(value, (*HOLDERS, list, tuple)):
            mapping[key] = self.rng.random()

    def content(self):
        return content(list(self.state.values()), {})


def _start(rank, root, seeds, edition):
    """One start: resume, run on and save, then run on again and roll back."""
    first, last = STEPS * edition, STEPS * (edition + 1)
    for seed in seeds:
        expected, program, folder = Program(seed, edition), Program(seed, edition), root / str(seed)
        expected.run(range(first))
        with (
            contextlib.redirect_stderr(io.StringIO()) as said,
            Checkpointer(folder, program.state, background=seed % 2 == 0) as ckpt,
        ):
            assert ckpt.resume() == first
            assert program.content() == expected.content(), seed
            for each in (program, expected):
                each.run(range(first, last))
            ckpt.save(last)
            program.run(range(last, last + STEPS))
            ckpt.resume(last)
            assert program.content() == expected.content(), f"{seed}, rolled back"
        assert MARKER not in said.getvalue() and MARKER.encode() not in bytes_in(folder), seed


@pytest.mark.parametrize("count", [20, pytest.param(600, marks=[pytest.mark.optin("chaos"), pytest.mark.timeout(900)])])
def test_edits_stand_and_the_runs_changes_come_back(ranks, tmp_path, count):
    for edition, size in enumerate([1, 2, 2, 1]):
        ranks.run(ranks.fit(size), _start, tmp_path, range(count), edition, deadline=90 + count)

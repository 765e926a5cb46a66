"""Random nested state of every kind, with random sharing, comes back: in its places, and to the user's references."""

import argparse
import collections
import copy
import dataclasses
import random
import types
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from dt_ckpt import Checkpointer

from ...ranks import device


@dataclasses.dataclass
class Box:
    a: object
    b: object


@dataclasses.dataclass(frozen=True)
class Sealed:
    a: object


class Pair(NamedTuple):
    a: object
    b: object


class Assigns:
    """Takes the tensor that it is given, as many EMA classes do."""

    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, state):
        self.tensor = state["tensor"]


GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
STATEFUL = (nn.Module, Assigns)
ATTRIBUTES = (Box, Sealed, argparse.Namespace, types.SimpleNamespace)


def items(node):
    if isinstance(node, dict):
        return list(node.items())
    if isinstance(node, list | tuple | collections.deque):
        return list(enumerate(node))
    return list(vars(node).items()) if isinstance(node, ATTRIBUTES) else []


def places(node, where=()):
    yield where, node
    for key, value in items(node):
        yield from places(value, (*where, key))


def put(container, key, value):
    (vars(container) if isinstance(container, ATTRIBUTES) else container)[key] = value


def is_mutable(node):
    return not isinstance(node, tuple | Sealed | int | float | str | np.generic | None)


def holds_stateful(node):
    return any(isinstance(value, STATEFUL) for _, value in places(node))


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator).item()
    return generator.random()


def content(node):
    """Types and values, as something to compare."""
    if isinstance(node, torch.Tensor | np.ndarray):
        return str(node.dtype), node.tolist()
    if isinstance(node, GENERATORS):
        return type(node), draw(copy.deepcopy(node))
    if isinstance(node, STATEFUL):
        return type(node), content(dict(node.state_dict()))
    if isinstance(node, (dict, list, tuple, collections.deque, *ATTRIBUTES)):
        return type(node), getattr(node, "maxlen", None), [(key, content(value)) for key, value in items(node)]
    return type(node), copy.copy(node)


class Program:
    """Builds the same state for the same seed, and changes it as a run might."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.made = []
        self.any_sharing = seed % 2 == 0  # if not, only of the kinds that a resume brings back
        self.root = {
            section: {f"entry{number}": self.entry() for number in range(3)} for section in ("state", "per_rank")
        }
        self.references = [(where, value) for where, value in places(self.root) if is_mutable(value)]

    def entry(self):
        while not is_mutable(value := self.tree(3, stateful=True)):
            pass
        return value

    def tree(self, depth, stateful):
        rng = self.rng
        if stateful and self.made and rng.random() < 0.25:
            return self.alias(rng.choice(self.made))
        value = self.container(depth, stateful) if depth and rng.random() < 0.6 else self.leaf(stateful)
        self.made.append(value)
        return value

    def alias(self, value):
        """The object itself, or a view of its memory."""
        if isinstance(value, nn.Module) and self.rng.random() < 0.7:
            return value.bias.detach()
        if isinstance(value, torch.Tensor) and value.ndim:
            other_views = [value[1:], value.numpy()] if self.any_sharing else []
            return self.rng.choice([value, value.detach(), *other_views])
        if isinstance(value, np.ndarray) and self.any_sharing:
            return self.rng.choice([value, value[::-1]])
        return value

    def leaf(self, stateful):
        rng = self.rng
        number = rng.randrange(100)
        makers = [
            lambda: rng.choice([number, number / 7, str(number), None, True, np.float32(number), (number, "x")]),
            lambda: torch.full((3,), float(number)),
            lambda: torch.tensor(number, dtype=rng.choice([torch.int64, torch.bfloat16])),
            lambda: np.arange(number, number + rng.choice([2, 3])),
            lambda: {number, "x"},
            lambda: torch.Generator().manual_seed(number),
            lambda: np.random.Generator(rng.choice([np.random.PCG64, np.random.Philox, np.random.SFC64])(number)),
            lambda: np.random.RandomState(number),
            lambda: random.Random(number),
        ]
        if stateful:
            makers += [lambda: Assigns(torch.full((2,), float(number))), lambda: linear(number)] * 2
        return rng.choice(makers)()

    def container(self, depth, stateful):
        values = [self.tree(depth - 1, stateful) for _ in range(self.rng.randrange(2, 4))]
        named = dict(zip("abc", values, strict=False))
        return self.rng.choice(
            [
                named,
                collections.OrderedDict(named),
                collections.defaultdict(list, named),
                argparse.Namespace(**named),
                types.SimpleNamespace(**named),
                values,
                tuple(values),
                collections.deque(values, maxlen=5),
                Box(*values[:2]),
                Pair(*values[:2]),
                Sealed(values[0]),
            ]
        )

    def work_in_place(self):
        """Changes each place once, so an object that is in two places changes twice."""
        for _, value in list(places(self.root)):
            if isinstance(value, torch.Tensor | np.ndarray):
                value += 1
            elif isinstance(value, GENERATORS):
                draw(value)
            elif isinstance(value, STATEFUL):
                for tensor in value.state_dict().values():
                    tensor += 1
            elif isinstance(value, set):
                value.add(-len(value))
            elif isinstance(value, list):
                value.append(len(value))

    def rearrange(self):
        """Without `any_sharing`, no two places that have fresh objects of their own come to share one."""
        rng = self.rng
        section = self.root[rng.choice(["state", "per_rank"])]
        everything = [value for where, value in places(section) if where]
        containers = [value for value in everything if is_mutable(value) and items(value)]
        if not containers:
            return
        container = rng.choice(containers)
        key, old = rng.choice(items(container))
        sources = [
            value
            for value in everything
            if not holds_stateful(value) and not any(part is container for _, part in places(value))
        ]
        action = rng.choice(["copy", "copy", "new", "alias", "add", "remove"])
        if action == "copy":  # an update out of place
            put(container, key, copy.deepcopy(old) if isinstance(old, STATEFUL) else self.copy_of(old))
        elif action == "new":
            put(container, key, self.tree(2, stateful=False))
        elif action == "alias" and sources and self.any_sharing:
            put(container, key, rng.choice(sources))
        elif action == "add" and sources and isinstance(container, dict):
            container[f"added{rng.random()}"] = rng.choice(sources)
        elif action == "remove" and isinstance(container, dict):
            del container[key]
        elif (
            action == "remove"
            and self.any_sharing
            and not isinstance(container, ATTRIBUTES)
            and not holds_stateful(container)
        ):
            del container[0]

    @staticmethod
    def copy_of(value):
        if isinstance(value, torch.Tensor):
            return value.clone()
        return copy.deepcopy(value) if isinstance(value, GENERATORS) else copy.copy(value)


def linear(number):
    layer = nn.Linear(1, 2)
    for parameter in layer.parameters():
        nn.init.constant_(parameter, number)
    return layer


def _check(folder, seed, background, sharded):
    def checkpointer(program):
        state = program.root["state"]
        if sharded:
            mesh = init_device_mesh(device().type, (dist.get_world_size(),))
            state = collections.ChainMap(state, {"shard": DTensor.from_local(torch.ones(2), mesh, [Shard(0)])})
        return Checkpointer(folder, state, per_rank=program.root["per_rank"], background=background)

    unbroken = Program(seed)
    with checkpointer(unbroken) as ckpt:
        for _ in range(6):
            unbroken.rearrange()
            unbroken.work_in_place()
        ckpt.save(1)
    resumed = Program(seed)
    with checkpointer(resumed) as ckpt:
        assert ckpt.resume() == 1

    assert content(resumed.root) == content(unbroken.root)
    unbroken_places, resumed_places = dict(places(unbroken.root)), dict(places(resumed.root))
    for (where, before), (_, after) in zip(unbroken.references, resumed.references, strict=True):
        if unbroken_places.get(where) is before:
            assert resumed_places[where] is after, where
    if not resumed.any_sharing:  # what was one is one again, so the two runs go on alike
        for program in (unbroken, resumed):
            program.work_in_place()
        assert content(resumed.root) == content(unbroken.root)


def _check_many(rank, root, seeds, background, sharded):
    for seed in seeds:
        try:
            _check(root / str(seed), seed, background, sharded)
        except Exception as error:
            raise AssertionError(f"with seed {seed}") from error


def test_a_container_of_per_rank_that_the_run_has_also_put_into_state(tmp_path):
    _check(tmp_path, 3094, background=False, sharded=False)


@pytest.mark.parametrize("seed", [3207, 4132])
def test_a_new_value_in_place_of_an_alias_is_no_edit(tmp_path, seed):
    _check(tmp_path, seed, background=False, sharded=False)


@pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])
@pytest.mark.parametrize("sharded", [False, True], ids=["file", "sharded"])
@pytest.mark.parametrize(
    "count", [20, pytest.param(1000, marks=[pytest.mark.optin("chaos"), pytest.mark.timeout(1200)])]
)
def test_random_state_comes_back(ranks, tmp_path, sharded, background, count):
    first = count * (2 * sharded + background)
    seeds = range(first, first + count)
    ranks.run(ranks.fit(2), _check_many, tmp_path, seeds, background, sharded, deadline=120 + count)

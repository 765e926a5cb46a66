"""State that is easy to overlook is restored, or is refused at the save with advice that works."""

import array
import collections
import functools
import random
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils.data import DataLoader

from dt_ckpt import Checkpointer

from ...ranks import device, needs_fsdp
from .test_as_they_are import assert_exact, descend
from .test_edits import Trainer
from .test_kinds import resume, save


class NoisySGD(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1, momentum=0.5)
        self.generator, self.sigma = torch.Generator().manual_seed(1), 1.0

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad += self.sigma * torch.randn(parameter.shape, generator=self.generator)
        self.sigma *= 0.9
        super().step()


class Warmup:
    """It has its optimizer's `state_dict` only through `__getattr__`."""

    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    def __getattr__(self, name):
        return getattr(self.optimizer, name)

    def step(self):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.01 * self.steps
        self.optimizer.step()


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Warmup], ids=["alone", "wrapped"])
def test_an_optimizers_own_attributes(tmp_path, wrap):
    def build():
        model = nn.Linear(4, 1)
        optimizer = wrap(NoisySGD(model.parameters()))
        return {"model": model, "optimizer": optimizer}, lambda step: descend(model, optimizer, torch.ones(4))

    assert_exact(tmp_path, build)


def closure():
    generator = torch.Generator().manual_seed(1)
    return lambda: torch.rand((), generator=generator)


DRAWS = {
    "a NumPy method": lambda: np.random.default_rng(1).random,
    "a Python method": lambda: random.Random(1).random,
    "a partial": lambda: functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(1)),
    "a closure": closure,
}


@pytest.mark.parametrize("holder", [Trainer, nn.Module], ids=["object", "module"])
@pytest.mark.parametrize("name", DRAWS)
def test_the_generator_that_a_function_holds(tmp_path, name, holder):
    def build():
        (owner := holder()).draw = DRAWS[name]()
        return {"owner": owner}, lambda step: float(owner.draw())

    assert_exact(tmp_path, build)


@pytest.mark.parametrize("mode", ["r", "rb"])
def test_the_position_in_a_file(tmp_path, mode):
    (text := tmp_path / "lines.txt").write_text("a\nb\nc\n")
    with open(text, mode) as file:
        save(tmp_path / "run", {"trainer": Trainer(file=file)}, file.readline)
        expected = file.readline()
    with open(text, mode) as file:
        resume(tmp_path / "run", {"trainer": Trainer(file=file)})
        assert file.readline() == expected


def test_the_order_of_a_set(tmp_path):
    def thin_out():
        seen.update(range(1000))
        seen.difference_update(number for number in range(1000) if number % 97)

    save(tmp_path, {"seen": (seen := set())}, thin_out)
    resume(tmp_path, {"seen": (resumed := set())})
    assert list(resumed) == list(seen) != list(set(list(seen)))  # noqa: C414


Move = collections.namedtuple("Move", "state action")


def test_a_named_tuple_whose_fields_have_changed_places(tmp_path, monkeypatch):
    save(tmp_path, {"moves": (moves := [])}, lambda: moves.append(Move(state="s", action="a")))
    monkeypatch.setattr(sys.modules[__name__], "Move", collections.namedtuple("Move", "action state"))
    resume(tmp_path, {"moves": (moves := [])})
    assert moves[0]._asdict() == {"state": "s", "action": "a"}


def test_the_result_of_topk(tmp_path):
    trainer = Trainer(best=None)
    save(tmp_path, {"trainer": trainer}, lambda: setattr(trainer, "best", torch.tensor([1, 5, 3]).topk(2)))
    resume(tmp_path, {"trainer": (trainer := Trainer(best=None))})
    assert (trainer.best.values.tolist(), trainer.best.indices.tolist()) == ([5, 3], [1, 2])


class Link:
    def __init__(self, following):
        self.following, self.visits = following, 0


def model_with_a_linked_list():
    model = nn.Linear(1, 1)
    model.memory = {"count": 0, "head": functools.reduce(lambda head, _: Link(head), range(120), None)}
    return model


def test_a_counter_beside_a_graph_that_is_too_deep_to_store(tmp_path):
    model = model_with_a_linked_list()
    save(tmp_path, {"model": model}, lambda: model.memory.update(count=1))
    model = model_with_a_linked_list()
    head = model.memory["head"]
    with Checkpointer(tmp_path, {"model": model}) as ckpt:
        ckpt.resume()
        assert model.memory == {"count": 1, "head": head}
        functools.reduce(lambda link, _: link.following, range(119), head).visits += 1
        with pytest.raises(ValueError, match=r"Cannot save model.*deep"):
            ckpt.save(2)


def model_with_state_in_c():
    model = nn.Linear(1, 1)
    model.counts = array.array("i", [0])
    return model


def test_state_in_c_is_left_alone_until_the_run_changes_it(tmp_path):
    model = model_with_state_in_c()
    with Checkpointer(tmp_path, {"model": model}) as ckpt:
        ckpt.save(ckpt.resume() + 1)
        model.counts[0] += 1
        with pytest.raises(TypeError, match=r"Cannot save 'model.counts'.*keep_settings=\['model.counts'\]"):
            ckpt.save(2)
    model = model_with_state_in_c()
    with Checkpointer(tmp_path, {"model": model}) as ckpt:
        assert ckpt.resume(keep_settings=["model.counts"]) == 1
        model.counts[0] += 1
        ckpt.save(2)


def test_the_subprocesses_of_a_vector_environment_are_named(tmp_path):
    import gymnasium as gym

    env = gym.make_vec("CartPole-v1", 1, vectorization_mode="async", vector_kwargs={"context": "spawn"})
    try:
        with pytest.raises(TypeError, match=r"subprocesses.*SyncVectorEnv"):
            save(tmp_path, {"env": env})
    finally:
        env.close()


def test_an_object_that_holds_descriptors(tmp_path):
    def build():
        trainer = Trainer(members={**vars(Warmup), "size": property(len), "make": staticmethod(len)})
        return {"trainer": trainer}, lambda step: (trainer.step(), trainer.steps)

    assert_exact(tmp_path, build)


class Board:
    def __init__(self, *cells):
        self.cells = list(cells)

    def __hash__(self):
        return hash(tuple(self.cells))

    def __eq__(self, other):
        return self.cells == other.cells


def test_objects_that_are_hashed_by_their_attributes(tmp_path):
    def search():
        tree.update(seen={board := Board(1, 2)}, visits={board: 3}, root=board)

    save(tmp_path, {"trainer": (trainer := Trainer(tree=(tree := {})))}, search)
    resume(tmp_path, {"trainer": (trainer := Trainer(tree={}))})
    assert trainer.tree == {"seen": {Board(1, 2)}, "visits": {Board(1, 2): 3}, "root": Board(1, 2)}


def test_an_arrow_table_that_the_run_has_made(tmp_path):
    import datasets

    trainer = Trainer(data=datasets.Dataset.from_dict({"id": range(9)}).shuffle(seed=0))
    with Checkpointer(tmp_path, {"trainer": trainer}) as ckpt:
        ckpt.save(ckpt.resume() + 1)
        trainer.data = trainer.data.shuffle(seed=1)
        with pytest.raises(TypeError, match=r"Cannot save 'trainer.data"):
            ckpt.save(2)


EXCHANGES = {
    "arguments": lambda trainer: functools.partial(torch.ones, size=(64, 64)),
    "object": lambda trainer: trainer.hard.step,
    "loader": lambda trainer: DataLoader(range(8), 4),
}


@pytest.mark.parametrize("name", EXCHANGES)
def test_an_exchange_for_something_of_the_same_name_is_refused_and_the_advice_works(tmp_path, name):
    def build():
        trainer = Trainer(easy=Trainer(), hard=Trainer())
        first = {"arguments": functools.partial(torch.ones, size=(32, 32)), "object": trainer.easy.step}
        trainer.source = first.get(name, DataLoader(range(8), 2))
        return trainer

    trainer = build()
    save(tmp_path, {"trainer": trainer}, lambda: setattr(trainer, "source", EXCHANGES[name](trainer)))
    with pytest.raises(ValueError, match=r"'trainer.source'.*Set it before resume\(\) too") as refusal:
        resume(tmp_path, {"trainer": (trainer := build())})
    trainer.source = source = EXCHANGES[name](trainer)
    allowed = ["trainer.source"] if "and pass" in str(refusal.value) else []
    resume(tmp_path, {"trainer": trainer}, allow_missing=allowed)
    assert trainer.source is source


class Actor:
    class State:
        pass


class Critic:
    class State:
        pass


def test_two_classes_of_one_short_name(tmp_path):
    trainer = Trainer(actor=Actor.State(), critic=None)
    save(tmp_path, {"trainer": trainer}, lambda: setattr(trainer, "critic", Critic.State()))
    resume(tmp_path, {"trainer": (trainer := Trainer(actor=Actor.State(), critic=None))})
    assert (type(trainer.actor), type(trainer.critic)) == (Actor.State, Critic.State)


def test_a_rollback_fills_the_optimizers_state_and_the_gradients_in_place(tmp_path):
    model = nn.Linear(2, 1, bias=False)
    optimizer = optim.Adam(model.parameters())
    with Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}) as ckpt:
        ckpt.resume()
        descend(model, optimizer, torch.ones(2))
        model(torch.ones(2)).sum().backward()
        held = [model.weight.grad, *optimizer.state[model.weight].values()]
        values = [tensor.tolist() for tensor in held]
        ckpt.save(1)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        ckpt.resume(1)
    assert list(map(id, [model.weight.grad, *optimizer.state[model.weight].values()])) == list(map(id, held))
    assert [tensor.tolist() for tensor in held] == values


def _evaluate_the_trainable_weights(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, inputs = init_device_mesh(device().type, (dist.get_world_size(),)), torch.ones(2, 8, device=device())

    def build():
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(8, 8), mesh=mesh)
        return model, dict(model.named_parameters())

    model, trainable = build()
    optimizer, scores = optim.SGD(trainable.values(), 0.1), {}
    with Checkpointer(folder, {"trainable": trainable}) as ckpt:
        for step in range(ckpt.resume() + 1, 3):
            descend(model, optimizer, inputs)
            ckpt.save(step)
            scores[step] = torch.no_grad()(model)(inputs).tolist()
    model, trainable = build()
    with Checkpointer(folder, {"trainable": trainable}, read_only=True) as ckpt:
        for step, score in scores.items():
            ckpt.resume(step)
            assert torch.no_grad()(model)(inputs).tolist() == score
    assert scores[1] != scores[2]


def test_fsdp_forgets_the_weights_that_it_has_gathered(ranks, tmp_path):
    needs_fsdp(ranks)
    ranks.run(ranks.fit(2), _evaluate_the_trainable_weights, tmp_path)

"""Particular kinds of state, and what is said about those that cannot come back. Each error's advice is followed."""

import collections
import copy
import dataclasses
import datetime
import itertools
import pathlib
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import dt_ckpt
from dt_ckpt import Checkpointer

pytestmark = pytest.mark.cpu_only

Transition = collections.namedtuple("Transition", "observation reward")


def save(folder, state, change=lambda: None, **options):
    with Checkpointer(folder, state, **options) as ckpt:
        start = ckpt.resume()
        change()
        ckpt.save(start + 1)


def resume(folder, state, **options):
    with Checkpointer(folder, state) as ckpt:
        return ckpt.resume(**options)


def bytes_in(folder):
    return b"".join(path.read_bytes() for path in pathlib.Path(folder).rglob("*") if path.is_file())


def as_the_first_release_stored_it(folder):
    content = dt_ckpt.load(path := dt_ckpt.latest(folder).path)
    content["__dt__"] = {"version": 1, **{key: content["__dt__"][key] for key in ("metric", "config", "per_rank")}}
    dt_ckpt.save(content, path)


def constant_layer(value):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, value)
    return layer


@pytest.mark.parametrize("order", [["model", "ema"], ["ema", "model"]], ids=" then ".join)
@pytest.mark.parametrize("older", [False, True], ids=["with a layout", "without"])
def test_an_ema_that_starts_as_the_weights(tmp_path, order, older):
    def build():
        model = constant_layer(1)
        objects = {"model": model, "ema": {name: p.detach() for name, p in model.named_parameters()}}
        return {name: objects[name] for name in order}

    state = build()
    save(tmp_path, state, lambda: state["ema"].update(weight=state["ema"]["weight"] + 5))
    if older:
        as_the_first_release_stored_it(tmp_path)
    state = build()
    weight = state["model"].weight
    resume(tmp_path, state)
    assert state["model"].weight is weight
    assert weight.item() == 1
    assert state["ema"]["weight"].item() == 6


class Ema:
    """Copies into its tensors as it loads."""

    def __init__(self, model, give=lambda tensor: tensor, clone=False):
        self.shadow = model.weight.detach().clone() if clone else model.weight.detach()
        self.give = give

    def state_dict(self):
        return {"shadow": self.give(self.shadow)}

    def load_state_dict(self, state):
        self.shadow.copy_(state["shadow"])


def test_an_ema_object_that_starts_as_the_weights(tmp_path):
    def build(**options):
        model = constant_layer(1)
        return {"model": model, "ema": Ema(model, **options)}

    state = build()
    save(tmp_path, state, lambda: setattr(state["ema"], "shadow", state["ema"].shadow + 5))
    with pytest.raises(ValueError, match=r"model.weight and ema.shadow are tied here .* \.clone\(\)"):
        resume(tmp_path, build(give=torch.Tensor.detach))  # its own tensor is out of dt's reach
    for state in (build(), build(give=torch.Tensor.detach, clone=True)):
        resume(tmp_path, state)
        assert state["model"].weight.item() == 1
        assert state["ema"].shadow.item() == 6


def test_one_tensor_in_four_places(tmp_path):
    totals = [torch.zeros(1)] * 4
    save(tmp_path, {"totals": totals}, lambda: totals.__setitem__(slice(4), [t + n for n, t in enumerate(totals)]))
    totals = [torch.zeros(1)] * 4
    resume(tmp_path, {"totals": totals})
    assert torch.cat(totals).tolist() == [0, 1, 2, 3]


def _own_buffers(rank, folder):
    for is_resumed in (False, True):
        model = nn.BatchNorm1d(1)
        with Checkpointer(folder, {"model": model}, per_rank={"buffers": dict(model.named_buffers())}) as ckpt:
            assert ckpt.resume() == is_resumed
            if not is_resumed:
                model.running_mean += 10 + rank
                ckpt.save(1)
    return model.running_mean.item()


def test_a_modules_buffers_in_per_rank_stay_its_own(ranks, tmp_path):
    assert ranks.run(2, _own_buffers, tmp_path) == [10, 11]


def test_a_replay_buffer_of_named_tuples(tmp_path):
    replay = collections.deque(maxlen=3)
    save(tmp_path, {"replay": replay}, lambda: replay.extend(Transition(np.full(2, n), n / 2) for n in range(5)))
    replay = collections.deque(maxlen=3)
    resume(tmp_path, {"replay": replay})
    assert [(item.observation[0], item.reward) for item in replay] == [(2, 1), (3, 1.5), (4, 2)]
    with pytest.warns(UserWarning, match="'replay' held 3 items and has room for 2"):
        resume(tmp_path, {"replay": (smaller := collections.deque(maxlen=2))})
    assert [item.reward for item in smaller] == [1.5, 2]


def test_a_record_whose_class_cannot_be_found(tmp_path, monkeypatch):
    @dataclasses.dataclass
    class Episode:
        length: int

    episodes = []
    save(tmp_path, {"episodes": episodes}, lambda: episodes.append(Episode(7)))
    with pytest.raises(ValueError, match="'episodes.0' is a Episode.*Define it at the top level"):
        resume(tmp_path, {"episodes": []})
    monkeypatch.setattr(sys.modules[__name__], "Episode", Episode, raising=False)
    resume(tmp_path, {"episodes": (again := [])})
    assert again == episodes


def test_records_of_one_name_from_two_modules(tmp_path, monkeypatch):
    classes = [collections.namedtuple("Step", "value", module=name) for name in ("actor", "critic")]
    for kind in classes:
        monkeypatch.setitem(sys.modules, kind.__module__, types.SimpleNamespace(Step=kind))
    steps = [classes[0](0)]
    save(tmp_path, {"steps": steps}, lambda: steps.append(classes[1](1)))
    resume(tmp_path, {"steps": (again := [classes[0](0)])})
    assert [type(step) for step in again] == classes


def test_a_frozen_dataclass_keeps_its_new_field(tmp_path):
    old = dataclasses.make_dataclass("Best", ["score"], frozen=True)
    new = dataclasses.make_dataclass("Best", ["score", "epoch"], frozen=True)
    progress = {"best": old(0)}
    save(tmp_path, {"progress": progress}, lambda: progress.update(best=old(7)))
    resume(tmp_path, {"progress": (again := {"best": new(0, -1)})})
    assert again == {"best": new(7, -1)}


def test_a_scalar_that_the_run_has_given_a_dimension(tmp_path):
    totals = {"loss": torch.zeros(())}
    save(tmp_path, {"totals": totals}, lambda: totals.update(loss=torch.ones(1)))
    resume(tmp_path, {"totals": (again := {"loss": torch.zeros(())})})
    assert again["loss"].tolist() == [1]


def test_generators_and_nested_modules_load_with_stock_torch(tmp_path):
    @dataclasses.dataclass
    class Progress:
        tokens: int = 7

    generators = [torch.Generator(), np.random.default_rng(), np.random.RandomState(), random.Random()]
    save(tmp_path, {"nets": {"g": constant_layer(3)}, "generators": generators, "progress": Progress()})
    stored = torch.load(dt_ckpt.latest(tmp_path).path, weights_only=True)
    assert stored["nets"]["g"]["weight"].item() == 3
    assert stored["progress"] == {"tokens": 7}


@pytest.mark.skipif(not hasattr(np.random.Generator, "spawn"), reason="this NumPy cannot spawn")
def test_a_numpy_generator_does_not_spawn_the_same_children_again(tmp_path):
    first = np.random.default_rng(0)
    save(tmp_path, {"rng": first}, lambda: first.spawn(2))
    resume(tmp_path, {"rng": (second := np.random.default_rng(0))})
    assert second.spawn(1)[0].random() == first.spawn(1)[0].random()


@pytest.mark.skipif(not hasattr(np.random.Generator, "spawn"), reason="this NumPy cannot spawn")
@pytest.mark.parametrize("fresh", [list, lambda: [np.random.default_rng(0)]], ids=["rebuilt", "in place"])
def test_a_numpy_generator_that_the_run_has_spawned_spawns_the_same(tmp_path, fresh):
    def replace():
        rngs[:] = np.random.default_rng(2**100).spawn(1)

    save(tmp_path, {"rngs": (rngs := fresh())}, replace)
    resume(tmp_path, {"rngs": (restored := fresh())})
    assert restored[0].spawn(1)[0].random() == rngs[0].spawn(1)[0].random()
    assert restored[0].random() == rngs[0].random()


def test_another_kind_of_generator(tmp_path):
    save(tmp_path, {"rng": np.random.default_rng(0)})
    other = np.random.Generator(np.random.Philox(0))
    with pytest.raises(ValueError, match="is a numpy.Generator:Philox here.*new name.*allow_missing"):
        resume(tmp_path, {"rng": other})
    assert resume(tmp_path, {"philox": other}, allow_missing="philox", allow_unexpected="rng") == 1


def test_a_tensor_that_the_run_resizes_and_one_that_the_program_does(tmp_path):
    seen = {"ids": torch.empty(0, dtype=torch.int64), "scores": np.zeros(0)}
    fresh = copy.deepcopy(seen)
    save(tmp_path, {"seen": seen}, lambda: seen.update(ids=torch.arange(3), scores=np.ones(2)))
    resume(tmp_path, {"seen": fresh})
    assert fresh["ids"].tolist() == [0, 1, 2]
    assert fresh["scores"].tolist() == [1, 1]
    for name, changed in [("ids", torch.zeros(5)), ("scores", np.zeros(5))]:
        with pytest.raises(ValueError, match=f"'seen': {name} is .* here.*start it as None"):
            resume(tmp_path, {"seen": {name: changed}})
        resume(tmp_path, {"seen": (followed := {name: None})})
        assert followed[name].tolist() == seen[name].tolist()


def test_a_buffer_whose_dtype_the_run_has_changed(tmp_path):
    def build():
        model = nn.Module()
        model.register_buffer("total", torch.zeros(1, dtype=torch.bfloat16))
        return model

    model = build()
    save(tmp_path, {"model": model}, lambda: setattr(model, "total", model.total + torch.tensor([1.001])))
    resume(tmp_path, {"model": (again := build())})
    assert again.total.item() == model.total.item()


def test_a_defaultdict_of_objects(tmp_path):
    def build():
        return {"heads": {"by_task": collections.defaultdict(lambda: constant_layer(0))}}

    state = build()
    save(tmp_path, state, lambda: nn.init.ones_(state["heads"]["by_task"]["new"].weight))
    resume(tmp_path, state := build())
    assert state["heads"]["by_task"]["new"].weight.item() == 1
    with pytest.raises(ValueError, match="'heads.by_task' was a defaultdict.* Put an empty one at that key"):
        resume(tmp_path, {"heads": {}})


def test_an_object_that_the_run_has_created(tmp_path):
    nets = {"teacher": None}
    save(tmp_path, {"nets": nets}, lambda: nets.update(teacher=constant_layer(4)))
    nets = {"teacher": None}
    with pytest.raises(ValueError, match=r"'nets.teacher' was saved from an object.*Put one there before resume"):
        resume(tmp_path, {"nets": nets})
    nets["teacher"] = constant_layer(0)
    resume(tmp_path, {"nets": nets})
    assert nets["teacher"].weight.item() == 4


def test_one_optimizer_where_there_were_two(tmp_path):
    def optimizer():
        return torch.optim.SGD([nn.Parameter(torch.ones(1))])

    save(tmp_path, {"optimizers": [optimizer(), optimizer()]})
    with pytest.raises(ValueError, match="are one object here but were two. Build both"):
        resume(tmp_path, {"optimizers": [optimizer()] * 2})
    assert resume(tmp_path, {"optimizers": [optimizer(), optimizer()]}) == 1


def test_an_object_whose_state_lives_in_c_is_refused(tmp_path):
    class Counter:
        def __init__(self):
            self.numbers = itertools.count()

    class Saveable(Counter):
        def state_dict(self):
            self.load_state_dict(state := {"next": next(self.numbers)})
            return state

        def load_state_dict(self, state):
            self.numbers = itertools.count(state["next"])

    for value in (itertools.count(), threading.Lock()):
        with pytest.raises(TypeError, match=r"'extra.list.1'.*keep it outside the state"):
            Checkpointer(tmp_path, {"extra": {"list": [0, value]}})
    counter = Counter()
    with pytest.raises(TypeError, match="'extra.0.numbers'"):
        save(tmp_path, {"extra": [counter]}, lambda: next(counter.numbers))
    counter = Saveable()
    save(tmp_path, {"extra": [counter]}, lambda: next(counter.numbers))
    resume(tmp_path, {"extra": [fresh := Saveable()]})
    assert next(fresh.numbers) == 1


def test_constants_of_many_types(tmp_path):
    others = {"path": pathlib.Path("a"), "day": datetime.date(2000, 1, 1), "dtype": torch.half, "bytes": b"x"}
    save(tmp_path, {"extra": others})
    resume(tmp_path, {"extra": (extra := {})})
    assert extra == others


@pytest.mark.parametrize("value", [3, None, "text", (1, 2)])
def test_a_bare_value_must_go_into_a_dict(tmp_path, value):
    with pytest.raises(TypeError, match=r"cannot be restored in place. Put it into a dict .* \{'epoch': \.\.\.\}"):
        Checkpointer(tmp_path, {"epoch": value})
    save(tmp_path, {"progress": {"epoch": value}})
    resume(tmp_path, {"progress": (progress := {})})
    assert progress == {"epoch": value}


def nested(depth):
    value = [0]
    for _ in range(depth):
        value = [value]
    return value


def test_state_that_contains_itself(tmp_path):
    node = {"children": []}
    save(tmp_path, {"tree": node}, lambda: node["children"].append({"parent": node}), background=True)
    resume(tmp_path, {"tree": (again := {"children": []})})
    assert again["children"][0]["parent"] is again


def test_state_that_is_too_deep(tmp_path):
    with pytest.raises(ValueError, match=r"deep.0.0.0.0\.\.\.: it is nested more than 100 deep"):
        Checkpointer(tmp_path, {"deep": nested(900)})
    save(tmp_path, {"deep": nested(98)}, background=True)
    resume(tmp_path, {"deep": (deep := [])})
    assert deep == nested(98)

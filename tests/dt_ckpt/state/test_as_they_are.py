"""Objects of other libraries, and ordinary habits, resume exactly with no more than a name in the state."""

import copy
import dataclasses
import functools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.utils import prune

import dt_ckpt
from dt_ckpt import Checkpointer

from ...ranks import device
from .test_kinds import constant_layer, resume, save


def trace(folder, stop, build, **options):
    """What each step returned. `build` gives the state and the function for one step."""
    torch.manual_seed(0)
    state, step_once = build()
    results = {}
    with Checkpointer(folder, state) as ckpt:
        for step in range(ckpt.resume(**options), stop):
            results[step] = step_once(step)
            ckpt.save(step + 1)
    return results


def assert_exact(folder, build, stops=(1, 3, 6)):
    unbroken, resumed = trace(folder / "unbroken", stops[-1], build), {}
    for stop in stops:
        resumed |= trace(folder / "resumed", stop, build)
    assert repr(resumed) == repr(unbroken)
    assert len(set(map(repr, unbroken.values()))) > 1


def descend(model, optimizer, inputs):
    loss = model(inputs).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1", "Acrobot-v1", "vector"]
)
@pytest.mark.filterwarnings("ignore:np.append converted")  # within Acrobot
def test_a_gymnasium_environment(tmp_path, name):
    import gymnasium as gym

    def build():
        if name == "vector":
            env = gym.make_vec("CartPole-v1", 3, vectorization_mode="sync")
            env = gym.wrappers.vector.NormalizeReward(gym.wrappers.vector.NormalizeObservation(env))
        else:
            env = gym.wrappers.NormalizeReward(gym.wrappers.RecordEpisodeStatistics(gym.make(name)))
        env.reset(seed=0)
        env.action_space.seed(0)

        def step_once(step):
            seen = []
            for _ in range(25):
                observation, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                seen.append((np.asarray(observation).tolist(), np.asarray(reward).tolist()))
                if name != "vector" and (terminated or truncated):
                    env.reset()
            return seen

        return {"env": env}, step_once

    assert_exact(tmp_path, build, stops=(1, 3, 10))


@pytest.mark.parametrize("name", ["mean", "ranking", "collection", "in the model"])
def test_a_torchmetrics_metric(tmp_path, name):
    import torchmetrics
    from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryF1Score

    def build():
        metric = {
            "mean": torchmetrics.MeanSquaredError(),
            "collection": torchmetrics.MetricCollection([BinaryAccuracy(), BinaryF1Score(), BinaryAUROC()]),
        }.get(name, BinaryAUROC())

        def step_once(step):
            metric(torch.rand(8), torch.arange(8) % 2)
            result = metric.compute()
            if step == 3:
                metric.reset()
            return result

        return {"metric": nn.ModuleDict({"inner": metric}) if name == "in the model" else metric}, step_once

    assert_exact(tmp_path, build, stops=(1, 2, 4, 6))


def _power_sgd(rank, folder):
    def build():
        net = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).to(device())
        model, optimizer = nn.parallel.DistributedDataParallel(net), optim.SGD(net.parameters(), 0.1)
        hook = powerSGD_hook.PowerSGDState(dist.group.WORLD, start_powerSGD_iter=2)
        model.register_comm_hook(hook, powerSGD_hook.powerSGD_hook)
        state = {"hook": hook, "model": model, "optimizer": optimizer}
        return state, lambda step: descend(model, optimizer, (torch.randn(4, 16) + rank).to(device()))

    assert_exact(folder, build, stops=(1, 2, 4, 8))


def test_ddps_powersgd_hook(ranks, tmp_path):
    ranks.run(ranks.fit(3), _power_sgd, tmp_path)


class ShardedMomentum(optim.Optimizer):
    """As Muon does, it keeps each parameter's momentum on one rank."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            owner = number % dist.get_world_size()
            if owner == dist.get_rank():
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                parameter -= momentum.lerp_(parameter.grad, 0.1)
            dist.broadcast(parameter, owner)


def _build_sharded_momentum():
    model = nn.Linear(3, 3).to(device())
    optimizer = ShardedMomentum(model.parameters())
    return {"model": model, "optimizer": optimizer}, lambda step: descend(model, optimizer, torch.ones(3).to(device()))


def _sharded_momentum(rank, folder):
    assert_exact(folder, _build_sharded_momentum)


def _sharded_momentum_resized(rank, folder):
    with pytest.raises(ValueError, match=r"saved on 2 rank.*allow_missing=\['optimizer.state'\]"):
        trace(folder, 7, _build_sharded_momentum)
    return list(trace(folder, 7, _build_sharded_momentum, allow_missing=["optimizer.state"]))


def test_an_optimizer_that_keeps_each_momentum_on_one_rank(ranks, tmp_path):
    ranks.run(2, _sharded_momentum, tmp_path)
    assert ranks.run(3, _sharded_momentum_resized, tmp_path / "resumed") == [[6]] * 3


class Lookahead(optim.Optimizer):
    """It shares the groups of the optimizer that it wraps."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()
        for parameter in self.param_groups[0]["params"]:
            slow = self.state[parameter].setdefault("slow", parameter.detach().clone())
            parameter.detach().copy_(slow.lerp_(parameter.detach(), 0.5))


@pytest.mark.parametrize("order", [["inner", "outer"], ["outer", "inner"]], ids=" then ".join)
def test_an_optimizer_that_wraps_another_and_a_reference_to_their_group(tmp_path, order):
    def build():
        model = nn.Linear(2, 1)
        optimizers = {"inner": (inner := optim.Adam(model.parameters())), "outer": Lookahead(inner)}
        group = optimizers["outer"].param_groups[0]

        def step_once(step):
            assert group is inner.param_groups[0] is optimizers["outer"].param_groups[0]
            group["lr"] = 0.1 / (1 + step)
            return descend(model, optimizers["outer"], torch.ones(2))

        return {"model": model, **{name: optimizers[name] for name in order}}, step_once

    assert_exact(tmp_path, build)


@pytest.mark.parametrize("nested", [False, True])
def test_a_dataclass_with_slots(tmp_path, nested):
    @dataclasses.dataclass(slots=True)
    class Progress:
        tokens: int = 0

    def build():
        progress = Progress()

        def step_once(step):
            progress.tokens += 3
            return progress.tokens

        return {"train": {"progress": progress} if nested else progress}, step_once

    assert_exact(tmp_path, build)


def test_a_constant_that_the_loop_has_replaced_is_not_touched(tmp_path):
    easy, hard = ["add"], ["multiply", "divide"]
    plan = {"tasks": easy}
    save(tmp_path, {"plan": plan}, lambda: plan.update(tasks=hard))
    resume(tmp_path, {"plan": (plan := {"tasks": easy})})
    assert (plan["tasks"], easy) == (hard, ["add"])


class LazyAverage:
    """It makes its copy at its first update."""

    def __init__(self, of_a_module):
        self.of_a_module, self.average = of_a_module, None

    def update(self, model):
        if self.average is None:
            self.average = copy.deepcopy(model if self.of_a_module else model.state_dict())
        weight = self.average.weight if self.of_a_module else self.average["weight"]
        return weight.detach().lerp_(model.weight.detach(), 0.1).tolist()


@pytest.mark.parametrize("of_a_module", [False, True], ids=["tensors", "module"])
def test_an_ema_that_makes_its_copy_at_its_first_update(tmp_path, of_a_module):
    def build(updates_first=False):
        model, ema = nn.Linear(2, 1), LazyAverage(of_a_module)
        optimizer = optim.SGD(model.parameters(), 0.1)
        if updates_first:
            ema.average = copy.deepcopy(model)
        state = {"model": model, "optimizer": optimizer, "ema": ema}
        return state, lambda step: (descend(model, optimizer, torch.ones(2)), ema.update(model))

    unbroken = trace(tmp_path / "unbroken", 5, build)
    trace(tmp_path, 2, build)
    if of_a_module:
        with pytest.raises(ValueError, match=r"'ema.average' was saved from .*\(Linear\).*Put one there before resume"):
            trace(tmp_path, 5, build)
    assert trace(tmp_path, 5, lambda: build(of_a_module)) == {step: unbroken[step] for step in (2, 3, 4)}


def test_a_scaler_that_was_off_and_is_on(tmp_path):
    save(tmp_path, {"model": constant_layer(1), "scaler": torch.amp.GradScaler("cpu", enabled=False)})
    state = {"model": constant_layer(2), "scaler": torch.amp.GradScaler("cpu", init_scale=8.0)}
    with pytest.raises(ValueError, match=r"turned off or empty.*allow_missing=\['scaler'\]"):
        resume(tmp_path, state)
    assert state["model"].weight.item() == 2
    resume(tmp_path, state, allow_missing=["scaler"])
    assert (state["model"].weight.item(), state["scaler"].get_scale()) == (1, 8)


def test_a_module_that_overrides_its_methods_with_fewer_arguments(tmp_path):
    class Loss(nn.Linear):
        def named_parameters(self, prefix="", recurse=True):
            return super().named_parameters(prefix, recurse)

        def state_dict(self):
            return super().state_dict()

        def load_state_dict(self, state):
            super().load_state_dict(state)

    save(tmp_path, {"loss": (saved := Loss(2, 2))})
    resume(tmp_path, {"loss": (fresh := Loss(2, 2))})
    assert torch.equal(saved.weight, fresh.weight)


def test_a_dict_whose_keys_are_its_attributes_and_one_with_attributes_of_its_own(tmp_path):
    class Dotted(dict):
        __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    class Scores(dict):
        updates = 0

    def build():
        dotted, scores = Dotted(tokens=0), Scores()

        def step_once(step):
            dotted.tokens += 2
            scores[step], scores.updates = Dotted(value=random.random()), scores.updates + 1
            return dotted.tokens, scores.updates, [score.value for score in scores.values()]

        random.seed(0)
        return {"dotted": dotted, "scores": scores}, step_once

    assert_exact(tmp_path, build)


def test_what_a_run_has_added_to_a_module_leaves_the_file_readable_for_stock_torch(tmp_path):
    model = constant_layer(1)
    save(tmp_path, {"model": model}, lambda: vars(model).update(pattern=np.ones(2), seen={1, 2}))
    assert torch.load(dt_ckpt.latest(tmp_path).path, weights_only=True)["model"].keys() == {"weight"}
    resume(tmp_path, {"model": (fresh := constant_layer(0))})
    assert (fresh.pattern.tolist(), fresh.seen) == ([1, 1], {1, 2})


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_optimizer_step_is_compiled_no_more_often_than_without_dt(tmp_path):
    def compilations(with_dt):
        torch.compiler.reset()
        graphs, model = [], nn.Linear(2, 1)
        optimizer = optim.Adam(model.parameters())
        step = torch.compile(lambda: optimizer.step(), backend=lambda graph, inputs: graphs.append(graph) or graph)
        with Checkpointer(tmp_path / str(with_dt), {"model": model, "optimizer": optimizer} if with_dt else {}) as ckpt:
            for number in range(ckpt.resume(), 4):
                optimizer.zero_grad()
                model(torch.ones(2)).backward()
                step()
                ckpt.save(number + 1)
        return len(graphs)

    assert compilations(with_dt=True) == compilations(with_dt=False) > 0


def test_a_rollback_in_a_running_job_undoes_what_the_run_has_changed_since(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1))
    model.history, model.calls = [1], 0
    with Checkpointer(tmp_path, {"model": model}) as ckpt:
        ckpt.save(ckpt.resume() + 1)
        expected = torch.rand(())
        model[0].requires_grad_(False)
        model[1].eval()
        model[1].p, model.calls, model.extra = 0.5, 3, torch.ones(1)
        model.history.append(2)
        ckpt.resume(1)
    assert torch.rand(()) == expected
    assert (model[0].weight.requires_grad, model[1].training, model[1].p) == (True, True, 0.1)
    assert (model.history, model.calls, hasattr(model, "extra")) == ([1], 0, False)


def test_a_function_that_the_run_has_exchanged(tmp_path):
    def build(activation=torch.relu):
        model = constant_layer(1)
        model.activation = activation
        return {"model": model}

    state = build()
    save(tmp_path, state, lambda: setattr(state["model"], "activation", torch.tanh))
    with pytest.raises(ValueError, match=r"set 'model.activation' to .*tanh.*Set it before resume\(\) too"):
        resume(tmp_path, build())
    assert resume(tmp_path, build(torch.tanh)) == resume(tmp_path, build(), allow_missing="model.activation") == 1


def test_a_layer_that_the_run_has_added(tmp_path):
    model = nn.Sequential(constant_layer(1))
    save(tmp_path, {"model": model}, lambda: model.append(constant_layer(2)))
    with pytest.raises(ValueError, match=r"added the layer 'model.1', a Linear. Add it, with any weights, before"):
        resume(tmp_path, {"model": (fresh := nn.Sequential(constant_layer(0)))})
    resume(tmp_path, {"model": fresh.append(constant_layer(0))})
    assert [layer.weight.item() for layer in fresh] == [1, 2]


def test_an_object_of_another_librarys_class_that_the_run_has_made(tmp_path):
    from packaging.specifiers import SpecifierSet

    made = []
    save(tmp_path, {"made": made}, lambda: made.append(SpecifierSet("")))
    with pytest.raises(ValueError, match="'made.0' is a SpecifierSet that the run has made.*add_safe_globals"):
        resume(tmp_path, {"made": []})
    with torch.serialization.safe_globals([SpecifierSet]):
        resume(tmp_path, {"made": (again := [])})
    assert again == made


class Trainer:
    def __init__(self):
        self.loader = torch.utils.data.DataLoader(range(6), 6, shuffle=True, generator=torch.Generator().manual_seed(1))
        self.sobol = torch.quasirandom.SobolEngine(1)
        self.sample = functools.partial(nn.functional.gumbel_softmax, tau=1)


def test_a_loaders_generator_and_a_sobol_engine_inside_an_object(tmp_path):
    def build():
        trainer = Trainer()
        state = {"trainer": trainer, "config": {"loss": nn.functional.mse_loss}}
        return state, lambda step: ([batch.tolist() for batch in trainer.loader], trainer.sobol.draw().item())

    assert_exact(tmp_path, build)


@pytest.mark.parametrize(
    ("name", "new"),
    [
        ("loader", torch.utils.data.DataLoader(range(6))),
        ("sample", functools.partial(nn.functional.gumbel_softmax, tau=2)),
    ],
)
def test_a_loader_or_a_bound_argument_that_the_run_has_exchanged(tmp_path, name, new):
    trainer = Trainer()
    save(tmp_path, {"trainer": trainer}, lambda: setattr(trainer, name, new))
    with pytest.raises(ValueError, match=rf"allow_missing=\['trainer.{name}'\]"):
        resume(tmp_path, {"trainer": Trainer()})
    assert resume(tmp_path, {"trainer": Trainer()}, allow_missing=f"trainer.{name}") == 1


def test_an_iterator_within_a_modules_attribute(tmp_path):
    model = constant_layer(1)
    model.data = {"train": iter(torch.utils.data.DataLoader(range(3)))}
    with pytest.raises(TypeError, match="'model.data.train': the position of this .* cannot be read"):
        resume(tmp_path, {"model": model})


@pytest.mark.parametrize("validates", [False, True])
def test_a_teacher_in_eval_is_validating_only_along_with_the_student(tmp_path, validates):
    def build():
        student = constant_layer(1)
        return {"student": student, "teacher": constant_layer(1), "optimizer": optim.SGD(student.parameters())}

    state = build()
    save(tmp_path, state, lambda: (state["teacher"].eval(), state["student"].train(not validates)))
    resume(tmp_path, fresh := build())
    assert (fresh["student"].training, fresh["teacher"].training) == (True, validates)


def _prune(state):
    prune.l1_unstructured(state["model"][0], "weight", 0.5)


def _new_head(state):
    state["model"][0] = nn.Linear(2, 2)


def _new_lambda(state):
    state["schedule"] = optim.lr_scheduler.LambdaLR(state["optimizer"], lambda step: 1 / (1 + step))


@pytest.mark.parametrize("change", [_prune, _new_head, _new_lambda, lambda state: setattr(state["model"], "act", abs)])
def test_other_changes_that_have_to_be_made_again_before_the_resume(tmp_path, change):
    def build():
        model = nn.Sequential(nn.Linear(2, 2))
        model.act, optimizer = None, optim.SGD(model.parameters())
        return {
            "model": model,
            "optimizer": optimizer,
            "schedule": optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1),
        }

    state = build()
    save(tmp_path, state, lambda: change(state))
    with pytest.raises(ValueError, match=r"before resume\(\)"):
        resume(tmp_path, fresh := build())
    change(fresh)
    assert resume(tmp_path, fresh) == 1


def test_a_rollback_past_a_change_of_structure(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2))
    model.register_buffer("bank", torch.zeros(1))
    model.act, weight = torch.relu, model[0].weight
    with Checkpointer(tmp_path, {"model": model}) as ckpt:
        ckpt.save(ckpt.resume() + 1)
        model.double().append(nn.ReLU())
        model.bank, model.act = torch.ones(3), torch.tanh
        with pytest.raises(ValueError, match="added, exchanged or removed the layer 'model.1'. Undo that first"):
            ckpt.resume(1)
        del model[1]
        ckpt.resume(1)
    assert (model[0].weight is weight, weight.dtype) == (True, torch.float32)
    assert (model.bank.tolist(), model.act) == ([0], torch.relu)

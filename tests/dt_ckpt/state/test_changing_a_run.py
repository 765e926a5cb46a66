"""A program that is changed halfway through its run. Each error's advice is followed."""

import copy
import functools
import math

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import dt_ckpt
from dt_ckpt import Checkpointer

from .test_kinds import as_the_first_release_stored_it, constant_layer, resume, save
from .test_optimizers import SCHEDULERS, make_scheduler


def train(folder, stop, *, lr=0.1, schedule=None, config=None, each_step=lambda optimizer: None, **options):
    """The rate at each step that it ran, and the final weight."""
    model = constant_layer(1)
    optimizer = optim.Adam(model.parameters(), lr=copy.deepcopy(lr))
    state = {"model": model, "optimizer": optimizer}
    if schedule:
        state["schedule"] = schedule(optimizer)
    rates = []
    with Checkpointer(folder, state, config=config) as ckpt:
        for step in range(ckpt.resume(**options), stop):
            rates.append(float(optimizer.param_groups[0]["lr"]))
            optimizer.zero_grad()
            model(torch.ones(1)).square().sum().backward()
            optimizer.step()
            if schedule:
                state["schedule"].step()
            each_step(optimizer)
            ckpt.save(step + 1)
    assert optimizer.state[model.weight]["step"] == stop  # the moments have come back
    return rates, model.weight.item()


def cosine(steps):
    return lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, steps)


@pytest.mark.parametrize("make_rate", [float, torch.tensor])
def test_a_new_rate(tmp_path, make_rate):
    train(tmp_path, 2, lr=make_rate(0.5), config={"lr": 0.5})
    changed = {"lr": make_rate(0.125), "config": {"lr": 0.125}, "allow_changed": "lr"}
    with pytest.raises(ValueError, match=r"lr is .*0.5.* in the checkpoint.*0.125.* here.*keep_settings=\['optimizer'"):
        train(tmp_path, 3, **changed)
    assert train(tmp_path, 4, keep_settings=["optimizer"], **changed)[0] == [0.125, 0.125]
    assert train(tmp_path, 5, **changed)[0] == [0.125]


def test_a_new_rate_for_a_run_of_the_first_release(tmp_path, capsys):
    train(tmp_path, 2, lr=0.5, config={"lr": 0.5})
    as_the_first_release_stored_it(tmp_path)
    changed = {"lr": 0.125, "config": {"lr": 0.125}, "allow_changed": "lr"}
    train(tmp_path, 2, **changed)
    assert "keep_settings" in capsys.readouterr().err
    assert train(tmp_path, 4, keep_settings=["optimizer"], **changed)[0] == [0.125, 0.125]


def test_a_new_rate_without_a_config(tmp_path):
    train(tmp_path, 1)
    with pytest.raises(ValueError, match="lr is 0.1 in the checkpoint's run and 0.001 here.*change them back"):
        train(tmp_path, 2, lr=0.001)
    assert train(tmp_path, 2)[0] == [0.1]


@pytest.mark.parametrize("older", [False, True], ids=["with a layout", "without"])
def test_a_longer_cosine(tmp_path, older):
    for name in ("once", "twice"):
        train(tmp_path / name, 20, schedule=cosine(20), config={"steps": 20})
        if older:
            as_the_first_release_stored_it(tmp_path / name)
    changed = {"schedule": cosine(40), "config": {"steps": 40}, "allow_changed": "steps"}
    if not older:
        with pytest.raises(ValueError, match=r"T_max is 20 in the checkpoint.* 40 here.*keep_settings=\['schedule'\]"):
            train(tmp_path / "once", 20, **changed)
    rates, weight = train(tmp_path / "once", 40, keep_settings="schedule", **changed)
    assert rates == pytest.approx([0.05 * (1 + math.cos(math.pi * step / 40)) for step in range(20, 40)])
    train(tmp_path / "twice", 27, keep_settings="schedule", **changed)
    assert train(tmp_path / "twice", 40, keep_settings="schedule", **changed) == (rates[7:], weight)


@pytest.mark.parametrize("name", sorted(SCHEDULERS.keys() - {"ReduceLROnPlateau"}))
@pytest.mark.filterwarnings("ignore:The epoch parameter")  # torch 2.6's SequentialLR passes it itself
def test_any_new_schedule_is_followed_from_the_stored_step(tmp_path, name):
    def new(optimizer):
        return make_scheduler(name, optimizer)

    expected, _ = train(tmp_path / "new", 9, lr=0.2, schedule=new)
    train(tmp_path / "changed", 5, schedule=cosine(7))
    assert train(tmp_path / "changed", 9, lr=0.2, schedule=new, keep_settings="optimizer")[0] == expected[5:]


def test_a_change_inside_a_lambda(tmp_path):
    train(tmp_path, 2, lr=1.0, schedule=lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)))
    linear = {"lr": 1.0, "schedule": lambda o: lr_scheduler.LambdaLR(o, lambda step: step)}
    assert train(tmp_path, 4, keep_settings="schedule", **linear)[0] == [2, 3]


def test_what_the_loop_does_to_the_rate_survives_keep_settings(tmp_path):
    def halve(optimizer):
        optimizer.param_groups[0]["lr"] /= 2

    train(tmp_path, 1, lr=1.0, each_step=halve)
    assert train(tmp_path, 3, lr=8.0, each_step=halve, keep_settings="optimizer")[0] == [8, 4]
    assert train(tmp_path, 5, lr=8.0, each_step=halve, keep_settings="optimizer")[0] == [2, 1]


def test_a_plateau_scheduler_keeps_its_progress_and_takes_its_new_patience(tmp_path):
    def build(patience):
        optimizer = optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)
        return {"optimizer": optimizer, "plateau": lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, patience)}

    state = build(0)
    save(tmp_path, state, lambda: [state["plateau"].step(3.0) for _ in range(2)])
    resume(tmp_path, state := build(9), keep_settings="plateau")
    assert state["plateau"].patience == 9
    assert state["plateau"].best == 3
    assert state["optimizer"].param_groups[0]["lr"] == 0.5


def test_keep_settings_refuses_other_names_on_a_new_run_too(tmp_path):
    with pytest.raises(ValueError, match="keep_settings names 'optimiser'.*entries: 'model', 'optimizer'"):
        train(tmp_path, 1, keep_settings="optimiser")


def test_keep_settings_with_a_scheduler_that_has_been_stepped(tmp_path):
    train(tmp_path, 2, schedule=cosine(5))
    model = constant_layer(1)
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    schedule = cosine(9)(optimizer)
    with Checkpointer(tmp_path, {"model": model, "optimizer": optimizer, "schedule": schedule}) as ckpt:
        with pytest.raises(ValueError, match="keep_settings"):
            ckpt.resume()
        optimizer.step()
        schedule.step()
        with pytest.raises(ValueError, match="not been stepped.*first resume"):
            ckpt.resume(keep_settings="schedule")
    assert train(tmp_path, 3, schedule=cosine(9), keep_settings="schedule")[0] == [
        pytest.approx(0.05 * (1 + math.cos(math.pi * 2 / 9)))
    ]


@pytest.mark.parametrize(
    ("name", "add"),
    [
        ("ema", lambda state, new: state.update(ema=new)),
        ("nets.critic", lambda state, new: state["nets"].update(critic=new)),
        ("nets.later", lambda state, new: state["nets"].update(later=new)),
        ("nets.list.1", lambda state, new: state["nets"]["list"].append(new)),
        ("nets.more", lambda state, new: state["nets"].update(more={"deeper": new})),
    ],
)
def test_an_object_that_is_added_halfway(tmp_path, name, add):
    def build(value=None):
        state = {"nets": {"later": None, "list": [constant_layer(0)]}}
        new = None if value is None else constant_layer(value)
        if new is not None:
            add(state, new)
        return state, new

    save(tmp_path, build()[0])
    state, new = build(7)
    with pytest.raises(ValueError, match=rf"pass resume\(allow_missing=\['{name}'\]\)"):
        resume(tmp_path, state)
    with Checkpointer(tmp_path, state) as ckpt:
        ckpt.resume(allow_missing=[name])
        assert new.weight.item() == 7
        ckpt.save(2)
    state, new = build(0)
    resume(tmp_path, state, allow_missing=[name])
    assert new.weight.item() == 7


def test_allow_missing_for_a_plain_key_and_a_modules(tmp_path):
    save(tmp_path, {"progress": {"tokens": 5}, "model": nn.Sequential(constant_layer(1))})
    progress, model = {"tokens": 0, "best": 9.0}, nn.Sequential(constant_layer(0), constant_layer(2))
    resume(tmp_path, {"progress": progress, "model": model}, allow_missing=["progress.best", "model.1"])
    assert progress == {"tokens": 5, "best": 9.0}
    assert [layer.weight.item() for layer in model] == [1, 2]


@pytest.mark.parametrize("nested", [False, True])
def test_an_object_that_is_left_out(tmp_path, nested):
    def state(**objects):
        return {"nets": objects} if nested else objects

    save(tmp_path, state(model=constant_layer(1), ema=constant_layer(2)))
    name = "nets.ema" if nested else "ema"
    with pytest.raises(ValueError, match=rf"holds '{name}', which is not in state.*allow_unexpected=\['{name}'\]"):
        resume(tmp_path, state(model=constant_layer(0)))
    assert resume(tmp_path, state(model=constant_layer(0)), allow_unexpected=name) == 1
    assert Checkpointer(tmp_path, state(model=constant_layer(0)), read_only=True).resume() == 1
    resume(tmp_path, state(model=constant_layer(0), ema=(ema := constant_layer(0))))
    assert ema.weight.item() == 2


def test_an_entry_that_is_added_after_construction(tmp_path):
    state, per_rank = {}, {}
    with Checkpointer(tmp_path, state, per_rank=per_rank) as ckpt:
        state.update(ema=constant_layer(3), epoch=2, step=1)
        per_rank["own"] = [4]
        with pytest.raises(ValueError, match="state cannot use the name 'step'"):
            ckpt.save(1)
        del state["step"]
        ckpt.save(1)
    state, per_rank = {}, {}
    with Checkpointer(tmp_path, state, per_rank=per_rank) as ckpt:
        state.update(ema=constant_layer(0), epoch=0)
        per_rank["own"] = []
        ckpt.resume()
    assert state["ema"].weight.item() == 3
    assert state["epoch"] == 2
    assert per_rank == {"own": [4]}


def test_an_entry_of_another_type(tmp_path):
    save(tmp_path, {"totals": [1]})
    with pytest.raises(ValueError, match="'totals' is a dict here, which cannot take the saved list in place"):
        resume(tmp_path, {"totals": {}})
    resume(tmp_path, {"totals": (totals := [])})
    assert totals == [1]


def two_layers():
    return nn.Sequential(constant_layer(1), nn.Dropout(), constant_layer(1).requires_grad_(False))


def modes(model):
    return [layer.training for layer in model], [parameter.requires_grad for parameter in model.parameters()]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].requires_grad_(False),
        lambda model: model[2].requires_grad_(),
        lambda model: model[1].eval(),
    ],
    ids=["frozen", "unfrozen", "eval"],
)
def test_a_mode_that_the_run_has_changed_comes_back_and_one_that_the_program_changes_stays(tmp_path, change):
    model = two_layers()
    save(tmp_path / "by the run", {"model": model}, lambda: change(model))
    resume(tmp_path / "by the run", {"model": (fresh := two_layers())})
    assert modes(fresh) == modes(model) != modes(two_layers())

    save(tmp_path / "by the program", {"model": two_layers()})
    change(edited := two_layers())
    resume(tmp_path / "by the program", {"model": edited})
    assert modes(edited) == modes(model)


def test_saving_or_resuming_with_the_whole_model_in_eval(tmp_path):
    model = two_layers()
    save(tmp_path, {"model": torch.compile(model, backend="eager")}, model.eval)
    save(tmp_path, {"model": (fresh := two_layers())})
    assert modes(fresh) == modes(two_layers())
    assert resume(tmp_path, {"model": (evaluated := two_layers().eval())}) == 2
    assert modes(evaluated) == modes(model)


def test_a_parameter_group_that_is_added(tmp_path):
    def run(folder, stop, before=lambda step: step > 2):
        model = nn.Sequential(constant_layer(1), constant_layer(2))
        optimizer = optim.Adam(model[0].parameters())
        found = dt_ckpt.latest(folder)
        if found and before(found.step):
            optimizer.add_param_group({"params": model[1].parameters()})
        with Checkpointer(folder, {"model": model, "optimizer": optimizer}) as ckpt:
            for step in range(ckpt.resume(), stop):
                if step == 2:
                    optimizer.add_param_group({"params": model[1].parameters()})
                model.zero_grad()
                model(torch.ones(1)).square().sum().backward()
                optimizer.step()
                ckpt.save(step + 1)
        return [layer.weight.item() for layer in model]

    run(tmp_path / "resumed", 2)
    with pytest.raises(
        ValueError, match=r"sizes \[1\] in the checkpoint but \[1, 1\] here. Call add_param_group after"
    ):
        run(tmp_path / "resumed", 4, before=lambda step: True)
    run(tmp_path / "resumed", 4)
    with pytest.raises(ValueError, match=r"Call add_param_group before resume\(\).*dt_ckpt.latest"):
        run(tmp_path / "resumed", 6, before=lambda step: False)
    assert run(tmp_path / "resumed", 6) == run(tmp_path / "unbroken", 6)


def test_the_arguments_of_a_schedules_partial_are_settings(tmp_path):
    def first_rate(total, **options):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        schedule = lr_scheduler.LambdaLR(
            optimizer, functools.partial(lambda step, total: 1 - step / total, total=total)
        )
        with dt_ckpt.Checkpointer(tmp_path, {"optimizer": optimizer, "schedule": schedule}) as ckpt:
            step, [rate] = ckpt.resume(**options), schedule.get_last_lr()
            optimizer.step()
            schedule.step()
            ckpt.save(step + 1)
        return rate

    assert [first_rate(2), first_rate(2)] == [1, 0.5]
    with pytest.raises(ValueError, match=r"total is 2 in the checkpoint's run and 8 here.*keep_settings=\['schedule"):
        first_rate(8)
    assert [first_rate(8, keep_settings=["schedule"]), first_rate(8)] == [0.75, 0.625]

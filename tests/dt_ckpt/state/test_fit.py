"""Objects that are not set up as the checkpoint's were. Each error's advice is followed."""

import enum

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

from dt_ckpt import Checkpointer

from .test_kinds import constant_layer, resume, save


def two_phases(folder, stop, second, *, lr=0.1, weight_decay=0.0, after_resume=lambda optimizer: None, **options):
    """The rates of a warm-up of five steps, and then of another scheduler."""
    optimizer = optim.AdamW(constant_layer(1).parameters(), lr, weight_decay=weight_decay)
    warmup = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5)
    if second == "swa":
        later, arguments = swa_utils.SWALR(optimizer, 0.01, anneal_epochs=4), ()
    else:
        later, arguments = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5), (1.0,)
    rates = []
    with Checkpointer(folder, {"optimizer": optimizer, "warmup": warmup, "later": later}) as ckpt:
        start = ckpt.resume(**options)
        after_resume(optimizer)
        for step in range(start, stop):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            if step < 5:
                warmup.step()
            else:
                later.step(*arguments)
            ckpt.save(step + 1)
    return rates, optimizer.param_groups[0]["weight_decay"]


@pytest.mark.parametrize("second", ["swa", "plateau"])
@pytest.mark.parametrize("weight_decay", [0.0, 0.5])
def test_keep_settings_leaves_schedulers_that_take_turns_alone(tmp_path, second, weight_decay):
    unbroken, _ = two_phases(tmp_path / "a", 11, second)
    two_phases(tmp_path / "b", 8, second)
    resumed = two_phases(tmp_path / "b", 11, second, weight_decay=weight_decay, keep_settings=["optimizer"])
    assert resumed == (unbroken[8:], weight_decay)


@pytest.mark.parametrize("second", ["swa", "plateau"])
def test_a_new_rate_for_schedulers_that_take_turns(tmp_path, second):
    two_phases(tmp_path, 8, second)
    with pytest.raises(ValueError, match="stepped 'warmup' 5 times and 'later' 3 times.*Leave keep_settings out"):
        two_phases(tmp_path, 9, second, lr=0.5, keep_settings=["optimizer"])
    rates, _ = two_phases(tmp_path, 9, second, after_resume=lambda optimizer: optimizer.param_groups[0].update(lr=0.5))
    assert rates == [0.5]


def test_a_scheduler_that_the_run_has_replaced(tmp_path):
    def build():
        optimizer = optim.SGD(constant_layer(1).parameters(), 0.1)
        return {"optimizer": optimizer, "schedule": lr_scheduler.LinearLR(optimizer)}

    def replace(state):
        state["schedule"] = lr_scheduler.CosineAnnealingLR(state["optimizer"], 7)

    state = build()
    save(tmp_path, state, lambda: replace(state))
    with pytest.raises(ValueError, match="replaced the LinearLR at 'schedule' with a CosineAnnealingLR. Do the same"):
        resume(tmp_path, fresh := build())
    replace(fresh)
    assert resume(tmp_path, fresh) == 1


def test_an_optimizer_of_another_class(tmp_path):
    save(tmp_path, {"optimizer": optim.Adam(constant_layer(1).parameters())})
    optimizer = optim.AdamW(constant_layer(1).parameters())
    with pytest.raises(ValueError, match=r"class is Adam in the checkpoint's run and AdamW here.*keep_settings="):
        resume(tmp_path, {"optimizer": optimizer})
    resume(tmp_path, {"optimizer": optimizer}, keep_settings="optimizer")
    assert optimizer.param_groups[0]["weight_decay"] == 0.01


def test_modules_that_have_changed_places_under_one_optimizer(tmp_path):
    def build():
        nets = {"a": constant_layer(1), "b": constant_layer(2)}
        return {"nets": nets, "optimizer": optim.Adam([nets["a"].weight, nets["b"].weight])}

    def swap(nets):
        nets["a"], nets["b"] = nets["b"], nets["a"]

    state = build()
    save(tmp_path, state, lambda: swap(state["nets"]))
    resume(tmp_path, fresh := build())
    assert [net.weight.item() for net in fresh["nets"].values()] == [2, 1]
    assert [parameter.item() for parameter in fresh["optimizer"].param_groups[0]["params"]] == [1, 2]


def test_weights_that_the_run_has_untied(tmp_path):
    def build():
        model = nn.Sequential(constant_layer(1), constant_layer(1))
        model[1].weight = model[0].weight
        return model

    def untie(model, value):
        model[1].weight = nn.Parameter(torch.full((1, 1), value))

    model = build()
    save(tmp_path / "tied", {"model": model})
    assert resume(tmp_path / "tied", {"model": build()}) == 1
    save(tmp_path, {"model": model}, lambda: untie(model, 2.0))
    with pytest.raises(ValueError, match="0.weight and 1.weight are one tensor here but differ .*untie them"):
        resume(tmp_path, {"model": (fresh := build())})
    untie(fresh, 0.0)
    resume(tmp_path, {"model": fresh})
    assert [layer.weight.item() for layer in fresh] == [1, 2]


def test_a_parameter_outside_a_module_that_the_run_has_unfrozen(tmp_path):
    def build():
        return {"weights": dict(constant_layer(1).requires_grad_(False).named_parameters())}

    state = build()
    save(tmp_path, state, state["weights"]["weight"].requires_grad_)
    resume(tmp_path, fresh := build())
    assert fresh["weights"]["weight"].requires_grad


def test_the_result_of_parameters(tmp_path):
    with pytest.raises(TypeError, match=r"pass the module itself or dict\(module.named_parameters\(\)\)"):
        Checkpointer(tmp_path, {"weights": constant_layer(1).parameters()})


class Phase(enum.Enum):
    WARMUP = 1
    MAIN = 2


def test_an_enum(tmp_path):
    save(tmp_path, {"loop": {"phase": Phase.MAIN}})
    resume(tmp_path, {"loop": (loop := {"phase": Phase.WARMUP})})
    assert loop["phase"] is Phase.MAIN


def test_an_optimizer_over_other_parameters(tmp_path):
    def build(trained, name="optimizer"):
        nets = {"actor": constant_layer(1), "critic": constant_layer(2)}
        return {**nets, name: optim.AdamW(nets[trained].parameters())}

    save(tmp_path, build("actor"))
    with pytest.raises(ValueError, match="was actor.weight and is critic.weight here.*use a new name"):
        resume(tmp_path, build("critic"))
    assert resume(tmp_path, build("actor")) == 1
    assert resume(tmp_path, build("critic", "second"), allow_missing="second", allow_unexpected="optimizer") == 1

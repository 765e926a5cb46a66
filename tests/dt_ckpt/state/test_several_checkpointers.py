"""A Checkpointer that is made for objects which have already been trained stores all that the run has changed."""

import gc
import weakref

import pytest
import torch
from torch import nn

from dt_ckpt import Checkpointer

from .test_kinds import bytes_in


class Meter:
    def __init__(self, total):
        self.total = total


class Trainer:
    """All but the count change in the first step, and never again."""

    def __init__(self, token="secret"):
        self.model, self.steps, self.token, self.hook = nn.Linear(1, 1), 0, token, self.step
        self.phase, self.best, self.history, self.scale = "warm-up", None, [], torch.ones(1)
        self.meter, self.stages, self.jobs = Meter(0), [Meter(1), Meter(2)], {"a": 1, "b": 2}
        self.model.temperature = 1.0

    def step(self):
        self.steps += 1
        if self.steps == 1:
            self.phase, self.best, self.meter, self.model.temperature = "main", Meter([0.5]), Meter(7), 0.5
            self.history.append(1)
            self.scale += 1
            self.stages.pop()
            del self.jobs["a"]

    def values(self):
        totals = [meter and meter.total for meter in (self.best, self.meter, *self.stages)]
        return self.steps, self.phase, self.history, self.scale.item(), self.jobs, self.model.temperature, totals


def resumed_at_each_step(folder, trainer):
    for _ in range(4):
        with Checkpointer(folder, {"trainer": trainer}) as ckpt:
            ckpt.resume()
            trainer.step()
            ckpt.save(trainer.steps)


def made_for_each_save(folder, trainer):
    with Checkpointer(folder, {"trainer": trainer}) as ckpt:
        ckpt.resume()
    for _ in range(4):
        trainer.step()
        with Checkpointer(folder, {"trainer": trainer}) as ckpt:
            ckpt.save(trainer.steps)


def made_after_another_has_resumed(folder, trainer):
    resumed_at_each_step(folder / "last", Trainer())
    with Checkpointer(folder / "last", {"trainer": trainer}) as last:
        last.resume()
        with Checkpointer(folder, {"trainer": trainer}) as best:
            best.save(trainer.steps)


@pytest.mark.parametrize("train", [resumed_at_each_step, made_for_each_save, made_after_another_has_resumed])
def test_early_changes_come_back_and_nothing_else_is_stored(tmp_path, capsys, train):
    train(tmp_path, trained := Trainer())
    assert b"secret" not in bytes_in(tmp_path)
    capsys.readouterr()
    with Checkpointer(tmp_path, {"trainer": (fresh := Trainer(token="new"))}) as ckpt:
        assert ckpt.resume() == 4
    assert (fresh.values(), fresh.token) == (trained.values(), "new")
    assert "Kept as it builds them: trainer.token." in capsys.readouterr().err


def test_what_is_remembered_of_an_object_does_not_keep_it_alive(tmp_path):
    made_for_each_save(tmp_path, trainer := Trainer())
    reference = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert reference() is None

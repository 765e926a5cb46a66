"""What the program builds belongs to the program: an edit stands, and a secret is neither stored nor replaced."""

import argparse
import os
import pathlib
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dt_ckpt
from dt_ckpt import Checkpointer

from .test_kinds import bytes_in, resume, save

pytestmark = pytest.mark.cpu_only


class Trainer:
    def __init__(self, **settings):
        self.model, self.steps = nn.Linear(2, 1), 0
        vars(self).update(settings)

    def step(self):
        self.steps += 1


BEFORE = {"max_steps": 100, "out": pathlib.Path("/old"), "clip": None, "weights": {"mse": 1}, "files": ["a", "bad"]}
AFTER = {"max_steps": 200, "out": pathlib.Path("/new"), "clip": 1.0, "weights": {"mse": 1, "kl": 0.1}, "files": ["a"]}


@pytest.mark.parametrize("read_only", [False, True])
def test_edits_stand_and_one_line_names_them(tmp_path, capsys, read_only):
    trainer = Trainer(**BEFORE)
    save(tmp_path, {"trainer": trainer}, trainer.step)
    capsys.readouterr()
    trainer = Trainer(**AFTER)
    Checkpointer(tmp_path, {"trainer": trainer}, read_only=read_only).resume()
    assert {name: getattr(trainer, name) for name in AFTER} == AFTER
    assert trainer.steps == 1
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "trainer.max_steps" in line]
    assert "trainer.out" in line and "200" not in line and "/new" not in line and "trainer.steps" not in line


def test_nothing_is_said_about_a_program_that_was_not_edited(tmp_path, capsys):
    trainer = Trainer(**BEFORE)
    save(tmp_path, {"trainer": trainer}, trainer.step)
    resume(tmp_path, {"trainer": Trainer(**BEFORE)})
    assert "trainer." not in capsys.readouterr().err


def test_an_attribute_that_is_drawn_without_a_seed_is_named(tmp_path, capsys):
    save(tmp_path, {"trainer": Trainer(run_id=os.urandom(8).hex())})
    run_id = os.urandom(8).hex()
    resume(tmp_path, {"trainer": (trainer := Trainer(run_id=run_id))})
    assert trainer.run_id == run_id
    assert "trainer.run_id" in capsys.readouterr().err


@pytest.mark.parametrize("record", [dict, argparse.Namespace], ids=["dict", "namespace"])
def test_a_listed_record_is_restored_whole_unless_keep_settings_names_the_edit(tmp_path, capsys, record):
    def start(decay, change=lambda values: None, **options):
        ema = record(decay=decay, updates=0)
        values = ema if record is dict else vars(ema)
        with Checkpointer(tmp_path, {"ema": ema}) as ckpt:
            step, resumed = ckpt.resume(**options), dict(values)
            values["updates"] += 1
            change(values)
            ckpt.save(step + 1)
        return resumed

    start(0.9)
    assert start(0.99) == {"decay": 0.9, "updates": 1}
    assert "Restored from the checkpoint: ema.decay" in capsys.readouterr().err
    kept = start(0.99, lambda values: values.update(decay=0.5), keep_settings=["ema.decay"])
    assert kept == {"decay": 0.99, "updates": 2}
    # The argument stays in the program, and must not undo what the run has done since.
    assert start(0.99, keep_settings=["ema.decay"]) == {"decay": 0.5, "updates": 3}


@pytest.mark.parametrize("keep", [[], ["trainer.noise"], ["trainer"]], ids=str)
def test_an_attribute_that_both_the_run_and_the_user_have_changed(tmp_path, keep):
    trainer = Trainer(noise=1.0)
    save(tmp_path, {"trainer": trainer}, lambda: vars(trainer).update(noise=0.5, steps=1))
    resume(tmp_path, {"trainer": (trainer := Trainer(noise=2.0))}, keep_settings=keep)
    assert (trainer.noise, trainer.steps) == (2.0 if keep else 0.5, 1)


def test_an_object_that_contains_itself_and_has_become_something_else(tmp_path):
    trainer = Trainer(cache={})
    save(tmp_path, {"trainer": trainer}, lambda: trainer.cache.update(again=[trainer.cache]))
    with pytest.raises(ValueError, match=r"allow_unexpected=\['trainer.cache'\]"):
        resume(tmp_path, {"trainer": Trainer(cache=[])})
    resume(tmp_path, {"trainer": (trainer := Trainer(cache=[]))}, allow_unexpected=["trainer.cache"])
    assert trainer.cache == []


def test_a_dict_that_the_run_has_reordered_keeps_its_values_to_itself(tmp_path):
    trainer = Trainer(options={"token": "old-secret", "lr": 1})
    save(tmp_path, {"trainer": trainer}, lambda: setattr(trainer, "options", {"step": 1, **trainer.options}))
    assert b"old-secret" not in bytes_in(tmp_path)
    resume(tmp_path, {"trainer": (trainer := Trainer(options={"new": 0, "token": "new-secret", "lr": 1}))})
    assert list(trainer.options.items()) == [("step", 1), ("token", "new-secret"), ("lr", 1), ("new", 0)]


def test_sets_of_words_are_no_edit_in_a_process_with_other_hashes(tmp_path):
    source = """if True:
        import sys, dt_ckpt
        class Vocabulary:
            pass
        words = Vocabulary()
        words.groups = [frozenset([f"a{number}", f"b{number}"]) for number in range(60)]
        words.all, words.by_group = set(words.groups), dict.fromkeys(words.groups, 0)
        with dt_ckpt.Checkpointer(sys.argv[1], {"words": words}) as ckpt:
            ckpt.save(ckpt.resume() + 1)
    """
    for seed in "12":
        command, variables = [sys.executable, "-c", source, tmp_path], os.environ | {"PYTHONHASHSEED": seed}
        assert subprocess.run(command, env=variables, capture_output=True, check=True, timeout=60).stderr == b""


@pytest.mark.parametrize("name", ["model.weight", "totals.sum"])
def test_keep_settings_refuses_a_tensor_that_is_always_restored(tmp_path, name):
    with pytest.raises(ValueError, match=f"{name}.*after resume"):
        resume(tmp_path, {"model": nn.Linear(1, 1), "totals": {"sum": torch.zeros(1)}}, keep_settings=[name])


def test_a_changed_config_value_that_equals_a_counter(tmp_path):
    progress = {"epoch": 0}
    save(tmp_path, {"progress": progress}, lambda: progress.update(epoch=4), config={"num_workers": 4})
    with Checkpointer(tmp_path, {"progress": (progress := {"epoch": 0})}, config={"num_workers": 0}) as ckpt:
        ckpt.resume(allow_changed=["num_workers"])
    assert progress == {"epoch": 4}


def _trainer_on_each_rank(rank, folder):
    size = dist.get_world_size()
    trainer = Trainer(rank=rank, is_main=rank == 0, shard=list(range(rank, 6, size)), offset=torch.tensor(rank))
    save(folder, {"trainer": trainer}, trainer.step)
    return trainer.rank, trainer.is_main, trainer.shard, trainer.offset.item(), trainer.steps


def test_each_rank_stays_itself_at_another_world_size(ranks, tmp_path):
    ranks.run(1, _trainer_on_each_rank, tmp_path)
    assert ranks.run(2, _trainer_on_each_rank, tmp_path) == [(0, True, [0, 2, 4], 0, 2), (1, False, [1, 3, 5], 1, 2)]
    assert ranks.run(1, _trainer_on_each_rank, tmp_path) == [(0, True, list(range(6)), 0, 3)]


def _draw_on_each_rank(rank, folder):
    trainer = Trainer(own=torch.Generator().manual_seed(rank), shared=torch.Generator().manual_seed(9))
    with Checkpointer(folder, {"trainer": trainer}) as ckpt:
        step = ckpt.resume()
        drawn = [torch.rand((), generator=each).item() for each in (trainer.own, trainer.shared)]
        ckpt.save(step + 1)
    return drawn


def test_a_new_rank_keeps_a_generator_that_the_program_seeds_by_rank(ranks, tmp_path):
    def stream(seed):
        return torch.rand(2, generator=torch.Generator().manual_seed(seed)).tolist()

    ranks.run(1, _draw_on_each_rank, tmp_path)
    assert ranks.run(2, _draw_on_each_rank, tmp_path) == [[stream(0)[1], stream(9)[1]], [stream(1)[0], stream(9)[1]]]


def test_a_checkpoint_without_digests_names_what_it_restores_and_an_edit_can_be_kept_later(tmp_path, capsys):
    def start(**options):
        trainer = Trainer(token="new-secret")
        with Checkpointer(tmp_path, {"trainer": trainer}) as ckpt:
            step = ckpt.resume(**options)
            trainer.step()
            ckpt.save(step + 1)
        return trainer.token, trainer.steps, capsys.readouterr().err

    trainer = Trainer(token="")
    save(tmp_path, {"trainer": trainer}, lambda: vars(trainer).update(token="old-secret", steps=1))
    content = dt_ckpt.load(path := dt_ckpt.latest(tmp_path).path)
    content["__dt__"]["version"] = 2
    del content["__dt__"]["layout"]["digests"]
    dt_ckpt.save(content, path)
    token, _, said = start()
    assert token == "old-secret" and "trainer.token" in said and "keep_settings" in said
    assert start() == ("old-secret", 3, "")
    assert start(keep_settings=["trainer.token"])[:2] == ("new-secret", 4)
    assert start() == ("new-secret", 5, "")
    assert b"secret" not in dt_ckpt.latest(tmp_path).path.read_bytes()


@pytest.mark.parametrize("entry", ["trainer", "model"])
def test_keys_are_not_stored_mirrored_or_replaced(tmp_path, monkeypatch, entry):
    def build(key):
        monkeypatch.setenv("API_KEY", key)
        trainer = Trainer(token=key, env=os.environ, headers={"Authorization": key, "calls": 0})
        trainer.model.trainer = trainer
        return trainer, {entry: trainer if entry == "trainer" else trainer.model}

    trainer, state = build("old-secret")
    save(tmp_path / "run", state, lambda: trainer.headers.update(calls=1), mirror=tmp_path / "mirror")
    assert b"calls" in bytes_in(tmp_path / "mirror") and b"old-secret" not in bytes_in(tmp_path)
    trainer, state = build("new-secret")
    resume(tmp_path / "run", state)
    assert trainer.token == os.environ["API_KEY"] == "new-secret"
    assert trainer.headers == {"Authorization": "new-secret", "calls": 1}


@pytest.mark.parametrize("key", ["token", "hf_token", "WANDB_API_KEY", "apiKey", "client-secret", "password"])
def test_a_secret_in_the_config_is_compared_but_never_stored_or_printed(tmp_path, capsys, key):
    def config(secret):
        return {"hub": {key: secret}, "tokenizer": "gpt2", "keyframes": "all"}

    save(tmp_path, {}, config=config("old-secret"))
    assert b"old-secret" not in bytes_in(tmp_path) and b"gpt2" in bytes_in(tmp_path)
    assert Checkpointer(tmp_path, {}, config=config("old-secret"), read_only=True).resume() == 1
    with Checkpointer(tmp_path, {}, config=config("new-secret")) as ckpt:
        with pytest.raises(ValueError, match=f"hub.{key}") as refusal:
            ckpt.resume()
        assert ckpt.resume(allow_changed=[f"hub.{key}"]) == 1
    said = str(refusal.value) + capsys.readouterr().err
    assert "old-secret" not in said and "new-secret" not in said


def test_a_secret_that_an_earlier_release_has_stored_still_matches_and_is_not_shown(tmp_path):
    save(tmp_path, {}, config={"token": "old-secret"})
    content = dt_ckpt.load(path := dt_ckpt.latest(tmp_path).path)
    content["__dt__"]["config"] = {"token": "old-secret"}
    dt_ckpt.save(content, path)
    assert Checkpointer(tmp_path, {}, config={"token": "old-secret"}, read_only=True).resume() == 1
    command = [sys.executable, "-m", "dt_ckpt", "show", path]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    assert "token" in shown and "old-secret" not in shown

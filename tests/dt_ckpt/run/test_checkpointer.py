import argparse
import dataclasses
import math
import os
import pathlib
import shutil
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

import dt_ckpt
from dt_ckpt import Checkpointer, CorruptCheckpointError
from dt_ckpt._checkpointer import folder as _folder
from dt_ckpt._checkpointer import saving as _saving

from ...programs import Program, python

BOTH = pytest.mark.parametrize("background", [False, True])


def fill(folder, *steps, **options):
    state = {}
    with Checkpointer(folder, {"state": state}, **options) as ckpt:
        ckpt.resume()
        for step in steps:
            state["value"] = step[0] if isinstance(step, tuple) else step
            ckpt.save(state["value"], metric=step[1] if isinstance(step, tuple) else None)


def resume(folder, *args, **options):
    state = {}
    with Checkpointer(folder, {"state": state}, **options) as ckpt:
        step = ckpt.resume(*args)
    assert state.get("value", 0) == step
    return step


def steps(folder):
    return [found.step for found in dt_ckpt.list_checkpoints(folder, "step-*")]


def file(folder, step):
    return folder / f"step-{step:08}.pt"


@BOTH
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last": 2}, [6, 7]),
        ({"keep_last": 1, "keep_every": 3}, [3, 6, 7]),
        ({"keep_best": 2}, [2, 5, 7]),
        ({"keep_last": 2, "keep_best": 1, "best_mode": "max"}, [1, 6, 7]),
    ],
)
def test_retention_across_restarts(tmp_path, options, kept, background):
    fill(tmp_path, (1, 9.0), (2, torch.tensor(1.0)), (3, math.nan), background=background, **options)
    fill(tmp_path, 4, (5, np.float32(1)), (6, 1.0), 7, background=background, **options)
    assert steps(tmp_path) == kept
    if "keep_best" in options:
        assert Checkpointer(tmp_path, {}, **options).best == (kept[0], file(tmp_path, kept[0]))


def test_only_its_own_files_are_pruned(tmp_path):
    fill(tmp_path, 5)
    strays = [tmp_path / name for name in ("best.pt", "ckpt_11.pt.tmp", "step-1.pt", ".notes.0123456789ab.tmp")]
    for path in [*strays, file(tmp_path, 1)]:
        shutil.copy(file(tmp_path, 5), path)
    torch.save({"step": 2}, file(tmp_path, 2))
    fill(tmp_path, 6, keep_last=1)
    assert {*tmp_path.iterdir()} == {*strays, *(file(tmp_path, step) for step in (1, 2, 6)), *tmp_path.glob(".dt-*")}
    assert Checkpointer(tmp_path, {}).best is None
    for step, message in [(1, "renamed"), (2, "no Checkpointer wrote it")]:
        with pytest.raises(ValueError, match=message):
            resume(tmp_path, step)


def test_damaged_checkpoints_are_named_and_set_aside(tmp_path):
    fill(tmp_path, 10, 20, 30)
    os.truncate(file(tmp_path, 20), file(tmp_path, 20).stat().st_size // 2)
    os.truncate(file(tmp_path, 30), 0)
    with pytest.raises(CorruptCheckpointError, match="step-00000020.*other steps are: 30, 10"):
        resume(tmp_path, 20)
    for read_only, left in [(True, [10, 20, 30]), (False, [10])]:
        with pytest.warns(UserWarning, match="resuming from step 10") as caught:
            assert resume(tmp_path, read_only=read_only) == 10
        assert ["step-00000030" in str(caught[0].message), "step-00000020" in str(caught[1].message)] == [True, True]
        assert caught[0].filename == __file__
        assert steps(tmp_path) == left
    assert len(os.listdir(tmp_path / "set-aside")) == 2
    os.truncate(file(tmp_path, 10), 10)
    for _ in range(2):
        with pytest.raises(CorruptCheckpointError, match="No checkpoint in .* is usable"):
            resume(tmp_path)


def test_a_misfit_is_an_error_and_changes_nothing(tmp_path):
    def objects(width=2, size=1, parameters=slice(2)):
        model = nn.Linear(2, width)
        optimizer = torch.optim.SGD(list(model.parameters())[parameters])
        return {
            "first": {"x": torch.rand(1)},
            "model": model,
            "optimizer": optimizer,
            "plain": {"t": [torch.rand(size)]},
        }

    Checkpointer(tmp_path, objects()).save(1)
    for state, message in [
        (objects(width=3), r"(?s)'model'.*weight is \[2, 2\] in the checkpoint but \[3, 2\] here"),
        (objects(size=2), r"'plain': t.0 is \[1\] in the checkpoint but \[2\] here"),
        (objects(parameters=slice(1)), r"'optimizer'.*sizes \[2\] in the checkpoint but \[1\]"),
        ({**objects(), "ema": {}}, "no entry 'ema'"),
    ]:
        before = state["first"]["x"].clone()
        with pytest.raises(ValueError, match=message):
            Checkpointer(tmp_path, state).resume()
        assert state["first"]["x"] == before
        assert steps(tmp_path) == [1]


def test_a_newer_format_is_an_error_and_not_damage(tmp_path):
    torch.save({"step": 1, "__dt__": {"version": 4}}, file(tmp_path, 1))
    with pytest.raises(ValueError, match="format version 4.*Upgrade"):
        resume(tmp_path)
    assert steps(tmp_path) == [1]


@BOTH
def test_plain_dicts_are_restored_in_place(tmp_path, background):
    def values(n):
        return {"tensor": nn.Parameter(torch.full((2,), n)), "nested": {"list": [torch.tensor(n), n]}, f"only {n}": [n]}

    with Checkpointer(tmp_path, {"plain": values(1.0)}, background=background) as ckpt:
        ckpt.save(1)
    live = values(2.0)
    tensor, nested, inner = live["tensor"], live["nested"], live["nested"]["list"][0]
    Checkpointer(tmp_path, {"plain": live}).resume()
    assert live["tensor"] is tensor
    assert live["nested"] is nested
    assert nested["list"][0] is inner
    assert repr(live) == repr(values(1.0))


def test_config(tmp_path):
    @dataclasses.dataclass
    class Optim:
        lr: float
        betas: tuple = (0.9, math.nan)

    def config(**changes):
        values = {"seed": np.int64(1), "out": pathlib.Path("a"), "dtype": torch.half, "act": nn.GELU, "optim": Optim(1)}
        return argparse.Namespace(**{**values, "tags": {"a", "b"}, "version": torch.__version__, **changes})

    fill(tmp_path, 1, config=config())
    assert torch.load(file(tmp_path, 1), weights_only=True)["step"] == 1
    assert resume(tmp_path, config=vars(config(out="a", optim={"lr": 1.0, "betas": [0.9, math.nan]}))) == 1
    changed = Checkpointer(tmp_path, {"state": {}}, config=config(seed=2, optim=Optim(2), new=0))
    with pytest.raises(ValueError, match="new: was absent, is 0\n  optim.lr: was 1, is 2\n  seed: was 1, is 2"):
        changed.resume()
    with pytest.raises(ValueError, match=r"allow_changed=\['new', 'optim.lr'\]"):
        changed.resume(allow_changed="seed")
    assert changed.resume(allow_changed=["seed", "optim", "new"]) == 1
    with pytest.raises(TypeError, match=r"config\['thing'\]"):
        Checkpointer(tmp_path, {}, config={"thing": object()})


@BOTH
def test_going_back(tmp_path, background):
    fill(tmp_path, 10, 20, 30)
    state = {}
    with Checkpointer(tmp_path, {"state": state}, background=background) as ckpt:
        for step in (5, 30):
            with pytest.raises(ValueError, match=r"already holds step 30. Call resume\(\)"):
                ckpt.save(step)
        with pytest.raises(FileNotFoundError, match="no checkpoint for step 15. Its steps are: 30, 20, 10"):
            ckpt.resume(15)
        assert ckpt.resume(10) == 10
        assert steps(tmp_path) == [10, 20, 30]
        state["value"] = 20
        ckpt.save(20)
        ckpt.save(20)
        with pytest.raises(ValueError, match="already holds step 20"):
            ckpt.save(19)
    assert steps(tmp_path) == [10, 20]
    assert resume(tmp_path) == 20
    assert len(os.listdir(tmp_path / "set-aside")) == 2


def test_read_only_touches_nothing(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no checkpoint.*Check the path"):
        resume(tmp_path / "absent", read_only=True)
    with pytest.raises(RuntimeError, match="read_only"):
        Checkpointer(tmp_path, {}, read_only=True).save(1)
    assert not os.listdir(tmp_path)


def test_a_reader_goes_on_when_its_checkpoint_is_pruned(tmp_path, monkeypatch):
    fill(tmp_path, 1)
    load = dt_ckpt._checkpointer.finding._load

    def late_load(*args):
        monkeypatch.undo()
        fill(tmp_path, 2, keep_last=1)
        return load(*args)

    monkeypatch.setattr(dt_ckpt._checkpointer.finding, "_load", late_load)
    assert resume(tmp_path, read_only=True) == 2


@BOTH
@pytest.mark.filterwarnings("ignore:Validating sparse tensor")
def test_tied_weights_and_views_are_stored_once(tmp_path, background):
    model = nn.Sequential(nn.Linear(300, 300, bias=False), nn.Linear(300, 300, bias=False))
    model[1].weight = model[0].weight
    odd = {"view": model[0].weight.detach().T[5:], "sparse": torch.eye(2).to_sparse(), "none": torch.zeros(0, 2)}
    with Checkpointer(tmp_path, {"model": model, "odd": odd}, background=background) as ckpt:
        ckpt.save(1)
    stored = dt_ckpt.load(file(tmp_path, 1))
    assert file(tmp_path, 1).stat().st_size < 1.1 * model[0].weight.nbytes
    assert torch.equal(stored["model"]["1.weight"], model[1].weight)
    assert all(torch.equal(stored["odd"][key].to_dense(), value.to_dense()) for key, value in odd.items())


def test_a_background_save_holds_the_state_at_the_call_in_reused_buffers(tmp_path, monkeypatch):
    go, buffers, dump = threading.Semaphore(0), [], _saving.dump

    def slow_dump(content, target, **options):
        assert go.acquire(timeout=60)
        buffers.append(content["state"]["tensor"].data_ptr())
        dump(content, target)

    monkeypatch.setattr(_saving, "dump", slow_dump)
    state, own = ({"tensor": torch.zeros(1000), "list": [[0]], "array": np.zeros(1)} for _ in range(2))
    with Checkpointer(tmp_path, {"state": state}, per_rank={"own": own}, background=True) as ckpt:
        for step in range(3):
            with torch.inference_mode(step == 0):
                ckpt.save(step)
            assert step not in steps(tmp_path)
            for live in (state, own):
                live["tensor"] += 1
                live["array"] += 1
                live["list"][0][0] += 1
            go.release()
    assert len(set(buffers)) == 1
    for step in range(3):
        stored = dt_ckpt.load(file(tmp_path, step))
        for saved in (stored["state"], stored["__dt__"]["per_rank"][0]["own"]):
            assert saved["tensor"][0] == saved["list"][0][0] == saved["array"][0] == step


def test_the_users_exception_wins_and_the_write_finishes(tmp_path):
    with pytest.raises(KeyError), Checkpointer(tmp_path, {"state": {"value": 1}}, background=True) as ckpt:
        ckpt.save(1)
        raise KeyError
    assert resume(tmp_path) == 1


@pytest.mark.parametrize(("limit", "status", "saved"), [(-1, 0, [1]), (10**6, 1, [])])
def test_exit_waits_for_the_write_and_reports_its_failure(tmp_path, limit, status, saved):
    source = f"""
        import resource, signal, sys, torch, dt_ckpt
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, -1))
        dt_ckpt.Checkpointer(sys.argv[1], {{"state": {{"x": torch.zeros(10**7)}}}}, background=True).save(1)
    """
    assert ("was not saved" in python(source, tmp_path, status=status)) == bool(status)
    assert steps(tmp_path) == saved


def test_a_second_job_is_refused_and_a_killed_one_restarts_at_once(tmp_path):
    source = """if True:
        import os, sys, time, dt_ckpt
        ckpt = dt_ckpt.Checkpointer(sys.argv[1], {"state": {"value": 1}})
        ckpt.save(1)
        with dt_ckpt.Checkpointer(sys.argv[1], {"state": {}}) as again:
            again.resume()
        if os.fork():  # as a loader worker would, the child outlives the kill
            print("holding", flush=True)
        time.sleep(600)
    """
    with Program([sys.executable, "-c", source, tmp_path]) as job:
        job.wait_for(lambda: "holding" in job.output)
        with pytest.raises(RuntimeError, match=rf"Another live job \(pid {job.process.pid} on "):
            resume(tmp_path)
        assert resume(tmp_path, read_only=True) == 1
        job.process.kill()
        job.wait()
        assert resume(tmp_path) == 1
        assert len(job.processes()) == 1


def test_a_filesystem_without_locks(tmp_path, monkeypatch):
    def no_locks(*args):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr("fcntl.fcntl", no_locks)
    fill(tmp_path, 1)
    assert resume(tmp_path) == 1


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"step": {}}, {}, "cannot use the name 'step'"),
        ({"epoch": 3}, {}, "cannot be restored in place"),
        ({"model": nn.Linear(1, 1).state_dict()}, {}, "Pass the object itself"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)]).state_dict()}, {}, "Pass the object itself"),
        (nn.Linear(1, 1), {}, "must map names"),
        ({}, {"keep_last": 0}, "keep_last must be"),
        ({}, {"best_mode": "high"}, "best_mode must be"),
    ],
)
def test_bad_arguments(tmp_path, state, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Checkpointer(tmp_path, state, **options)


def test_a_users_folder_with_a_steps_name_is_left_alone(tmp_path):
    samples = [tmp_path / f"step-{step:08}" / "a.png" for step in (0, 1, 9)]
    for sample in samples:
        sample.parent.mkdir()
        sample.touch()
    fill(tmp_path, 1, 1, 2, keep_last=1)
    assert resume(tmp_path) == 2
    assert all(sample.exists() for sample in samples)


def test_saving_a_step_again_keeps_its_metric(tmp_path):
    fill(tmp_path, (1, 0.1), 1, (2, 5.0), keep_best=1)
    assert steps(tmp_path) == [1, 2]


@pytest.mark.parametrize(("named", "message"), [(True, "another order"), (False, r"parameter 0 is \[3, 2\]")])
def test_an_optimizer_with_its_parameters_in_another_order(tmp_path, named, message):
    model = nn.Linear(2, 3)
    parameters = list(model.named_parameters() if named else model.parameters())
    optimizer = torch.optim.AdamW(parameters)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    Checkpointer(tmp_path, {"optimizer": optimizer}).save(1)
    with pytest.raises(ValueError, match=message):
        Checkpointer(tmp_path, {"optimizer": torch.optim.AdamW(parameters[::-1])}).resume()


def test_a_checkpoint_that_cannot_be_pruned_costs_only_a_warning(tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    with Checkpointer(tmp_path, {}, keep_last=1) as ckpt:
        ckpt.save(1)
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Cannot prune .*step-00000001.pt"):
            patch.setattr(_folder, "delete", refuse)
            ckpt.save(2)
        assert ckpt.resume() == 2
        ckpt.save(3)
    assert [found.step for found in dt_ckpt.list_checkpoints(tmp_path)] == [3]


def test_a_save_lists_the_folder_only_if_something_else_has_changed_it(tmp_path, monkeypatch):
    ckpt, listed, listdir = Checkpointer(tmp_path, {}), [], os.listdir
    ckpt.save(1)
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    for step in (2, 3, 3):
        ckpt.save(step)
    assert listed == []
    time.sleep(0.02)  # a folder's time is as coarse as the kernel's tick
    Checkpointer(tmp_path, {}).save(9)
    with pytest.raises(ValueError, match="already holds step 9"):
        ckpt.save(4)

"""The promise, on the example that users read: killed and resumed equals unbroken, bit for bit."""

import math
import os
import re
import runpy
import signal
import statistics
import sys

import pytest
from PIL import Image

import dt_ckpt
import dt_dist
from dt_ckpt._commands.inspection import differences

from ..metric_files import events, read_jsonl, read_tensorboard
from ..programs import ROOT, run
from ..ranks import patch
from . import demo

EXAMPLE = ROOT / "docs" / "examples" / "train_digits.py"
FLAGS = ["--steps=46", "--save-every=10", "--log-every=4", "--seeds=0-9"]  # an epoch is 13.3 steps


def _example(rank, flags, interruption):
    accumulate = dt_dist.accumulate

    def at_each_step(model, parts, *, seed, step):
        if interruption and (rank, step) == interruption[:2]:
            os.kill(os.getpid(), interruption[2])
        return accumulate(model, parts, seed=seed, step=step)

    patch(dt_dist, "accumulate", at_each_step)
    sys.argv = [str(EXAMPLE), *flags]
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def train(ranks, size, out, *flags, interruption=None):
    flags = [*FLAGS, f"--out={out}", f"--backend={ranks.backend}", *flags]
    if interruption is None:
        return ranks.run(size, _example, flags, None, group=False)
    killed = interruption[2] == signal.SIGKILL
    outcomes = ranks.outcomes(size, _example, flags, interruption, group=False, until_first=killed)
    if killed:
        assert outcomes[interruption[0]].status == -signal.SIGKILL, outcomes
    else:
        assert all("SystemExit: 75" in outcome.error for outcome in outcomes), outcomes


def record(out):
    series = {"board": read_tensorboard(out), "jsonl": read_jsonl(out / "metrics.jsonl")}
    logged = {(kind, name): values for kind in series for name, values in series[kind].items() if "perf/" not in name}
    checkpoint = dt_ckpt.load(dt_ckpt.latest(out).path)
    del checkpoint["__dt__"]["history"]  # it tells of the restarts
    return {"checkpoint": checkpoint, "logged": logged}


@pytest.mark.parametrize(
    ("size", "workers"),
    [
        (2, 2),
        (3, 0),
        *(pytest.param(*case, marks=pytest.mark.optin("chaos")) for case in [(1, 0), (1, 2), (2, 0), (3, 2)]),
    ],
)
def test_killed_and_resumed_equals_unbroken(ranks, tmp_path, size, workers):
    train(ranks, size, tmp_path / "unbroken")
    # Mid-epoch; by a signal, off the saving schedule; and during the save at step 40, which ends an epoch and a line.
    for interruption in [
        (size - 1, 17, signal.SIGKILL),
        (0, 22, signal.SIGUSR1),
        (0, 40, signal.SIGKILL),
        (0, 45, signal.SIGKILL),
        None,
    ]:
        train(ranks, size, tmp_path / "killed", f"--workers={workers}", interruption=interruption)
    unbroken, resumed = record(tmp_path / "unbroken"), record(tmp_path / "killed")
    assert differences(unbroken, resumed)["first"] is None
    assert [step for step, _ in resumed["logged"]["board", "loss"]] == [*range(4, 46, 4), 46]
    assert [step for step, _ in resumed["logged"]["board", "held_out_loss"]] == [10, 20, 30, 40, 46]
    assert len(resumed["checkpoint"]["optimizer"]["state"]) > 10


def test_stopped_on_two_ranks_and_resumed_on_four(ranks, tmp_path):
    train(ranks, 2, tmp_path / "unbroken")
    train(ranks, 2, tmp_path / "moved", interruption=(0, 17, signal.SIGUSR1))
    train(ranks, 4, tmp_path / "moved")
    weights = [record(tmp_path / name)["checkpoint"]["model"] for name in ("unbroken", "moved")]
    assert differences(*weights)["differences"] == 0
    unbroken, moved = (record(tmp_path / name)["logged"] for name in ("unbroken", "moved"))
    for key in [("jsonl", "loss"), ("board", "held_out_loss")]:
        expected = dict(unbroken[key])
        assert {step: dict(moved[key])[step] for step in expected} == pytest.approx(expected, rel=1e-6)


def test_running_a_finished_job_again_changes_nothing(tmp_path):
    command = [sys.executable, EXAMPLE, *FLAGS, "--out", tmp_path]
    first, before = run(command), record(tmp_path)
    second = run(command)
    assert re.fullmatch("weights sha256: [0-9a-f]{64}", first.splitlines()[-1])
    assert "starting at step 46" in second
    assert second.splitlines()[-1] == first.splitlines()[-1]
    assert record(tmp_path)["logged"] == before["logged"]
    assert len(events(tmp_path).Images("samples")) == 1
    with Image.open(tmp_path / "samples.png") as picture:
        assert picture.size == (500, 50)


def test_a_finished_run_is_extended_and_follows_the_new_cosine(ranks, tmp_path):
    for steps in (100, 200):
        train(ranks, 1, tmp_path, f"--steps={steps}", "--save-every=50", "--log-every=25")
    logged = dict(read_jsonl(tmp_path / "metrics.jsonl")["lr"])
    assert list(logged) == list(range(25, 201, 25))
    for line in range(25, 201, 25):
        length = 100 if line <= 100 else 200
        rates = [2e-3 * (1 + math.cos(math.pi * step / length)) for step in range(line - 24, line + 1)]
        assert logged[line] == pytest.approx(statistics.mean(rates))


@pytest.mark.optin("chaos")
def test_the_demo_under_torchrun(tmp_path, capsys):
    assert demo.kill_and_resume(tmp_path, steps=200) == 0
    assert re.search(r"starting at step [1-9]\d* on 1", output := capsys.readouterr().out)
    assert "differs" not in output

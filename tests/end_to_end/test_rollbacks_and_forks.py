"""Random histories with kills, lost disks, rollbacks, forks and evaluators, against dicts.

A run's state is a string with a letter for each step. Each branch has a letter of its own.
"""

import dataclasses
import os
import random
import shutil
import signal
import time
import warnings
from pathlib import Path

import pytest

import dt_ckpt
import dt_log
from dt_ckpt._commands.cli import main

from ..dt_log.writers.test_trackers import nothing_leaves_the_machine, read_mlflow  # noqa: F401
from ..metric_files import read_jsonl, read_tensorboard
from ..ranks import patch
from .test_histories import in_a_child, value_of

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]


@dataclasses.dataclass
class Run:
    folder: Path
    letter: str
    checkpoints: dict = dataclasses.field(default_factory=dict)  # the letters, by step
    losses: dict = dataclasses.field(default_factory=dict)
    scores: dict = dataclasses.field(default_factory=dict)

    @property
    def mirror(self):
        return f"{self.folder}-mirror"

    def up_to(self, step, folder, letter):
        tables = (self.checkpoints, self.losses, self.scores)
        return Run(folder, letter, *({at: value for at, value in table.items() if at <= step} for table in tables))


def _writers(run, name):
    return [dt_log.JsonlWriter(run.folder / f"{name}.jsonl"), dt_log.TensorBoardWriter(run.folder / name)]


def _train(run, steps, noise, *, is_killed=False, opens_first=False):
    """The noise stands for kernels that are not deterministic."""
    start, letters = max(run.checkpoints.items(), default=(0, ""))
    new = {start + count: letters + run.letter * count for count in range(1, steps + 1)}

    def job():
        state, writers = {"letters": ""}, _writers(run, "loss") if opens_first else None
        with dt_ckpt.Checkpointer(run.folder, {"state": state}, mirror=run.mirror) as ckpt:
            assert (ckpt.resume(), state["letters"]) == (start, letters)
            writers = writers or _writers(run, "loss")
            for step, state["letters"] in new.items():
                for writer in writers:
                    writer.write(step, {"loss": value_of(state["letters"]) + noise})
                if step % 3 == 0:
                    ckpt.save(step)
            if is_killed:
                os.kill(os.getpid(), signal.SIGKILL)
            for writer in writers:
                writer.close()

    in_a_child(job)
    run.checkpoints |= {step: value for step, value in new.items() if step % 3 == 0}
    run.losses |= {step: value_of(value) + noise for step, value in new.items()}


def _evaluate(run, scores):
    def job():
        state = {"letters": ""}
        ckpt, writers = dt_ckpt.Checkpointer(run.folder, {"state": state}, read_only=True), _writers(run, "score")
        for step, score in scores.items():
            if (run.folder / f"step-{step:08}.pt").exists():
                assert (ckpt.resume(step), state["letters"]) == (step, run.checkpoints[step])
            for writer in writers:
                writer.write(step, {"score": score})
        for writer in writers:
            writer.close()

    in_a_child(job)
    run.scores |= scores


def _command(*words):
    in_a_child(lambda: os._exit(main(list(map(str, words)))))


def _assert_shown(run, name, expected):
    assert sorted(read_jsonl(run.folder / f"{name}.jsonl").get(name, [])) == sorted(expected.items())
    assert read_tensorboard(run.folder / name).get(name, []) == sorted(expected.items())


def _play(rank, root, seed):
    warnings.simplefilter("ignore")
    rng, letters, clock, offset = random.Random(seed), iter("bcdefghijklmnopqrstuvwxyz"), time.time, [0]
    os.register_at_fork(before=lambda: offset.append(offset.pop() + 4))
    patch(time, "sleep", lambda seconds: offset.append(offset.pop() + seconds))
    patch(time, "time", lambda: clock() + offset[0])  # or each start would wait for a later event file name
    runs = [Run(root / "a", "a")]
    _train(runs[0], 7, 0)
    for _ in range(18):
        run, move = runs[index := rng.randrange(len(runs))], rng.choice("ttttkkklrrfee")
        step = rng.choice(list(run.checkpoints))
        print(run.folder.name, move, step, run, flush=True)
        if move in "tk":
            _train(run, rng.randrange(8), rng.randrange(2), is_killed=move == "k", opens_first=rng.random() < 0.5)
        elif move == "l":
            _train(run, 0, 0)  # which uploads everything
            shutil.rmtree(run.folder)
            if rng.random() < 0.5:
                _command("rollback", run.mirror, "--step", step)
                run = runs[index] = run.up_to(step, run.folder, next(letters))
            _train(run, 0, 0, opens_first=rng.random() < 0.5)
        elif move == "r":
            _command("rollback", run.folder, "--step", step)
            runs[index] = run.up_to(step, run.folder, next(letters))
        elif move == "f":
            runs.append(fork := run.up_to(step, root / (letter := next(letters)), letter))
            fork.checkpoints = {step: fork.checkpoints[step]}
            _command("fork", run.folder, fork.folder, "--step", step)
            assert max(dict(read_jsonl(fork.folder / "loss.jsonl")["loss"])) <= step
            assert max(dict(read_tensorboard(fork.folder / "loss")["loss"])) <= step
        else:
            _evaluate(run, {step: rng.randrange(9) for step in rng.choices(list(run.checkpoints), k=3)})
            _assert_shown(run, "score", run.scores)
        if move in "tl":
            _assert_shown(run, "loss", run.losses)
    for run in runs:
        _train(run, 0, 0)
        _evaluate(run, {})
        _assert_shown(run, "loss", run.losses)
        _assert_shown(run, "score", run.scores)
        stored = {step: dt_ckpt.load(f"{run.mirror}/step-{step:08}.pt")["state"]["letters"] for step in run.checkpoints}
        assert stored == run.checkpoints


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.optin("chaos")) for n in range(2, 24))])
def test_no_checkpoint_or_point_is_lost_and_each_stands_once(ranks, tmp_path, seed):
    ranks.over_gloo().run(1, _play, tmp_path, seed, group=False, deadline=120)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_fork_and_a_rollback_get_tracker_runs_of_their_own_despite_one_id(tmp_path, by_hand):
    uri = (tmp_path / "mlruns").as_uri()

    def train(name, value):
        with dt_ckpt.Checkpointer(tmp_path / name, {}) as ckpt:
            start = ckpt.resume()
            with dt_log.MlflowWriter(tmp_path / name, tracking_uri=uri, id="left in the config") as writer:
                for step in range(start + 1, 4):
                    writer.write(step, {"x": value})
                    ckpt.save(step)

    train("run", 0)
    if by_hand:
        (tmp_path / "fork").mkdir()
        shutil.copy(tmp_path / "run/step-00000002.pt", tmp_path / "fork")
    else:
        main(["fork", str(tmp_path / "run"), str(tmp_path / "fork"), "--step=2"])
    main(["rollback", str(tmp_path / "run"), "--step=1"])
    with pytest.warns(UserWarning, match="gets a new run"):
        train("fork", 1), train("run", 2)
    train("fork", 1), train("run", 2)
    values = [[value for _, value in run["x"]] for run in read_mlflow(uri)]
    assert values == [[0, 0, 0], [1] if by_hand else [0, 0, 1], [0, 2, 2]]


def test_a_writer_outside_the_runs_folder_follows_nothing(tmp_path):
    with dt_ckpt.Checkpointer(tmp_path / "run", {}) as ckpt, dt_log.JsonlWriter(tmp_path / "other.jsonl") as writer:
        for step in (1, 2, 3):
            writer.write(step, {"x": 0})
            ckpt.save(step)
        ckpt.resume(2)
        writer.write(1, {"x": 5})
    assert read_jsonl(tmp_path / "other.jsonl")["x"] == [(1, 5), (2, 0), (3, 0)]


def test_a_tracker_and_a_linked_folder_follow_rollbacks_that_undo_each_other(tmp_path):
    uri, run = (tmp_path / "mlruns").as_uri(), tmp_path / "run"
    run.mkdir(), (tmp_path / "elsewhere").mkdir(), (run / "logs").symlink_to(tmp_path / "elsewhere")
    for value, (back, stop) in enumerate([(None, 7), (2, 7), (5, 7), (3, 4)]):
        assert back is None or main(["rollback", str(run), f"--step={back}"]) == 0
        with warnings.catch_warnings(), dt_ckpt.Checkpointer(run, {}) as ckpt:
            warnings.simplefilter("ignore")
            start = ckpt.resume()
            with dt_log.MlflowWriter(run, tracking_uri=uri) as tracker, dt_log.JsonlWriter(run / "logs/m") as file:
                for step in range(start + 1, stop + 1):
                    tracker.write(step, {"x": value}), file.write(step, {"x": value})
                    ckpt.save(step)
    assert read_mlflow(uri)[-1]["x"] == read_jsonl(run / "logs/m")["x"] == list(enumerate([0, 0, 1, 3], 1))

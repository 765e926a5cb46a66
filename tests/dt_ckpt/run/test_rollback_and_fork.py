import itertools
import json
import os
import shutil
import signal
import sys
import warnings

import pytest

from dt_ckpt._commands.cli import main

from ... import programs
from ..mirror.jobs import Job, before_each_operation, manifest, steps_in
from .test_crashes import FORMATS, Filled, _die_at

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def call(capsys):
    def call(*words):
        capsys.readouterr()
        status = main([*map(str, words), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return call


def train(folder, mirror, steps, value=None, back=None, **options):
    with Job(folder, mirror, **options) as job:
        found = job.resume(back)
        job.save(*range(found[0] + 1, found[0] + steps + 1), value=value)
    return found


@pytest.mark.parametrize("has_mirror", [False, True])
def test_a_rollback_takes_effect_once_and_deletes_nothing(tmp_path, mirror, call, has_mirror):
    run, mirror = tmp_path / "run", mirror if has_mirror else None
    train(run, mirror, 6)
    status, done = call("rollback", run, "--step", 3)
    assert (status, done["step"], done["set_aside"], bool(done["mirror"])) == (0, 3, [4, 5, 6], has_mirror)
    assert train(run, mirror, 0) == train(run, mirror, 2, value=-1) == (3, 3)
    assert train(run, mirror, 0) == (5, -1)
    assert len(os.listdir(run / "set-aside")) == 3
    if has_mirror:
        assert [entry.step for entry in manifest(mirror).set_aside] == [4, 5, 6]


def test_every_disk_follows_a_rollback_of_the_mirror_and_nothing_is_uploaded_again(tmp_path, mirror, call, monkeypatch):
    train(tmp_path / "old", mirror, 6)
    operations = []
    before_each_operation(monkeypatch.setattr, lambda name, *args: operations.append(name))
    assert call("rollback", mirror, "--step", 3)[0] == 0
    assert "upload" not in operations
    assert train(tmp_path / "new", mirror, 0) == (3, 3)
    with pytest.warns(UserWarning, match="has continued in"):
        assert train(tmp_path / "old", mirror, 1, value=-1) == (3, 3)
    assert train(tmp_path / "new", mirror, 0) == (4, -1)


def test_a_step_that_only_the_mirror_has(tmp_path, mirror, call):
    train(tmp_path / "lost", mirror, 4)
    train(run := tmp_path / "run", mirror, 0)
    assert call("fork", run, tmp_path / "fork", "--step", 1)[0] == call("rollback", run, "--step", 2)[0] == 0
    assert (train(tmp_path / "fork", None, 0), train(run, mirror, 0)) == ((1, 1), (2, 2))


def test_refusals_change_nothing(tmp_path, mirror, call):
    run = tmp_path / "run"
    train(run, mirror, 3)
    (run / "step-00000001.pt").write_bytes(b"PK damaged")
    (tmp_path / "other").mkdir()
    for words, message in [
        (["rollback", run, "--step", 7], "Its steps are: 3, 2, 1."),
        (["fork", run, tmp_path / "fork", "--step", 7], "Its steps are: 3, 2, 1."),
        (["fork", mirror, tmp_path / "fork", "--step", 7], "Its steps are: 3, 2, 1."),
        (["rollback", run, "--step", 1], "step-00000001.pt"),
        (["fork", run, tmp_path / "fork", "--step", 1], "step-00000001.pt"),
        (["rollback", run, "--step", 2, "--mirror", f"{mirror}-typo"], "Check the address"),
        (["fork", run, run, "--step", 2], "exists already"),
        (["rollback", tmp_path / "typo", "--step", 2], "No such file"),
        (["rollback", tmp_path / "other", "--step", 2], "Its steps are: none."),
    ]:
        status, result = call(*words)
        assert (status, message in result["error"]) == (1, True), result
    assert train(run, mirror, 0) == (3, 3)
    assert set(os.listdir(tmp_path)) - {"mirror"} == {"other", "run"}
    assert os.listdir(tmp_path / "other") == []


def test_a_live_run_cannot_be_rolled_back_and_can_be_forked(tmp_path, mirror):
    with Job(run := tmp_path / "run", mirror) as job:
        job.save(1, 2)
        command = [sys.executable, "-m", "dt_ckpt"]
        assert "Stop it, and then roll back" in programs.run([*command, "rollback", run, "--step", "1"], status=1)
        programs.run([*command, "fork", run, tmp_path / "fork", "--step", "1"])
        job.save(3)
    assert (steps_in(mirror), train(tmp_path / "fork", None, 0)) == ([1, 2, 3], (1, 1))


@pytest.mark.parametrize("how", ["the command", "one file", "into a used folder", "the whole folder"])
def test_a_fork_never_joins_its_parents_mirror(tmp_path, mirror, call, how):
    run, fork = tmp_path / "run", tmp_path / "fork"
    train(run, mirror, 4)
    if how == "the command":
        call("fork", run, fork, "--step", 2)
    elif how == "the whole folder":
        shutil.copytree(run, fork, ignore=shutil.ignore_patterns("step-*[34].pt"))
    else:
        train(fork, None, 0) if how == "into a used folder" else fork.mkdir()
        shutil.copy(run / "step-00000002.pt", fork)
    for _ in range(2):
        with pytest.raises(ValueError, match="different runs.*give it a new mirror"):
            train(fork, mirror, 9, keep_last=1)
    assert (steps_in(mirror), train(run, mirror, 0)) == ([1, 2, 3, 4], (4, 4))
    for disk, steps, expected in [("fork", 0, (2, 2)), ("b", 0, (2, 2)), ("b", 1, (2, 2)), ("fork", 0, (3, -1))]:
        assert train(tmp_path / disk, f"{mirror}-fork", steps, value=-1) == expected


def test_a_folder_that_has_moved_is_the_same_run(tmp_path, mirror):
    train(tmp_path / "run", mirror, 2)
    assert train((tmp_path / "run").rename(tmp_path / "moved"), mirror, 1) == (2, 2)
    (tmp_path / "link").symlink_to(tmp_path / "moved")
    assert train(tmp_path / "link", mirror, 1) == (3, 3)


def test_a_move_by_copying_can_be_finished_after_a_refusal(tmp_path, mirror):
    train(tmp_path / "run", mirror, 2)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    with pytest.raises(ValueError, match="while the original is in its place"):
        train(tmp_path / "copy", mirror, 0)
    shutil.rmtree(tmp_path / "run")
    assert train(tmp_path / "copy", mirror, 0) == (2, 2)


def test_a_step_that_was_rolled_back_to_stays_in_the_mirror_and_one_that_was_set_aside_is_named(tmp_path, mirror, call):
    for steps, back in [(5, 2), (3, 4)]:
        train(run := tmp_path / "run", mirror, steps)
        call("rollback", run, "--step", back)
    assert (
        "superseded-2-step-00000005.pt, copy it into a new folder as step-00000005.pt"
        in call("rollback", run, "--step=5")[1]["error"]
    )
    train(run, mirror, 1, back=2)
    assert steps_in(mirror) == [1, 2, 3]


def test_a_step_in_the_program_names_the_command(tmp_path, capsys):
    train(tmp_path, None, 3)
    train(tmp_path, None, 0, back=1)
    assert f"dt-ckpt rollback {tmp_path} --step 1" in capsys.readouterr().err


def test_an_evaluator_gets_the_next_step_if_the_live_run_has_pruned_its_own(tmp_path):
    evaluator = Job(tmp_path, None, read_only=True)
    with Job(tmp_path, None, keep_last=2) as job:
        job.save(1, 2, 3)
        with pytest.warns(UserWarning, match="no step 1 now, so resume.. returns step 2"):
            assert evaluator.resume(1) == (2, 2)
    with pytest.raises(FileNotFoundError, match="Its steps are: 3, 2"):
        evaluator.resume(1)


def _prepare(rank, root, sharded, has_mirror):
    state = Filled(sharded)
    with state.checkpointer(root / "run", mirror=root / "mirror" if has_mirror else None) as ckpt:
        for step in (1, 2, 3):
            state.set(step)
            ckpt.save(step)


def _kill_at_each_point(rank, root, sharded, has_mirror, command):
    """Returns what a start finds after each kill: on that disk, and then on a new one."""
    warnings.simplefilter("ignore")
    work, state, found = root / "work", Filled(sharded), []
    mirror = work / "mirror" if has_mirror else None
    _prepare(rank, work, sharded, has_mirror)
    shutil.copytree(work, root / "before")

    def start(folder, mirror):
        with state.checkpointer(work / folder, mirror=mirror) as ckpt:
            step = ckpt.resume()
        assert step in (0, state.get())
        return step

    for count in itertools.count():
        shutil.rmtree(work)
        shutil.copytree(root / "before", work)
        if (pid := os.fork()) == 0:
            _die_at(count)
            os._exit(main([command, str(work / "run"), *[str(work / "fork")] * (command == "fork"), "--step=1"]))
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        steps = [start("new", mirror)] if has_mirror else []
        steps += [start("run", mirror), *[start("fork", None) for _ in range(command == "fork")]]
        assert len(list((work / "run").glob("**/*step-0000000[123]*"))) == 3
        found.append(tuple(steps))
        if status == 0:
            return [key for key, _ in itertools.groupby(found)]


@FORMATS
@pytest.mark.parametrize(
    ("command", "has_mirror", "expected"),
    [("rollback", False, [(3,), (1,)]), ("rollback", True, [(3, 3), (1, 1)]), ("fork", False, [(3, 0), (3, 1)])],
)
def test_a_kill_at_any_point_leaves_it_done_or_not_begun(ranks, tmp_path, sharded, command, has_mirror, expected):
    assert ranks.run(1, _kill_at_each_point, tmp_path, sharded, has_mirror, command) == [expected]

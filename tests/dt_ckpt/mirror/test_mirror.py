import contextlib
import json
import os
import shutil
import threading
import traceback
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import dt_ckpt
from dt_ckpt._commands.cli import main
from dt_ckpt._mirror.stores import open_store

from .jobs import Job, before_each_operation, change, flip, leftovers, manifest, steps_in


@pytest.fixture
def job(tmp_path, mirror):
    """Each name stands for another machine."""
    return lambda name, **options: Job(tmp_path / name, mirror, **options)


def local_steps(folder):
    return [found.step for found in dt_ckpt.list_checkpoints(folder)]


def test_a_run_moves_to_an_empty_disk_with_its_best_checkpoint(job, mirror):
    with job("a", keep_last=1, keep_best=1, keep_every=4) as first:
        assert first.resume() == (0, 0)
        for step in range(1, 7):
            first.save(step, metric=abs(step - 2))
    assert steps_in(mirror) == [2, 4, 6]
    assert not leftovers(mirror)
    assert len(open_store(mirror).names("manifests")) == 3  # the claim, and the last two
    with job("b", keep_best=1) as second:
        assert second.resume() == (6, 6)
        assert dt_ckpt.load(second.ckpt.best.path)["step"] == 2
    with job("c", keep_best=1, read_only=True) as evaluator:
        assert (evaluator.resume(), evaluator.ckpt.best.step) == ((6, 6), 2)


def test_a_checkpoint_that_only_the_disk_has_is_used_and_uploaded(job, mirror, tmp_path):
    job("a").save(1).ckpt.close()
    Job(tmp_path / "a", None).save(2).ckpt.close()
    with job("a") as again:
        assert again.resume() == (2, 2)
    assert steps_in(mirror) == [1, 2]


def test_going_back_sets_the_later_ones_aside(job, mirror):
    job("a").save(1, 2, 3).ckpt.close()
    with job("b") as back:
        with pytest.raises(FileNotFoundError, match="Its steps are: 3, 2, 1"):
            back.resume(7)
        assert back.resume(1) == (1, 1)
        back.save(2, value=9)
    assert [entry.step for entry in manifest(mirror).set_aside] == [2, 3]
    with job("c") as last:
        assert last.resume() == (2, 9)


@pytest.mark.parametrize("last", [2, 3, 4])
def test_a_disk_that_the_run_has_left_does_not_beat_the_mirror(job, mirror, last):
    job("a").save(1, 2, 3).ckpt.close()
    with job("evaluator", read_only=True) as evaluator:
        evaluator.resume()
    with job("b") as back:
        back.resume(1)
        back.save(last, value=9)
    with job("a") as again, pytest.warns(UserWarning, match="The run has continued in"):
        assert again.resume() == (last, 9)
    with job("evaluator", read_only=True) as evaluator, pytest.warns(UserWarning, match="The run has continued in"):
        assert evaluator.resume() == (last, 9)
    assert steps_in(mirror) == [1, last]


def test_a_fork_is_an_error_and_both_ways_out_work(job, mirror, tmp_path):
    job("a").save(1, 2).ckpt.close()
    Job(tmp_path / "a", None).save(4).ckpt.close()
    with job("b") as other:
        other.resume()
        other.save(6)
    with job("a") as again, pytest.raises(ValueError, match=r"step 4\).*step 6\) hold two .* forked after step 2"):
        again.resume()
    with Job(tmp_path / "a", f"{mirror}-new") as again:
        assert again.resume() == (4, 4)
    with job("c") as moved_away:
        assert moved_away.resume() == (6, 6)


def test_a_rollback_without_the_mirror_counts(job, mirror, tmp_path):
    job("a").save(1, 2, 3).ckpt.close()
    with Job(tmp_path / "a", None) as back:
        back.resume(1)
        back.save(2, value=9)
    with job("a") as again:
        assert again.resume() == (2, 9)
    assert (steps_in(mirror), [entry.step for entry in manifest(mirror).set_aside]) == ([1, 2], [2, 3])


def test_two_runs_that_began_on_one_empty_mirror(job):
    first, second = job("a"), job("b")
    first.resume(), second.resume()
    second.save(1).ckpt.close()
    with pytest.raises(RuntimeError, match="A newer job"), first:
        first.save(50)
    with job("a") as again, pytest.raises(ValueError, match="different runs"):
        again.resume()


def test_with_no_rule_every_save_is_uploaded(job, mirror):
    job("a").save(*range(1, 31), wait=False).ckpt.close()
    assert steps_in(mirror) == list(range(1, 31))


def test_another_runs_folder_is_refused(job, mirror, tmp_path):
    job("a").save(1).ckpt.close()
    Job(tmp_path / "b", None).save(7).ckpt.close()
    with job("b") as other, pytest.raises(ValueError, match="hold different runs"):
        other.resume()
    with Job(tmp_path / "b", f"{mirror}-new") as other:
        assert other.resume() == (7, 7)


def test_what_was_saved_but_never_uploaded_still_counts(job, mirror, monkeypatch):
    job("a", keep_best=1, keep_last=3).save(1, 2, 9, metric=5).ckpt.close()
    with job("b", keep_best=1, keep_last=3) as back, monkeypatch.context() as killed_first:
        back.resume(1)
        killed_first.setattr("dt_ckpt._mirror.uploads.Uploads.offer", lambda *args: None)
        back.save(3, metric=0).save(4, 5, metric=1)
    with job("b", keep_best=1, keep_last=3) as again:
        assert again.resume() == (5, 5)
    assert steps_in(mirror) == [3, 4, 5]
    assert [entry.step for entry in manifest(mirror).set_aside] == [2, 9]


def test_data_without_a_manifest_is_no_new_run(job, mirror):
    job("a").save(1).ckpt.close()
    open_store(mirror).delete("manifests")
    with job("b") as second, pytest.raises(dt_ckpt.CorruptCheckpointError, match="has no manifest"):
        second.resume()


@pytest.mark.parametrize("edit", [flip, lambda data: data[:100], lambda data: None], ids=["a bit", "cut", "gone"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(job, mirror, edit):
    job("a").save(1, 2).ckpt.close()
    keys = [f"data/{entry.stored_as}" for entry in manifest(mirror).checkpoints]
    change(mirror, keys[1], edit)
    with job("b") as second, pytest.warns(UserWarning, match="step-00000002.pt is damaged"):
        assert second.resume() == (1, 1)
    change(mirror, keys[0], edit)
    for _ in range(2):
        with job("c") as third, pytest.raises(dt_ckpt.CorruptCheckpointError, match="takes a new mirror"):
            third.resume()


def test_the_mirror_mends_a_damaged_local_file(job, tmp_path):
    job("a").save(1, 2).ckpt.close()
    path = tmp_path / "a/step-00000002.pt"
    path.write_bytes(flip(path.read_bytes()))
    with job("a") as again, pytest.warns(UserWarning, match="the mirror's copy takes its place"):
        assert again.resume() == (2, 2)


def test_a_damaged_manifest_is_never_taken_for_a_new_run(job, mirror):
    job("a").save(1, 2).ckpt.close()
    change(mirror, "manifests/00000003.json", flip)
    with job("b", read_only=True) as second, pytest.warns(UserWarning, match="00000003.json is damaged"):
        assert second.resume() == (1, 1)
    change(mirror, "manifests/00000002.json", flip)
    with job("c") as third, pytest.raises(dt_ckpt.CorruptCheckpointError, match="Copy a checkpoint from its data/"):
        third.resume()


def test_jobs_that_cannot_start_and_evaluators_leave_a_live_one_alone(job, mirror):
    with job("live", config={"lr": 1}) as live:
        live.save(5)
        with job("b") as forgetful, pytest.raises(ValueError, match=r"already holds step 5. Call resume\(\)"):
            forgetful.save(1)
        with job("c", config={"lr": 2}) as other, pytest.raises(ValueError, match="lr"):
            other.resume()
        with job("d", read_only=True) as evaluator:
            assert evaluator.resume() == (5, 5)
        live.save(6)
    assert steps_in(mirror) == [5, 6]


def test_a_newer_job_fences_off_the_older_one_at_any_point_of_its_upload(tmp_path, mirror, monkeypatch):
    countdown, newer_jobs = [], []

    def start_newer_job(name, *args):
        if countdown and threading.current_thread().name == "dt-checkpoint" and countdown.pop() == 0:
            newer_jobs.append(Job(tmp_path / f"new{point}", address))
            newer_jobs[-1].resume()
            newer_jobs[-1].listed = manifest(address).checkpoints

    before_each_operation(monkeypatch.setattr, start_newer_job)
    for point in range(100):
        address = f"{mirror}-{point}"
        older = Job(tmp_path / f"old{point}", address, keep_last=1).save(1)
        countdown[:] = range(point + 1)
        with contextlib.suppress(RuntimeError):  # unless the commit came first
            older.save(2)
        if countdown:
            break
        with pytest.raises(RuntimeError, match="A newer job has taken over"):
            older.save(3)
        with pytest.raises(RuntimeError, match="A newer job has taken over"):
            older.resume()
        assert manifest(address).checkpoints == newer_jobs[point].listed
        assert main(["verify", address]) == 0
    assert point > 5


def test_in_an_outage_save_continues_and_wait_raises(job, mirror, monkeypatch):
    def fail(name, *args):
        raise ConnectionError("no route")

    with job("a", keep_last=1) as run:
        run.save(1)
        with monkeypatch.context() as outage:
            outage.setattr("dt_ckpt._mirror.uploads._PAUSES", (0, 0))
            before_each_operation(outage.setattr, fail)
            run.save(2, wait=False)
            with pytest.raises(OSError, match="Step 2 is not in the mirror .*no route"):
                run.ckpt.wait()
            with job("b") as other, pytest.raises(OSError, match="so the run does not start without it"):
                other.resume()
    assert steps_in(mirror) == [2]


def test_a_commit_whose_answer_is_lost_counts(job, mirror, monkeypatch):
    kind = type(open_store(mirror))
    create = kind.create

    def create_and_fail(*args):
        create(*args)
        raise TimeoutError

    monkeypatch.setattr(kind, "create", create_and_fail)
    job("a").save(1, 2).ckpt.close()
    assert steps_in(mirror) == [1, 2]


def test_when_uploads_fall_behind_the_newest_wins_and_the_best_follows(job, mirror, tmp_path, monkeypatch):
    uploaded, has_begun, may_go_on = [], threading.Event(), threading.Event()

    def hold(name, *args):
        if name == "upload":
            uploaded.append(args[0].name[-4])
            has_begun.set()
            assert may_go_on.wait(30)

    before_each_operation(monkeypatch.setattr, hold)
    with job("a", keep_last=1, keep_best=1) as run:
        for step in range(1, 6):
            run.save(step, metric=abs(step - 3), wait=False)
            assert has_begun.wait(30)
        assert local_steps(tmp_path / "a") == [1, 3, 5]
        may_go_on.set()
    assert uploaded == ["1", "5", "3"]
    assert steps_in(mirror) == local_steps(tmp_path / "a") == [3, 5]


def test_a_step_that_is_saved_again_during_its_upload(job, monkeypatch):
    has_begun, may_go_on = threading.Event(), threading.Event()
    before_each_operation(
        monkeypatch.setattr, lambda name, *_: name == "upload" and (has_begun.set(), may_go_on.wait())
    )
    with job("a") as run:
        run.save(1, wait=False)
        assert has_begun.wait(30)
        run.save(1, value=9, wait=False)
        may_go_on.set()
    with job("b") as second:
        assert second.resume() == (1, 9)


def test_the_commands_and_load(job, mirror, tmp_path, capsys):
    def call(*words):
        return main([*map(str, words), "--json"]), json.loads(capsys.readouterr().out)

    job("a").save(1, 2, metric=0.5).ckpt.close()
    first = f"{mirror}/step-00000001.pt"
    assert [(row["step"], row["metric"]) for row in call("ls", mirror)[1]] == [(1, 0.5), (2, 0.5)]
    assert call("ls", mirror)[1][0]["path"] == first
    assert (dt_ckpt.load(mirror)["step"], dt_ckpt.load(first)["step"]) == (2, 1)
    assert "model.w" in call("show", mirror)[1]
    assert call("diff", first, tmp_path / "a/step-00000001.pt")[0] == 0
    assert call("export", mirror, tmp_path / "w.safetensors")[1]["tensors"] == 1
    assert "Its steps are: 2, 1" in call("show", f"{mirror}/step-00000003.pt")[1]["error"]
    key = f"data/{manifest(mirror).checkpoints[0].stored_as}"
    assert dt_ckpt.load(f"{mirror}/{key}")["step"] == 1
    change(mirror, key, flip)
    status, results = call("verify", mirror)
    assert (status, [result["status"] for result in results]) == (1, ["damaged", "valid"])
    assert results[0]["message"].startswith(first)
    for command in ("ls", "show", "verify"):
        assert call(command, f"{mirror}-mistyped")[0] == 1


def test_a_store_without_conditional_writes(tmp_path, monkeypatch):
    pipe_file = MemoryFileSystem.pipe_file
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", lambda self, path, data, mode: pipe_file(self, path, data))
    address = f"memory://{tmp_path.name}/run"
    older = Job(tmp_path / "a", address, keep_last=1).save(1, 2)
    with Job(tmp_path / "b", address) as newer:
        assert newer.resume() == (2, 2)
    with pytest.raises(RuntimeError, match="A newer job"):
        older.save(3)
    assert steps_in(address) == [2]
    assert not leftovers(address)


def test_mistaken_addresses(tmp_path):
    with Job(tmp_path / "a", tmp_path / "unmounted/run") as job, pytest.raises(OSError, match="Mount it or create it"):
        job.resume()
    for address, message in [
        (tmp_path / "a/m", "outside"),
        ("", "outside"),
        (Path("s3://b/run"), "a string"),
        ("s4://b", "s4"),
    ]:
        with pytest.raises(ValueError, match=message):
            Job(tmp_path / "a", address)


def test_a_runs_folder_is_no_mirror(tmp_path):
    Job(tmp_path / "old", None).save(1).ckpt.close()
    with Job(tmp_path / "a", tmp_path / "old") as job, pytest.raises(ValueError, match="is a run's folder"):
        job.resume()


def test_no_secret_reaches_a_message_or_a_file(tmp_path):
    class Talkative(fsspec.AbstractFileSystem):
        def ls(self, path, **options):
            raise RuntimeError(f"cannot list {path}")

    fsspec.register_implementation("talkative", Talkative, clobber=True)
    secrets = ["hunter2", "and-more", "T0KEN"]
    with (
        Job(tmp_path, "talkative://me:{}/{}@host/run?sig={}".format(*secrets)) as job,
        pytest.raises(OSError) as caught,
    ):
        job.resume()
    text = "".join(traceback.format_exception(caught.value))
    assert "talkative://host/run (" in text
    assert not [secret for secret in secrets if secret in text]
    assert sorted(os.listdir(tmp_path)) == [".dt-identity", ".dt-lock"]


def test_a_mirror_that_vanishes_is_an_outage(tmp_path, monkeypatch):
    monkeypatch.setattr("dt_ckpt._mirror.uploads._PAUSES", ())
    with pytest.raises(OSError, match="its manifests are gone"), Job(tmp_path / "a", tmp_path / "m") as job:
        job.save(1)
        shutil.rmtree(tmp_path / "m")
        job.save(2)
    assert not (tmp_path / "m").exists()
    with (
        Job(tmp_path / "a", tmp_path / "m") as job,
        pytest.raises(OSError, match="empty, although .* delete .dt-mirror"),
    ):
        job.resume()
    (tmp_path / "a/.dt-mirror").unlink()
    with Job(tmp_path / "a", tmp_path / "m") as job:
        assert job.resume() == (2, 2)

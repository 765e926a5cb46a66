"""resume(0), where there is no checkpoint for step 0."""

import shutil

import pytest

import dt_ckpt

from ..mirror.jobs import Job


@pytest.fixture(params=[False, True], ids=["no mirror", "mirror"])
def mirror(request, tmp_path):
    return tmp_path / "mirror" if request.param else None


def train(folder, mirror, *steps, value, back_to=None):
    job = Job(folder, mirror)
    with job.ckpt:
        resumed = job.resume(back_to)
        job.save(*steps, value=value)
    return resumed


def test_the_run_starts_again_and_its_checkpoints_are_kept(tmp_path, mirror, capsys):
    assert train(tmp_path / "run", mirror, 5, 6, value=1, back_to=0) == (0, 0)
    assert "again" not in capsys.readouterr().err
    assert train(tmp_path / "run", mirror, 1, value=2, back_to=0) == (0, 0)
    assert "again" in capsys.readouterr().err
    assert sorted(dt_ckpt.load(path)["step"] for path in (tmp_path / "run/set-aside").iterdir()) == [5, 6]
    if mirror is not None:
        shutil.rmtree(tmp_path / "run")
    assert train(tmp_path / "run", mirror, 2, value=2) == (1, 2)


def test_a_start_that_never_saves_changes_nothing(tmp_path, mirror):
    train(tmp_path / "run", mirror, 5, value=1)
    train(tmp_path / "run", mirror, value=2, back_to=0)
    assert train(tmp_path / "run", mirror, value=3) == (5, 1)


def test_on_a_new_disk_and_then_on_the_old_one(tmp_path):
    train(tmp_path / "old", tmp_path / "mirror", 5, value=1)
    train(tmp_path / "new", tmp_path / "mirror", 1, value=2, back_to=0)
    with pytest.warns(UserWarning, match="set-aside"):
        assert train(tmp_path / "old", tmp_path / "mirror", value=3) == (1, 2)


def test_trained_objects_need_a_checkpoint_to_go_back_to(tmp_path):
    job = Job(tmp_path / "a", None)
    job.resume()
    job.save(1, value=1)
    with pytest.raises(FileNotFoundError, match=r"new process.*save\(0\)"):
        job.resume(0)
    job = Job(tmp_path / "b", None)
    job.resume()
    job.save(0, value=0)
    job.save(1, value=1)
    assert job.resume(0) == (0, 0)


def test_a_job_that_only_reads_has_nothing_to_load(tmp_path):
    train(tmp_path, None, 5, value=1)
    with pytest.raises(FileNotFoundError, match="no checkpoint for step 0. Its steps are: 5"):
        Job(tmp_path, None, read_only=True).resume(0)


def _on_each_rank(rank, folder):
    train(folder, None, 5, value=1)
    return train(folder, None, 1, value=2, back_to=0), train(folder, None, value=3)


def test_on_two_ranks(ranks, tmp_path):
    assert ranks.run(2, _on_each_rank, tmp_path) == [((0, 0), (1, 2))] * 2

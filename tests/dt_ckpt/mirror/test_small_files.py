import os
import random
import shutil

import pytest

from dt_ckpt._mirror import small_files
from dt_ckpt._mirror.protocol import Mirror, StoredFile
from dt_ckpt._mirror.stores import open_store

from .jobs import Job, before_each_operation, change, flip, leftovers, manifest


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(small_files, "_PIECE_BYTES", 1000)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("[!.s]*") if path.is_file()}


def test_the_folder_comes_back_whole_after_any_edits(tmp_path, mirror):
    rng, folder = random.Random(0), tmp_path / "run"
    for _ in range(6):
        with Job(folder, mirror, keep_last=1) as job:
            start, _ = job.resume()
            (folder / "deep [1]").mkdir(exist_ok=True)
            for step in range(start + 1, start + 8):
                for path in rng.sample([folder / "a.log", folder / "m.jsonl", folder / "deep [1]/é.png"], 2):
                    with open(path, "ab") as file:
                        if rng.random() < 0.2 or path.suffix == ".png":
                            file.truncate(rng.randrange(file.tell() + 1) // 2)
                        file.write(rng.randbytes(rng.choice([0, 5, 400] if path.suffix == ".png" else [5, 90, 2500])))
                job.save(step)
            (folder / "after the last save.txt").write_text(str(step))
        expected = contents(folder)
        shutil.rmtree(folder)
        with Job(folder, mirror) as job:
            job.resume()
        assert contents(folder) == expected
        assert not leftovers(mirror)


def test_a_growing_log_costs_little_and_a_large_file_is_named_once(tmp_path, mirror, monkeypatch, capsys):
    sent = []
    before_each_operation(
        monkeypatch.setattr, lambda name, *args: name == "create" and "piece" in args[0] and sent.append(len(args[1]))
    )
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tokens.bin").write_bytes(bytes(1001))
    with Job(tmp_path / "run", mirror, keep_last=1) as job, open(tmp_path / "run/a.log", "wb", buffering=0) as log:
        log.write(bytes(20_000))
        for step in range(64):
            log.write(bytes(30))
            job.save(step)
    assert sum(sent) < 20_000 + 5 * 64 * 30
    [stored] = manifest(mirror).files.values()
    assert len(stored.pieces) < 21 + 6
    assert capsys.readouterr().err.count("leaves out tokens.bin") == 1


def test_an_old_disk_gets_the_newer_files_and_loses_nothing(tmp_path, mirror):
    for step, disk in enumerate("ab", 1):
        with Job(tmp_path / disk, mirror) as job:
            job.resume()
            for name in ("m.jsonl", "rank0.log", "config.yaml"):
                with open(tmp_path / disk / name, "a") as file:
                    file.write(f"{disk}\n")
            job.save(step)
    (tmp_path / "a/m.jsonl").write_text("a\nnever uploaded\n")
    (tmp_path / "a/config.yaml").write_text("this job's")
    with open(tmp_path / "a/rank0.log", "a", buffering=1) as log, Job(tmp_path / "a", mirror) as job:
        log.write("before the resume\n")
        job.resume()
        log.write("after it\n")
    assert contents(tmp_path / "a") == {
        "m.jsonl": b"a\nb\n",
        "rank0.log": b"a\nb\nbefore the resume\nafter it\n",
        "config.yaml": b"this job's",
    }
    assert (tmp_path / "a/set-aside/superseded-1-m.jsonl").read_text() == "a\nnever uploaded\n"


def test_a_damaged_file_and_a_path_outside_the_folder_are_not_restored(tmp_path, mirror):
    with Job(tmp_path / "a", mirror) as job:
        (tmp_path / "a").mkdir()
        (tmp_path / "a/m.jsonl").write_text("metrics")
        job.save(1)
    newest = manifest(mirror)
    hostile = {name: StoredFile(0, []) for name in ("../escaped", str(tmp_path / "escaped"), ".dt-mirror")}
    Mirror(open_store(mirror)).commit(newest._replace(files=newest.files | hostile))
    change(mirror, f"data/{newest.files['m.jsonl'].pieces[0].stored_as}", flip)
    with Job(tmp_path / "b", mirror) as job, pytest.warns(UserWarning, match="m.jsonl is damaged"):
        assert job.resume() == (1, 1)
    assert "escaped" not in os.listdir(tmp_path)
    assert contents(tmp_path / "b") == {}


@pytest.mark.parametrize("pattern", ["*", "[!.]*"], ids=["a lost disk", "rm run/*"])
def test_a_file_that_is_open_before_the_resume_keeps_growing(tmp_path, mirror, pattern):
    (folder := tmp_path / "run").mkdir()
    for step in range(1, 4):
        for path in folder.glob(pattern):
            path.unlink()
        with open(folder / "m.csv", "a", buffering=1) as file, Job(folder, mirror) as job:
            job.resume()
            file.write(f"{step}\n")
            job.save(step)
    assert (folder / "m.csv").read_text() == "1\n2\n3\n"


def test_private_files_stay_and_modes_come_back(tmp_path, mirror, capsys):
    (folder := tmp_path / "run").mkdir()
    (folder / "secrets").mkdir(mode=0o700)
    modes = {"id_rsa": 0o600, "secrets/token": 0o644, "run.sh": 0o755, "shared.txt": 0o664, "later.pem": 0o644}
    for name, mode in modes.items():
        (folder / name).write_text(name)
        (folder / name).chmod(mode)
    with Job(folder, mirror) as job:
        job.save(1)
        (folder / "later.pem").chmod(0o640)
        job.save(2)
    assert "leaves out secrets/, id_rsa" in capsys.readouterr().err
    assert sorted(manifest(mirror).files) == ["run.sh", "shared.txt"]
    with Job(tmp_path / "new", mirror) as job:
        job.resume()
    assert [(tmp_path / "new" / name).stat().st_mode & 0o777 for name in ("run.sh", "shared.txt")] == [0o755, 0o664]


def test_samples_do_not_crowd_out_metrics_and_logs(tmp_path, mirror, monkeypatch):
    monkeypatch.setattr(small_files, "_MOST_FILES", 4)
    wanted = ["z/deep/events.out.tfevents.1.x", "z/m.jsonl", "rank0.log"]
    for name in [*wanted, *(f"{name}{n}.{kind}" for n in range(5) for name, kind in [("", "png"), ("a/", "txt")])]:
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "run" / name).write_text("x")
    with Job(tmp_path / "run", mirror) as job:
        job.save(1)
    assert set(manifest(mirror).files) == {*wanted, "a/0.txt"}

import itertools
import json
import math
import os
import re
import shutil
import socket
import sys
import time

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import dt_ckpt
from dt_ckpt._commands.cli import main

from ..programs import ROOT, run


@pytest.fixture
def folder(tmp_path):
    model = {"a": torch.tensor([0.0, math.nan]), "b": torch.zeros(2, 3, dtype=torch.bfloat16)}
    model["tied"] = model["b"].T
    with dt_ckpt.Checkpointer(tmp_path, {"model": model, "notes": {"array": np.arange(2), "nan": math.nan}}) as ckpt:
        ckpt.save(1, metric=math.nan)
        model["a"][0], model["b"][0, 1] = -0.0, 4
        ckpt.save(200, metric=0.5)
    return tmp_path


@pytest.fixture
def call(capsys):
    def call(*words):
        status = main([*map(str, words), "--json"])
        return status, json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return call


def test_ls_and_show(folder, call):
    assert [(row["step"], row["metric"]) for row in call("ls", folder)[1]] == [(1, "NaN"), (200, 0.5)]
    assert "step-00000200.pt  metric 0.5" in run([sys.executable, "-m", "dt_ckpt", "ls", folder])
    status, values = call("show", folder)
    assert status == 0
    assert values["model.b"] == "bfloat16[2, 3]"
    assert values["step"] == "200"


def test_ls_gives_ages_and_the_live_job(folder, call):
    os.utime(folder / "step-00000001.pt", (0, time.time() - 3 * 3600))
    command = [sys.executable, "-m", "dt_ckpt", "ls", folder]
    assert re.search(r"(?s)3 h ago .*step-00000001.pt.*No live job", run(command))
    with dt_ckpt.Checkpointer(folder, {}) as ckpt:
        ckpt.save(201)
        assert f"A live job holds this folder: pid {os.getpid()} on {socket.gethostname()}." in run(command)
        assert call("ls", folder)[1][0]["held_by"].startswith("pid ")
    row = call("ls", folder)[1][0]
    assert row["held_by"] is None
    assert row["age_seconds"] >= 3 * 3600


def test_verify(folder, call):
    assert call("verify", folder)[0] == 0
    os.truncate(folder / "step-00000001.pt", 99)
    status, rows = call("verify", folder, folder / "absent")
    assert status == 1
    assert [row["status"] for row in rows] == ["damaged", "valid", "unreadable"]


def test_diff_sees_past_the_keys_that_older_checkpoints_lack(folder, call):
    content = dt_ckpt.load(folder / "step-00000001.pt")
    del content["__dt__"]["layout"], content["__dt__"]["has_nan"]
    dt_ckpt.save(content, folder / "older.pt")
    assert call("diff", folder / "step-00000001.pt", folder / "older.pt")[0] == 0


def test_diff(folder, call):
    first = folder / "step-00000001.pt"
    equal = {"differences": 0, "entries": {}, "first": None, "largest": None, "config": []}
    assert call("diff", first, first) == (0, equal)
    status, found = call("diff", first, folder)
    assert status == 1
    assert found["first"]["key"] == "model.a"
    assert found["differences"] == 5
    assert found["entries"]["model"] == {"differences": 3, "values": 3, "largest": "4"}
    assert found["largest"] == {"key": "model.b", "how": "1 of 6 values differ, by at most 4"}
    dt_ckpt.save({"model": {"a": torch.zeros(3)}}, folder / "other.pt")
    assert call("diff", folder / "other.pt", first)[1]["first"]["how"] == "float32[3] against float32[2]"


def test_diff_reports_the_config_apart(tmp_path, call):
    for name in "ab":
        with dt_ckpt.Checkpointer(tmp_path / name, {"w": torch.ones(1)}, config={"out": name}) as ckpt:
            ckpt.save(1)
    status, found = call("diff", tmp_path / "a", tmp_path / "b")
    assert (status, found["differences"], found["config"]) == (0, 0, [{"key": "out", "how": "'a' against 'b'"}])


def test_export(folder, call):
    assert call("export", folder, folder / "w.safetensors")[0] == 0
    weights = safetensors.torch.load_file(folder / "w.safetensors")
    assert weights["tied"].tolist() == [[0, 0], [4, 0], [0, 0]]
    assert "from: model" in call("export", folder, folder / "w.safetensors", "--entry=notes")[1]["error"]
    assert call("export", folder, folder / "step-00000001.pt")[0] == 1
    assert dt_ckpt.load(folder / "step-00000001.pt")["step"] == 1


def test_errors_and_usage(folder, call):
    assert call("ls", folder / "absent")[0] == call("show", folder / "absent")[0] == 1
    with pytest.raises(SystemExit, match="2"):
        main(["diff", "one"])


def test_pack_images(tmp_path):
    folder = tmp_path / "samples.v1"
    folder.mkdir()
    for name, mode, colour in [("10.PNG", "L", 10), ("2.png", "RGBA", (2, 3, 4, 0)), ("1.png", "RGB", (1, 1, 1))]:
        Image.new(mode, (3, 2), colour).save(folder / name)
    (folder / "._1.png").touch()
    path = dt_ckpt.pack_images(f"{folder}/", expected=3)
    with np.load(path) as archive:
        images = archive["arr_0"]
    assert path.name == "samples.v1.npz"
    assert images.shape == (3, 2, 3, 3)
    assert images.dtype == np.uint8
    assert images[:, 0, 0].tolist() == [[1, 1, 1], [2, 3, 4], [10, 10, 10]]
    before = path.read_bytes()
    with pytest.raises(ValueError, match="holds 3 PNG files, and 4 were expected"):
        dt_ckpt.pack_images(folder, expected=4)
    for mode, size, message in [("RGB", (1, 1), "3.png has the shape"), ("I;16", (3, 2), "3.png.*more than 8 bits")]:
        Image.new(mode, size).save(folder / "3.png")
        with pytest.raises(ValueError, match=message):
            dt_ckpt.pack_images(folder)
    assert path.read_bytes() == before
    assert len(os.listdir(tmp_path)) == 2


def test_show_and_diff_of_some_entries(tmp_path, call):
    for name, loss in [("a", 1), ("b", 2)]:
        model = torch.nn.ModuleDict({"head": torch.nn.PReLU(), "body": torch.nn.PReLU()})
        with dt_ckpt.Checkpointer(tmp_path / name, {"model": model}, per_rank={"meters": {"loss": loss}}) as ckpt:
            model.body.temperature = loss
            ckpt.save(1)
    runs = tmp_path / "a", tmp_path / "b"
    statuses = {entry: call("diff", *runs, "--entry", entry)[0] for entry in ("model.head", "model", "meters")}
    assert statuses == {"model.head": 0, "model": 1, "meters": 1}
    assert list(call("show", runs[0], "--entry", "model.head", "--entry", "step")[1]) == ["model.head.weight", "step"]
    status, found = call("diff", *runs, "--entry", "mode")
    assert status == 1
    assert "model, step, meters" in found["error"]


def test_load_takes_a_runs_folder_for_its_newest_checkpoint(folder):
    assert dt_ckpt.load(folder)["step"] == 200
    with dt_ckpt.Checkpointer(folder / "new", {}) as ckpt:
        ckpt.resume()
    with pytest.raises(FileNotFoundError, match="not saved"):
        dt_ckpt.load(folder / "new")
    dt_ckpt.save({}, folder / "ema_9999.pt")
    with pytest.raises(ValueError, match="ema_9999.pt.*own path"):
        dt_ckpt.load(folder)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_list_of_checksums_as_an_editor_saves_it(tmp_path, call, version):
    folder = shutil.copytree(ROOT / "tests/fixtures" / version / "sharded", tmp_path / "run")
    [checksums] = folder.glob("*/*SUMS")
    lines = checksums.read_text().splitlines()
    checksums.write_text("\r\n".join([*(f"{line}  " for line in lines), "", " ", ""]), "utf-8-sig")
    assert [row["status"] for row in call("verify", folder)[1]] == ["valid"]
    checksums.write_text("\n".join([*lines, "stray words here"]))
    assert [row["status"] for row in call("verify", folder)[1]] == ["damaged"]


@pytest.mark.parametrize("program", ["basic", "nested", "sharded", "loaders"])
def test_diff_on_equal_runs_of_different_releases(call, program):
    *earlier, newest = sorted(ROOT.glob(f"tests/fixtures/runs/*/{program}"))
    for first, second in itertools.combinations([*earlier, newest], 2):
        assert call("diff", first, second)[0] == 0


def test_diff_between_releases_still_sees_values_and_missing_tensors(tmp_path, call):
    old = ROOT / "tests/fixtures/runs/0.2.0/basic"
    content = dt_ckpt.load(ROOT / "tests/fixtures/runs/0.3.0/basic")
    content["model"].popitem()
    content["optimizer"]["param_groups"][0]["lr"] *= 2
    dt_ckpt.save(content, tmp_path / "new.pt")
    status, found = call("diff", old, tmp_path / "new.pt")
    assert (status, found["differences"]) == (1, 2)

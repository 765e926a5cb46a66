"""Every path argument takes `~` for the home folder, and refuses a URL."""

import os
import types
from pathlib import Path

import pytest
from PIL import Image

import dt_ckpt
import dt_ckpt.compat
import dt_log
import dt_log.compat
from dt_ckpt._commands.cli import main

from ..server import Server


def _download(path):
    with Server(b"0123") as server:
        dt_ckpt.download(server.url, path)


def _save_step(path):
    with dt_ckpt.Checkpointer(path, {}) as ckpt:
        ckpt.save(ckpt.resume() + 1)


WRITERS = {
    "Checkpointer": _save_step,
    "save": lambda path: dt_ckpt.save(0, path),
    "download": _download,
    "pack_images": lambda path: dt_ckpt.pack_images(Path.home() / "images", path),
    "Tee": lambda path: dt_log.Tee(path).close(),
    "capture": lambda path: dt_log.capture(path).close(),
    "JsonlWriter": lambda path: dt_log.JsonlWriter(path).close(),
    "TensorBoardWriter": lambda path: dt_log.TensorBoardWriter(path).close(),
    "compat Logger": lambda path: dt_log.compat.Logger(path).close(),
    "compat SyncPrint": lambda path: dt_log.compat.SyncPrint(path).close(),
}
READERS = {
    "load": lambda root: dt_ckpt.load(f"{root}/ckpt_1.pth")["epoch"],
    "verify": lambda root: dt_ckpt.verify(f"{root}/ckpt_1.pth"),
    "file_hash": lambda root: dt_ckpt.file_hash(f"{root}/ckpt_1.pth"),
    "latest": lambda root: dt_ckpt.latest(root),
    "pack_images": lambda root: dt_ckpt.pack_images(f"{root}/images").exists(),
    "compat load_state_dict": lambda root: dt_ckpt.compat.load_state_dict(f"{root}/ckpt_1.pth"),
    "compat glob": lambda root: dt_ckpt.compat.glob_with_latest_modified_first(f"{root}/*.pth"),
    "compat auto_resume": lambda root: dt_ckpt.compat.auto_resume(types.SimpleNamespace(local_out_dir_path=root))[1],
}

pytestmark = pytest.mark.filterwarnings("ignore:capture. sys.stdout")


@pytest.fixture
def home(tmp_path, monkeypatch):
    for folder in ("home/images", "work"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    Image.new("RGB", (1, 1)).save(tmp_path / "home/images/0.png")
    dt_ckpt.save({"epoch": 1, "iter": 0, "trainer": {}, "args": {}}, tmp_path / "home/ckpt_1.pth")
    return tmp_path / "home"


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kind", [str, Path])
def test_writing(home, name, kind):
    WRITERS[name](kind("~/runs/x"))
    assert (home / "runs/x").exists()
    with pytest.raises(ValueError, match=r"s3://\.\.\. is a URL.*Use a folder on a disk"):
        WRITERS[name](kind("s3://bucket/run"))
    assert os.listdir() == []


@pytest.mark.parametrize("name", READERS)
def test_reading(home, name):
    assert READERS[name]("~")
    with pytest.raises(ValueError, match="is a URL"):
        READERS[name]("https://127.0.0.1")


def test_the_command(home, capsys):
    assert main(["verify", "~/ckpt_1.pth"]) == 0
    with pytest.raises(SystemExit, match="2"):
        main(["ls", "https://127.0.0.1/run"])
    assert "is a URL" in capsys.readouterr().err


@pytest.mark.parametrize("typed", ["~/runs/x", "s3://bucket/run"])
def test_a_run_under_the_literal_name_goes_on(home, typed):
    literal = Path(typed).absolute()
    _save_step(literal)
    with pytest.warns(UserWarning, match=f"is taken to mean {literal}, since that exists. Move it to") as caught:
        _save_step(typed)
    assert caught[0].filename == __file__
    os.renames(literal, home / "runs/x")
    _save_step("~/runs/x")
    assert dt_ckpt.latest(home / "runs/x").step == 3

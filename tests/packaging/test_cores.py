"""A vendored copy needs only its core, and the folders that docs/vendoring.md names."""

import importlib
import os
import pydoc
import re
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from ..programs import ROOT, run, script
from .jobs import JOBS, loaded_files
from .projects import NAMES, source

pytestmark = pytest.mark.cpu_only

WITH_FOLDERS = [name for name in NAMES if name != "dt_cli_parse"]
ROWS = [
    (wanted, package, re.findall(r"`([\w.]+)/?`", copied))
    for wanted, package, copied in re.findall(
        r"(?m)^\| (.*) \| `(dt_\w+)` \|(.*)\|.*\|$", (ROOT / "docs/vendoring.md").read_text()
    )
]


def optional_folders(package):
    return {path.parent.name for path in source(package).glob("_*/__init__.py")} - {"_core"}


def vendor(folder, package, parts):
    target = folder / "third_party" / package
    target.mkdir(parents=True)
    for name in ["__init__.py", "LICENSE", "_core", *parts]:
        (shutil.copytree if (source(package) / name).is_dir() else shutil.copy)(source(package) / name, target / name)
    return target


def imported(folder, package):
    """In a rank: the copy, with the installed packages hidden."""
    sys.modules.update(dict.fromkeys(name for name in [*sys.modules, *NAMES] if name.startswith("dt_")))
    sys.path.insert(0, str(folder))
    os.chdir(folder)
    return importlib.import_module(f"third_party.{package}")


def assert_names_the_folder(use, folder):
    with pytest.raises(ImportError, match=f"folder {folder}/") as caught:
        use()
    assert "\n" not in str(caught.value)


def _do_the_job(rank, folder, job):
    package = imported(folder, job.package)
    exec(textwrap.dedent(job.program), {job.package: package})
    loaded = {Path(file).relative_to(package.__path__[0]) for file in loaded_files(package)}
    assert {path.parts[0] for path in loaded if path.name != "__init__.py"} == {"_core", *job.folders}
    manual = pydoc.render_doc(package, renderer=pydoc.plaintext)
    assert [name for name in package.__all__ if not re.search(rf"(?m)^    (class )?{name}\(", manual)] == []
    exec(f"from {package.__name__} import *", {})


@pytest.mark.parametrize("is_whole", [False, True], ids=["core", "whole"])
@pytest.mark.parametrize("name", JOBS, ids=lambda name: name.split("`")[1])
def test_a_job_needs_and_loads_no_other_folder(ranks, tmp_path, name, is_whole):
    job = JOBS[name]
    vendor(tmp_path, job.package, optional_folders(job.package) if is_whole else job.folders)
    ranks.over_gloo().run(2 if job.package == "dt_dist" else 1, _do_the_job, tmp_path, job, group=False)


def _use_the_names(rank, folder, name, wanted, public):
    package = imported(folder, name)
    assert all(getattr(package, each) for each in set(wanted) & set(public))
    assert set(package.__all__) == {each for each in dir(package) if not each.startswith("_")}
    assert package.__name__ in pydoc.render_doc(package)
    for each in set(public) - set(package.__all__):
        assert_names_the_folder(lambda each=each: exec(f"from {package.__name__} import {each}", {}), r"_\w+")


@pytest.mark.parametrize(("wanted", "package", "parts"), ROWS, ids=[f"{row[1]}-{'-'.join(row[2])}" for row in ROWS])
def test_each_row_of_the_manual(ranks, tmp_path, wanted, package, parts):
    vendor(tmp_path, package, parts)
    public = importlib.import_module(package).__all__
    ranks.over_gloo().run(1, _use_the_names, tmp_path, package, re.findall(r"`(\w+)`", wanted), public, group=False)


@pytest.mark.parametrize("package", WITH_FOLDERS)
def test_the_manual_has_every_folder(package):
    listed = {part for _, name, parts in ROWS if name == package for part in parts}
    assert listed - {"__main__.py"} == optional_folders(package)


def _use_what_is_missing(rank, folder):
    dt_ckpt = imported(folder, "dt_ckpt")
    assert_names_the_folder(lambda: dt_ckpt.Checkpointer("run", {}, mirror="mirror"), "_mirror")
    assert_names_the_folder(lambda: dt_ckpt.load("s3://bucket/run"), "_mirror")
    assert_names_the_folder(lambda: importlib.import_module(f"{dt_ckpt.__name__}.compat"), "_download")
    assert_names_the_folder(lambda: dt_ckpt.load("sharded"), "_sharded")
    for run_folder, needed in [("sharded", "_sharded"), ("old", "_upgrade")]:
        before = sorted(os.listdir(run_folder))
        assert_names_the_folder(dt_ckpt.Checkpointer(run_folder, {"state": {}}).resume, needed)
        assert set(os.listdir(run_folder)) - {".dt-identity", ".dt-lock", ".dt-run"} == set(before)
    table = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)), [Shard(0)])
    assert_names_the_folder(dt_ckpt.Checkpointer("run", {"table": table}).resume, "_sharded")
    assert_names_the_folder(lambda: dt_ckpt.Checkpointer("run", {"table": table}).save(1), "_sharded")


def test_what_a_checkpointer_needs_only_sometimes(ranks, tmp_path):
    copy = vendor(tmp_path, "dt_ckpt", ["_checkpointer", "_torch_files", "compat.py"])
    (copy / "_mirror/__pycache__").mkdir(parents=True)  # as `git rm` leaves it
    shutil.copytree(ROOT / "tests/fixtures/v2/sharded", tmp_path / "sharded")
    shutil.copytree(ROOT / "tests/fixtures/v1/file", tmp_path / "old")
    ranks.over_gloo().run(1, _use_what_is_missing, tmp_path)


@pytest.mark.parametrize(
    ("parts", "words", "needed"),
    [
        ([], ["ls", "."], "_commands"),
        (["_commands"], ["ls", "."], "_torch_files"),
        (["_commands", "_torch_files"], ["fetch", "http://127.0.0.1:9/w.pt"], "_download"),
        (["_commands", "_torch_files"], ["ls", "s3://bucket/run"], "_mirror"),
        (["_commands", "_torch_files"], ["check", "--", "true", "{out}"], "_check"),
        (["_commands", "_torch_files", "_history"], ["fork", "a", "b", "--step=1"], "_checkpointer"),
    ],
)
def test_a_command_names_the_folder_that_it_lacks(tmp_path, parts, words, needed):
    vendor(tmp_path, "dt_ckpt", ["__main__.py", *parts])
    [line] = run([sys.executable, "-m", "third_party.dt_ckpt", *words], cwd=tmp_path, status=1).splitlines()
    assert f"folder {needed}/" in line


def _import_compat(rank, folder, package):
    assert importlib.import_module(f"{imported(folder, package).__name__}.compat").__all__


@pytest.mark.parametrize("package", WITH_FOLDERS)
def test_compat_needs_only_what_the_manual_says(ranks, tmp_path, package):
    parts = ["_download", "_images", "_torch_files"] if package == "dt_ckpt" else []
    vendor(tmp_path, package, [*parts, next(source(package).glob("compat*")).name])
    ranks.over_gloo().run(1, _import_compat, tmp_path, package, group=False)


def test_a_type_checker_sees_every_public_name_and_no_other(tmp_path):
    pytest.importorskip("mypy")
    uses = [f"{name}.{public}" for name in NAMES for public in [*importlib.import_module(name).__all__, "mistyped"]]
    program = script(tmp_path, "\n".join([f"import {', '.join(NAMES)}", *uses]))
    options = ["--strict", "--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports"]
    env = {"MYPYPATH": os.pathsep.join(str(source(name).parent) for name in NAMES)}
    output = run([sys.executable, "-m", "mypy", *options, program], cwd=tmp_path, env=env, status=1)
    assert re.findall(r'error: .*"(\w+)"', output) == ["mistyped"] * len(NAMES)

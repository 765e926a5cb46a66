"""Installs into environments that hold only the declared dependencies, with no index to ask for more."""

import importlib.metadata
import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..programs import ROOT, run
from .projects import NAMES, folder, metadata, use


def closure(requirements, found, extras=()):
    """The installed distributions that these requirements need."""
    for requirement in map(Requirement, requirements):
        key = canonicalize_name(requirement.name), frozenset(requirement.extras)
        needed = not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in ("", *extras))
        if needed and key not in found:
            found[key] = importlib.metadata.distribution(requirement.name)
            closure(found[key].requires or [], found, requirement.extras)
    return found.values()


def environment(path, requirements):
    """A new environment's python. The dependencies are linked from this one, which spares installing torch again."""
    venv.create(path, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": path}))
    for distribution in closure(requirements, {}):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    return path / "bin" / "python"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A git repository with the working tree's projects, outside the checkout."""
    copy = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "packages", copy / "packages", ignore=shutil.ignore_patterns("__pycache__", "dist"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "copy"]):
        run(["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *words], cwd=copy)
    return copy


@pytest.fixture(scope="module")
def pip(tmp_path_factory):
    builders = tmp_path_factory.mktemp("builders")
    run([sys.executable, "-m", "pip", "download", "hatchling", "editables", "-d", builders], seconds=280)

    def pip(python, *words):
        offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(builders), "PIP_NO_COMPILE": "0"}
        return run([sys.executable, "-m", "pip", "--python", python, *words], env=offline)

    return pip


def target(way, checkout, project, scratch):
    if way == "wheel":  # `build` makes the wheel from the sdist
        run([sys.executable, "-m", "build", "--no-isolation", "--outdir", scratch, checkout / project])
        return list(scratch.glob("*.whl"))
    git = f"git+{checkout.as_uri()}" + (f"#subdirectory={project}" if project.name else "")
    return {"path": [checkout / project], "git": [git], "editable": ["-e", checkout / project]}[way]


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *((name, "wheel") for name in NAMES),
        *(("all", way) for way in ("path", "wheel", "editable")),
        ("dt_cli_parse", "git"),
        *(pytest.param(name, "path", marks=pytest.mark.optin("chaos")) for name in NAMES),
        *(
            pytest.param(name, "git", marks=pytest.mark.optin("chaos"))
            for name in [*NAMES, "all"]
            if name != "dt_cli_parse"
        ),
    ],
)
def test_installs_and_works_alone(tmp_path, checkout, pip, name, way):
    project, names = (Path(), NAMES) if name == "all" else (folder(name), [name])
    python = environment(tmp_path / "env", metadata(project)["dependencies"])
    pip(python, "install", *target(way, checkout, project, tmp_path))
    check = f"import importlib.util as u; assert [n for n in {[*NAMES, 'pytest']} if u.find_spec(n)] == {names}\n"
    run([python, "-I", "-c", check + "".join(map(use, names))], cwd=tmp_path)
    if "dt_ckpt" in names:
        assert "valid" in run([python.with_name("dt-ckpt"), "verify", "run"], cwd=tmp_path)
    assert os.access(python.with_name("dt-dist"), os.X_OK) == ("dt_dist" in names)


def test_a_copy_of_the_example_runs_with_the_extra(tmp_path, checkout, pip):
    root = metadata(".")
    python = environment(tmp_path / "env", root["dependencies"] + root["optional-dependencies"]["examples"])
    pip(python, "install", f"{checkout}[examples]")
    pip(python, "install", checkout / folder("dt_log"))
    pip(python, "uninstall", "--yes", "dt-log")  # must not take the bundle's copy with it
    shutil.copy(ROOT / "docs/examples/train_digits.py", tmp_path)
    assert "weights sha256: " in run([python, "train_digits.py", "--steps=5"], cwd=tmp_path)


@pytest.mark.parametrize("name", NAMES)
def test_works_copied_into_a_repository(tmp_path, checkout, name):
    python = environment(tmp_path / "env", metadata(folder(name))["dependencies"])
    (tmp_path / "myrepo/third_party").mkdir(parents=True)
    run(["cp", "-r", checkout / folder(name) / "src" / name, tmp_path / "myrepo/third_party/"])
    run([python, "-c", use(name, "myrepo.third_party.")], cwd=tmp_path)
    assert (tmp_path / "myrepo/third_party" / name / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()

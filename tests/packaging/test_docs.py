import doctest
import importlib
import io
import os
import pkgutil
import re
import signal
import sys
import warnings

import pytest
import torch

from ..dt_ckpt.check.forked import check_forked, compare_forked
from ..programs import ROOT, run, script, torchrun, wait_until
from ..server import Server
from .projects import NAMES, folder

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/README.md")])
TUTORIAL = ROOT / "docs/tutorial.md"


def blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


def _execute(rank, code, place):
    os.chdir(place)
    os.environ["DT_CKPT_CACHE"] = str(place / "cache")
    sys.argv[1:] = []
    warnings.filterwarnings("default", "(?s).*step-00000300.pt.*set-aside")  # checkpoints.md damages it on purpose
    exec(compile(code, "page", "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page != TUTORIAL], ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_code_on_a_page_runs(ranks, page, tmp_path):
    """A page's blocks run in order as one script, on two ranks if it starts a group."""
    torch.save({"weight": torch.ones(1)}, buffer := io.BytesIO())
    with Server(buffer.getvalue()) as server:
        code = "\n".join(blocks(page)).replace("https://example.org/", server.url.removesuffix("w.pt"))
        grouped = "dt_dist.init()" in code and page.name != "migrating.md"
        alone = None if grouped else lambda _: {"RANK": None, "WORLD_SIZE": None}
        ranks.run(ranks.fit(2 if grouped else 1), _execute, code, tmp_path, group=False, env=alone)


@pytest.mark.parametrize("name", NAMES)
def test_docstring_examples(name):
    package = importlib.import_module(name)
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(package.__path__, f"{name}.")]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.failed for result in results) == 0
    assert any(result.attempted for result in results)


@pytest.mark.parametrize("name", NAMES)
def test_every_public_name_is_documented(name):
    package, text = importlib.import_module(name), (ROOT / "docs/migrating.md").read_text()
    assert [public for public in package.__all__ if not getattr(package, public).__doc__] == []
    assert f".. automodule:: {name}\n" in (ROOT / f"docs/reference/{folder(name).name}.md").read_text()
    classic = importlib.import_module(f"{name}.compat").__all__
    assert [public for public in classic if not re.search(rf"`@?{public}\b", text)] == []
    assert "```python" in (ROOT / folder(name) / "README.md").read_text().splitlines()[:15]


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_fsdp_example(tmp_path):
    example = [ROOT / "docs/examples/train_fsdp.py", tmp_path]
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert "step 10/10" in run([*torchrun(2), *example, 10], env=hidden)
    output = run([sys.executable, *example, 20], env=hidden)
    assert "world size 2 -> 1" in output
    assert "step 20/20" in output


def _tutorial_step(rank, code, folder):
    sys.argv[1:] = [str(folder)]
    exec(compile(code, "train.py", "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize(("number", "start"), [(0, 0), (1, 25), (2, 25)])
def test_the_tutorial_does_what_it_says(ranks, tmp_path, number, start):
    def train(name, kill_at=None):
        arguments = 2 if number == 2 else 1, _tutorial_step, blocks(TUTORIAL)[number], tmp_path / name
        first = ranks.over_gloo().outcomes(*arguments, group=False, env=lambda _: {"KILL_AT": kill_at})[0]
        assert first.status == (-signal.SIGKILL if kill_at else 0), first
        if number == 2 and not kill_at:  # the helper may not have passed all on yet
            wait_until(lambda: "weights" in (tmp_path / name / "rank0.log").read_text())
            return (tmp_path / name / "rank0.log").read_text().splitlines()[-2:]
        return first.output.splitlines()

    unbroken = train("unbroken")
    train("killed", "27")
    resumed = train("killed")
    assert resumed[0] == f"starting at step {start}"
    assert resumed[1].startswith("50 steps")
    assert resumed[1] == unbroken[1]
    if number == 1:
        bare = ranks.over_gloo().outcomes(1, _tutorial_step, blocks(TUTORIAL)[0], tmp_path, group=False)[0]
        assert bare.output.splitlines() == unbroken


def test_the_check_says_what_the_tutorial_claims(ranks, monkeypatch, tmp_path):
    whole = blocks(TUTORIAL)[1]
    right = script(tmp_path, whole, "right.py")
    forgetful = script(tmp_path, whole.replace('"optimizer": optimizer, ', ""), "forgetful.py")
    before = script(tmp_path, blocks(TUTORIAL)[0], "before.py")
    assert f"`{compare_forked(ranks, monkeypatch, [before], [right, '{out}'])[1]}`" in TUTORIAL.read_text()
    assert check_forked(ranks, monkeypatch, [right, "{out}"])[0]["verdict"] == "exact"
    assert check_forked(ranks, monkeypatch, [forgetful, "{out}"])[0]["suspects"][0]["name"].startswith("optimizer")

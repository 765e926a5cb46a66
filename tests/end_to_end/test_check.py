import pytest

from ..dt_ckpt.check.forked import check_forked
from ..programs import ROOT, mostly_long
from ..ranks import needs_fsdp
from . import demo

EXAMPLES = {
    "train_digits.py": ["--out={out}", "--save-every=5", "--log-every=2", "--workers=1"],
    "train_epochs.py": ["{out}"],
    "train_mixture.py": ["{out}"],
    "train_stream.py": ["{out}"],
    "train_fsdp.py": ["{out}", "30"],
    "train_ppo.py": ["{out}", "4"],
}


def test_each_example_is_listed():
    assert {path.name for path in (ROOT / "docs" / "examples").glob("*.py")} == {*EXAMPLES, demo.FORGETFUL.name}


@pytest.mark.parametrize("name", mostly_long(EXAMPLES, ["train_epochs.py", "train_stream.py", "train_fsdp.py"]))
def test_the_examples_pass_with_no_suspect(ranks, monkeypatch, name):
    needs_fsdp(ranks)
    words = [ROOT / "docs" / "examples" / name, *EXAMPLES[name]]
    found, text = check_forked(ranks, monkeypatch, words, 1 if name == "train_ppo.py" else ranks.fit(2), saves=2)
    assert (found["verdict"], found["suspects"]) == ("exact", []), text


def test_the_readme_shows_what_the_demo_prints(ranks, monkeypatch):
    _, text = check_forked(ranks.over_gloo(), monkeypatch, [demo.FORGETFUL, "--out={out}"], resume_with=["--resume"])
    assert text in (ROOT / "README.md").read_text()
    assert text in (ROOT / "docs" / "check.md").read_text()

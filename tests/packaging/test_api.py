"""The public surface: it stays as released, and the packages treat arguments alike."""

import importlib
import inspect
import json
import os
import re
import subprocess

import numpy as np
import pytest
import torch

import dt_ckpt
import dt_dist
import dt_log
import dt_rand

from ..programs import ROOT
from .projects import NAMES

RECORD = ROOT / "tests/fixtures/api.json"


def call_shape(value):
    """The parameters' names, kinds and defaults."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return ""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
    return re.sub(r"<Signals\.(\w+): \d+>", r"\1", str(inspect.Signature(bare)))


def public_members(cls):
    members = {member for member in vars(cls) if not member.startswith("_")}
    if cls is dt_log.tqdm0:
        members.discard("monitor")  # tqdm puts this thread on the class when the first bar is made
    return members


def surface():
    found = {}
    for module in (f"{name}{part}" for name in NAMES for part in ("", ".compat")):
        package = importlib.import_module(module)
        for name in package.__all__:
            found[f"{module}.{name}"] = call_shape(value := getattr(package, name))
            for base in reversed(value.__mro__) if inspect.isclass(value) else ():
                if base.__module__.startswith("dt_"):
                    members = public_members(base)
                    found |= {f"{module}.{name}.{member}": call_shape(getattr(value, member)) for member in members}
    return found


def test_the_public_surface_is_the_recorded_one():
    """To record an addition, run this with DT_RECORD_API=1. Recorded calls must go on working."""
    if os.environ.get("DT_RECORD_API"):
        RECORD.write_text(json.dumps(surface(), indent=1, sort_keys=True) + "\n")
    assert surface() == json.loads(RECORD.read_text())


def parameter_names(shape):
    return [name for name in re.findall(r"[(,] ?\*{0,2}(\w+)(?=[=,)])", shape) if name.isidentifier()]


@pytest.mark.parametrize(
    ("release", "record"), [("4dd493c", "0692850"), ("0692850", "0692850"), ("f97bdd6", "f97bdd6")]
)
def test_each_name_that_a_released_page_shows_still_takes_its_arguments(release, record):
    """Both the pages and the signatures come from git, so no change to this tree can excuse a break."""

    def git(*words):
        if (done := subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True)).returncode:
            pytest.skip("needs the repository's history")
        return done.stdout

    pages, now = git("grep", "-h", "", release, "--", "*.md", "docs/examples"), surface()
    named = set(re.findall(r"\bdt_[a-z_]+\.(?:compat\.)?[A-Za-z]\w*", pages)) - {f"{name}.compat" for name in NAMES}
    assert len(named) > 30
    assert {name for name in named if name.partition(".")[0] in NAMES} - now.keys() == set()
    for name, shape in json.loads(git("show", f"{record}:tests/fixtures/api.json")).items():
        if re.search(rf"\b{name.rpartition('.')[2]}\b", pages):
            assert set(parameter_names(shape)) <= set(parameter_names(now[name])), name


def test_use_does_not_change_the_surface():
    dt_log.tqdm0(disable=True)
    assert surface() == json.loads(RECORD.read_text())


def _checkpoints_kept(folder, keep_last):
    with dt_ckpt.Checkpointer(folder, {}, keep_last=keep_last) as ckpt:
        for step in range(5):
            ckpt.save(step)
    return len(dt_ckpt.list_checkpoints(folder))


def _step_saved(folder, step):
    with dt_ckpt.Checkpointer(folder, {}) as ckpt:
        ckpt.save(step)
        return ckpt.resume(step)


def _step_of_batch(folder, step):
    sampler = dt_rand.StepSampler(100, 10, seed=0)
    return [sampler.indices(number) for number in range(5)].index(sampler.indices(step))


def _steps_per_line(folder, every):
    meters = dt_log.MetricLogger()
    with dt_log.JsonlWriter(folder / "m.jsonl") as writer:
        meters.add_writer(writer)
        list(meters.track(range(9), every=every))
    return json.loads((folder / "m.jsonl").read_text().splitlines()[0])["step"]


def _last_step_kept(folder, start_step):
    with dt_log.JsonlWriter(folder / "m.jsonl") as writer:
        for step in range(5):
            writer.write(step, {"x": 0})
    dt_log.JsonlWriter(folder / "m.jsonl", start_step=start_step).close()
    return json.loads((folder / "m.jsonl").read_text().splitlines()[-1])["step"]


# Each gives back the number as the package understood it.
COUNTS = {
    "keep_last": _checkpoints_kept,
    "step of a save": _step_saved,
    "step of a batch": _step_of_batch,
    "global_batch_size": lambda folder, n: len(next(iter(dt_rand.step_loader(range(9), n, seed=0)))),
    "total": lambda folder, n: len(list(dt_log.MetricLogger().track(range(9), total=n))),
    "every": _steps_per_line,
    "window_size": lambda folder, n: dt_log.SmoothedValue(n).state_dict()["window_size"],
    "start_step": _last_step_kept,
}


@pytest.mark.parametrize("name", COUNTS)
def test_counts_take_any_whole_number_and_refuse_all_else_alike(name, tmp_path):
    for number, good in enumerate((np.int64(2), np.uint8(2), torch.tensor(2, dtype=torch.uint8), 2.0)):
        assert COUNTS[name](tmp_path / str(number), good) == 2
    for bad in (2.5, float("inf"), "2", -1):
        with pytest.raises(ValueError, match=f"^{name.split()[0]} must be .*got {bad!r}"):
            COUNTS[name](tmp_path, bad)


def test_an_unsigned_count_keeps_the_right_checkpoints(tmp_path):
    with dt_ckpt.Checkpointer(tmp_path, {}, keep_last=np.uint32(2), keep_every=np.uint8(200)) as ckpt:
        for step in range(100, 700, 100):
            ckpt.save(step)
    assert [found.step for found in dt_ckpt.list_checkpoints(tmp_path)] == [200, 400, 500, 600]


def test_the_other_numbers_are_checked_alike(tmp_path):
    with dt_dist.Preemption(time_limit=np.float32(600)) as preemption:
        assert not preemption.should_stop()
    for call in (
        lambda: dt_dist.spawn(print, 2.5),
        lambda: dt_ckpt.download("http://127.0.0.1:9/w.pt", tmp_path / "w.pt", connections=2.5),
        lambda: dt_ckpt.Checkpointer(tmp_path, {}).resume(2.5),
    ):
        with pytest.raises(ValueError, match="must be a whole number, . or more, got 2.5"):
            call()

"""The README's first loop and the PPO example, which use dt_ckpt alone, under a real SIGKILL."""

import os
import re
import runpy
import signal
import sys

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import dt_ckpt
from dt_ckpt._commands.inspection import differences

from ..programs import ROOT, script


def _run(rank, path, folder, arguments, kill_at):
    steps = iter(range(1, sys.maxsize))
    register_optimizer_step_post_hook(lambda *args: os.kill(os.getpid(), 9) if next(steps) == kill_at else None)
    os.chdir(folder)
    sys.argv[1:] = arguments
    model = runpy.run_path(str(path), run_name="__main__").get("model", torch.nn.Identity())
    return [parameter.tolist() for parameter in model.parameters()]


def run(ranks, path, folder, *arguments, kill_at=None):
    (outcome,) = ranks.over_gloo().outcomes(1, _run, path, folder, arguments, kill_at, group=False)
    assert (outcome.status, outcome.error) == (-signal.SIGKILL if kill_at else 0, "")
    return outcome


def test_the_readmes_first_loop_ends_like_the_same_loop_with_no_dt(ranks, tmp_path):
    code = re.search(r"(?ms)^```python\n(.*?)^```", (ROOT / "README.md").read_text())[1]
    assert set(re.findall(r"dt_\w+|randint|Dropout", code)) == {"dt_ckpt", "randint", "Dropout"}
    bare = re.sub(r"(?m)^ckpt = .*|ckpt.save\(.*", "pass", code.replace(", dt_ckpt", "").replace("ckpt.resume()", "0"))
    assert "ckpt" not in bare
    expected = run(ranks, script(tmp_path, bare, "bare.py"), tmp_path).value
    for kill_at in (250, 101):
        run(ranks, script(tmp_path, code), tmp_path, kill_at=kill_at)
    assert dt_ckpt.latest(tmp_path / "runs/first").step == 300
    assert run(ranks, script(tmp_path, code), tmp_path).value == expected != []


def test_the_ppo_example(ranks, tmp_path):
    example = ROOT / "docs/examples/train_ppo.py"
    lines = run(ranks, example, tmp_path, "unbroken", "12").output.splitlines()
    for kill_at in (40, 70):  # an update is 16 steps
        run(ranks, example, tmp_path, "killed", "12", kill_at=kill_at)
    note, *resumed = run(ranks, example, tmp_path, "killed", "12").output.splitlines()
    assert resumed == lines[6:]
    assert "action_space._np_random" in note and "Kept" not in note  # gymnasium leaves its spaces unseeded
    checkpoints = [dt_ckpt.load(dt_ckpt.latest(tmp_path / name).path) for name in ("unbroken", "killed")]
    assert differences(*(checkpoint["optimizer"] for checkpoint in checkpoints))["first"] is None
    assert float(lines[-1].split()[-1]) > 2 * float(lines[0].split()[-1])

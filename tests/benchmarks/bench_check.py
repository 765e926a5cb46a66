import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from dt_ckpt._check.operations import OperationTracer
from dt_ckpt._check.user_code import UserCode

from .measure import extra_memory, interleave
from .report import bound, compare

# Four epochs of 50 steps, with a save every 25. With --start-only it ends where the loop would begin.
SCRIPT = """
import sys, torch
from torch import nn
torch.manual_seed(0)
path, data = sys.argv[1] + "/last.pt", torch.randn(50, 512, 1024)
model = nn.Sequential(nn.Linear(1024, 1024), nn.Dropout(0.1), nn.GELU(), nn.Linear(1024, 1024))
optimizer, epoch, position = torch.optim.AdamW(model.parameters()), 0, 0
if "--resume" in sys.argv:
    weights, moments, rng, epoch, position = torch.load(path)
    model.load_state_dict(weights), optimizer.load_state_dict(moments), torch.set_rng_state(rng)
for epoch in range(epoch, 0 if "--start-only" in sys.argv else 4):
    for position in range(position, 50):
        (model(data[position]) - data[position]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if position % 25 == 24:
            torch.save((model.state_dict(), optimizer.state_dict(), torch.get_rng_state(), epoch, position + 1), path)
    position = 0
"""
ENDLESS = """
import sys, torch
from torch import nn
torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1024, 1024), nn.Dropout(0.1), nn.GELU(), nn.Linear(1024, 1024))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1, int((sys.argv[2:] or [10**6])[0]) + 1):
    (model(torch.randn(256, 1024)).square().mean() * (float(sys.argv[1]) if step == 100 else 1.0)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def rows():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        command, resumes = [sys.executable, f"{folder}/train.py"], []

        def check():
            words = [sys.executable, "-m", "dt_ckpt", "check", "--json", "--resume-with=--resume", "--", *command]
            done = subprocess.run([*words, "{out}"], capture_output=True, text=True, check=True)
            assert json.loads(done.stdout)["verdict"] == "exact"
            resumes.append(done.stderr.count("resuming from"))

        cases = {
            "ours": check,
            "the unbroken run": lambda: subprocess.run([*command, folder], check=True),
            "a start": lambda: subprocess.run([*command, folder, "--start-only"], check=True),
        }
        times = interleave(cases, 2)
    allowed = f"two unbroken runs and {max(resumes)} starts"
    pairs = zip(times["the unbroken run"], times["a start"], strict=True)
    times[allowed] = [2 * run + max(resumes) * start for run, start in pairs]
    yield compare("The check, with its default stops", times, limit=["the unbroken run", allowed], within={allowed: 1})
    yield from _comparison_rows()


def _comparison_rows():
    """The two commands would run for hours, and differ in step 100."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(ENDLESS)
        commands = [f"{sys.executable} {folder}/train.py {gain}" for gain in (1, 2)]

        def comparison():
            done = subprocess.run(
                [sys.executable, "-m", "dt_ckpt", "compare", *commands], capture_output=True, text=True
            )
            assert "Step 100 first differs" in done.stdout, done

        by_hand = "both commands up to there, twice"
        cases = {
            "ours": comparison,
            by_hand: lambda: [subprocess.run([*each.split(), "100"], check=True) for each in commands * 2],
        }
        yield compare(
            "`compare`, to a difference in step 100", interleave(cases, 2), limit=[by_hand], within={by_hand: 1.2}
        )

    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model, batch = torch.nn.TransformerEncoder(layer, 4), torch.randn(8, 128, 256)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(is_traced):
        tracer = is_traced and OperationTracer(UserCode(globals()))
        model(batch).square().mean().backward()
        tracer and tracer.before_step(optimizer)
        optimizer.step()
        optimizer.zero_grad()
        return tracer and tracer.finish(optimizer)

    times = interleave({"ours": lambda: step(True), "an untraced one": lambda: step(False)}, 5)
    yield compare(
        "A traced step of a small transformer", times, limit=["an untraced one"], within={"an untraced one": 10}
    )
    yield bound(
        "The same, memory beyond an untraced one's",
        extra_memory(lambda: step(True)) - extra_memory(lambda: step(False)),
        32,
        "MiB",
    )

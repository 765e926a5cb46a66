import json
import subprocess
import sys
import tempfile
from pathlib import Path

from .measure import interleave
from .report import compare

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

"""Habits of real scripts, and following the check's advice until it says that the resume is exact."""

import pytest

from ...programs import script
from .forked import check_forked

pytestmark = pytest.mark.cpu_only

# It fetches each batch a step ahead, evaluates on random batches before it saves, and drops the dict that it loads.
LANGUAGE_MODEL = """
import os, sys, torch
from torch import nn

torch.manual_seed(1337)
path, tokens = sys.argv[1] + "/ckpt.pt", torch.randint(50, (1000,))
model = nn.Sequential(nn.Embedding(50, 8), nn.Dropout(0.1), nn.Linear(8, 50))
optimizer, iteration, best, extra = torch.optim.AdamW(model.parameters()), 0, 1e9, {{}}

def get_batch():
    starts = torch.randint(990, (4,))  # draws a batch
    return torch.stack([tokens[i : i + 8] for i in starts]), torch.stack([tokens[i + 1 : i + 9] for i in starts])

def loss_of(x, y):
    return nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())

if resumes := os.path.exists(path):
    checkpoint = torch.load(path)
    model.load_state_dict(checkpoint["model"]); optimizer.load_state_dict(checkpoint["optimizer"])
    iteration, best, extra = checkpoint["iteration"], checkpoint["best"], checkpoint["extra"]
checkpoint, first = None, iteration
X, Y = get_batch()
if resumes:
    {restore}
while iteration <= 7:
    if iteration % 3 == 0 and iteration > {skip}:
        model.eval()
        with torch.no_grad():
            best = min(best, loss_of(*get_batch()).item())
        model.train()
        checkpoint = dict(model=model.state_dict(), optimizer=optimizer.state_dict(), iteration=iteration, best=best)
        checkpoint["extra"] = [X, Y, torch.get_rng_state()]
        torch.save(checkpoint, path)
    loss = loss_of(X, Y)
    X, Y = get_batch()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    iteration += 1
"""
# Each edit follows the advice on the one before.
EDITS = [
    ({}, "batch", "or the batch if the loop fetches it a step ahead"),
    ({"restore": "X, Y = extra[:2]"}, "rng", "restore it last, just before the loop"),
    ({"restore": "X, Y = extra[:2]; torch.set_rng_state(extra[2])"}, "draw", "Skip that line on a resume"),
    ({"restore": "X, Y = extra[:2]; torch.set_rng_state(extra[2])", "skip": "first"}, None, "The resume is exact"),
]


@pytest.mark.parametrize(("edits", "cause", "advice"), EDITS)
def test_each_piece_of_advice_leads_on(ranks, monkeypatch, tmp_path, edits, cause, advice):
    path = script(tmp_path, LANGUAGE_MODEL.format(**{"restore": "pass", "skip": 0} | edits), "train.py")
    found, text = check_forked(ranks, monkeypatch, [path, "{out}"])
    assert ((found["divergence"] or {}).get("cause"), advice in text) == (cause, True), text
    assert {suspect["name"] for suspect in found["suspects"]} <= {"X", "Y", "best", "torch's global RNG state"}
    assert cause != "draw" or "at train.py, line 11, called from train.py, line 29" in text, text


NUMBERED_SAVES = """
import sys, torch
torch.manual_seed(0)
net = torch.nn.Linear(4, 4)
optimizer, done = torch.optim.SGD(net.parameters(), lr=0.1), 0
for path in sys.argv[2:]:
    done, weights = torch.load(path)
    net.load_state_dict(weights)
for step in range(done + 1, 10):
    net(torch.ones(4)).square().mean().backward()
    optimizer.step(); optimizer.zero_grad()
    if step == 5:
        optimizer.param_groups[0]["lr"] /= 2
    if step % 3 == 0:
        torch.save((step, net.state_dict()), f"{sys.argv[1]}/step_{step}.pt")
"""


def test_only_a_save_that_was_loaded_counts(ranks, monkeypatch, tmp_path):
    words = [script(tmp_path, NUMBERED_SAVES, "train.py"), "{out}"]
    found, text = check_forked(ranks, monkeypatch, words, resume_with=["{out}/step_3.pt"])
    assert (found["resumed_at"], found["not_loaded"], "write {save} in --resume-with" in text) == ([3], [6], True), text
    found, text = check_forked(ranks, monkeypatch, words, resume_with=["{save}"])
    assert (found["verdict"], found["resumed_at"], found["divergence"]["cause"]) == ("diverges", [3, 6], "number"), text


PERSISTENT_WORKERS = """
import os, sys, torch
torch.manual_seed(0)
net, path, start = torch.nn.Linear(4, 1), sys.argv[1] + "/last.pt", 0
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(range(2), collate_fn=lambda _: torch.rand(4), num_workers=1, persistent_workers={})
if os.path.exists(path):
    start, weights, rng = torch.load(path)
    net.load_state_dict(weights); torch.set_rng_state(rng)
for epoch in range(start, 2):
    for batch in loader:
        net(batch).square().backward()
        optimizer.step(); optimizer.zero_grad()
    torch.save((epoch + 1, net.state_dict(), torch.get_rng_state()), path)
"""


@pytest.mark.parametrize(("persistent", "words"), [(True, "pass persistent_workers=False"), (False, "is exact")])
def test_persistent_workers_are_named(ranks, monkeypatch, tmp_path, persistent, words):
    path = script(tmp_path, PERSISTENT_WORKERS.format(persistent), "train.py")
    assert words in check_forked(ranks, monkeypatch, [path, "{out}"])[1]

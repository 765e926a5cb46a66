"""One omission is planted in a correct script, and the check must name it first."""

import textwrap

import pytest

from ...programs import mostly_long, script
from .forked import check_forked

pytestmark = pytest.mark.cpu_only

SCRIPT = """
import collections, copy, dataclasses, random, sys, time, types
import numpy as np, torch, dt_ckpt
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.dropout, self.last = nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 1)
        self.register_buffer("shift", torch.zeros(()), persistent=False)
        self.gain = 1.0

    def forward(self, x):
        return self.gain * self.last(self.dropout(self.first(x))) + self.shift

class Trainer:
    @property
    def dangerous(self):
        raise SystemExit("a property was run")

def make_counter():
    calls = 0
    def count():
        nonlocal calls
        calls += 1
        return calls
    return count

def seed_step(step):
    torch.manual_seed(step); np.random.seed(step); random.seed(step)

WARMTH = 1.0

def main():
    global WARMTH
    seed_step(99)
    began, trainer, model, data = time.time(), Trainer(), Net(), torch.randn(80, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    state = dict(model=model, optimizer=optimizer)
    {setup}
    ckpt = dt_ckpt.Checkpointer(sys.argv[1], state, keep_last=1, background={background}, per_rank={per_rank})
    start = ckpt.resume()
    remaining = 20 - start
    loader = torch.utils.data.DataLoader(data[4 * start :], 4)
    {after_resume}
    for step, batch in enumerate(loader, start):
        {seed}
        elapsed = time.time() - began
        {before}
        loss = model(batch).square().mean()
        {update}
        {after}
        if (step + 1) % 3 == 0:
            ckpt.save(step + 1)
        {after_save}

main()
"""
DEFAULTS = dict.fromkeys(["setup", "after_resume", "before", "after", "after_save"], "pass") | {
    "seed": "seed_step(step)",
    "update": "optimizer.zero_grad(); loss.backward(); optimizer.step()",
    "background": False,
    "per_rank": None,
}
SCHEDULE = "schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)"
IN_MAIN = "train.py, main()"

# By name: the edits, the verdict, and the first suspect's name, place and fix.
OMISSIONS = {
    "scheduler": (
        {"setup": SCHEDULE, "after": "schedule.step()"},
        ("diverges", "schedule.last_epoch", IN_MAIN, 'add "schedule" to state'),
    ),
    "optimizer": (
        {"setup": "del state['optimizer']", "background": True},
        ("diverges", "optimizer.state", IN_MAIN, 'add "optimizer" to state'),
    ),
    "EMA": (
        {
            "setup": "trainer.ema = torch.optim.swa_utils.AveragedModel(model)",
            "after": "trainer.ema.update_parameters(model)",
        },
        ("incomplete", "trainer.ema.n_averaged", IN_MAIN, 'add "trainer.ema" to state'),
    ),
    "EMA in a dict, made after the resume": (
        {
            "after_resume": "ema = copy.deepcopy(model.state_dict())",
            "after": "ema = {k: 0.9 * ema[k] + 0.1 * v for k, v in model.state_dict().items()}",
        },
        ("incomplete", "ema['first.weight']", IN_MAIN, 'add "ema" to state, and change it in place'),
    ),
    "GradScaler": (
        {
            "setup": "scaler = torch.amp.GradScaler('cpu', growth_factor=1.7, growth_interval=2)",
            "update": "optimizer.zero_grad(); scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()",
        },
        ("diverges", "scaler.scale", IN_MAIN, 'add "scaler" to state'),
    ),
    "torch generator": (
        {
            "setup": "noise = torch.Generator().manual_seed(0)",
            "before": "batch = batch + torch.rand(4, generator=noise)",
        },
        ("diverges", "noise", IN_MAIN, 'add "noise" to state'),
    ),
    "NumPy generator": (
        {
            "setup": "trainer.rng = np.random.default_rng(0)",
            "before": "scale = trainer.rng.random(); batch = batch * scale",
        },
        ("diverges", "trainer.rng", IN_MAIN, 'add "trainer.rng" to state'),
    ),
    "Python generator": (
        {"setup": "globals()['RNG'] = random.Random(0)", "before": "batch = batch * RNG.random()"},
        ("diverges", "RNG", "train.py, global", 'add "RNG" to state'),
    ),
    "global streams": (
        {"seed": "pass", "setup": "total = 0.0", "after_resume": "seed_step(7)", "after": "total += loss.item()"},
        ("diverges", "torch's global RNG state", "the process", "call resume() last"),
    ),
    "loader": (
        {"after_resume": "loader = torch.utils.data.DataLoader(data, 4); total = 0.0", "after": "total += loss.item()"},
        ("diverges", "batch, from loader", IN_MAIN, "a step_loader in state"),
    ),
    "counter": (
        {"setup": "seen = 0", "before": "batch = batch / (1 + seen)", "after": "seen += 4"},
        ("diverges", "seen", IN_MAIN, "keep it in a dict in state"),
    ),
    "counter that is raised first": (
        {"setup": "seen = 0", "before": "seen += 4; batch = batch / seen"},
        ("diverges", "seen", IN_MAIN, "keep it in a dict in state"),
    ),
    "global": (
        {"before": "batch = batch * WARMTH", "after": "WARMTH *= 0.9"},
        ("diverges", "WARMTH", "train.py, global", "keep it in a dict in state"),
    ),
    "closure": (
        {
            "setup": "count = make_counter()",
            "update": "optimizer.zero_grad(); (loss / count()).backward(); optimizer.step()",
        },
        ("diverges", "calls", "train.py, the closure of count()", "keep it in a dict in state"),
    ),
    "replay buffer": (
        {
            "setup": "trainer.replay = collections.deque(maxlen=5)",
            "before": "trainer.replay.append(batch); batch = torch.cat(list(trainer.replay))",
        },
        ("diverges", "trainer.replay", IN_MAIN, 'add "trainer.replay" to state'),
    ),
    "a change after the save": (
        {"setup": f"{SCHEDULE}; state['schedule'] = schedule", "after_save": "schedule.step()"},
        ("diverges", "schedule.last_epoch", IN_MAIN, "it changes after save()"),
    ),
    "a teacher that is copied after the resume": (
        {
            "after_resume": "teacher = copy.deepcopy(model).requires_grad_(False)",
            "before": "batch = batch + teacher(batch)",
        },
        ("diverges", "teacher.first.weight", IN_MAIN, "set it before that"),
    ),
    "best score": (
        {"setup": "best = 1e9", "after": "best = min(best, loss.item())"},
        ("incomplete", "best", IN_MAIN, "keep it in a dict in state"),
    ),
}


@pytest.fixture
def check(ranks, monkeypatch, tmp_path):
    def check(**edits):
        source = textwrap.dedent(SCRIPT).format(**DEFAULTS | edits)
        return check_forked(ranks, monkeypatch, [script(tmp_path, source, "train.py"), "{out}"])

    return check


def test_the_script_itself_is_exact(check):
    found, text = check()
    assert (found["verdict"], found["step"], found["suspects"]) == ("exact", None, [])
    assert text.startswith("Resumed from the saves after steps 3 and 18.\nThe resume is exact")


@pytest.mark.parametrize("omission", mostly_long(OMISSIONS, list(OMISSIONS)[::2]))
def test_the_cause_comes_first(check, omission):
    edits, (verdict, name, where, fix) = OMISSIONS[omission]
    found, text = check(**edits)
    assert found["suspects"], text
    first = found["suspects"][0]
    assert (found["verdict"], first["name"], first["where"]) == (verdict, name, where), text
    assert fix in first["fix"]
    assert first["unbroken"] != first["resumed"]
    assert found["step"] == (6 if verdict == "diverges" else None)


@pytest.mark.parametrize(
    "edits",
    [
        {"setup": f"{SCHEDULE}; state['schedule'] = schedule", "after": "schedule.step()"},
        {
            "setup": "state['g'] = g = torch.Generator().manual_seed(0)",
            "before": "batch = batch + torch.rand(4, generator=g)",
        },
        {"setup": "state['p'] = p = dict(seen=0)", "before": "p['seen'] += 4; batch = batch / p['seen']"},
        {
            "after": "model.first.requires_grad_(step < 1)",
            "setup": "import warnings; warnings.simplefilter('ignore')",
            "before": "model.first.requires_grad_(step < 2)",
        },
        {"after_resume": "ckpt.save(start); loss = None"},
    ],
    ids=["scheduler", "generator", "counter", "frozen layer", "a save straight after the resume"],
)
def test_the_fixes_work(check, edits):
    found, text = check(**edits)
    assert (found["verdict"], found["suspects"]) == ("exact", []), text


NOISY = (
    "optimizer.zero_grad(); loss.backward(); model.last.bias.grad += random.SystemRandom().random(); optimizer.step()"
)


def test_a_noisy_script_that_forgot_nothing(check):
    found, text = check(update=NOISY, setup="loss = None")
    assert (found["verdict"], found["suspects"]) == ("not deterministic", []), text
    assert "The resume lost nothing" in text
    assert found["first_difference"].startswith("model.last.bias is float32[1]")


@pytest.mark.parametrize(
    "omission",
    mostly_long(
        ["scheduler", "EMA", "NumPy generator", "global streams", "loader", "counter"], ["global streams", "loader"]
    ),
)
def test_a_noisy_script_is_told_what_it_forgot(check, omission):
    edits, (_, name, _, _) = OMISSIONS[omission]
    found, text = check(**edits, update=NOISY)
    assert (found["verdict"], found["suspects"][0]["name"]) == ("diverges", name), text


def test_a_resumed_run_that_does_not_stop_early_as_the_unbroken_one_did(check):
    found, text = check(setup="patience = 7", after_save="patience -= 1\n        if not patience: break")
    assert (found["verdict"], found["suspects"][0]["name"]) == ("diverges", "patience"), text
    assert "it trains on where the unbroken run has ended" in found["first_difference"], text


def test_a_small_difference_within_an_object_that_torch_may_load(check):
    setup = "globals()['Box'] = Box = dataclasses.make_dataclass('Box', ['x']); Box.__module__ = '__main__'; "
    setup += "torch.serialization.add_safe_globals([Box]); state['boxes'] = boxes = [Box(torch.ones(9999))]"
    found, text = check(setup=setup, after="boxes[0].x[5000] = start")
    assert found["verdict"] == "diverges", text


def test_an_entry_of_per_rank_does_not_hide_one_of_that_name_in_state(check):
    found, text = check(
        setup="state['n'] = n = dict(seen=0)", per_rank="dict(n=dict(seen=0))", after="n['seen'] = start"
    )
    assert found["verdict"] == "diverges", text


def test_an_entry_whose_name_the_loop_has_reassigned(check):
    found, text = check(setup="state['X'] = X = torch.rand(4)", before="batch = batch + X", after="X = torch.rand(4)")
    assert found["suspects"][0]["fix"].startswith('"X" is in state, but the name now points to another object'), text


def test_an_entry_that_the_model_is_given_before_the_loop_reassigns_it(check):
    found, text = check(
        setup="state['X'] = X = torch.rand(4)", before="batch = X", update=f"X = torch.rand(4); {DEFAULTS['update']}"
    )
    assert found["suspects"][0]["fix"].startswith('"X" is in state, but the name now points'), text


def test_it_does_not_advise_to_add_what_is_in_state(check):
    _, text = check(setup=f"{SCHEDULE}; state['schedule'] = schedule", after_save="schedule.step()")
    assert "optimizer.param_groups" in text
    assert "to state" not in text


def test_a_global_stream_that_has_no_seed_and_is_never_used(check):
    found, text = check(seed="pass", setup="random.seed()", after_resume="loader = data[4 * start :].split(4)")
    assert (found["verdict"], found["suspects"]) == ("exact", []), text


def test_a_compiled_function_that_remembers_what_it_has_seen(check):
    backend = "lambda graph, inputs: lambda *args: [graph(*args)[0] + len(inputs) / 99]"  # a dynamic size is an input
    setup = f"scale = torch.compile(lambda x: x / 2, backend={backend})"
    found, text = check(setup=setup, before="batch = scale(batch[: 2 + step % 2])")
    assert found["verdict"] == "diverges"
    assert "dynamic=" in text, text

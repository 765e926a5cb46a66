"""Scripts with no dt in them, and the check's verdict against real kills."""

import os
import signal
import textwrap

import pytest

from dt_ckpt._check.runs import RunError

from ...programs import mostly_long, script
from . import test_suspects
from .forked import check_forked, run_script

pytestmark = pytest.mark.cpu_only

# It saves every second step, and an epoch has six. With a second argument it resumes.
SCRIPT = """
import copy, os, random, sys, threading, time, torch, safetensors.torch
import torch.distributed as dist
from torch import nn

out, resumes = sys.argv[1], len(sys.argv) > 2
RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
path = f"{{out}}/rank{{RANK}}.pt"
data = torch.linspace(-1, 1, 48).view(6, 2, 4) + RANK
{seed}
net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 1))
model = net
if SIZE > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
objects = dict(net=net, optimizer=optimizer, schedule=schedule)
step, first_epoch, first_batch, batch_scale = 0, 0, 0, 1
{setup}

def write(content):
    {write}

def save(epoch, number):
    content = copy.deepcopy({{name: value.state_dict() for name, value in objects.items()}})
    content.update(position=(step, epoch, number), rng=torch.get_rng_state())
    {save}

if resumes:
    {read}
    for name, value in objects.items():
        value.load_state_dict(content[name])
    step, first_epoch, first_batch = content["position"]
    {restore}

for epoch in range(first_epoch, 3):
    for number in range(first_batch if epoch == first_epoch else 0, 6):
        began = time.perf_counter()
        {update}
        step += 1
        {after}
        with open(f"{{out}}/log{{RANK}}.txt", "a") as log:
            print(step, time.perf_counter() - began, file=log)
        if step % 2 == 0:
            save(epoch, number + 1)
    schedule.step()
    {end}
"""
UPDATE = (
    "loss = model(batch_scale * data[number]).square().mean(); loss.backward(); optimizer.step(); optimizer.zero_grad()"
)
DEFAULTS = dict.fromkeys(["setup", "after", "end"], "pass") | {
    "seed": "torch.manual_seed(0)",
    "write": "torch.save(content, path)",
    "save": "write(content)",
    "read": "content = torch.load(path)",
    "restore": "torch.set_rng_state(content['rng'])",
    "update": UPDATE,
}
TWO_FILES = {
    "write": "safetensors.torch.save_file(content.pop('net'), path + '.st'); "
    "time.sleep(0.03); torch.save(content, path)",
    "read": "content = torch.load(path) | dict(net=safetensors.torch.load_file(path + '.st'))",
}
RIGHT = {
    "one file": {},
    "renamed into place": {"write": "torch.save(content, path + '.tmp'); os.replace(path + '.tmp', path)"},
    "safetensors and another file": TWO_FILES,
    "two files in the background": TWO_FILES | {"save": "threading.Thread(target=write, args=[content]).start()"},
    "no seed": {"seed": "pass"},
    "accumulation": {"update": f"model(data[number - 1]).sum().backward(); {UPDATE}"},
    "two optimizers": {
        "setup": "critic = nn.Linear(4, 1); objects.update(critic=critic, other=torch.optim.Adam(critic.parameters()))",
        "after": "if step % 3 == 0: objects['other'].zero_grad(); "
        "critic(data[0]).sum().backward(); objects['other'].step()",
    },
    "steps that are redone": {"save": "step % 4 != 2 or write(content); torch.save(net.state_dict(), path + '.best')"},
    "a warm-up pass": {"setup": "net(data[0]).sum().backward(); optimizer.zero_grad()"},
    "a timer": {"setup": "total = 0.0", "after": "total += time.perf_counter() - began"},
}
METER = "Meter = type('Meter', (), {}); meter = Meter(); vars(meter).update({f'field{n}': 0.0 for n in range(12)})"
# By name: the edits, the verdict, and the first suspect.
WRONG = {
    "optimizer": ({"setup": "del objects['optimizer']"}, "diverges", "optimizer.state"),
    "random state": ({"restore": "pass"}, "diverges", "torch's global RNG state"),
    "random state, with no seed": ({"restore": "pass", "seed": "pass"}, "diverges", "torch's global RNG state"),
    "the end of an epoch": (
        {"restore": "torch.set_rng_state(content['rng']); first_epoch, first_batch = divmod(step, 6)"},
        "diverges",
        "schedule.last_epoch",
    ),
    "an EMA": (
        {"setup": "ema = copy.deepcopy(net)", "after": "ema[0].weight.data.lerp_(net[0].weight.data, 0.1)"},
        "incomplete",
        "ema.0.weight",
    ),
    "a best score that restarts as None": (
        {"setup": "best = None", "after": "best = loss.item() if best is None else min(best, loss.item())"},
        "incomplete",
        "best",
    ),
    "a meter": (
        {"setup": METER, "after": "for _ in vars(meter): vars(meter)[_] += loss.item()"},
        "incomplete",
        "meter.field0",
    ),
    "a late change": ({"after": "if step == 13: net[1].p = 0.5"}, "diverges", "net.1.p"),
    "a prefetched batch": (
        {"setup": "X = data[0]", "update": UPDATE.replace("data[number]", "X") + "; X = torch.randn(2, 4)"},
        "diverges",
        "X",
    ),
    "an environment": (
        {
            "setup": "import gymnasium; env = gymnasium.make('MountainCar-v0'); env.reset(seed=0)",
            "update": f"batch_scale = 9 * float(env.step(0)[0][0]); {UPDATE}",
        },
        "diverges",
        "env.",
    ),
}


def plain_script(**edits):
    return SCRIPT.format(**DEFAULTS | edits)


@pytest.fixture
def check(ranks, monkeypatch, tmp_path):
    def check(edits, size=1, resume_with=("resume",), **options):
        path = script(tmp_path, plain_script(**edits), "train.py")
        return check_forked(ranks.over_gloo(), monkeypatch, [path, "{out}"], size, resume_with=resume_with, **options)

    return check


@pytest.mark.parametrize("name", mostly_long(RIGHT, list(RIGHT)[1::2]))
def test_a_right_script_is_exact(check, name):
    found, text = check(RIGHT[name])
    assert (found["verdict"], found["suspects"]) == ("exact", []), text


@pytest.mark.parametrize("size", [1, 2])
def test_it_stops_where_resumes_go_wrong(check, size):
    found, text = check({}, size)
    assert text.startswith("Resumed from the saves after steps 2, 6 (the end of an epoch), 8, 12 (the end")
    assert found["verdict"] == "exact", text


@pytest.mark.parametrize("name", mostly_long(WRONG, list(WRONG)[::2]))
def test_an_omission_is_named_first_with_its_line(check, name):
    edits, verdict, suspect = WRONG[name]
    found, text = check(edits, resume_at=[14] if name == "a late change" else None)
    first = found["suspects"][0]
    assert (found["verdict"], first["name"][: len(suspect)]) == (verdict, suspect), text
    assert "state" not in first["fix"].replace("its state", "")
    if "RNG" not in suspect:
        assert f"{suspect.partition('.')[0]} = " in plain_script(**edits).splitlines()[first["line"] - 1], text
    assert verdict == "diverges" or len(found["suspects"]) == 1, text


def test_a_name_can_be_accepted(check):
    assert check(WRONG["a meter"][0], ignore=["meter"], resume_at=[2])[0]["verdict"] == "exact"


@pytest.mark.parametrize("seed", ["torch.manual_seed(0)", "pass"])
def test_a_script_that_is_not_told_to_resume(check, seed):
    with pytest.raises(RunError, match="began again from the start: pass --resume-with"):
        check({"seed": seed}, resume_with=())


def test_a_step_with_no_save(check):
    with pytest.raises(RunError, match="no save at step 3 that a step follows. There are saves at 2, 4"):
        check({}, resume_at=[3])


def test_data_with_no_seed(check):
    found, text = check(
        {"seed": "data = torch.tensor([random.SystemRandom().random() for _ in range(48)]).view(6, 2, 4)"}
    )
    assert found["verdict"] == "not deterministic", text
    assert found["first_difference"].startswith("data is float32[6, 2, 4]")


def test_a_crash_after_a_save_on_an_epochs_last_batch(check):
    found, text = check({"end": "print(loss)"})
    assert (found["verdict"], found["resumed_at"]) == ("diverges", [2, 6])
    assert "NameError" in text


def _kill_after_a_save(rank, words, number):
    """It prints all that the script ends with, unless it is killed."""
    import sys

    saves = 0

    def kill(frame, event, argument):
        nonlocal saves
        if event == "return" and frame.f_code.co_name == "save" and frame.f_back.f_code.co_filename == words[0]:
            saves += 1
            if saves == number:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(kill if number else None)
    run_script(rank, words, is_checked=False)


def _ends_alike_after_each_kill(ranks, folder, path, resume_with):
    def train(out, kill=None, words=()):
        (folder / out).mkdir(exist_ok=True)
        return ranks.outcomes(1, _kill_after_a_save, [str(path), str(folder / out), *words], kill, group=False)[0]

    unbroken = train("unbroken")
    assert unbroken.output and not unbroken.error, unbroken
    for number in range(1, 10):
        if train(str(number), number).status != -signal.SIGKILL:
            break
        resumed = train(str(number), words=resume_with)
        if not resumed.error.startswith("FileNotFound") and "No such file" not in resumed.error and resumed != unbroken:
            return False
    return True


SHOW = "print([[p.tolist() for p in value.parameters()] for value in {}.values() if isinstance(value, nn.Module)])"
KILLED = {f"plain, {name}": (plain_script(**edits), ["resume"]) for name, (edits, _, _) in WRONG.items()}
KILLED |= {f"plain, {name}": (plain_script(**edits), ["resume"]) for name, edits in RIGHT.items()}
for _name, (_edits, _) in [*test_suspects.OMISSIONS.items(), ("nothing", ({}, None))]:
    _source = test_suspects.SCRIPT.format(**test_suspects.DEFAULTS | _edits)
    KILLED[f"dt, {_name}"] = (_source.replace("\nmain()", f"    {SHOW.format('locals()')}\n\nmain()"), [])
# These two have no unbroken run to compare with, or may be killed before their save has been made.
del KILLED["plain, no seed"], KILLED["plain, random state, with no seed"], KILLED["plain, two files in the background"]
QUICK = ["plain, one file", "plain, a late change"]


@pytest.mark.parametrize("name", mostly_long(KILLED, QUICK))
def test_no_verdict_is_exact_where_a_real_kill_changes_the_run(ranks, monkeypatch, tmp_path, name):
    source, resume_with = KILLED[name]
    path = script(tmp_path, textwrap.dedent(source) + SHOW.format("dict(globals())"), "train.py")
    ranks = ranks.over_gloo()
    found, text = check_forked(ranks, monkeypatch, [path, "{out}"], resume_with=resume_with)
    is_exact = _ends_alike_after_each_kill(ranks, tmp_path, path, resume_with)
    assert is_exact or found["verdict"] != "exact", text
    assert is_exact or name not in ("plain, one file", "dt, nothing")

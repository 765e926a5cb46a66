"""One cause is planted in a script, and `compare` and `check` must name it with its line."""

import json
import sys
from pathlib import Path

import pytest
import torch

from dt_ckpt._check.operations import OperationTracer
from dt_ckpt._check.runs import RunError
from dt_ckpt._check.user_code import UserCode

from ...programs import mostly_long, run, script
from ...ranks import needs_fsdp
from .forked import check_forked, compare_forked

pytestmark = pytest.mark.cpu_only

# It saves after step 2. With a second argument it does something else before step 3; with "resume" it begins there.
SCRIPT = """
import os, random, sys, numpy as np, torch
from torch import nn

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
path, how = f"{{sys.argv[1]}}/{{RANK}}.pt", sys.argv[2:]
torch.set_num_threads(1); torch.manual_seed(0); np.random.seed(0); random.seed(0)
data, own, knobs = torch.randn(9, 4, 8), torch.Generator().manual_seed(0), dict(act=torch.relu, back=1.0, shift=0)
wide, weight = torch.randn(100_000), torch.randn(8, 8)

class Scale(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad * knobs["back"])  # backward

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.dropout, self.last = nn.Linear(8, 8), nn.Dropout(0.3), nn.Linear(8, 1)
    def forward(self, x):
        x = self.first(x)  # first layer
        x = knobs["act"](x)  # activation
        x = self.dropout(x)  # dropout
        return self.last(Scale.apply(x))

net = model = Net()
if SIZE > 1:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
optimizer, start = torch.optim.AdamW(net.parameters(), lr=0.01), 0
if how == ["resume"]:
    start, weights, moments, states = torch.load(path, weights_only=False)
    net.load_state_dict(weights); optimizer.load_state_dict(moments)
    torch.set_rng_state(states[0]); np.random.set_state(states[1]); random.setstate(states[2]); own.set_state(states[3])
for step in range(start, 4):
    if how and step == 2:
        {plant}  # planted
    batch = data[step + knobs["shift"]] + RANK  # batch
    batch = batch + torch.rand(8, generator=own)  # own generator
    batch = batch * np.random.rand()  # NumPy
    batch = batch + torch.tensor([random.random() for _ in range(8)])  # Python
    batch = batch @ (weight.T if "T" in knobs else weight)  # product
    batch = batch + torch.stack([wide[first:].sum() for first in range(8)]) % 1  # long sum
    scratch = torch.empty(4, 8); scratch[:2] = batch[:2]; scratch[2:] = batch[2:]
    model(scratch).square().mean().backward()
    optimizer.step()  # step
    optimizer.zero_grad()
    if step == 1:
        states = torch.get_rng_state(), np.random.get_state(), random.getstate(), own.get_state()
        torch.save((2, net.state_dict(), optimizer.state_dict(), states), path)
"""
# By name: what is planted, the cause, the comment on its line, and words of the report.
CAUSES = {
    "torch's RNG": ("torch.manual_seed(5)", "rng", "dropout", "the inputs are equal, and torch's global RNG state is"),
    "a generator": ("own.manual_seed(5)", "rng", "own generator", "the generator's RNG state"),
    "NumPy's RNG": ("np.random.seed(5)", "rng", "NumPy", "NumPy's global RNG state"),
    "Python's RNG": ("random.seed(5)", "rng", "Python", "Python's global RNG state"),
    "one more draw": ("torch.rand(3)", "draw", "dropout", "and has then drawn from it at train.py, line 36"),
    "a hyper-parameter": ("optimizer.param_groups[0]['lr'] = 0.02", "number", "step", "lr is 0.01 in the"),
    "rounded weights": ("net.half().float()", "rounding", "first layer", "rounded to float16"),
    "negated weights": (
        "import copy; teacher = copy.deepcopy(net); net.first.weight.data.neg_()",
        "weights",
        "first layer",
        "Net.first.weight",
    ),
    "a lost moment": ("optimizer.state[net.last.weight]['exp_avg'].zero_()", "moment", "step", "exp_avg of Net.last"),
    "the batch": ("knobs['shift'] = 1", "batch", "batch", "the batch differs"),
    "eval()": ("net.eval()", "mode", "dropout", "Net is in train() in the"),
    "a changed formula": ("knobs['act'] = torch.tanh", "operation", "activation", "tanh"),
    "a transposed tensor": ("knobs['T'] = True", "batch", "product", "another tensor"),
    "a thread count": ("torch.set_num_threads(2)", "kernel", "long sum", "the number of threads is 1 in the"),
    "only the backward pass": ("knobs['back'] = 0.5", "number", "backward", "is 1.0 in the"),
    "only rank 1": ("RANK and torch.manual_seed(5)", "rng", "dropout", "on rank 1"),
}


CASES = [f"{command}: {name}" for command in ("compare", "check") for name in CAUSES]


@pytest.mark.parametrize("case", mostly_long(CASES, CASES[: len(CAUSES)] + CASES[len(CAUSES) :: 3]))
def test_the_cause_is_named_with_its_line(ranks, monkeypatch, tmp_path, case):
    command, name = case.split(": ")
    plant, cause, comment, words = CAUSES[name]
    path, size = script(tmp_path, SCRIPT.format(plant=plant), "train.py"), 2 if name == "only rank 1" else 1
    if command == "compare":
        found, text = compare_forked(ranks, monkeypatch, [path, "{out}"], [path, "{out}", "other"], size)
    else:
        found, text = check_forked(ranks, monkeypatch, [path, "{out}"], size, resume_with=["resume"])
    divergence = found["divergence"]
    assert (divergence["step"], divergence["cause"], divergence["file"]) == (3, cause, str(path)), text
    assert path.read_text().splitlines()[divergence["line"] - 1].endswith(f"# {comment}"), text
    assert words in text


@pytest.fixture
def compare(ranks, monkeypatch, tmp_path):
    def compare(plant, **options):
        path = script(tmp_path, SCRIPT.format(plant=plant), "train.py")
        return compare_forked(ranks, monkeypatch, [path, "{out}"], [path, "{out}", "other"], **options)

    return compare


def test_work_that_has_no_effect_on_the_weights_is_no_difference(compare):
    assert compare("print(net.first(data).sum(), torch.empty(9))")[1] == "Equal for 4 steps."
    assert compare("torch.manual_seed(5)", steps=2)[0]["verdict"] == "equal"
    assert compare("print(net.first(data).sum()); knobs['back'] = 2")[0]["divergence"]["cause"] == "number"


def test_a_command_that_does_not_repeat_itself_is_told_from_one_that_differs(compare):
    found, text = compare("torch.seed()")
    assert (found["verdict"], found["divergence"]["cause"]) == ("not deterministic", "rng"), text
    assert "the second command does not repeat itself" in text


def test_a_command_that_ends_or_fails(compare):
    found, text = compare("break")
    assert (found["verdict"], found["equal_steps"]) == ("different", 2)
    assert "the second command has ended" in text
    with pytest.raises(RunError, match="(?s)After 2 equal steps, the second command has failed.*ZeroDivisionError"):
        compare("1 / 0")


SHARDED = """
import sys, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(8, 8), mesh=dist.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(2):
    batch = torch.randn(4, 8)
    model(batch.abs() if step and sys.argv[1:] and dist.get_rank() else batch).square().mean().backward()
    optimizer.step()
"""


def test_a_rank_that_only_receives_the_difference_is_not_blamed(ranks, monkeypatch, tmp_path):
    needs_fsdp(ranks)
    path = script(tmp_path, SHARDED, "train.py")
    found, text = compare_forked(ranks, monkeypatch, [path], [path, "other"], size=2)
    assert [found["divergence"][key] for key in ("step", "rank", "operation")] == [2, 1, "abs"], text


def test_with_compiled_code_it_names_only_the_step(compare):
    found, text = compare("knobs['shift'] = torch.compile(lambda x: x + 1, backend='eager')(torch.tensor(0))")
    assert (found["verdict"], found["divergence"]["step"], found["divergence"]["operation"]) == ("different", 3, None)
    assert "Only the step can be named" in text


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_tracing_changes_no_bit(options):
    def step(is_traced):
        torch.manual_seed(0)
        nn = torch.nn
        layers = [nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)]
        model = nn.Sequential(nn.Embedding(20, 8), *layers, nn.LSTM(8, 8))
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        tracer = OperationTracer(UserCode(globals())) if is_traced else None
        try:
            model(torch.randint(20, (3, 6)))[0].logsumexp(-1).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            tracer and tracer.before_step(optimizer)
            optimizer.step()
        finally:
            trace = tracer and tracer.finish(optimizer)
        assert not is_traced or len(trace.operations) > 50
        return model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(step(True), step(False), rtol=0, atol=0)


def test_the_command_stops_at_the_difference_and_needs_only_torch(tmp_path):
    """The script's Python has no NumPy, no isal and no dt, and its torch is in no folder named site-packages."""
    (libraries := tmp_path / "libraries").mkdir()
    for path in Path(torch.__file__).parent.parent.iterdir():
        if not path.name.startswith(("numpy", "isal", "dt_", "_dt")):
            (libraries / path.name).symlink_to(path)
    source = f"""
        import sys; sys.path[:] = [{str(libraries)!r}, *(each for each in sys.path if "-packages" not in each)]
        import itertools, os, torch
        assert "numpy" not in sys.modules
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in itertools.count(1):
            model(torch.rand(2)).mul(float(os.environ["GAIN"]) if step == 7 else 1.0).square().backward()
            optimizer.step()
    """
    path = script(tmp_path, source, "a b.py")
    commands = [f"GAIN={gain} {sys.executable} '{path}'" for gain in (1, 2)]
    output = run([sys.executable, "-m", "dt_ckpt", "compare", "--json", *commands], status=1)
    divergence = json.loads(output[output.index("{\n") :])["divergence"]
    assert [divergence[key] for key in ("step", "operation", "cause", "file")] == [7, "mul", "number", str(path)]

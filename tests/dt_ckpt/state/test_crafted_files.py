"""A checkpoint that no save has written gives a restore or a clear error, and reaches nothing outside the state."""

import collections
import copy
import enum
import functools
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import dt_ckpt
from dt_ckpt import Checkpointer

from .test_kinds import resume, save

pytestmark = pytest.mark.cpu_only


def test_a_file_cannot_have_dt_call_what_it_names(tmp_path):
    (precious := tmp_path / "precious").write_text("kept")
    save(tmp_path, {"model": nn.Linear(1, 1)})
    content = torch.load(path := dt_ckpt.latest(tmp_path).path, weights_only=True)
    attributes, records = content["__dt__"]["attributes"], content["__dt__"]["layout"]["records"]
    names = ("state", "model", "__attributes__", "_non_persistent_buffers_set")
    attributes[names] = {"add": {"_mode": "w", "_bufsize": -1, "_encoding": None, "_errors": None}}
    attributes[(*names[:-1], str(precious))] = None
    records[names] = {"kind": "object", "class_name": "argparse:Namespace"}
    records[(*names, "add")] = {"kind": "object", "class_name": "argparse:FileType"}
    records[names[:2]]["changes"] = {"unsaved_buffers": [str(precious)]}
    torch.save(content, path)
    with pytest.raises(ValueError, match="Cannot resume from"):
        resume(tmp_path, {"model": nn.Linear(1, 1)})
    assert precious.read_text() == "kept"


CALLS = []  # of anything that a checkpoint only names
EFFECTS = ("os.rename", "os.system", "os.exec", "os.posix_spawn", "subprocess.", "shutil.", "socket.connect")


class Trap:
    """The user's own class, so dt may make an object of it. It must run none of its code."""

    def __new__(cls, *args):
        CALLS.append("new")
        return object.__new__(cls)

    def __call__(self, *args, **options):
        CALLS.append("call")

    def __setattr__(self, name, value):
        CALLS.append("setattr")


class TrapWithState(Trap):
    state_dict = load_state_dict = Trap.__call__


class TrapTuple(collections.namedtuple("TrapTuple", "a b")):
    __new__ = Trap.__call__


class Phase(enum.Enum):
    WARMUP = 1
    MAIN = 2


Pair = collections.namedtuple("Pair", "a b")


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.5)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1)
        self.noise, self.phase, self.made = np.random.default_rng(0).random, Phase.WARMUP, []
        self.hook, self.totals = functools.partial(CALLS.append, "hook"), np.zeros(4)

    def run(self):
        self.model(torch.randn(3, 2)).sum().backward()
        self.optimizer.step()
        self.noise()
        self.phase, self.model.calls, self.optimizer.sigma = Phase.MAIN, [1], 0.5
        self.model[1].running_mean = torch.ones(2)
        self.model.register_buffer("drift", torch.ones(1), persistent=False)
        self.made += [Pair(self.totals[1:], {1, 2}), random.Random(0), collections.Counter("ab"), self.model[0].bias]
        self.made += [{self.phase: self.hook}, Meter(), torch.ones(3).topk(1)]


class Meter:
    def __init__(self):
        self.total = 0


CLASSES = [f"{__name__}:{kind.__name__}" for kind in (Trap, TrapWithState, TrapTuple, Phase, Trainer)] * 2
CLASSES += [
    "argparse:FileType",
    "subprocess:Popen",
    "os:system",
    "builtins:type",
    "torch:Tensor",
    "collections:UserDict",
]
CLASSES += ["functools:partial", "numpy.Generator:seed", "torch.Generator:mps", "torch.nn.modules.linear:Linear", ""]
NAMES = ["state_dict", "load_state_dict", "_parameters", "_modules", "_forward_hooks", "__class__", "__dict__", "step"]
NAMES += ["0.modules", "1._non_persistent_buffers_set", "param_groups", "register_step_post_hook", "training", "", 3]


def mutate(rng, content):
    private = content["__dt__"]
    layout = private["layout"]
    records = layout["records"]
    path, other = (rng.choice(list(records)) for _ in range(2))
    kinds = sorted({str(record.get("kind")) for record in records.values()} | {"file", "opaque", "resource", "array"})
    action = rng.randrange(9)
    if action == 0:
        records[path]["class_name"] = rng.choice(CLASSES)
    elif action == 1:
        records[path]["kind"] = rng.choice(kinds)
    elif action == 2:
        records[path][rng.choice(["origin", "alias_of"])] = rng.choice(
            [other, other[:-1], ("state", "trainer", "hook")]
        )
    elif action == 3:
        records[path] = copy.deepcopy(records[other]) if rng.random() < 0.7 else {}
    elif action == 4 and records[path]:
        records[path][rng.choice(list(records[path]))] = rng.choice([None, 1, "x", [], {}, NAMES])
    elif action == 5:
        records[path] |= rng.choice([{"changes_only": True}, {"removed": NAMES}, {"device": "distributed"}])
    elif action == 6:
        for view in layout["views"].values():
            view[rng.choice(["offset", "owner"])] = rng.choice([-8, 10**9, other])
    else:  # it sets a name that no save does
        holder, name = rng.choice(["model", "optimizer", "schedule", None]), rng.choice(NAMES)
        path = ("state", "trainer", *{None: [], "schedule": ["schedule"]}.get(holder, [holder, "__attributes__"]), name)
        if "__attributes__" in path:
            private["attributes"][path] = {}
        else:
            (content["trainer"][holder] if holder else content["trainer"])[name] = {}
        hook = {"kind": "function", "origin": ("state", "trainer", "hook"), "changes_only": True}
        records[path] = rng.choice([hook, {"kind": "object", "class_name": rng.choice(CLASSES)}])


def _resume_mutated_files(rank, folder, seeds):
    trainer, is_resuming = Trainer(), False
    save(folder / "saved", {"trainer": trainer}, trainer.run)
    saved, outcomes = dt_ckpt.latest(folder / "saved").path, collections.Counter()

    def audit(event, arguments):
        is_a_write = event == "open" and "w" in str(arguments[1])
        is_a_removal = event == "os.remove" and arguments[1] == -1  # or else it is part of an rmtree
        if (
            is_resuming
            and (is_a_write or is_a_removal or event.startswith(EFFECTS))
            and str(folder) not in str(arguments)
        ):
            CALLS.append((event, arguments))

    sys.addaudithook(audit)  # for the rest of this process
    for seed in seeds:
        rng, content, trainer = random.Random(seed), dt_ckpt.load(saved), Trainer()
        for _ in range(rng.randint(1, 3)):
            mutate(rng, content)
        (run := folder / str(seed)).mkdir()
        torch.save(content, run / saved.name)
        weights = trainer.model[0].weight.tolist()
        with Checkpointer(run, {"trainer": trainer}) as ckpt:
            try:
                is_resuming = True
                ckpt.resume(keep_settings=["trainer.schedule"] * (seed % 2))
                is_resuming = False
                ckpt.save(2)
                outcomes["restored"] += 1
            except (ValueError, TypeError) as error:
                assert str(error).startswith("Cannot resume from" if is_resuming else "Cannot save"), (seed, error)
                assert not is_resuming or (trainer.model[0].weight.tolist(), trainer.made) == (weights, []), seed
                is_resuming = False
                outcomes["refused"] += 1
            except Exception as error:
                raise AssertionError(f"with seed {seed}") from error
        assert CALLS == [], (seed, CALLS)
    return outcomes


@pytest.mark.parametrize(
    "count", [150, pytest.param(5000, marks=[pytest.mark.optin("chaos"), pytest.mark.timeout(900)])]
)
def test_mutated_records_give_a_restore_or_a_clear_error(ranks, tmp_path, count):
    (outcomes,) = ranks.run(1, _resume_mutated_files, tmp_path, range(count), deadline=90 + count / 8)
    assert min(outcomes["restored"], outcomes["refused"]) > count / 10

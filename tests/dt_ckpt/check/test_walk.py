import random
import sys

import numpy as np
import torch

from dt_ckpt._check import walk


class Hostile(dict):
    __module__ = "__main__"  # this module's own name has dt_ckpt in it, and so would not count as the user's
    __slots__ = ("kept", "unset")

    def fail(self, *args):
        raise SystemExit("the user's code was run")

    __class__ = size = property(fail)
    __getattr__ = __iter__ = __len__ = __repr__ = __eq__ = items = state_dict = load_state_dict = fail


def read(**variables):
    frame = eval("sys._getframe()", {"sys": sys, "__name__": "__main__"}, variables)
    found = walk.read_variables(frame, walk.UserCode(frame.f_globals), [])
    scope = found.graph[found.graph[0].children["<string>, global"]]
    return found, {name: found.graph[number] for name, number in scope.children.items()}


def test_none_of_the_users_code_runs_and_nothing_is_drawn():
    hostile = Hostile(a=1)
    hostile.kept = generator = np.random.default_rng(0)
    before = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    _, nodes = read(hostile=hostile, lazy=torch.nn.LazyLinear(1), sparse=torch.eye(2).to_sparse())
    assert set(nodes["hostile"].children) == {"['a']", ".kept"}
    assert before == (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())
    assert generator.random() == np.random.default_rng(0).random()


def test_the_bounds_hold_and_what_is_left_out_is_named(monkeypatch):
    monkeypatch.setattr(walk, "_MOST_VALUES", 20_000)
    deep = loop = []
    loop.append(loop)
    for _ in range(5000):
        deep = [deep]
    wide = [[[0] * 150 for _ in range(150)] for _ in range(3)]
    huge = torch.zeros(1).expand(10**6, 10**6)
    found, _ = read(deep=deep, loop=loop, long=list(range(10**6)), wide=wide, huge=huge)
    assert len(found.graph) <= 20_000
    assert "long (all but 200 of its items)" in found.left_out
    assert "huge (all but its first 8,000,000 bytes)" in found.left_out
    assert any(text.startswith("wide") and text.endswith("(too many values)") for text in found.left_out)
    found, _ = read(deep=deep)
    assert any(text.startswith("deep[0][0]") and text.endswith("(too deep)") for text in found.left_out)

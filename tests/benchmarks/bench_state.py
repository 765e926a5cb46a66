"""State that is many small Python objects, where the cost is in walking it and not in writing bytes."""

import collections
import itertools
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import dt_ckpt

from .measure import extra_memory, interleave
from .report import Row, compare


def _transition(rng):
    return rng.random(64, np.float32), int(rng.integers(4)), rng.random(), rng.random(64, np.float32), False


STATES = {
    "5,000 NumPy scalars": lambda rng: list(rng.random(5000)),
    "a deque of a million ints": lambda rng: collections.deque(range(10**6)),
    "1,000 replay tuples": lambda rng: collections.deque(_transition(rng) for _ in range(1000)),
}


def _cases(folder, name):
    """Each returns, or is timed as, the stall."""
    state = {"data": {"items": STATES[name](np.random.default_rng(0))}}
    steps = itertools.count()

    def saver(background):
        ckpt = dt_ckpt.Checkpointer(folder / str(background), state, keep_last=1, background=background)

        def save():
            began = time.perf_counter()
            ckpt.save(next(steps))
            stall = time.perf_counter() - began
            ckpt.wait()
            return stall

        return save

    return {
        "blocking": saver(False),
        "background": saver(True),
        "`torch.save`": lambda: torch.save(state, folder / "plain.pt"),
    }


def _memory(name, case):
    with tempfile.TemporaryDirectory() as folder:
        save = _cases(Path(folder), name)[case]
        save()
        return extra_memory(save)


class Holder:
    def __init__(self, items):
        self.items, self.steps = items, 0


def _million(folder, items, is_built):
    """The program builds the list, or else it builds an empty one that the run fills."""
    steps, holder = itertools.count(1), Holder(list(items) if is_built else [])
    ckpt = dt_ckpt.Checkpointer(folder / "run", {"holder": holder}, keep_last=1)
    ckpt.resume()
    holder.items[:] = items

    def save():
        holder.steps += 1
        ckpt.save(next(steps))

    def resume():
        fresh = Holder(list(items) if is_built else [])
        reader = dt_ckpt.Checkpointer(folder / "run", {"holder": fresh}, read_only=True)
        began = time.perf_counter()
        reader.resume()
        elapsed = time.perf_counter() - began
        assert (len(fresh.items), fresh.steps) == (len(items), holder.steps)
        return elapsed

    with ckpt:
        cases = {
            "a save": save,
            "`torch.save`": lambda: torch.save(vars(holder), folder / "plain.pt"),
            "making": lambda: dt_ckpt.Checkpointer(folder / "other", {"holder": holder}),
        }
        times = interleave(cases, 7)
    load = "`torch.load(weights_only=True)`"
    return times | interleave({"resume": resume, load: lambda: torch.load(folder / "plain.pt", weights_only=True)}, 7)


def _rows_of_a_million():
    rng = random.Random(0)
    kinds = {
        "a replay buffer of a million tuples": lambda i: (i, rng.randrange(4), rng.random(), i + 1, False),
        "an object with an unchanged list of a million names": "images/{:07}.jpg".format,
    }
    for name, make in kinds.items():
        with tempfile.TemporaryDirectory() as folder:
            times = _million(Path(folder), list(map(make, range(10**6))), is_built="unchanged" in name)
        save, load = "`torch.save`", "`torch.load(weights_only=True)`"
        yield compare(f"Blocking save of {name}", times, hand=[save], within={save: 2}, ours="a save")
        yield compare(f"`resume` of {name}", times, hand=[load], within={load: 2}, ours="resume")
        title = f"Making a `Checkpointer` for {name}"
        yield compare(title, times, limit=["a save"], within={"a save": 1}, ours="making")


def rows():
    yield from _rows_of_a_million()
    for name in STATES:
        with tempfile.TemporaryDirectory() as folder:
            times = interleave(_cases(Path(folder), name), 11)
        memory = {}
        for case in times:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:  # a heap of its own
                memory[case] = apart.submit(_memory, name, case).result()
        for case in ("blocking", "background"):
            title = f"{case.capitalize()} save of {name}"
            yield compare(f"{title}, the stall", times, hand=["`torch.save`"], within={"`torch.save`": 3}, ours=case)
            plain = memory["`torch.save`"]
            yield Row(
                f"{title}, extra memory",
                f"{memory[case]:.3g} MiB",
                hand=f"`torch.save`, {plain:.3g} MiB: **{memory[case] / plain:.3g}x the memory**",
                target="within 1.5x of `torch.save`",
                met=memory[case] <= 1.5 * plain,
            )

"""Kills the writer at each filesystem step, and damages files at random."""

import errno
import itertools
import os
import random
import shutil
import signal
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import dt_ckpt
from dt_ckpt import Checkpointer

from ...ranks import device, patch

pytestmark = pytest.mark.cpu_only

FORMATS = pytest.mark.parametrize("sharded", [False, True], ids=["file", "sharded"])


class Filled:
    """State in which every number is the same, so that a mixture of two checkpoints shows."""

    def __init__(self, sharded):
        self.local, self.own = torch.zeros(500, device=device()), {}
        tensor = self.local
        if sharded:
            tensor = DTensor.from_local(tensor, init_device_mesh(device().type, (dist.get_world_size(),)), [Shard(0)])
        self.shared = {"tensor": tensor}

    def checkpointer(self, folder, **options):
        return Checkpointer(folder, {"shared": self.shared}, per_rank={"own": self.own}, **options)

    def set(self, value):
        self.local.fill_(value)
        self.shared["number"] = self.own["number"] = value

    def get(self):
        [value] = {*self.local.tolist(), self.shared["number"], self.own["number"]}
        return int(value)


def _die_at(count):
    left = itertools.count(count, -1)

    def step(*args):
        if next(left) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def hook(event, args):
        if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") or (event == "open" and "step-" in str(args[0])):
            step()

    fsync = os.fsync
    patch(os, "fsync", lambda descriptor: (step(), fsync(descriptor)))
    sys.addaudithook(hook)


def _check_then_crash(rank, root, sharded, case, count):
    state, found = Filled(sharded), None
    if count:
        with state.checkpointer(root / str(count - 1)) as ckpt:
            found = ckpt.resume(), state.get()
        if rank == 0:
            hidden = {name for name in os.listdir(root / str(count - 1)) if name.startswith(".")}
            assert hidden == {".dt-identity", ".dt-lock", ".dt-run"}
            (root / f"{count - 1}.found").write_text(repr(found))
    ckpt = state.checkpointer(root / str(count), keep_last=2)
    for step in (1, 2):
        state.set(step)
        ckpt.save(step)
    if case == "back":
        ckpt.resume(1)
    state.set(9)
    if rank == 0:
        _die_at(count)
    ckpt.save(3 if case == "next" else 2)


@FORMATS
@pytest.mark.parametrize(
    ("case", "allowed"), [("next", [(2, 2), (3, 9)]), ("same", [(2, 2), (2, 9)]), ("back", [(2, 2), (1, 1), (2, 9)])]
)
def test_a_kill_at_every_filesystem_step(ranks, tmp_path, sharded, case, allowed):
    size = ranks.fit(2 if case == "next" else 1)
    for count in itertools.count():
        writer = ranks.outcomes(size, _check_then_crash, tmp_path, sharded, case, count, until_first=True)[0]
        assert not writer.error
        if writer.status == 0:
            break
    found = [(tmp_path / f"{number}.found").read_text() for number in range(count)]
    assert [key for key, _ in itertools.groupby(found)] == list(map(repr, allowed))


def _failing_commit(rank, folder, sharded):
    state = Filled(sharded)
    with state.checkpointer(folder) as ckpt:
        state.set(1)
        ckpt.save(1)
        state.set(9)
        replace = os.replace

        def fail_on_the_final_name(source, target):
            if os.path.basename(target).startswith("step-"):
                raise OSError(errno.EIO, "Input/output error")
            replace(source, target)

        patch(os, "replace", fail_on_the_final_name)
        with pytest.raises(OSError, match="Input/output error"):
            ckpt.save(1)
        return ckpt.resume(), state.get()


@FORMATS
def test_a_failed_rename_keeps_the_steps_old_checkpoint(ranks, tmp_path, sharded):
    assert set(ranks.run(ranks.fit(2), _failing_commit, tmp_path, sharded)) == {(1, 1)}


def _damage(rank, root, sharded, trials):
    warnings.simplefilter("ignore")
    state, rng, fell_back = Filled(sharded), random.Random(0), 0
    with state.checkpointer(root / "intact") as ckpt:
        for step in (1, 2):
            state.set(step)
            ckpt.save(step)
    for trial in range(trials):
        folder = root / str(trial)
        if rank == 0:
            shutil.copytree(root / "intact", folder)
            newest = dt_ckpt.latest(folder).path
            path = rng.choice(sorted(newest.iterdir())) if sharded else newest
            data = bytearray(path.read_bytes())
            place = rng.randrange(len(data))
            data[place] ^= 1 << rng.randrange(8)
            path.write_bytes(data[:place] if trial % 4 == 0 else data)
        state.set(-1)
        with state.checkpointer(folder) as ckpt:
            step = ckpt.resume()
        assert state.get() == step
        fell_back += step == 1
    return fell_back


@FORMATS
@pytest.mark.parametrize("trials", [30, pytest.param(500, marks=pytest.mark.optin("chaos"))])
def test_random_damage_never_loads_a_wrong_value(ranks, tmp_path, sharded, trials):
    [fell_back] = set(ranks.run(ranks.fit(2), _damage, tmp_path, sharded, trials, deadline=280))
    print(f"{fell_back} of {trials} were damage, and the others harmless")
    assert fell_back > trials / 2

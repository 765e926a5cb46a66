"""A module's tensors are read straight into it, and a large file's CRCs are filled in afterwards."""

import copy
import os
import random
import threading
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import dt_ckpt
from dt_ckpt import Checkpointer
from dt_ckpt._torch_files.run_format import format as _format
from dt_ckpt._torch_files.save import torchs_crcs
from dt_ckpt._torch_files.zip.reader import Archive

from ...ranks import device


def net():
    model = nn.ModuleDict({"a": nn.Conv2d(2, 3, 2), "b": nn.BatchNorm2d(3), "c": nn.Linear(600, 600)})
    model["tied"] = nn.Linear(600, 600)
    model["tied"].weight = model["c"].weight
    model.register_buffer("empty", torch.zeros(0))
    model.register_buffer("part", torch.randn(4, 4)[1:, ::2])
    return model


def assert_same(a, b):
    for (key, first), second in zip(a.state_dict().items(), b.state_dict().values(), strict=True):
        assert torch.equal(first.cpu().to(second.dtype), second.cpu()), key


def save(folder, step=1, **state):
    with Checkpointer(folder, state) as ckpt:
        ckpt.save(step)
    return dt_ckpt.latest(folder).path


def resume(folder, **state):
    with Checkpointer(folder, state) as ckpt:
        return ckpt.resume()


def test_the_bytes_land_in_the_live_memory(tmp_path, monkeypatch):
    save(tmp_path, model=(saved := net()))
    live, addresses, check = net(), set(), Archive.check

    def note(self, entries, into=None):
        addresses.update(torch.frombuffer(view, dtype=torch.uint8).data_ptr() for view in (into or {}).values())
        check(self, entries, into)

    monkeypatch.setattr(Archive, "check", note)
    resume(tmp_path, model=live)
    assert_same(saved, live)
    assert (torch.__version__ < "2.8") or {parameter.data_ptr() for parameter in live.parameters()} <= addresses
    assert live["c"].weight.untyped_storage().resizable()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert not [link for link in os.scandir("/proc/self/fd") if os.path.realpath(link).endswith(".pt")]


class Resetting(nn.Linear):
    def _load_from_state_dict(self, *args):
        self.reset_parameters()
        super()._load_from_state_dict(*args)


def _variants(rank, folder):
    def resetting():
        model = net()
        model["c"].__class__ = Resetting
        return model

    def hooked():
        model = net()
        model.register_load_state_dict_pre_hook(lambda module, *args: module["a"].reset_parameters())
        return model

    def channels_last():
        return net().to(memory_format=torch.channels_last)

    builders = [net, channels_last, resetting, hooked, lambda: net().double()]
    for number, saved in enumerate([net().to(device()), channels_last().to(device())]):
        save(folder / str(number), model=saved)
        for build in builders:
            resume(folder / str(number), model=(live := build().to(device())))
            assert_same(saved, live)


@pytest.mark.filterwarnings("ignore")
def test_modules_that_cannot_take_the_bytes_as_they_are(ranks, tmp_path):
    ranks.run(1, _variants, tmp_path)


def test_two_modules_that_share_memory_only_before_the_resume(tmp_path):
    saved = {"a": nn.Linear(3, 3), "b": nn.Linear(3, 3)}
    save(tmp_path, **saved)
    live = copy.deepcopy(saved)
    live["b"].weight.data = live["a"].weight.data.zero_()
    resume(tmp_path, **live)
    for name in saved:
        assert_same(saved[name], live[name])


def test_an_object_that_writes_into_the_model_as_it_loads(tmp_path):
    class Meddler:
        def state_dict(self):
            return {"step": 0}

        def load_state_dict(self, state):
            live.reset_parameters()

    save(tmp_path, meddler=Meddler(), model=(saved := nn.Linear(3, 3)))
    resume(tmp_path, meddler=Meddler(), model=(live := nn.Linear(3, 3)))
    assert_same(saved, live)


def test_a_module_where_the_program_kept_its_state_dict(tmp_path):
    save(tmp_path, nets={"best": (saved := nn.Linear(3, 3)).state_dict()})
    resume(tmp_path, nets=(nets := {"best": nn.Linear(3, 3)}))
    assert_same(saved, nets["best"])


def test_damage_anywhere_is_found_before_the_module_changes(tmp_path):
    path, live, rng = save(tmp_path, model=net()), net(), random.Random(0)
    before, intact = copy.deepcopy(live), path.read_bytes()
    with open(path, "rb") as file:
        entries = [entry for entry in Archive(file, "").entries if entry.size]
    for entry in entries:
        data = bytearray(intact)
        data[entry.offset + rng.randrange(entry.size)] ^= 1
        path.write_bytes(data)
        with pytest.raises(dt_ckpt.CorruptCheckpointError):
            resume(tmp_path, model=live)
    assert_same(before, live)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it has read all by then")
@pytest.mark.parametrize("harm", ["cut", "overwritten", "pruned"])
def test_a_file_that_changes_between_the_check_and_the_read(tmp_path, harm):
    class Harm:
        """It is loaded before the model."""

        def state_dict(self):
            return {"step": 0}

        def load_state_dict(self, state):
            with open(path, "r+b") as file:
                file.seek(100_000)
                {"cut": file.truncate, "overwritten": lambda: file.write(bytes(9)), "pruned": path.unlink}[harm]()

    path = save(tmp_path, harm=Harm(), model=(saved := net()))
    if harm == "pruned":
        resume(tmp_path, harm=Harm(), model=(live := net()))
        assert_same(saved, live)
    else:
        with pytest.raises(dt_ckpt.CorruptCheckpointError):
            resume(tmp_path, harm=Harm(), model=net())


def test_a_large_files_crcs_are_the_ones_that_torch_would_write(tmp_path):
    state = {"large": torch.randn(1 << 20), "empty": torch.zeros(0), "small": torch.ones(1)}
    path = save(tmp_path, state=state)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    data = path.read_bytes()
    with open(path, "rb") as file:
        for entry in Archive(file, "").entries:
            descriptor = data[entry.offset + entry.size :][:8]
            assert not entry.size or descriptor == b"PK\x07\x08" + entry.crc.to_bytes(4, "little")
    assert torch.equal(torch.load(path)["state"]["large"], state["large"])
    assert dt_ckpt.verify(path)


def test_other_threads_keep_their_crcs():
    seen = []
    with torchs_crcs(on=False):
        thread = threading.Thread(target=lambda: seen.append(torch.serialization.get_crc32_options()))
        thread.start()
        thread.join()
    assert seen == [True]
    assert torch.serialization.get_crc32_options()


def test_the_first_save_opens_only_the_checkpoints_that_decide(tmp_path, monkeypatch):
    rules = {"keep_last": 5, "keep_every": 2, "keep_best": 1}
    with Checkpointer(tmp_path, {}, **rules) as ckpt:
        for step in range(1, 30):
            ckpt.save(step, metric=-step)
    opened = []
    monkeypatch.setattr(
        "dt_ckpt._checkpointer.folder.outline", lambda path: opened.append(path.name) or _format.outline(path)
    )
    with Checkpointer(tmp_path, {}, **rules) as ckpt:
        ckpt.save(ckpt.resume() + 1, metric=-30)
    assert opened == ["step-00000029.pt", "step-00000025.pt"]  # the one that it continues, and the one to prune
    assert not (tmp_path / "step-00000025.pt").exists()

"""Data that is mapped from a file, or held by a Dataset, is stored and written only if the run has changed it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from dt_ckpt import Checkpointer

from .test_kinds import bytes_in, resume, save

SIZE = 100_000
OPENERS = {
    "memmap": lambda path: np.memmap(path, "f4"),
    "from_file": lambda path: torch.from_file(str(path), shared=True, size=SIZE),
    "from_numpy": lambda path: torch.from_numpy(np.memmap(path, "f4")),
    "read-only from_numpy": lambda path: torch.from_numpy(np.memmap(path, "f4", "r")),
}


class Holder:
    def __init__(self, data):
        self.data, self.steps = data, 0


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_data_file_that_the_user_has_corrected_is_untouched(tmp_path, opener):
    np.zeros(SIZE, "f4").tofile(path := tmp_path / "data.bin")
    save(tmp_path / "run", {"holder": Holder(OPENERS[opener](path))})
    np.ones(SIZE, "f4").tofile(path)
    resume(tmp_path / "run", {"holder": Holder(OPENERS[opener](path))})
    assert np.fromfile(path, "f4").all()
    assert len(bytes_in(tmp_path / "run")) < SIZE


@pytest.mark.parametrize("opener", ["from_file", "read-only from_numpy"])
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_frozen_weight_on_a_file_is_untouched(tmp_path, opener):
    def build():
        return {"model": nn.Embedding.from_pretrained(OPENERS[opener](path).view(-1, 10))}

    np.zeros(SIZE, "f4").tofile(path := tmp_path / "vectors.bin")
    save(tmp_path / "run", build())
    np.ones(SIZE, "f4").tofile(path)
    resume(tmp_path / "run", build())
    assert np.fromfile(path, "f4").all()


def test_a_checkpoint_of_data_in_memory_is_not_written_to_a_file(tmp_path):
    holder = Holder(torch.zeros(SIZE))
    save(tmp_path / "run", {"holder": holder}, lambda: holder.data.add_(2))
    np.ones(SIZE, "f4").tofile(path := tmp_path / "data.bin")
    state = {"holder": Holder(OPENERS["from_file"](path))}
    with pytest.raises(ValueError, match=r"data\.bin.*keep_settings=\['holder.data'\]"):
        resume(tmp_path / "run", state)
    resume(tmp_path / "run", state, keep_settings=["holder.data"])
    assert (np.fromfile(path, "f4") == 1).all()


@pytest.mark.parametrize("opener", ["memmap", "from_file"])
def test_a_buffer_on_a_file_that_the_run_writes_to_goes_back_to_the_checkpoint(tmp_path, opener):
    np.zeros(SIZE, "f4").tofile(path := tmp_path / "replay.bin")
    for step in range(3):
        holder = Holder(OPENERS[opener](path))
        with Checkpointer(tmp_path / "run", {"holder": holder}) as ckpt:
            if ckpt.resume() == 0:
                holder.data[0] = 1
            assert holder.data[:2].tolist() == [1, 0]
            ckpt.save(step + 1)
        holder.data[1] = 1  # after the save, and so to be undone


def test_a_datasets_tensors_are_stored_only_once_the_run_has_changed_them(tmp_path):
    def build(value):
        return Holder(TensorDataset(torch.full((10, SIZE // 10), value), torch.full((10,), value)))

    holder = build(0.0)
    save(tmp_path, {"holder": holder}, lambda: holder.data.tensors[1].add_(5))
    assert len(bytes_in(tmp_path)) < SIZE
    resume(tmp_path, {"holder": (holder := build(1.0))})
    assert [sample.max().item() for sample in holder.data[0]] == [1, 5]

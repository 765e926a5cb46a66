"""Data that is mapped from a file, or held by a Dataset, is stored and written only if the run has changed it."""

import numpy as np
import pytest
import torch

from .test_kinds import resume, save

SIZE = 100_000
OPENERS = {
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

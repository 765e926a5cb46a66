"""Each private name of torch that the package uses still exists."""

import pytest
import torch

from dt_rand._core.torch_internals import is_in_bad_fork
from dt_rand._loaders import torch_internals
from dt_rand._streaming.torch_internals import as_main_process


@pytest.mark.parametrize("accelerator", [torch.cuda, torch.xpu, torch.mps], ids=["cuda", "xpu", "mps"])
def test_an_accelerator_can_tell_of_a_fork(accelerator, monkeypatch):
    assert not is_in_bad_fork(accelerator)
    monkeypatch.setattr(accelerator, "_is_in_bad_fork", lambda: True)
    assert is_in_bad_fork(accelerator)


def test_the_write_count():
    before = torch_internals.write_count(tensor := torch.zeros(1))
    assert torch_internals.write_count(tensor.add_(1)) == before + 1


def test_a_wrapped_exception():
    try:
        raise OSError("truncated")
    except OSError:
        wrapped = torch_internals.wrap_exception("in a worker")
    with pytest.raises(OSError, match="(?s)in a worker.*truncated"):
        wrapped.reraise()


def test_the_worker_info_can_be_hidden(monkeypatch):
    monkeypatch.setattr(torch.utils.data._utils.worker, "_worker_info", "worker")
    with as_main_process():
        assert torch.utils.data.get_worker_info() is None
    assert torch.utils.data.get_worker_info() == "worker"

from unittest import mock

import torch

from dt_ckpt._checkpointer.pinned import host_buffer


def test_just_the_bytes_asked_for_are_pinned_until_the_buffer_goes(monkeypatch):
    runtime = mock.Mock()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", mock.Mock())
    buffer = host_buffer(2**20 + 1, pinned=True)
    address = buffer.data_ptr()
    assert runtime.mock_calls == [mock.call.cudaHostRegister(address, 2**20 + 1, 1)]
    del buffer
    runtime.cudaHostUnregister.assert_called_once_with(address)

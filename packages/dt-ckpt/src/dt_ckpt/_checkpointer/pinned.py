"""Host memory that a GPU can copy into at full speed."""

from __future__ import annotations

import mmap
import os
import weakref

import torch
from torch import Tensor

_LEAST_PINNED_BYTES = 64 << 10  # below this, the copy's own overhead counts for more
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU


def host_buffer(size: int, *, pinned: bool) -> Tensor:
    """``size`` bytes. If ``pinned``, they stay so for as long as the result itself is alive.

    torch's own pinned memory is rounded up to a power of two and never given back, so pages are registered instead.
    """
    if not pinned or size < _LEAST_PINNED_BYTES:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    pages = mmap.mmap(-1, size)  # whole pages, since no two registered ranges may share one
    buffer = torch.frombuffer(pages, dtype=torch.uint8)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, _PORTABLE))
    weakref.finalize(buffer, _unregister, buffer.data_ptr(), pages, os.getpid()).atexit = False
    return buffer


def _unregister(address: int, pages: mmap.mmap, pid: int) -> None:
    """``pages`` is here to stay mapped until then."""
    if os.getpid() == pid:  # a forked loader worker cannot use CUDA
        torch.cuda.cudart().cudaHostUnregister(address)

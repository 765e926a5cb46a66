"""CUDA and nccl, played on torch's CPU build: `python -m pytest --backend=nccl --played`.

docs/contributing.md says what is played and what is not. This module has what a test can ask of it.
"""

import contextlib
import os


def is_playing():
    return "DT_PLAYED_CUDA" in os.environ


def host_reads():
    """How often the host has read from a device."""
    import torch

    return torch.ops.played_copies.host_reads()


def pinned_bytes():
    import torch

    return torch.ops.played_memory.pinned_bytes()


@contextlib.contextmanager
def capturing():
    """As `torch.cuda.graph`, but the operations run at once."""
    import torch

    torch.ops.played_devices.set_capturing(True)
    try:
        yield
    finally:
        torch.ops.played_devices.set_capturing(False)

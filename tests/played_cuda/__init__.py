"""CUDA and nccl, played on torch's CPU build: `python -m pytest --backend=nccl --played`.

These hold as on a real GPU, and `test_strictness.py` plants a fault for each:

- Tensors on two devices cannot meet in an operation, and each device has its own generator.
- The host crashes if it reads device memory, and a forked process cannot use CUDA.
- A non-blocking copy with pinned memory has not happened until something waits for it.
- Nothing can be read during a graph's capture.
- nccl refuses CPU tensors, strided tensors, and a GPU that another rank uses. gloo moves the bytes, so a collective
  blocks the host and a dead rank raises an error.

Mark a test `gpus` if it needs devices, `played` if it needs the counters in this module, and `cpu_only` if it uses
ranks only as quick processes.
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

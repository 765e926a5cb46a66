"""CUDA and nccl, played on torch's CPU build: `python -m pytest --backend=nccl --played`.

A small library fills torch's CUDA dispatch key, so `.cuda()`, autograd's device threads, DDP and FSDP2 take their CUDA
paths, and the arithmetic is the CPU's. There are four devices. As on real ones:

- tensors on two devices cannot meet in one operation, and each device has its own generator;
- the host cannot read a device's memory, and a forked process cannot use CUDA once it has started;
- a non-blocking copy to or from pinned memory has not happened until something waits for it;
- nothing can be read while a graph is being captured;
- nccl refuses CPU tensors, strided tensors, and a GPU that another rank uses.

It cannot show a kernel's own results, speed, races between streams, the replay of a graph, cuDNN, or anything that NCCL
itself does. In particular a collective here blocks the host, and a dead rank raises an error in the others.
"""

import contextlib
import os


def is_playing():
    return "DT_PLAYED_CUDA" in os.environ


def host_reads():
    """How often the host has read from a device."""
    import torch

    return torch.ops.played_copies.host_reads()


def launches():
    import torch

    return torch.ops.played_kernels.launches()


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

"""How tensors are laid out for a backend: on which device, and in which pieces."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ..own_gpu import own_gpu

PIECE_BYTES = 16 << 20  # bounds the staging memory of a tensor that cannot travel as it is


def backends(group: dist.ProcessGroup | None) -> dict[str, str]:
    """The group's backend for each device type."""
    by_device = {}
    for part in dist.get_backend_config(group).split(","):  # such as "cpu:gloo,cuda:nccl"
        device_type, _, backend = part.partition(":")
        by_device[device_type] = backend
    return by_device


def wire_device(group: dist.ProcessGroup, *, prefer_cpu: bool = False) -> torch.device:
    """Where this group's data travels. Only the backend decides, so ranks agree wherever their tensors are."""
    by_device = backends(group)
    accelerators = [kind for kind, name in by_device.items() if kind != "cpu" and name != "gloo"]
    if not accelerators or (prefer_cpu and "cpu" in by_device):
        return torch.device("cpu")
    return own_gpu(group, accelerators[0])


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Views of at most PIECE_BYTES that cover ``tensor`` in index order. The cuts do not depend on its strides."""
    if tensor.nbytes <= PIECE_BYTES:
        yield tensor
        return
    row_bytes = math.prod(tensor.shape[1:]) * tensor.element_size()
    if row_bytes <= PIECE_BYTES:
        yield from tensor.split(PIECE_BYTES // row_bytes)
    else:
        for row in tensor.unbind():
            yield from pieces(row)


def travels_as_it_is(tensor: Tensor, device: torch.device) -> bool:
    """Whether a backend can use the tensor's memory. gloo reads and writes the wrong elements of a strided view."""
    return tensor.device == device and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory. Backends move bytes of any dtype, also those that they refuse by name."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)

"""This folder's uses of private names of torch. Each is looked up when it is needed, and has a test."""

from __future__ import annotations

from typing import Any

import torch


def write_count(tensor: Any) -> int:
    """A number that grows whenever the tensor is changed in place. FSDP2 writes to a gradient's local shard."""
    count: int = tensor._version
    return count if type(tensor) is torch.Tensor else count + getattr(tensor, "_local_tensor", tensor)._version


def wrap_exception(where: str) -> Any:
    """The exception that is being handled, in a form that can leave a worker. Its ``reraise()`` raises it again."""
    return torch._utils.ExceptionWrapper(where=where)

"""Every use of a private name of torch. Each is looked up when it is needed, and a test checks that it exists."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store


def group_store(group: ProcessGroup) -> Store:
    """The key-value store behind a group, whoever made it."""
    store: Store = sys.modules["torch.distributed"].distributed_c10d._get_process_group_store(group)
    return store


def is_in_bad_fork(accelerator: ModuleType) -> bool:
    """Whether this process was forked after its parent began to use the accelerator, so that it cannot."""
    return hasattr(accelerator, "_is_in_bad_fork") and bool(accelerator._is_in_bad_fork())


def write_count(tensor: Any) -> int:
    """A number that grows whenever the tensor is changed in place. FSDP2 writes to a gradient's local shard."""
    count: int = tensor._version
    return count if type(tensor) is torch.Tensor else count + getattr(tensor, "_local_tensor", tensor)._version


def wrap_exception(where: str) -> Any:
    """The exception that is being handled, in a form that can leave a worker. Its ``reraise()`` raises it again."""
    return torch._utils.ExceptionWrapper(where=where)

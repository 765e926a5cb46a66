"""This folder's uses of private names of torch. Each is looked up when it is needed, and has a test."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store


def group_store(group: ProcessGroup) -> Store:
    """The key-value store behind a group, whoever made it."""
    store: Store = sys.modules["torch.distributed"].distributed_c10d._get_process_group_store(group)
    return store


def is_in_bad_fork(accelerator: ModuleType) -> bool:
    """Whether this process was forked after its parent began to use the accelerator, so that it cannot."""
    return hasattr(accelerator, "_is_in_bad_fork") and bool(accelerator._is_in_bad_fork())

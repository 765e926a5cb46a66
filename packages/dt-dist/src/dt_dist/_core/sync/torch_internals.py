"""This folder's uses of private names of torch. Each is looked up when it is needed, and has a test."""

from __future__ import annotations

import sys
from datetime import timedelta
from typing import Any

from torch.distributed import ProcessGroup, Store


def group_store(group: ProcessGroup) -> Store:
    """The key-value store behind a group, whoever made it."""
    store: Store = sys.modules["torch.distributed"].distributed_c10d._get_process_group_store(group)
    return store


def group_timeout(group: Any) -> timedelta:
    """The timeout that the group was made with, or torch's default if its backend does not tell."""
    try:
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return timedelta(minutes=30)
    return timeout

"""This folder's uses of private names of torch. Each is looked up when it is needed, and has a test."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def as_main_process() -> Iterator[None]:
    """Have ``get_worker_info()`` return None. Iterable datasets would otherwise give a worker only part of a shard."""
    module = torch.utils.data._utils.worker
    info, module._worker_info = module._worker_info, None
    try:
        yield
    finally:
        module._worker_info = info


def pinned(batch: object) -> object:
    """The batch in pinned memory, as a ``DataLoader`` would put it."""
    return torch.utils.data._utils.pin_memory.pin_memory(batch)

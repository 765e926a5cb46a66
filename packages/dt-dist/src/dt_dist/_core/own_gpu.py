"""Which GPU is this rank's. Several dt packages hold an identical copy of this file."""

from __future__ import annotations

import weakref

import torch
from torch.distributed import ProcessGroup

from . import rank as _rank

_found: weakref.WeakKeyDictionary[ProcessGroup, torch.device] = weakref.WeakKeyDictionary()


def own_gpu(group: ProcessGroup, device_type: str) -> torch.device:
    """The one that the script has selected. If it only moves its tensors, GPU 0 is current on all ranks.

    So where that is current, it is the one that holds tensors, and before CUDA has started, the local rank's.
    """
    if group.bound_device_id is not None:
        return group.bound_device_id
    gpus = torch.get_device_module(device_type)
    if gpus.is_initialized() and gpus.current_device() > 0:
        return torch.device(device_type, gpus.current_device())
    if group not in _found:
        by_rank = (_rank.current().local_rank or 0) % gpus.device_count()
        in_use = filter(gpus.memory_reserved, [by_rank, *range(gpus.device_count())])
        _found[group] = torch.device(device_type, next(in_use, 0) if gpus.is_initialized() else by_rank)
    return _found[group]

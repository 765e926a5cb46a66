"""Looks for NaN in the parameters, so that pruning can spare the last checkpoint without it."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from .._common.torch_internals import local_shard
from .._files.trees import KeyPath, is_sharded
from .._state.saved import SavedState


def has_nan(saved: SavedState, paths: Iterable[KeyPath]) -> bool:
    """Whether a tensor at one of these paths holds a NaN, in this rank's part."""
    sums_by_device: dict[torch.device, list[torch.Tensor]] = {}
    tensors = []
    with torch.no_grad():
        for path in paths:
            tensor = saved.value_at(path)
            tensor = local_shard(tensor) if is_sharded(tensor) else tensor
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
            if is_plain and not tensor.is_meta and tensor.element_size() > 1:
                tensors.append(tensor)
                sums_by_device.setdefault(tensor.device, []).append(tensor.sum())
        # A sum needs no scratch memory, and one read serves a whole device. But overflows can make it NaN too.
        suspected = any(torch.stack(sums).isnan().any() for sums in sums_by_device.values())
        return suspected and any(tensor.isnan().any() for tensor in tensors)

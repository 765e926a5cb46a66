"""Looks for NaN in the parameters, so that pruning can spare the last checkpoint without it."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch

from .._torch_files.trees import KeyPath, is_sharded
from .state.memory import has_own_address
from .state.saved import SavedState
from .torch_internals import flatten, local_shard

_SMALL = 1024  # elements; a call of its own would cost such a tensor more than a copy


def has_nan(saved: SavedState, paths: Iterable[KeyPath]) -> bool:
    """Whether a tensor at one of these paths holds a NaN, in this rank's part."""
    holder_of = functools.cache(saved.value_at)
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for path in paths:
        holder = holder_of(path[:-1]) if len(path) > 2 else None
        tensor = holder.get(path[-1]) if isinstance(holder, dict) else saved.value_at(path)
        tensor = local_shard(tensor) if is_sharded(tensor) else tensor
        if tensor is not None and has_own_address(tensor) and tensor.itemsize > 1:
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    with torch.no_grad():
        return any(map(_any_nan, groups.values()))


def _any_nan(tensors: list[torch.Tensor]) -> bool:
    """A sum needs no scratch memory, and one read serves all tensors. But overflows can make it NaN too."""
    parts = [tensor if tensor.numel() <= _SMALL else tensor.sum() for tensor in tensors]
    return bool(flatten(parts).isnan().any()) and any(tensor.isnan().any() for tensor in tensors)

"""This folder's uses of private names of torch. Each is looked up when it is needed, and has a test."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def add_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """``add_`` for many tensors, in one call."""
    torch._foreach_add_(tuple(targets), tuple(sources))


def concatenate(tensors: list[Tensor]) -> Tensor:
    """One vector of their values. For a single contiguous tensor it is a view."""
    flat: Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def split_like(flat: Tensor, tensors: list[Tensor]) -> Sequence[Tensor]:
    """The inverse of ``concatenate``, as views."""
    views: Sequence[Tensor] = torch._utils._unflatten_dense_tensors(flat, tensors)
    return views


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table of the module's own parameters. ``named_parameters`` may have been overridden."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The table of the module's own buffers."""
    return module._buffers

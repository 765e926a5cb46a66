"""Every use of a private name of torch. Each is looked up when it is needed, and a test checks that it exists."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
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


def collectives_started(group: Any) -> int:
    """How many collectives this rank has begun on the group, or 0 if its backend does not count them."""
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0


def live_groups() -> list[dist.ProcessGroup]:
    """All process groups that this rank is in."""
    return list(dist.distributed_c10d._world.pg_map)


def copy_each(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    """``copy_`` for many tensors, in one call."""
    torch._foreach_copy_(targets, tuple(sources))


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


def inside_compile_wrapper(module: nn.Module) -> nn.Module | None:
    """What ``module`` wraps if torch.compile made it. Its class is slow to import, and nothing is one before that."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    if eval_frame is not None and isinstance(module, eval_frame.OptimizedModule):
        return nn.Module.get_submodule(module, "_orig_mod")
    return None


def can_rebuild_buckets() -> bool:
    """Whether this torch has what ``rebuild_buckets`` needs."""
    return hasattr(dist.Reducer, "_rebuild_buckets") and hasattr(dist.Reducer, "prepare_for_backward")


def rebuild_buckets(wrapped: nn.parallel.DistributedDataParallel) -> None:
    """Regroup the gradient buckets in the order of the last backward pass, and never again."""
    wrapped.reducer._rebuild_buckets()
    wrapped._has_rebuilt_buckets = True


def has_optimizer_in_backward(parameter: nn.Parameter) -> bool:
    """Whether a backward pass would update the parameter."""
    return hasattr(parameter, "_in_backward_optimizers")


def gradient_hooks(parameter: nn.Parameter) -> list[dict[int, Any]]:
    """The parameter's own tables of hooks, those that hold any."""
    return [hooks for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks) if hooks]

"""This folder's uses of private names of torch. Each is looked up when it is needed, and has a test."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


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


def inside_compile_wrapper(module: nn.Module) -> nn.Module | None:
    """What ``module`` wraps if torch.compile made it. Its class is slow to import, and nothing is one before that."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    if eval_frame is not None and isinstance(module, eval_frame.OptimizedModule):
        return nn.Module.get_submodule(module, "_orig_mod")
    return None

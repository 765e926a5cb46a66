"""This folder's uses of private names of torch. Each is looked up when it is needed, and has a test."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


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


def multiply_each(tensors: Sequence[Tensor], factor: float) -> None:
    """``mul_`` for many tensors, in one call."""
    torch._foreach_mul_(tuple(tensors), factor)


def local_shard(tensor: DTensor) -> torch.Tensor:
    """This rank's part. ``to_local`` goes through autograd, which is slow."""
    return tensor._local_tensor


def sharded_like(parameter: Any, shard: Tensor) -> Tensor:
    """The inverse of ``local_shard``, for a gradient."""
    gradient: Tensor = type(parameter)(shard, parameter._spec, requires_grad=False)
    return gradient


class FsdpGroup(NamedTuple):
    """Parameters that FSDP2 gathers and averages together."""

    mesh: Any  # FSDP2's own, without the dimension of any tensor parallelism
    parameters: list[Tensor]


def _parameter_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def fsdp_groups(module: Any) -> list[FsdpGroup]:
    """Those of one ``fully_shard`` call."""
    groups = _parameter_groups(module)
    return [FsdpGroup(each.mesh_info.mesh, [one.sharded_param for one in each.fsdp_params]) for each in groups]


def gathered_parameters(module: Any) -> list[Tensor]:
    """The whole tensors that autograd sees in place of a module's trained shards. They exist from the first gather."""
    trained = [one for each in _parameter_groups(module) for one in each.fsdp_params if one.sharded_param.requires_grad]
    if not all(hasattr(one, "_unsharded_param") for one in trained):
        module.unshard()
        module.reshard()
    return [one._unsharded_param.requires_grad_() for one in trained]

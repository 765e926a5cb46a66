"""DistributedDataParallel that sums gradients in the same order before and after a restart."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from . import buckets, torch_internals


def ddp(module: nn.Module, *, exact: bool = True, **kwargs: Any) -> DistributedDataParallel:
    """Wrap ``module``, which is already on its device, in DDP. All ranks must call.

    Stock DDP regroups its gradient buckets after its first step. From three ranks on that changes the order of the
    sums, so the first step of a resumed run differs from the same step of an unbroken one. With ``exact``, the
    buckets are settled here, at no cost per step. ``kwargs`` go to DDP.

    ``static_graph`` defeats that, and gets a warning. If torch lacks the private calls that it takes, or an optimizer
    runs in the backward pass, this warns and uses ``find_unused_parameters=True``.
    """
    if not dist.is_initialized():
        raise RuntimeError("ddp: there is no process group. Call dt_dist.init() first; one process needs it too.")
    devices = {parameter.device for parameter in module.parameters()}
    if len(devices) == 1 and (device := devices.pop()).type != "cpu":
        kwargs.setdefault("device_ids", [device])
    inexact_options = [name for name in ("static_graph", "delay_all_reduce_named_params") if kwargs.get(name)]
    if exact and inexact_options:
        warnings.warn(
            f"ddp: with {inexact_options[0]}, a resumed run may differ from an unbroken one in the last bits. "
            "Remove it, or pass exact=False to accept that.",
            stacklevel=2,
        )
        exact = False
    if exact and not kwargs.get("find_unused_parameters") and not buckets.can_regroup(module):
        warnings.warn(
            f"ddp: the buckets cannot be settled, in torch {torch.__version__} or with an optimizer that runs in the "
            "backward pass. find_unused_parameters=True keeps resume exact instead, at some cost per step. "
            "Pass exact=False for stock DDP.",
            stacklevel=2,
        )
        kwargs["find_unused_parameters"] = True
    wrapped = DistributedDataParallel(module, **kwargs)
    if exact and not wrapped.find_unused_parameters:  # that option never regroups
        buckets.regroup(wrapped, list(reversed(buckets.reduced_parameters(wrapped).values())))
    return wrapped


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """``module``, and whatever is inside each DDP, DataParallel and torch.compile wrapper around it."""
    while True:
        yield module
        if isinstance(module, DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif (inner := torch_internals.inside_compile_wrapper(module)) is not None:
            module = inner
        else:
            return


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any DDP, DataParallel and ``torch.compile`` wrappers."""
    return list(_layers(module))[-1]


def ddp_sync(module: nn.Module, sync: bool) -> contextlib.AbstractContextManager[None]:
    """A block whose gradients are averaged over ranks only if ``sync``. It must hold both forward and backward.

    It does nothing for a module without DDP.
    """
    for layer in _layers(module):
        if isinstance(layer, DistributedDataParallel) and not sync:
            return layer.no_sync()
    return contextlib.nullcontext()

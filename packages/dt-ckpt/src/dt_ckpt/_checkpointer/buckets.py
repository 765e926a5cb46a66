"""Settles the order of DDP's gradient buckets. dt-dist and dt-ckpt hold an identical copy of this file.

DDP starts with one layout, and regroups after its first backward pass, in the order in which the gradients came. The
layout decides the order of the sums over three or more ranks, and what a communication hook keeps for each bucket.
torch has no public way to do this, so this file uses its private names.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def reduced_parameters(wrapped: DistributedDataParallel) -> dict[str, nn.Parameter]:
    """The parameters whose gradients DDP averages, by name."""
    named = wrapped.module.named_parameters()
    return {name: value for name, value in named if value.requires_grad and name not in wrapped.parameters_to_ignore}


def can_regroup(module: nn.Module) -> bool:
    """Whether ``regroup`` works in this torch, and would not run an optimizer."""
    if any(hasattr(parameter, "_in_backward_optimizers") for parameter in module.parameters()):
        return False
    return all(hasattr(torch.distributed.Reducer, name) for name in ("_rebuild_buckets", "prepare_for_backward"))


def regroup(wrapped: DistributedDataParallel, order: list[nn.Parameter]) -> None:
    """Show the reducer a backward pass of zeros in which the gradients come in this order. All ranks must call."""
    embeddings = [layer for layer in wrapped.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    sparse = {layer.weight for layer in embeddings if layer.sparse}
    with torch.inference_mode(False), torch.enable_grad(), _untouched(order):
        outputs = []
        for parameter in reversed(order):  # autograd works through the newest first
            if parameter in sparse:  # the reducer insists on a sparse gradient for it
                first_row = parameter.new_zeros(1, dtype=torch.int64)
                outputs.append(nn.functional.embedding(first_row, parameter, sparse=True))
            else:
                outputs.append(parameter.view_as(parameter))
        wrapped.reducer.prepare_for_backward([])
        torch.autograd.backward(outputs, [output.new_zeros(()).expand_as(output) for output in outputs])
        for parameter in order:
            parameter.grad = None
        wrapped.reducer._rebuild_buckets()
        wrapped._has_rebuilt_buckets = True  # so that DDP never regroups again


@contextlib.contextmanager
def _untouched(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Keep the user's gradients and gradient hooks out of a backward pass."""
    with contextlib.ExitStack() as restore:
        for parameter in parameters:
            restore.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
            for hooks in filter(None, (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)):
                restore.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield

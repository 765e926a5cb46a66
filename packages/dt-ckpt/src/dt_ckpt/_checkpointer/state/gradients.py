"""What autograd knows about a tensor: whether it is trained, and the gradient that no optimizer step has used yet."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..._torch_files.trees import KeyPath, is_sharded
from .built import Program
from .nodes import Node
from .saved import SavedState, name_of
from .steps import StepWatcher


def is_leaf_tensor(value: object) -> bool:
    """Whether it is a tensor that can have a gradient."""
    return isinstance(value, Tensor) and value.is_leaf


def collect(nodes: Mapping[KeyPath, Node], steps: StepWatcher, saved: SavedState) -> None:
    """Add the changed flags and the gradients of these leaf tensors to ``saved``.

    A gradient that a step has used is waiting for ``zero_grad``, so its values are not stored. It comes back as zeros
    and not as None, since after ``zero_grad(set_to_none=False)`` the next step would treat the two differently.
    """
    for path, node in nodes.items():
        tensor = node.value
        if node.origin is None:
            has_changed = tensor.requires_grad or isinstance(tensor, nn.Parameter)
        else:
            has_changed = tensor.requires_grad != node.origin.requires_grad or node.origin.value is not tensor
        if has_changed:
            saved.layout.requires_grad[path] = tensor.requires_grad
        gradient = tensor.grad
        if gradient is None:
            continue
        if steps.has_used(tensor, gradient):
            if gradient.layout == torch.strided:
                saved.gradients[path] = None
        elif is_sharded(gradient) and any(placement.is_partial() for placement in gradient.placements):
            raise ValueError(
                f"Cannot save the gradient of {name_of(path)!r}: each rank holds only a part of its sum. Save after "
                "optimizer.step()."
            )
        else:
            is_zero = type(gradient) is Tensor and gradient.layout == torch.strided and not gradient.any()
            saved.gradients[path] = None if is_zero else gradient.detach()


def restore(tensors: Mapping[KeyPath, Tensor], program: Program, saved: SavedState) -> None:
    """Give each tensor its saved flag, or else the one that it was built with, and its saved gradient."""
    for path, tensor in tensors.items():
        built = program.find(tensor)
        flag = saved.layout.requires_grad.get(path, (built or tensor).requires_grad)
        if flag != tensor.requires_grad:
            tensor.requires_grad_(flag)
        if path not in saved.gradients:
            tensor.grad = None
        elif (gradient := saved.gradients[path]) is not None and gradient.layout != torch.strided:
            tensor.grad = gradient.to(tensor.device, tensor.dtype)
        else:
            _fill_gradient(tensor, gradient)


def _fill_gradient(tensor: Tensor, stored: Tensor | None) -> None:
    """The gradient that it has stays the same tensor, since DDP or a CUDA graph may hold its memory."""
    own = tensor.grad
    if own is None or (own.layout, own.shape, own.dtype) != (torch.strided, tensor.shape, tensor.dtype):
        tensor.grad = own = torch.empty_like(tensor)  # laid out like the tensor, as autograd makes it
    if stored is None:
        own.detach().zero_()
    else:
        own.detach().copy_(stored)

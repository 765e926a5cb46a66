"""What autograd knows about a tensor: whether it is trained, and the gradient that no optimizer step has used yet."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .._files.trees import KeyPath, is_sharded
from .built import Built
from .saved import SavedState, name_of
from .steps import StepWatcher


def leaf_tensors(arrays: Mapping[KeyPath, object]) -> dict[KeyPath, Tensor]:
    """The tensors that can have a gradient."""
    return {path: array for path, array in arrays.items() if isinstance(array, Tensor) and array.is_leaf}


def collect(tensors: Mapping[KeyPath, Tensor], built: Built, steps: StepWatcher, saved: SavedState) -> None:
    """Add the changed flags and the gradients to ``saved``.

    A gradient that a step has used is waiting for ``zero_grad``, so its values are not stored. It comes back as zeros
    and not as None, since after ``zero_grad(set_to_none=False)`` the next step would treat the two differently.
    """
    for path, tensor in tensors.items():
        origin = built.origin_of(tensor, path)
        if tensor.requires_grad != built.requires_grad.get(
            origin or (), None if isinstance(tensor, nn.Parameter) else False
        ):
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


def restore(tensors: Mapping[KeyPath, Tensor], built: Built, saved: SavedState) -> None:
    """Give each tensor its saved flag, or else the one that it was built with, and its saved gradient."""
    for path, tensor in tensors.items():
        built_flag = built.requires_grad.get(built.origin_of(tensor, path) or (), tensor.requires_grad)
        flag = saved.layout.requires_grad.get(path, built_flag)
        if flag != tensor.requires_grad:
            tensor.requires_grad_(flag)
        if path not in saved.gradients:
            tensor.grad = None
        elif (gradient := saved.gradients[path]) is None:
            tensor.grad = torch.zeros_like(tensor)
        elif gradient.layout == torch.strided:
            tensor.grad = torch.empty_like(tensor).copy_(gradient)  # laid out like the tensor, as autograd makes it
        else:
            tensor.grad = gradient.to(tensor.device, tensor.dtype)

"""Changes what a live object holds, and leaves it the object that the user has a reference to."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from .._files.trees import NAMESPACES, children, values_of
from . import records
from .walk import is_stateful


def items_of(live: Any) -> Any:
    """A standard container with what ``live`` holds, or None."""
    if type(live) in NAMESPACES:
        return vars(live)
    if values_of(live) is not None:
        return live
    if is_stateful(live):
        return None
    if records.is_record(live):
        return records.fields_of(live)
    return dict(live) if isinstance(live, MutableMapping) else None


def same_objects(a: object, b: object) -> bool:
    """Whether two containers hold the very same objects under the same keys."""
    first, second = children(a) or [], children(b) or []
    return [(key, id(value)) for key, value in first] == [(key, id(value)) for key, value in second]


def refill(live: Any, content: Any) -> None:
    """Make a container or a dataclass hold what ``content`` does."""
    if live is content:
        return
    if type(live) in (list, collections.deque):
        live.clear()
        live.extend(content)
    elif dataclasses.is_dataclass(live):  # a field that the program has added since keeps its fresh value
        declared = {field.name for field in dataclasses.fields(live)}
        for name in records.fields_of(live).keys() - items_of(content).keys() - declared:
            delattr(live, name)
        records.set_fields(live, items_of(content))
    else:
        mapping = vars(live) if isinstance(live, NAMESPACES) else live
        mapping.clear()
        for key, value in items_of(content).items():  # a Counter's update() would add
            mapping[key] = value


def copy_content(live: Any, stored: Any) -> None:
    """Give a set, a bytearray or a plain object the content of another of its type."""
    if isinstance(live, bytearray):
        live[:] = stored
    elif isinstance(live, set):
        live.clear()
        live.update(stored)
    else:
        vars(live).clear()
        vars(live).update(vars(stored))


def can_swap_memory(live: Tensor, other: Tensor) -> bool:
    """Whether ``live.data = other`` works, which keeps the object that the user holds."""
    for tensor in (live, other):
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.is_meta or tensor.is_quantized or tensor.is_inference():
            return False
    return not live.requires_grad or other.is_floating_point() or other.is_complex()


def change_dtype(tensor: Tensor, dtype: torch.dtype) -> None:
    """Convert the tensor itself, so that an optimizer still holds it."""
    tensor.data = tensor.data.to(dtype)


def fill_tensor(live: Tensor, stored: Tensor) -> None:
    """Copy into any tensor, also a leaf that needs gradients or one made in inference mode."""
    with torch.inference_mode(live.is_inference()), torch.no_grad():
        if live.layout == torch.strided and 0 in live.stride() and can_swap_memory(live, live):
            live.data = live.data.clone()  # an expanded tensor cannot be written to
        live.detach().copy_(stored.detach())

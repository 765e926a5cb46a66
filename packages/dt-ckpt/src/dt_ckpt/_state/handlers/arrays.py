"""Tensors and NumPy arrays."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..._files.trees import KeyPath, dotted, is_sharded
from ..._files.weights import tensor_misfit
from .. import memory
from ..collect import Collector
from ..mapped import Mappings
from ..plan import Item, Plan
from ..saved import ABSENT, ATTRIBUTES, STATEFUL, Record
from .base import Handler
from .resources import leave_as_built


def describe_array(array: Tensor | np.ndarray) -> str:
    """The dtype and shape, as in ``torch.float32[10, 512]``."""
    is_lazy = isinstance(array, Tensor) and (nn.parameter.is_lazy(array) or array.is_nested)
    return _describe(array.dtype, None if is_lazy else array.shape)


@functools.lru_cache(1024)  # it also lets pickle store each text once
def _describe(dtype: object, shape: tuple[int, ...] | None) -> str:
    return f"{dtype}{'lazy' if shape is None else list(shape)}"


def _note(array: object, path: KeyPath, collector: Collector) -> None:
    arrays = collector.inner_arrays if STATEFUL in collector.parents else collector.arrays
    arrays[path] = array


def _was_edited(item: Item, plan: Plan) -> bool:
    return plan.program_changed(item.record.get("origin", item.path))


def _misfit(path: KeyPath, problem: str) -> ValueError:
    inner = dotted(tuple(key for key in path[2:] if key != ATTRIBUTES)) or "it"
    return ValueError(
        f"{path[1]!r}: {inner} {problem}. Build it as the checkpoint's run did, or start it as None to get whatever "
        "was saved."
    )


class _TensorContent(NamedTuple):
    tensor: Tensor
    is_resized: bool  # the run has given the tensor another shape or dtype


class TensorHandler(Handler):
    """A tensor that is restored in place stays on its device."""

    def matches(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def describe(self, value: Tensor) -> str:
        return describe_array(value)

    def collect(self, value: Tensor, path: KeyPath, record: Record, collector: Collector) -> object:
        is_attribute = ATTRIBUTES in path
        if is_attribute and type(value) not in (Tensor, nn.Parameter) and not is_sharded(value):
            leave_as_built(value, path, record, collector)
            return None
        _note(value, path, collector)
        if not value.is_cpu:
            record["device"] = value.device.type
        return value.detach() if not value.is_leaf or (is_attribute and vars(value)) else value

    def fits(self, live: object, item: Item, plan: Plan) -> bool:
        stored = item.stored
        if not isinstance(live, Tensor) or not isinstance(stored, Tensor):
            return False
        if live.layout != stored.layout or live.is_quantized or nn.parameter.is_lazy(live):
            return False
        return _difference(live, stored) is None or _was_edited(item, plan) or _can_swap_memory(live, stored)

    def build(self, item: Item, plan: Plan) -> Tensor:
        return plan.devices.place(item.stored, item.path, item.template)

    def check(self, live: Tensor, item: Item, plan: Plan) -> object:
        plan.arrays[item.path] = live
        mapping = Mappings().under(live)
        if live is not item.template or (mapping is not None and not mapping.is_copy_on_write):
            return ABSENT
        problem = _difference(live, item.stored)
        if problem is not None and _was_edited(item, plan):
            raise _misfit(item.path, problem)
        return _TensorContent(item.stored, is_resized=problem is not None)

    def restore(self, live: Tensor, content: _TensorContent) -> None:
        if content.is_resized:
            live.data = content.tensor.detach().to(live.device)
            return
        with torch.inference_mode(live.is_inference()), torch.no_grad():
            if memory.has_own_address(live) and 0 in live.stride() and not live.is_inference():
                memory.separate(live)  # an expanded tensor cannot be written to
            live.detach().copy_(content.tensor.detach())


def _difference(live: Tensor, stored: Tensor) -> str | None:
    problem = tensor_misfit(live, stored)
    if problem is None and live.dtype != stored.dtype:
        return f"is {stored.dtype} in the checkpoint but {live.dtype} here"
    return problem


def _can_swap_memory(live: Tensor, other: Tensor) -> bool:
    """Whether ``live.data = other`` works, which keeps the object that the user holds."""
    if not all(memory.has_own_address(tensor) and not tensor.is_inference() for tensor in (live, other)):
        return False
    return not live.requires_grad or other.is_floating_point() or other.is_complex()


class ArrayHandler(Handler):
    """An array cannot be given other memory, so one that the run has made as a view is built as a view."""

    def matches(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def describe(self, value: np.ndarray) -> str:
        return describe_array(value)

    def collect(self, value: np.ndarray, path: KeyPath, record: Record, collector: Collector) -> object:
        if ATTRIBUTES in path and (type(value) is not np.ndarray or value.dtype.hasobject):
            leave_as_built(value, path, record, collector)
            return None
        _note(value, path, collector)
        return value

    def fits(self, live: object, item: Item, plan: Plan) -> bool:
        if not isinstance(live, np.ndarray) or not isinstance(item.stored, np.ndarray):
            return False
        return describe_array(live) == describe_array(item.stored) or _was_edited(item, plan)

    def build(self, item: Item, plan: Plan) -> Any:
        view = plan.saved.layout.views.get(item.path)
        if view is None or not view["is_new"]:
            return item.stored
        owner = plan.owner_of(view)
        array = memory.view_into(owner, view, like=item.stored) if isinstance(owner, memory.Array) else None
        return item.stored if array is None else array

    def check(self, live: np.ndarray, item: Item, plan: Plan) -> object:
        plan.arrays[item.path] = live
        if live is not item.template:
            return ABSENT
        if describe_array(live) != describe_array(item.stored):
            raise _misfit(
                item.path, f"is {describe_array(item.stored)} in the checkpoint but {describe_array(live)} here"
            )
        return item.stored if live.flags.writeable else ABSENT  # the run cannot have written to it either

    def restore(self, live: np.ndarray, content: np.ndarray) -> None:
        np.copyto(live, content)

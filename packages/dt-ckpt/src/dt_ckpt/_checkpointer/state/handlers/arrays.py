"""Tensors and NumPy arrays."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...._torch_files.trees import dotted, is_sharded
from ...._torch_files.weights import tensor_misfit
from ...torch_internals import local_shard
from .. import memory
from ..digests import digest_tree
from ..nodes import WHOLE, Built, Handler, Match, Node, Role, Write, refuse_to_roll_back
from ..saved import ABSENT, ARRAY, ATTRIBUTES, TENSOR, Record
from .listings import Listing
from .opaque import OPAQUE_VALUES

_LARGEST_COPY = 4 << 20  # bytes of a non-persistent buffer that are kept for a rollback


def describe_array(array: Tensor | np.ndarray) -> str:
    """The dtype and shape, as in ``torch.float32[10, 512]``."""
    is_lazy = isinstance(array, Tensor) and (nn.parameter.is_lazy(array) or array.is_nested)
    return _describe(array.dtype, None if is_lazy else array.shape)


@functools.lru_cache(1024)  # it also lets pickle store each text once
def _describe(dtype: object, shape: tuple[int, ...] | None) -> str:
    return f"{dtype}{'lazy' if shape is None else list(shape)}"


def _checksum(array: Any) -> object:
    return digest_tree(local_shard(array) if is_sharded(array) else array)


def is_on_a_file(built: Built | None) -> bool:
    """Whether a write to this array would change a file, or end the process."""
    return built is not None and built.mapping is not None and not built.mapping.is_copy_on_write


class _ArrayHandler(Handler):
    """An array is stored like a frozen weight. Data, as in a Dataset or a mapped file, is stored if it has changed."""

    def describe(self, value: Any) -> str:
        return describe_array(value)

    def remember(self, node: Node, built: Built) -> None:
        built.mapping = mapping = node.mapping
        if node.role is Role.WEIGHT or isinstance(node.value, nn.Parameter):
            built.is_data = is_on_a_file(built)
        else:
            built.is_data = node.role is Role.DATA or mapping is not None
        is_compared = built.is_data or (node.role not in WHOLE and not isinstance(node.value, nn.Parameter))
        if is_compared and (mapping is None or mapping.is_writable):
            built.content = _checksum(node.value)

    def has_changed(self, node: Node, baseline: Built) -> bool:
        if node.origin is None or (baseline.content is None and not baseline.is_data):
            return True
        if baseline.content is not None and not baseline.has_changed:
            baseline.has_changed = _checksum(node.value) != baseline.content
        return baseline.has_changed

    def is_stored_whole(self, node: Node) -> bool:
        if node.baseline is None or not node.baseline.is_data:
            return True
        return node.role is Role.WEIGHT and not is_on_a_file(node.baseline)

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> Any:
        if node.origin is not None and node.origin.content is not None and not node.origin.has_changed:
            record["is_unchanged"] = True
        if (mapping := node.mapping) is not None and mapping.is_shared and mapping.is_writable:
            record["is_mapped"] = True
        return node.value

    def fill(self, live: Any, stored: Any) -> None:
        """Give the live array the stored content."""
        raise NotImplementedError

    def misfit(self, live: Any, stored: Any) -> str | None:
        """Why the stored array cannot be copied into the live one."""
        raise NotImplementedError

    def is_edited(self, match: Match, live: Any) -> bool:
        """Whether a misfit is the program's doing, and not the run's."""
        if match.resume.is_built_as_before(match.anchor):
            return False
        described = {describe_array(match.stored), match.resume.saved.layout.built.get(match.anchor)}
        return (describe_array(live) if match.baseline is None else match.baseline.description) not in described

    def check(self, match: Match) -> Iterator[Write]:
        live, built = match.target, match.baseline
        if match.is_new:
            return
        problem = self.misfit(live, match.stored)
        if problem is not None and (
            describe_array(live) == describe_array(match.stored) or self.is_edited(match, live)
        ):
            inner = dotted(tuple(key for key in match.path[2:] if key != ATTRIBUTES)) or "it"
            raise ValueError(
                f"{match.path[1]!r}: {inner} {problem}. Build it as the checkpoint's run did, or start it as None to "
                "get whatever was saved."
            )
        mapping = built.mapping if built and is_on_a_file(built) else None
        if mapping is not None and not (mapping.is_writable and "is_mapped" in match.record):
            _refuse_unless_equal(match, mapping.file)
            return
        yield Write(functools.partial(self.fill, live, match.stored))
        if built is not None:  # a file may hold the run's changes already when the next process begins
            yield Write(functools.partial(setattr, built, "has_changed", "is_mapped" in match.record))

    def check_changes(self, match: Match, baseline: Built) -> Iterator[Write]:
        if match.is_new or baseline.content is None or _checksum(match.target) == baseline.content:
            return
        if baseline.copy is None:
            refuse_to_roll_back(match)
        else:
            yield Write(functools.partial(self.fill, match.target, baseline.copy.clone()))


def _refuse_unless_equal(match: Match, file: str) -> None:
    if not match.resume.request.keeps(match.path) and _checksum(match.target) != _checksum(match.stored):
        raise ValueError(
            f"{match.name!r} is mapped from {file}, which dt does not overwrite, and the checkpoint holds other "
            f"values. To continue with the file's, pass resume(keep_settings=[{match.name!r}]). To get the "
            "checkpoint's, build it as a copy in memory."
        )


class TensorHandler(_ArrayHandler):
    """A tensor that is restored in place stays on its device."""

    kind = TENSOR

    def matches(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def remember(self, node: Node, built: Built) -> None:
        super().remember(node, built)
        tensor = node.value
        built.requires_grad = tensor.requires_grad
        if node.role is Role.ATTRIBUTE and type(tensor) not in (Tensor, nn.Parameter) and not is_sharded(tensor):
            built.is_data = built.content is not None  # a subclass may be one that cannot be loaded
        is_a_buffer = node.role is Role.DATA and node.holder is not None and type(node.holder.value) is Listing
        if is_a_buffer and memory.has_own_address(tensor) and tensor.nbytes <= _LARGEST_COPY:
            built.copy = tensor.detach().to("cpu", copy=True)

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> Any:
        tensor = super().store(node, children, record)
        if not tensor.is_cpu:
            record["device"] = tensor.device.type
        if node.mapping is not None and tensor.nbytes < tensor.untyped_storage().nbytes():
            return tensor.detach().clone()  # torch.save would store all of the file
        return tensor.detach() if not tensor.is_leaf or (node.role not in WHOLE and vars(tensor)) else tensor

    def fits(self, live: object, match: Match) -> bool:
        stored = match.stored
        if not isinstance(live, Tensor) or not isinstance(stored, Tensor):
            return False
        if live.layout != stored.layout or live.is_quantized or nn.parameter.is_lazy(live):
            return False
        return self.misfit(live, stored) is None or self.is_edited(match, live) or _can_swap_memory(live, stored)

    def new(self, match: Match) -> object:
        stored = match.baseline.copy if match.baseline and "changes_only" in match.record else match.stored
        if stored is None:
            refuse_to_roll_back(match)
            return ABSENT
        is_worth_asking = stored.is_floating_point() or not match.is_in_state_dict  # a loader's state has none
        stored = stored if stored is match.stored else stored.clone()
        return match.resume.devices.place(stored, match.path, match.present if is_worth_asking else None)

    def misfit(self, live: Tensor, stored: Tensor) -> str | None:
        problem = tensor_misfit(live, stored)
        if problem is None and live.dtype != stored.dtype:
            return f"is {stored.dtype} in the checkpoint but {live.dtype} here"
        return problem

    def fill(self, live: Tensor, stored: Tensor) -> None:
        if (live.shape, live.dtype) != (stored.shape, stored.dtype):  # the run has resized or converted it
            live.data = stored.detach().to(live.device)
            return
        with torch.inference_mode(live.is_inference()), torch.no_grad():
            if memory.has_own_address(live) and 0 in live.stride() and not live.is_inference():
                memory.separate(live)  # an expanded tensor cannot be written to
            live.detach().copy_(stored.detach())


def _can_swap_memory(live: Tensor, other: Tensor) -> bool:
    """Whether ``live.data = other`` works, which keeps the object that the user holds."""
    if not all(memory.has_own_address(tensor) and not tensor.is_inference() for tensor in (live, other)):
        return False
    return not live.requires_grad or other.is_floating_point() or other.is_complex()


class ArrayHandler(_ArrayHandler):
    """NumPy's arrays of numbers."""

    kind = ARRAY

    def matches(self, value: object) -> bool:
        return type(value) in (np.ndarray, np.memmap)

    def refined(self, value: np.ndarray) -> Handler:
        return OPAQUE_VALUES if value.dtype.hasobject else self

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> Any:
        return np.asarray(super().store(node, children, record))

    def fits(self, live: Any, match: Match) -> bool:
        if not self.matches(live) or not isinstance(match.stored, np.ndarray):
            return False
        return self.misfit(live, match.stored) is None or self.is_edited(match, live)

    def new(self, match: Match) -> object:
        if match.stored is None:
            refuse_to_roll_back(match)
            return ABSENT
        return match.stored

    def misfit(self, live: np.ndarray, stored: np.ndarray) -> str | None:
        here, there = describe_array(live), describe_array(stored)
        return None if here == there else f"is {there} in the checkpoint but {here} here"

    def fill(self, live: np.ndarray, stored: np.ndarray) -> None:
        if live.flags.writeable:  # or else the run cannot have written to it either
            np.copyto(live, stored)

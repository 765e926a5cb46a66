"""What a forward pass may change in a model: its buffers, and numbers that its layers keep as attributes.

Each microbatch starts from the step's values, and the step ends with those that the first microbatch left.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.collectives.broadcast import send_unchecked
from .._core.sync.sync import Sync
from .._core.torch_internals import copy_each
from .torch_internals import own_buffers

_ABSENT = object()


class Assignment(NamedTuple):
    """A value that the first microbatch has put into a layer. It travels as JSON, and a tensor's content apart."""

    table: int
    name: str
    value: Any  # for a tensor: its shape, the name of its dtype, and its device type


def _is_writable(tensor: Tensor) -> bool:
    """A buffer that is sparse or an expanded view is a constant."""
    return tensor.layout == torch.strided and (tensor.is_contiguous() or 0 not in tensor.stride())


def _is_a_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.requires_grad
    return value is None or type(value) in (bool, int, float, str)


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


class Buffers:
    """The buffers and number attributes of some layers, during one step.

    Attributes:
        tensors: The buffers that the layers held at its start.
        assignments: On the rank that has run the first microbatch, what that has assigned.
    """

    def __init__(self, layers: list[nn.Module]) -> None:
        self._tables: list[dict[str, Any]] = list(map(own_buffers, layers))
        self._buffer_tables = len(layers)
        self._tables += [vars(layer) for layer in layers if not type(layer).__module__.startswith("torch.nn.modules")]
        self._entries = list(map(dict.copy, self._tables))
        held = (tensor for table in self._tables[: len(layers)] for tensor in table.values())
        self.tensors: list[Tensor] = [tensor for tensor in held if tensor is not None and _is_writable(tensor)]
        self._at_start = self._after_first = _copies(self.tensors)
        self.assignments: list[Assignment] = []
        self._assigned_tensors: list[Tensor] = []

    def _assigned(self) -> Iterator[tuple[int, str, Any]]:
        for number, (table, entries) in enumerate(zip(self._tables, self._entries, strict=True)):
            for name, value in list(table.items()) if table else ():
                if value is not entries.get(name, _ABSENT) and (number < self._buffer_tables or _is_a_number(value)):
                    yield number, name, value

    def check(self) -> None:
        """Refuse what the other ranks could not follow."""
        for number, name, _ in self._assigned():
            if number < self._buffer_tables and name not in self._entries[number]:
                raise ValueError(
                    f"accumulate: the inner loop has added the buffer {name!r}. Register it first, as None."
                )
        if any(now.shape != before.shape for now, before in zip(self.tensors, self._at_start, strict=True)):
            raise ValueError(
                "accumulate: the inner loop has resized a buffer in place. Run one forward pass before the first step, "
                "on the same input on all ranks."
            )

    def keep(self) -> None:
        """Record the present values as the step's result."""
        self._after_first = _copies(self.tensors)
        for number, name, value in self._assigned():
            if isinstance(value, Tensor):
                self._assigned_tensors.append(value.detach().clone(memory_format=torch.contiguous_format))
                value = [value.shape, str(value.dtype).removeprefix("torch."), value.device.type]
            self.assignments.append(Assignment(number, name, value))

    def rewind(self) -> None:
        """Return to the step's start."""
        for number, name, _ in self._assigned():
            if name in self._entries[number]:
                self._tables[number][name] = self._entries[number][name]
            else:
                del self._tables[number][name]
        self._overwrite(self._at_start)

    def _overwrite(self, values: list[Tensor]) -> None:
        pairs = [
            (tensor, value) for tensor, value in zip(self.tensors, values, strict=True) if tensor.shape == value.shape
        ]
        if pairs:
            with torch.inference_mode():  # a validation pass may have left inference tensors
                copy_each([tensor for tensor, _ in pairs], [value for _, value in pairs])

    def finish(self, assignments: list[Assignment], devices: Mapping[str, torch.device], sync: Sync) -> None:
        """Give all ranks the first microbatch's result, given the first rank's assignments and the model's devices."""
        tensors = self._assigned_tensors
        if sync.index > 0:
            layouts = (each.value for each in assignments if isinstance(each.value, list))
            tensors = [
                torch.empty(shape, dtype=getattr(torch, dtype), device=devices.get(kind, kind))
                for shape, dtype, kind in layouts
            ]
        if not sync.is_alone:
            send_unchecked([*self._after_first, *tensors], sync.ranks[0], sync)
        self._overwrite(self._after_first)
        remaining = iter(tensors)
        for number, name, value in assignments:
            self._tables[number][name] = next(remaining) if isinstance(value, list) else value

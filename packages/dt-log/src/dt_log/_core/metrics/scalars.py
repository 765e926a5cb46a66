"""Numbers that may still be on a device: copying, adding and reading them without waiting for it.

A logged tensor must be copied at once, since the loop may change it, but reading it would wait for the device. So one
update's tensors are stacked into a vector, which takes one operation for all of them, and each becomes a ``Cell`` of
that vector. Cells are added up on their device, and ``read`` turns many into floats in one transfer.

torch is imported only where a tensor has been seen, because this package works without it.
"""

from __future__ import annotations

import array
import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_LONGEST_VECTOR = 32  # reading a cell copies its whole vector, so long ones would cost the square of the meters


class Layout(NamedTuple):
    """Where a cell is in its vector, and what that vector is like. Cells of one layout are gathered at once."""

    dtype: torch.dtype
    device: torch.device
    length: int
    position: int


class Cell:
    """One number in a vector that only this module holds."""

    __slots__ = ("layout", "vector")

    def __init__(self, vector: Tensor, layout: Layout) -> None:
        self.vector = vector
        self.layout = layout


Scalar = float | Cell


class Weighted:
    """A value and its weight, or a weighted sum and the sum of the weights. ``read`` puts floats in place of cells."""

    __slots__ = ("value", "weight")

    def __init__(self, value: Scalar = 0.0, weight: Scalar = 0.0) -> None:
        self.value = value
        self.weight = weight

    def as_floats(self) -> list[float]:
        """``[value, weight]``, once they have been read."""
        return cast(list[float], [self.value, self.weight])


_kind_of = operator.attrgetter("dtype", "device", "ndim")
_layout_of = operator.attrgetter("layout")


def snapshot_scalars(values: Mapping[str, object]) -> dict[str, Scalar]:
    """Copies that no later change, and no autograd graph, is attached to. None is left out."""
    torch = sys.modules.get("torch")
    if torch is not None and _are_ready_to_stack(values.values(), torch.Tensor):  # the usual update, kept short
        return dict(zip(values, _cells(torch.stack(list(values.values()))), strict=True))
    copies: dict[str, Scalar] = {}
    tensors_by_kind: dict[Hashable, dict[str, Tensor]] = {}
    for name, value in values.items():
        if type(value) is float:
            copies[name] = value
        elif torch is not None and isinstance(value, torch.Tensor):
            tensor = _as_scalar_tensor(name, value)
            tensors_by_kind.setdefault((tensor.dtype, tensor.device), {})[name] = tensor
            copies[name] = 0.0  # holds its place in the order
        elif value is not None:
            copies[name] = _as_float(name, value)
    for tensors in tensors_by_kind.values():
        copies.update(zip(tensors, _cells(_stack(list(tensors.values()))), strict=True))
    return copies


def _are_ready_to_stack(values: Collection[object], tensor_type: type) -> bool:
    """Whether all are plain 0-d tensors, on one device and of one real dtype of full precision."""
    if set(map(type, values)) != {tensor_type}:
        return False
    kinds = set(map(_kind_of, values))
    if len(kinds) > 1:
        return False
    dtype, _, ndim = kinds.pop()
    return bool(ndim == 0 and dtype.itemsize >= 4 and not dtype.is_complex)


def _as_scalar_tensor(name: str, tensor: Any) -> Tensor:
    if hasattr(tensor, "placements"):  # a DTensor, such as FSDP2's gradient norm; importing that class is slow
        if not all(placement.is_replicate() for placement in tensor.placements):
            raise ValueError(f"{name} is a DTensor that differs between ranks. Log its .full_tensor().")
        tensor = tensor.to_local()
    if tensor.numel() != 1 or tensor.dtype.is_complex:
        raise _not_one_number(name, tensor)
    return cast("Tensor", tensor.reshape(()) if tensor.ndim else tensor)


def _as_float(name: str, value: Any) -> float:
    if not isinstance(value, str | bytes):
        with contextlib.suppress(TypeError, ValueError):
            return float(value.item() if hasattr(value, "item") else value)
    raise _not_one_number(name, value)


def _not_one_number(name: str, value: object) -> ValueError:
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    return ValueError(
        f"{name} must be one real number, got a {type(value).__name__}{shape}. Reduce it first, as with .mean()."
    )


def _stack(tensors: list[Tensor]) -> Tensor:
    """0-d tensors of one dtype as a vector. Half types are widened: autocast refuses the one that is not its own."""
    import torch

    try:
        vector = torch.stack(tensors)
    except RuntimeError:
        vector = torch.stack([tensor.float() for tensor in tensors])
    if vector.dtype.is_floating_point and vector.dtype.itemsize < 4:
        return vector.float()
    return vector


def _cells(vector: Tensor) -> list[Cell]:
    length = vector.numel()
    if length > _LONGEST_VECTOR:
        return [cell for part in vector.split(_LONGEST_VECTOR) for cell in _cells(part)]
    if vector.requires_grad:
        vector = vector.detach()
    return list(map(Cell, itertools.repeat(vector), _layouts(vector.dtype, vector.device, length)))


@functools.lru_cache(maxsize=256)
def _layouts(dtype: torch.dtype, device: torch.device, length: int) -> list[Layout]:
    return [Layout(dtype, device, length, position) for position in range(length)]


def _gather(scalars: Sequence[Scalar], device: torch.device) -> Tensor:
    """The scalars as a float64 vector on ``device``, in a few operations for each run of like ones."""
    import torch

    parts = []
    for kind, run in itertools.groupby(scalars, type):
        if kind is float:
            parts.append(torch.frombuffer(array.array("d", cast(Iterable[float], run)), dtype=torch.float64))
        else:
            for layout, cells in itertools.groupby(cast(Iterable[Cell], run), _layout_of):
                vectors = torch.cat([cell.vector for cell in cells])
                parts.append(vectors[layout.position :: layout.length])
    return torch.cat([part.to(device, non_blocking=part.is_cpu).double() for part in parts])


def _with_float64(device: torch.device) -> torch.device:
    """``device``, or the CPU if it has no float64."""
    import torch

    return torch.device("cpu") if device.type == "mps" else device


def read(entries: Iterable[Weighted]) -> None:
    """Replace the cells in ``entries`` with floats, in one transfer per device."""
    unread = []
    cells_by_layout: dict[Layout, list[Cell]] = {}
    for entry in entries:
        for scalar in (entry.value, entry.weight):
            if type(scalar) is Cell:
                cells_by_layout.setdefault(scalar.layout, []).append(scalar)
                unread.append(entry)
    cells_by_device: dict[torch.device, list[Cell]] = {}
    for layout, cells in cells_by_layout.items():  # like cells side by side, so that they are gathered together
        cells_by_device.setdefault(layout.device, []).extend(cells)
    numbers: dict[Cell, float] = {}
    for device, cells in cells_by_device.items():
        numbers.update(zip(cells, _gather(cells, _with_float64(device)).tolist(), strict=True))
    for entry in unread:
        if type(entry.value) is Cell:
            entry.value = numbers[entry.value]
        if type(entry.weight) is Cell:
            entry.weight = numbers[entry.weight]


def read_by_name(scalars: Mapping[str, Scalar]) -> dict[str, float]:
    """``read`` for values that have no weight."""
    entries = {name: Weighted(scalar) for name, scalar in scalars.items()}
    read(entries.values())
    return {name: cast(float, entry.value) for name, entry in entries.items()}


def add_up(carry: Weighted, entries: Sequence[Weighted]) -> Weighted:
    """``carry`` plus the weighted sum and the weight of ``entries``, in float64. A value with no weight is ignored.

    Host and device add in the same order: pad with zeros to a power of two, then add the second half to the first
    until one number is left. The bits therefore do not depend on whether, or when, the values were read: a checkpoint
    reads them, and an unbroken run does not.
    """
    if not entries:
        return Weighted(carry.value, carry.weight)
    values = [entry.value for entry in entries]
    weights = [entry.weight for entry in entries]
    devices = _devices_of([carry.value, carry.weight, *values, *weights])
    if devices:
        accelerator_if_any = max(devices, key=lambda device: device.type != "cpu")
        return _add_on_device(carry, values, weights, _with_float64(accelerator_if_any))
    return _add_on_host(carry, cast(list[float], values), cast(list[float], weights))


def _devices_of(scalars: list[Scalar]) -> set[torch.device]:
    """Like scalars come in long runs, so only one of each run is looked at."""
    devices = set()
    for kind, run in itertools.groupby(scalars, type):
        if kind is Cell:
            for layout, _ in itertools.groupby(run, _layout_of):
                devices.add(layout.device)
    return devices


def _padding(count: int) -> int:
    """How many more make a power of two."""
    return (1 << (count - 1).bit_length()) - count


def _add_on_host(carry: Weighted, values: list[float], weights: list[float]) -> Weighted:
    products = [value * weight if weight else 0.0 for value, weight in zip(values, weights, strict=True)]
    carried_sum, carried_weight = carry.as_floats()
    return Weighted(carried_sum + _sum_by_halves(products), carried_weight + _sum_by_halves(weights))


def _sum_by_halves(numbers: list[float]) -> float:
    numbers = numbers + [0.0] * _padding(len(numbers))
    while len(numbers) > 1:
        half = len(numbers) // 2
        numbers = list(map(operator.add, numbers[:half], numbers[half:]))
    return numbers[0]


def _add_on_device(carry: Weighted, values: list[Scalar], weights: list[Scalar], device: torch.device) -> Weighted:
    import torch

    weight_row = _gather(weights, device)
    product_row = torch.where(weight_row == 0, 0.0, _gather(values, device) * weight_row)
    table = torch.stack([product_row, weight_row])
    if padding := _padding(len(values)):
        table = torch.nn.functional.pad(table, (0, padding))
    while table.shape[1] > 1:
        first_half, second_half = table.chunk(2, dim=1)
        table = first_half + second_half
    weighted_sum, weight = _cells(_gather([carry.value, carry.weight], device) + table[:, 0])
    return Weighted(weighted_sum, weight)

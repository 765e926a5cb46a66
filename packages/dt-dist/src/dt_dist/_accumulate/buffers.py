"""Merges what the microbatches change in buffers and attributes. Each microbatch starts from the step's values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._core.collectives.agreement import Fact
from .._core.collectives.broadcast import send_unchecked
from .._core.sync.sync import Sync
from .._core.tensor_checksum import checksum
from .._core.torch_internals import copy_each
from . import tree_sum
from .tables import Rules, Table


class Assignment(NamedTuple):
    """A value that the first microbatch has put into a layer. It travels as JSON, and a tensor's content apart."""

    table: int
    name: str
    value: Any  # for a tensor: its shape, the name of its dtype, and its device type


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


def _overwrite(tensors: list[Tensor], values: list[Tensor]) -> None:
    pairs = [(tensor, value) for tensor, value in zip(tensors, values, strict=True) if tensor.shape == value.shape]
    if pairs:
        with torch.inference_mode():  # a validation pass may have left inference tensors
            copy_each([tensor for tensor, _ in pairs], [value for _, value in pairs])


class Firsts:
    """The values whose rule is ``"first"``, during one step.

    Attributes:
        tensors: Those that the layers held at its start.
        assignments: On the rank that has run the first microbatch, what that has assigned.
    """

    def __init__(self, tables: list[Table], rules: Rules) -> None:
        self._tables, self._rules = tables, rules
        filled = (table for table in tables if table.at_start)
        self.tensors = [each for table in filled for name, each in table.tensors() if rules.of(table, name) == "first"]
        self._at_start = self._after_first = _copies(self.tensors)
        self.assignments: list[Assignment] = []
        self._assigned_tensors: list[Tensor] = []

    def check(self, touched: dict[int, Table]) -> None:
        """Refuse what the other ranks could not follow."""
        for table in touched.values():
            if len(table.live) > len(table.at_start) and table.holds_buffers():
                name = table.full_name(next(name for name in table.live if name not in table.at_start))
                raise ValueError(
                    f"accumulate: the inner loop has added the buffer {name!r}. Register it first, as None."
                )
        if any(now.shape != before.shape for now, before in zip(self.tensors, self._at_start, strict=True)):
            raise ValueError(
                "accumulate: the inner loop has resized a buffer in place. Run one forward pass before the first step, "
                "on the same input on all ranks."
            )

    def keep(self, touched: dict[int, Table]) -> None:
        """Record the present values as the step's result."""
        self._after_first = _copies(self.tensors)
        for number, table in touched.items():
            for name, value in table.assigned():
                if self._rules.of(table, name) == "first":
                    self.assignments.append(Assignment(number, name, self._for_json(value)))

    def _for_json(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        self._assigned_tensors.append(value.detach().clone(memory_format=torch.contiguous_format))
        return [value.shape, str(value.dtype).removeprefix("torch."), value.device.type]

    def rewind(self) -> None:
        """Undo what has been written in place."""
        _overwrite(self.tensors, self._at_start)

    def finish(self, assignments: list[Assignment], devices: Mapping[str, torch.device], syncs: list[Sync]) -> None:
        """Give all ranks the first microbatch's result, given its assignments and the model's devices."""
        tensors = self._assigned_tensors
        if any(sync.index > 0 for sync in syncs):
            layouts = (each.value for each in assignments if isinstance(each.value, list))
            tensors = [
                torch.empty(shape, dtype=getattr(torch, dtype), device=devices.get(kind, kind))
                for shape, dtype, kind in layouts
            ]
        for sync in syncs:
            if not sync.is_alone:
                send_unchecked([*self._after_first, *tensors], sync.ranks[0], sync)
        _overwrite(self.tensors, self._after_first)
        remaining = iter(tensors)
        for number, name, value in assignments:
            self._tables[number].live[name] = next(remaining) if isinstance(value, list) else value


class _Summed(NamedTuple):
    table: Table
    name: str
    is_a_mean: bool

    def read(self) -> Tensor:
        """A copy of the present value, in a type that sums can be taken in."""
        before, now = self.table.at_start[self.name], self.table.live.get(self.name)
        if not isinstance(before, Tensor) and (isinstance(now, int | float) or getattr(now, "ndim", None) == 0):
            return torch.tensor(float(now), dtype=torch.float64, device="cpu")  # type: ignore[arg-type]
        if not (isinstance(before, Tensor) and isinstance(now, Tensor) and _form_of(before) == _form_of(now)):
            raise _cannot_be_added_up(self.table, self.name)
        is_whole = not (now.is_floating_point() or now.is_complex())
        return now.detach().to(torch.int64 if is_whole else torch.promote_types(now.dtype, torch.float32), copy=True)

    def write(self, value: Tensor) -> None:
        """Into the tensor that the layer held at the start, or as a number."""
        if isinstance(before := self.table.at_start[self.name], Tensor):
            is_whole = not (before.is_floating_point() or before.is_complex())
            _overwrite([before], [value.round() if is_whole and value.is_floating_point() else value])
        else:
            number = value.item()
            self.table.live[self.name] = int(number) if isinstance(before, int) and number % 1 == 0 else number


def _cannot_be_added_up(table: Table, name: str) -> ValueError:
    """For a value that is not there at the start, or changes its form."""
    return ValueError(
        f"accumulate: the changes of {table.full_name(name)} can be added up only if it is a number or a "
        'tensor from the start, and keeps its shape, dtype and device. Make it so, or merge it as "first".'
    )


def _form_of(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device


class Sums:
    """The values whose rule is ``"sum"`` or ``"mean"``. Their changes are added up in the gradients' tree.

    Attributes:
        at_start: Copies of them.
    """

    def __init__(self, tables: list[Table], rules: Rules) -> None:
        self._rules = rules
        self._values: list[_Summed] = []
        has_sums = not {"sum", "mean"}.isdisjoint(rules.by_pattern.values())
        for table in tables if has_sums else ():
            numbers = [name for name, value in table.at_start.items() if type(value) in (int, float)]
            for name in [*numbers, *dict(table.tensors())]:
                if (rule := rules.of(table, name)) in ("sum", "mean"):
                    self._values.append(_Summed(table, name, is_a_mean=rule == "mean"))
        self.at_start = [each.read() for each in self._values]
        self._changes: list[tree_sum.Subtree] = []

    def facts(self) -> list[Fact]:
        """A checksum for each, to name one that differs between ranks."""
        return [Fact(each.table.full_name(each.name), f"{checksum([each.read()]):08x}") for each in self._values]

    def add(self, index: int, touched: dict[int, Table]) -> None:
        """Record what the microbatch with this index has changed."""
        known = {(id(each.table), each.name) for each in self._values}
        for table in touched.values():
            for name, _ in table.assigned():
                if (id(table), name) not in known and self._rules.of(table, name) in ("sum", "mean"):
                    raise _cannot_be_added_up(table, name)
        changes: list[Tensor | None] = []
        for each, before in zip(self._values, self.at_start, strict=True):
            now = each.read()
            changes.append((now - before).masked_fill_(now == before, 0))  # an infinity minus itself is NaN
        tree_sum.push(self._changes, tree_sum.Subtree(index, 1, changes))

    def rewind(self) -> None:
        """Undo what has been written in place."""
        for each, before in zip(self._values, self.at_start, strict=True):
            if isinstance(each.table.at_start[each.name], Tensor):
                each.write(before)

    def finish(self, counts: list[int], replicas: Sync, shards: Sync) -> None:
        """Add up the changes over the replicas, given their counts of microbatches, and then within the replica."""
        if not self._values:
            return
        buckets = list(tree_sum.buckets(self.at_start))
        over_replicas = tree_sum.totals(self._changes, counts, self.at_start, buckets, replicas)
        own = [tree_sum.Subtree(shards.index, 1, over_replicas)]
        totals = tree_sum.totals(own, [1] * shards.size, self.at_start, buckets, shards)
        for each, before, total in zip(self._values, self.at_start, cast(list[Tensor], totals), strict=True):
            each.write(before + (total / (sum(counts) * shards.size) if each.is_a_mean else total))

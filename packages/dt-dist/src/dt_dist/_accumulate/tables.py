"""What a forward pass may change in a layer: its buffers, and the numbers and tensors that it keeps as attributes."""

from __future__ import annotations

import fnmatch
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from .torch_internals import own_buffers, own_parameters

Rule = Literal["sum", "mean", "first"]

_ABSENT = object()
_SCALARS = (bool, int, float, str, type(None))
_NORM_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Table(NamedTuple):
    """The buffers or the attributes of one layer."""

    layer_name: str
    layer: nn.Module
    live: dict[str, Any]
    at_start: dict[str, Any]

    def full_name(self, name: str) -> str:
        """As in a state dict of the model without torch's wrappers."""
        full_name = f"{self.layer_name}.{name}".removeprefix(".")
        return full_name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")

    def holds_buffers(self) -> bool:
        """Or else attributes."""
        return self.live is own_buffers(self.layer)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Those that it held at the start, and that can be written to. One that is sparse or expanded is a constant."""
        if Tensor not in map(type, self.at_start.values()):  # most have none, and a model may have thousands
            return
        for name, value in self.at_start.items():
            is_dense = self._is_a_value_tensor(name, value) and value.layout == torch.strided and not value.is_meta
            if is_dense and (value.is_contiguous() or 0 not in value.stride()):
                yield name, value

    def assigned(self) -> Iterator[tuple[str, Any]]:
        """The values that are not those of the start."""
        for name, value in list(self.live.items()):
            if value is (before := self.at_start.get(name, _ABSENT)):
                continue
            if type(value) in _SCALARS:
                if type(value) is not type(before) or value != before:
                    yield name, value
            elif self.holds_buffers() or self._is_a_value_tensor(name, value):
                yield name, value

    def rewind(self) -> None:
        """Undo the assignments."""
        for name, _ in self.assigned():
            if name in self.at_start:
                self.live[name] = self.at_start[name]
            else:
                del self.live[name]

    def _is_a_value_tensor(self, name: str, value: Any) -> bool:
        """Not a result of one microbatch: an auxiliary loss, or a weight that torch's hooks work out at each call."""
        if type(value) is not Tensor or value.requires_grad:
            return False
        return own_parameters(self.layer).keys().isdisjoint([f"{name}_orig", f"{name}_g"])


def tables_of(layers: Iterable[tuple[str, nn.Module]]) -> list[Table]:
    """The tables of these named layers. A metric has none, since it is each rank's own."""
    tables = []
    is_a_metric: dict[type, bool] = {}
    for name, layer in layers:
        if (kind := type(layer)) not in is_a_metric:
            is_a_metric[kind] = any(base.__module__ == "torchmetrics.metric" for base in kind.__mro__)
        if not is_a_metric[kind]:
            tables.append(Table(name, layer, own_buffers(layer), own_buffers(layer).copy()))
            tables.append(Table(name, layer, vars(layer), vars(layer).copy()))
    return tables


def touched_among(tables: list[Table]) -> dict[int, Table]:
    """Those in which something has been assigned, by number. Among thousands there are seldom any."""
    return {
        number: table
        for number, table in enumerate(tables)
        if len(table.live) != len(table.at_start)
        or (table.live and any(map(operator.is_not, table.live.values(), table.at_start.values())))
    }


class Rules:
    """The argument ``merge``: how the microbatches' changes to each value become the step's.

    Attributes:
        by_pattern: What the user has passed.
    """

    def __init__(self, merge: Mapping[str, Rule] | None) -> None:
        if not isinstance(merge, Mapping | None):
            raise TypeError(f'accumulate: merge must be a dict such as {{"*.counts": "sum"}}, got {merge!r}.')
        self.by_pattern = dict(merge or {})
        for pattern, rule in self.by_pattern.items():
            if not isinstance(pattern, str) or rule not in get_args(Rule):
                raise ValueError(
                    f'accumulate: merge maps names to "sum", "mean" or "first", got {pattern!r}: {rule!r}.'
                )

    def of(self, table: Table, name: str) -> Rule | None:
        """The rule of the first pattern that matches. None for a value that must not change."""
        for pattern, rule in self.by_pattern.items():
            full_name = table.full_name(name)
            if fnmatch.fnmatchcase(full_name, pattern) or fnmatch.fnmatchcase(f".{full_name}", pattern):
                return rule
        return "first" if _is_torchs_own(table.layer, name) else None


def _is_torchs_own(layer: nn.Module, name: str) -> bool:
    """The mode, a norm's statistics, a spectral norm's vectors, or what a quantisation observer has seen."""
    return (
        name == "training"
        or (name in _NORM_STATISTICS and hasattr(layer, "track_running_stats"))
        or (name.endswith(("_u", "_v")) and f"{name[:-2]}_orig" in own_parameters(layer))
        or type(layer).__module__.startswith(("torch.nn.utils.parametrizations", "torch.ao."))
    )

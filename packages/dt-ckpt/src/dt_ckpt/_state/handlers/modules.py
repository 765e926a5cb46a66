"""Modules: their state dict, and whatever else the run has changed since they were built."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._common import torch_internals
from ..._files.trees import KeyPath
from ..._files.weights import bare_key, plan_load, renamed
from ..classes import class_name
from ..collect import Collector
from ..devices import device_of
from ..plan import Item, Plan
from ..saved import ABSENT, ATTRIBUTES, STATEFUL, ModuleChanges, Record, name_of
from . import ddp
from . import layers as _layers
from .layers import Assignment, Layers, layers_of, tensors_of
from .stateful import LATEST_HINT, StatefulHandler


class _Content(NamedTuple):
    tensors: list[Assignment]  # those that the run has replaced
    read: Callable[[], None] | None  # fills the module's tensors from the file, so that ``load`` has nothing to copy
    load: Callable[[], None]
    attributes: list[Assignment]


class ModuleHandler(StatefulHandler):
    """Keys are stored without the parts that DDP, ``torch.compile`` and other wrappers add."""

    def matches(self, value: object) -> bool:
        return isinstance(value, nn.Module)

    def collect(self, value: nn.Module, path: KeyPath, record: Record, collector: Collector) -> object:
        record["kind"], record["class_name"] = STATEFUL, class_name(type(value))
        collector.stateful[path] = value
        if (device := device_of(value).type) != "cpu":
            record["device"] = device
        stored: dict[str, object] = {}
        # A survey needs the state dict only of a module within another's attributes, to tell later if it has changed.
        if not collector.is_survey or ATTRIBUTES in path:
            stored = renamed(value.state_dict(), functools.partial(bare_key, value))  # FSDP2 reshards at this call
        layers = layers_of(value)
        tensors = tensors_of(layers)
        if torch_internals.holds_unreduced_gradients(layers.values()):
            raise ValueError(
                f"Cannot save {name_of(path)!r}: FSDP2 holds gradients that it has not reduced yet. Save after "
                "optimizer.step(), or keep the gradient sync on."
            )
        if collector.is_survey:
            _layers.survey(layers, tensors, path, collector)
        if changes := _layers.collect_changes(value, layers, tensors, stored, path, record, collector):
            record["changes"] = changes
        if wrappers := ddp.collect(value):
            record["ddp"] = wrappers
        for key, tensor in tensors.items():
            collector.arrays[(*path, key)] = tensor
            collector.claim(tensor, (*path, key))
        for key in stored.keys() - tensors.keys():  # extra state
            stored[key] = collector.visit(stored[key], (*path, key))
        return stored

    def check(self, live: nn.Module, item: Item, plan: Plan) -> _Content:
        path, changes = item.path, item.record.get("changes", ModuleChanges())
        plan.restored[path] = live
        layers = layers_of(live)
        tensors = tensors_of(layers)
        _check_layers(layers, item, plan)
        state = renamed(item.stored, str)
        replaced = _plan_tensors(layers, state, item, plan)
        for key in state.keys() - tensors.keys() - replaced.keys():
            state[key] = plan.visit(state[key], (*path, key))
        plan.module_tensors.update({(*path, key): tensor for key, tensor in tensors.items() if key not in replaced})
        try:
            allow_unexpected = plan.names_within(path, plan.request.allow_unexpected)
            load = plan_load(live, state, plan.names_within(path), allow_unexpected, unchecked=replaced.keys())
        except ValueError as error:
            raise ValueError(f"{name_of(path)!r}: {error}") from None
        ddp.plan_restore(live, item.record.get("ddp", []), plan)
        attributes = _layers.plan_attributes(layers, item, plan) + _layers.plan_modes(live, layers, changes, path, plan)
        return _Content(list(replaced.values()), plan.reads.get(path), load, attributes)

    def restore(self, live: nn.Module, content: Any) -> None:
        for assignment in content.tensors:
            assignment.apply()
        if content.read is not None:
            content.read()
        content.load()
        for assignment in content.attributes:
            assignment.apply()


def _check_layers(layers: Layers, item: Item, plan: Plan) -> None:
    """dt cannot build a layer, so one that the run has added, exchanged or removed must be so before the resume."""
    changes = item.record.get("changes", ModuleChanges())
    for prefix, saved in changes.get("layers", {}).items():
        now = type(layers[prefix]).__name__ if prefix in layers else None
        name = name_of((*item.path, prefix.removesuffix(".")))
        if now == saved or (now is None and name in plan.request.allow_unexpected):
            continue
        if saved is None:
            problem = f"removed the layer {name!r}. Remove it"
        elif now is None:
            problem = f"added the layer {name!r}, a {saved}. Add it, with any weights,"
        else:
            problem = f"replaced the {now} at {name!r} with a {saved}. Replace it"
        raise ValueError(f"after the run began, it has {problem} before resume(); {LATEST_HINT}")
    for key in changes.get("parameters", []):
        prefix, name = _layers.split(key)
        if prefix in layers and (name in torch_internals.own_parameters(layers[prefix])) != (key in item.stored):
            raise ValueError(
                f"after the run began, it has {'added' if key in item.stored else 'removed'} the parameter "
                f"{name_of((*item.path, key))!r}, as pruning does. Do the same before resume(); {LATEST_HINT}"
            )
    for prefix in _changes_now(item, plan).get("layers", {}).keys() - changes.get("layers", {}).keys():
        raise ValueError(
            f"since that checkpoint, the run has added, exchanged or removed the layer "
            f"{name_of((*item.path, prefix.removesuffix('.')))!r}. Undo that first, or roll back in a new process."
        )


def _changes_now(item: Item, plan: Plan) -> ModuleChanges:
    """In a rollback, what the run has done to the module until now."""
    records = {} if plan.live is None else plan.live.layout.records
    return records.get(item.path, Record()).get("changes", ModuleChanges())


def _plan_tensors(layers: Layers, state: dict[str, object], item: Item, plan: Plan) -> dict[str, Assignment]:
    """The parameters and buffers that the run has replaced or resized, by key. They are put into ``state`` too."""
    changes = item.record.get("changes", ModuleChanges())
    assignments = {}
    keys = [*changes.get("tensors", []), *changes.get("cleared", [])]
    later = _changes_now(item, plan)
    for key in {*later.get("tensors", []), *later.get("cleared", [])}.difference(keys):  # they were as built then
        plan.add_records({(*item.path, key): Record(origin=(*item.path, key))}, plan.built.descriptions)
        keys.append(key)
    for key in keys:
        prefix, name = _layers.split(key)
        if prefix not in layers:
            continue
        tensor: Tensor | None = plan.visit(state[key], (*item.path, key)) if key in state else None
        if tensor is ABSENT:
            continue
        is_parameter = name in torch_internals.own_parameters(layers[prefix])
        assignments[key] = Assignment(layers[prefix], name, tensor, "parameter" if is_parameter else "buffer")
        if tensor is not None:
            state[key] = tensor
    return assignments

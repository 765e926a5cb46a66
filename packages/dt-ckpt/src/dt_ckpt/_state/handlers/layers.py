"""What a module's state dict leaves out: its layers' modes, attributes and non-persistent buffers, and which of its
tensors and layers the run has replaced. Only what differs from the module as it was built is stored."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Literal, NamedTuple, cast

from torch import Tensor, nn

from ..._common import torch_internals
from ..._common.torch_internals import own_buffers, own_parameters, unsaved_buffer_names
from ..._files.trees import KeyPath, map_leaves
from ..._files.weights import wrapped_module
from ..built import BuiltLayer
from ..collect import Collector, copy_leaf
from ..plan import Item, Plan
from ..saved import ABSENT, ATTRIBUTES, ModuleChanges, Record, name_of
from .arrays import describe_array
from .constants import is_constant, is_same_constant
from .resources import is_resource

Layers = dict[str, nn.Module]  # by the prefix of their keys, such as "" and "blocks.0."

# Libraries set these to remember that they have patched the model in this process.
_PROCESS_FLAGS = ("_is_accelerate_prepared", "_output_capturing_hooks_installed")


class Assignment(NamedTuple):
    """One change to a layer. ``Module.__setattr__`` would register, or refuse, some of the values."""

    layer: nn.Module
    name: str
    value: object  # ABSENT deletes it
    role: Literal["parameter", "buffer", "unsaved buffer", "attribute", "mode"]

    def apply(self) -> None:
        """Make the change."""
        layer, name, value, role = self
        if role == "mode":
            layer.training = bool(value)
            return
        vars(layer).pop(name, None)
        table = (
            own_parameters(layer) if role == "parameter" else vars(layer) if role == "attribute" else own_buffers(layer)
        )
        if value is ABSENT:
            table.pop(name, None)
        else:
            table[name] = value
        if role == "unsaved buffer":
            unsaved_buffer_names(layer).add(name)


def layers_of(module: nn.Module, prefix: str = "") -> Layers:
    """A module and all that are inside it, without the wrappers."""
    while (inner := wrapped_module(module)) is not None:
        module = inner
    layers = {prefix: module}
    for name, child in torch_internals.own_children(module).items():
        if child is not None:
            layers.update(layers_of(child, f"{prefix}{name}."))
    return layers


def tensors_of(layers: Layers) -> dict[str, Tensor]:
    """The parameters and the persistent buffers, by their keys in a checkpoint. A tied one is there under each."""
    tensors = {}
    for prefix, layer in layers.items():
        for name, parameter in own_parameters(layer).items():
            if parameter is not None:
                tensors[prefix + name] = parameter
        for name, buffer in own_buffers(layer).items():
            if buffer is not None and name not in unsaved_buffer_names(layer):
                tensors[prefix + name] = buffer
    return tensors


def split(key: str) -> tuple[str, str]:
    """The prefix of a key's layer, and the name within that layer."""
    end = key.rfind(".") + 1
    return key[:end], key[end:]


def _attributes_of(layer: nn.Module) -> dict[str, object]:
    attributes = torch_internals.own_attributes(layer)
    for name in _PROCESS_FLAGS:
        attributes.pop(name, None)
    for name, buffer in own_buffers(layer).items():
        if name in unsaved_buffer_names(layer):
            attributes[name] = buffer
    return attributes


def survey(layers: Layers, tensors: Mapping[str, Tensor], path: KeyPath, collector: Collector) -> None:
    """Record a module as the program has built it."""
    for key, tensor in tensors.items():
        collector.note_built(tensor, (*path, key), describe_array(tensor), is_listed=False)
    collector.built.layers[path] = {
        prefix: BuiltLayer(
            module=weakref.ref(layer),
            class_name=type(layer).__name__,
            training=layer.training,
            hooks=torch_internals.count_hooks(layer),
            parameters=frozenset(own_parameters(layer)),
            buffers=[name for name, _ in own_buffers(layer).items() if prefix + name in tensors],
            attributes={name: value if is_constant(value) else ABSENT for name, value in _attributes_of(layer).items()},
        )
        for prefix, layer in layers.items()
    }


def collect_changes(
    module: nn.Module,
    layers: Layers,
    tensors: Mapping[str, Tensor],
    stored: Mapping[str, object],
    path: KeyPath,
    record: Record,
    collector: Collector,
) -> ModuleChanges:
    """Compare a module with what was built at its origin. If nothing was, all its modes and attributes are stored."""
    origin = record.get("origin", path)
    built = collector.built.layers.get(origin, {})
    changes = ModuleChanges(
        training={}, layers={}, tensors=[], parameters=[], cleared=[], unsaved_buffers=[], set_up=[]
    )
    is_validating = collector.steps.is_validating(module)
    for prefix, layer in layers.items():
        was = built.get(prefix)
        if not is_validating and (was is None or was.training != layer.training):
            changes["training"][prefix] = layer.training
        if built and (was is None or (was.module() is not layer and was.class_name != type(layer).__name__)):
            changes["layers"][prefix] = type(layer).__name__
        if was is not None:
            changes["parameters"] += sorted(prefix + name for name in own_parameters(layer).keys() ^ was.parameters)
            changes["cleared"] += [prefix + name for name in was.buffers if prefix + name not in tensors]
        _collect_attributes(prefix, layers, built, path, origin, record, changes, collector)
    changes["layers"] |= dict.fromkeys(prefix for prefix in built if prefix not in layers)
    if built and not collector.is_survey:
        for key, tensor in tensors.items():
            if _collect_if_replaced(tensor, key, stored, layers, path, origin, collector):
                changes["tensors"].append(key)
    return cast(ModuleChanges, {name: value for name, value in changes.items() if value})


def _collect_attributes(
    prefix: str,
    layers: Layers,
    built: Mapping[str, BuiltLayer],
    path: KeyPath,
    origin: KeyPath,
    record: Record,
    changes: ModuleChanges,
    collector: Collector,
) -> None:
    layer = layers[prefix]
    attributes, before = _attributes_of(layer), built[prefix].attributes if prefix in built else {}
    for name, value in attributes.items():
        was = before.get(name, ABSENT)
        if value is was:
            continue
        key = prefix + name
        if not is_constant(value):
            collector.add_attribute(value, (*path, ATTRIBUTES, key), (*origin, ATTRIBUTES, key))
        elif not is_same_constant(value, was):
            collector.saved.attributes[(*path, ATTRIBUTES, key)] = value
            if value is True and _has_gained_code(prefix, layers, built):
                changes["set_up"].append(key)
        if name in unsaved_buffer_names(layer) and (name not in before or was is None):
            changes["unsaved_buffers"].append(key)
    if removed := [prefix + name for name in before if name not in attributes]:
        record["removed"] = record.get("removed", []) + removed


def _has_gained_code(prefix: str, layers: Layers, built: Mapping[str, BuiltLayer]) -> bool:
    """Whether the run has given a layer, or one inside it, something that a resume does not bring back."""
    for inner, was in built.items():
        if inner.startswith(prefix) and inner in layers:
            attributes = _attributes_of(layers[inner]).items()
            if any(
                is_resource(value) and was.attributes.get(name) is None
                for name, value in attributes
                if not _is_data(value)
            ):
                return True
            if torch_internals.count_hooks(layers[inner]) > was.hooks:
                return True
    return False


def _is_data(value: object) -> bool:
    return is_constant(value) or isinstance(value, Tensor | nn.Module)


def _collect_if_replaced(
    tensor: Tensor,
    key: str,
    stored: Mapping[str, object],
    layers: Layers,
    path: KeyPath,
    origin: KeyPath,
    collector: Collector,
) -> bool:
    """Give a tensor a record if loading the state dict would not be enough to restore it."""
    built, built_path = collector.built, (*origin, key)
    was, description = built.descriptions.get(built_path), describe_array(tensor)
    tensor_origin = built.origin_of(tensor, built_path)
    if tensor_origin == built_path and was == description:
        return False
    prefix, name = split(key)
    if not isinstance(stored.get(key), Tensor) or prefix not in built.layers[origin] or (was or "").endswith("lazy"):
        return False
    # The optimizer holds the parameter that the program builds, so a new parameter is restored into that one.
    is_new_parameter = tensor_origin is None and name in own_parameters(layers[prefix])
    if is_new_parameter and was in (None, description):
        return False
    collector.visit_apart(tensor, (*path, key))
    if is_new_parameter:
        collector.saved.layout.records.setdefault((*path, key), Record())["origin"] = built_path
    if was is not None:
        collector.saved.layout.built[built_path] = was
    return True


def plan_attributes(layers: Layers, item: Item, plan: Plan) -> list[Assignment]:
    """The saved attributes. In a rollback, those that the run has changed since return to their built values."""
    path, changes = item.path, item.record.get("changes", ModuleChanges())
    stored = plan.attributes_of(path) | _as_built(item, plan)
    assignments = []
    for key, value in stored.items():
        prefix, name = split(key)
        if prefix not in layers:
            continue
        layer, attribute_path = layers[prefix], (*path, ATTRIBUTES, key)
        if key in changes.get("set_up", ()) and vars(layer).get(name) is not True:
            if plan.may_be_missing(attribute_path):
                continue
            raise ValueError(
                f"the run has set {name_of(attribute_path)!r} and has added a hook, a function or a resource, which a "
                "checkpoint cannot hold. With the flag alone, that set-up would never run again. Run it before "
                f"resume(), or pass resume(allow_missing=[{name_of(attribute_path)!r}]) to leave the flag as it is."
            )
        result = value if value is ABSENT else plan.visit(value, attribute_path)
        if result is not ABSENT or value is ABSENT:
            is_buffer = name in own_buffers(layer) or key in changes.get("unsaved_buffers", ())
            assignments.append(Assignment(layer, name, result, "unsaved buffer" if is_buffer else "attribute"))
    for prefix, name in map(split, item.record.get("removed", [])):
        if prefix in layers and not is_resource(vars(layers[prefix]).get(name)):  # a lazy layer removes its own hooks
            assignments.append(Assignment(layers[prefix], name, ABSENT, "attribute"))
    return assignments


def _as_built(item: Item, plan: Plan) -> dict[str, object]:
    """The built values of the attributes that differ from them now, and did not at the save."""
    origin = plan.built.origin_of(item.template, item.path)
    if plan.live is None or origin not in plan.built.layers or origin is None:
        return {}
    layers, values = plan.built.layers[origin], {}
    for path in plan.live.attributes:
        key = str(path[-1])
        prefix, name = split(key)
        is_unsaved = path[:-2] == item.path and key not in plan.attributes_of(item.path) and prefix in layers
        if not is_unsaved or plan.may_be_missing(path):
            continue
        if "is_callable" in plan.live.layout.records.get(path, ()) and name not in layers[prefix].attributes:
            continue  # the module has made it for itself
        built = plan.built.attributes.get((*origin, ATTRIBUTES, key))
        if built is None:
            if key not in plan.live.layout.records[item.path].get("changes", {}).get("set_up", ()):
                values[key] = layers[prefix].attributes.get(name, ABSENT)
        elif built.copy is ABSENT:
            raise ValueError(
                f"{name_of(path)!r} has changed since that checkpoint, which does not hold it because it was still as "
                f"built. Roll back in a new process, or pass resume(allow_missing=[{name_of(path)!r}]) to keep it."
            )
        else:
            values[key] = map_leaves(built.copy, copy_leaf)
            plan.add_records(built.records, plan.built.descriptions)
    return values


def plan_modes(
    module: nn.Module, layers: Layers, changes: ModuleChanges, path: KeyPath, plan: Plan
) -> list[Assignment]:
    """The saved modes, and the built ones for the other layers. A module that is validating stays in ``eval()``."""
    if plan.is_evaluator or (plan.live is not None and plan.watcher.is_validating(module)):
        return []
    built = plan.built.layers.get(plan.built.origin_of(module, path) or (), {})
    modes = {prefix: layer.training for prefix, layer in built.items()} | changes.get("training", {})
    changed = [prefix for prefix, layer in layers.items() if modes.get(prefix, layer.training) != layer.training]
    return [Assignment(layers[prefix], "training", modes[prefix], "mode") for prefix in changed]

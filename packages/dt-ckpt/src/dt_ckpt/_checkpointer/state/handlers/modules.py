"""Modules: their state dict, their layers' attributes, and what the run has done to their structure."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from ...._torch_files.torch_internals import own_children
from ...._torch_files.weights import bare_key, plan_load, renamed
from ... import torch_internals
from ...torch_internals import own_buffers, own_parameters
from ..constants import is_constant
from ..devices import device_of
from ..nodes import Built, Match, Node, Role, Write
from ..request import names_within
from ..saved import ABSENT, ATTRIBUTES, TENSOR, ModuleChanges, Record, name_of
from . import ddp
from .arrays import describe_array, is_on_a_file
from .functions import FUNCTIONS
from .layers import Layers, assign, attributes_of_layers, layers_of, split, tensors_of
from .objects import checked_changes
from .resources import RESOURCES
from .stateful import LATEST_HINT, StatefulHandler


class _BuiltLayer(NamedTuple):
    module: weakref.ref[Any]
    class_name: str
    training: bool
    hooks: int
    parameters: frozenset[str]


class _State(NamedTuple):
    """What one walk reads of a module."""

    state_dict: dict[str, object]
    layers: Layers
    weights: dict[str, Tensor]


class ModuleHandler(StatefulHandler):
    """Keys are stored without the parts that DDP, ``torch.compile`` and other wrappers add."""

    def matches(self, value: object) -> bool:
        return isinstance(value, nn.Module)

    def state_of(self, value: nn.Module) -> _State:
        state_dict = renamed(value.state_dict(), functools.partial(bare_key, value))  # FSDP2 reshards at this call
        layers = layers_of(value)
        return _State(state_dict, layers, tensors_of(layers))

    def children(self, value: nn.Module) -> Mapping[Any, object]:
        layers = _sharded_layers(value)
        return {**tensors_of(layers), ATTRIBUTES: attributes_of_layers(layers)}

    def parts(self, node: Node) -> Iterable[tuple[Role, Mapping[Any, object]]]:
        if node.state is None:
            layers = _sharded_layers(node.value)
            node.state = _State({}, layers, tensors_of(layers))
        state_dict, layers, weights = node.state
        extra = {key: value for key, value in state_dict.items() if key not in weights}
        attributes = {ATTRIBUTES: attributes_of_layers(layers)}
        return [(Role.WEIGHT, weights), (Role.STATE_DICT, extra), (Role.ATTRIBUTE, attributes)]

    def remember(self, node: Node, built: Built) -> None:
        ddp.collect(node.value)  # which begins to watch the wrappers
        built.content = {
            prefix: _BuiltLayer(
                module=weakref.ref(layer),
                class_name=type(layer).__name__,
                training=layer.training,
                hooks=torch_internals.count_hooks(layer),
                parameters=frozenset(own_parameters(layer)),
            )
            for prefix, layer in node.state.layers.items()
        }

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        super().store(node, {}, record)
        state_dict, layers, weights = node.state
        if torch_internals.holds_unreduced_gradients(layers.values()):
            raise ValueError(
                f"Cannot save {name_of(node.path)!r}: FSDP2 holds gradients that it has not reduced yet. Save after "
                "optimizer.step(), or keep the gradient sync on."
            )
        if (device := device_of(node.value).type) != "cpu":
            record["device"] = device
        if changes := _changes(layers, node.children[ATTRIBUTES].value, node.baseline):
            record["changes"] = changes
        if wrappers := ddp.collect(node.value):
            record["ddp"] = wrappers
        state_dict.update({key: value for key, value in children.items() if key not in weights or value is None})
        return state_dict

    def saved_children(self, match: Match) -> Mapping[Any, object]:
        """All but the tensors that loading the state dict is enough for."""
        records, present = match.resume.saved.layout.records, match.present_children
        built = {} if match.baseline is None or match.is_new else match.baseline.children
        return {
            key: value
            for key, value in match.stored.items()
            if key not in present or (*match.path, key) in records or needs_a_match(present[key], built.get(key))
        }

    def present_children(self, match: Match) -> Mapping[Any, object]:
        return self.children(match.target)

    def check(self, match: Match) -> Iterator[Write]:
        module, request, layers = match.target, match.resume.request, layers_of(match.target)
        changes = match.record.get("changes", ModuleChanges())
        built_attributes = match.attributes.present if match.attributes and match.resume.is_rollback else {}
        later = _changes(layers, built_attributes, match.baseline) if match.resume.is_rollback else ModuleChanges()
        _check_layers(layers, match, changes, later)
        replaced = _replaced_weights(match)
        state = renamed(match.stored, str)
        state.update(match.values)
        allowed = names_within(match.path, request.allow_missing), names_within(match.path, request.allow_unexpected)
        try:
            load = plan_load(module, state, *allowed, unchecked=replaced.keys())
        except ValueError as error:
            raise ValueError(f"{match.name!r}: {error}") from None
        for key, tensor in replaced.items():
            prefix, name = split(key)
            if prefix in layers and (tensor is not None or name in own_buffers(layers[prefix])):
                _refuse_a_reserved_name(layers[prefix], name, match)
                yield Write(functools.partial(assign, layers[prefix], name, tensor, "weight"))
        if read := match.resume.reads.get(match.path):
            yield Write(read)
        yield Write(load)
        if match.attributes is not None:
            yield from _attribute_writes(layers, match.attributes, changes, later)
        if not match.resume.is_evaluator:
            yield from ddp.writes(module, match.record.get("ddp", []))
            yield from _mode_writes(layers, match, changes)


def _sharded_layers(module: nn.Module) -> Layers:
    layers = layers_of(module)
    torch_internals.reshard(layers.values())
    return layers


def needs_a_record(weight: Node) -> bool:
    """Whether loading the state dict would not be enough to restore a parameter or a buffer."""
    module, built = weight.holder, weight.replaces
    if module is None or module.baseline is None or not isinstance(module.state.state_dict.get(weight.key), Tensor):
        return False
    if built is None:
        return weight.origin is not None or not isinstance(weight.value, nn.Parameter)
    has_moved = weight.origin not in (None, built)
    return has_moved or needs_a_match(weight.value, built)


def needs_a_match(weight: object, built: Built | None) -> bool:
    """Whether a weight is on a file, or is not the one that was built. A new parameter of the same shape will do."""
    if built is None or not isinstance(weight, Tensor) or built.description.endswith("lazy"):
        return False
    is_another_buffer = weight is not built.value and not isinstance(weight, nn.Parameter)
    return is_another_buffer or is_on_a_file(built) or describe_array(weight) != built.description


def _replaced_weights(match: Match) -> dict[str, Any]:
    """The parameters and buffers that the run has replaced, resized or set to None, by key."""
    records, built = match.resume.saved.layout.records, {} if match.baseline is None else match.baseline.children
    replaced: dict[str, Any] = dict.fromkeys(match.record.get("removed", ()))
    for key, value in match.values.items():
        if isinstance(value, Tensor) and (key in built or records.get((*match.path, key), {}).get("kind") == TENSOR):
            replaced[key] = value
    return replaced


def weights_after(match: Match) -> dict[str, Tensor]:
    """A module's parameters and persistent buffers, as they will be once it is restored."""
    weights = {**match.present_children, **_replaced_weights(match)}
    return {key: tensor for key, tensor in weights.items() if isinstance(tensor, Tensor)}


def _changes(layers: Layers, attributes: Any, baseline: Built | None) -> ModuleChanges:
    """Compare a module's structure with how it was built. If it was not, all its modes are stored."""
    built: dict[str, _BuiltLayer] = {} if baseline is None else baseline.content
    before = {} if baseline is None else baseline.children[ATTRIBUTES].children
    changes = ModuleChanges(training={}, layers=dict.fromkeys(built.keys() - layers.keys()), parameters=[])
    for prefix, layer in layers.items():
        was = built.get(prefix)
        if was is None or was.training != layer.training:
            changes["training"][prefix] = layer.training
        if built and (was is None or (was.module() is not layer and was.class_name != type(layer).__name__)):
            changes["layers"][prefix] = type(layer).__name__
        if was is not None and own_parameters(layer).keys() != was.parameters:
            changes["parameters"] += sorted(prefix + name for name in own_parameters(layer).keys() ^ was.parameters)
    changes["unsaved_buffers"] = sorted(key for key in getattr(attributes, "data", ()) if before.get(key) is None)
    turned_on = [key for key, value in attributes.items() if value is True and before.get(key) is not True]
    gained = _layers_that_have_gained_code(layers, attributes, built, before) if turned_on else []
    changes["set_up"] = [key for key in turned_on if any(prefix.startswith(split(key)[0]) for prefix in gained)]
    return cast(ModuleChanges, {name: value for name, value in changes.items() if value})


def _layers_that_have_gained_code(
    layers: Layers, attributes: Mapping[str, object], built: Mapping[str, _BuiltLayer], before: Mapping[str, object]
) -> list[str]:
    """Those that the run has given a hook, a function or a resource, which a resume does not bring back."""
    new = {key: value for key, value in attributes.items() if before.get(key) is None and not is_constant(value)}
    code = [key for key, value in new.items() if FUNCTIONS.matches(value) or RESOURCES.matches(value)]
    gained = [split(key)[0] for key in code if not isinstance(new[key], Tensor | nn.Module)]
    gained += [at for at, was in built.items() if at in layers and torch_internals.count_hooks(layers[at]) > was.hooks]
    return [prefix for prefix in gained if prefix in built]


def _check_layers(layers: Layers, match: Match, changes: ModuleChanges, later: ModuleChanges) -> None:
    """dt cannot build a layer, so one that the run has added, exchanged or removed must be so before the resume."""
    for prefix, saved in changes.get("layers", {}).items():
        now = type(layers[prefix]).__name__ if prefix in layers else None
        name = name_of((*match.path, prefix.removesuffix(".")))
        if now == saved or (now is None and name in match.resume.request.allow_unexpected):
            continue
        if saved is None:
            problem = f"removed the layer {name!r}. Remove it"
        elif now is None:
            problem = f"added the layer {name!r}, a {saved}. Add it, with any weights,"
        else:
            problem = f"replaced the {now} at {name!r} with a {saved}. Replace it"
        raise ValueError(f"after the run began, it has {problem} before resume(); {LATEST_HINT}")
    for key in changes.get("parameters", []):
        prefix, name = split(key)
        if prefix in layers and (name in own_parameters(layers[prefix])) != (key in match.stored):
            raise ValueError(
                f"after the run began, it has {'added' if key in match.stored else 'removed'} the parameter "
                f"{name_of((*match.path, key))!r}, as pruning does. Do the same before resume(); {LATEST_HINT}"
            )
    for prefix in later.get("layers", {}).keys() - changes.get("layers", {}).keys():
        raise ValueError(
            f"since that checkpoint, the run has added, exchanged or removed the layer "
            f"{name_of((*match.path, prefix.removesuffix('.')))!r}. Undo that first, or roll back in a new process."
        )


def _refuse_a_reserved_name(layer: nn.Module, name: str, match: Match) -> None:
    """A save never stores what every module has, and a resume calls some of that."""
    is_the_layers_own = name in torch_internals.own_attributes(layer) or name in own_buffers(layer)
    if not is_the_layers_own and (torch_internals.is_modules_own(name) or name in own_children(layer)):
        raise ValueError(f"it sets {name!r} in a layer of {match.name!r}, which no save does.")


def _attribute_writes(layers: Layers, match: Match, saved: ModuleChanges, later: ModuleChanges) -> Iterator[Write]:
    for key, value in checked_changes(layers[""], match.present, match).items():
        prefix, name = split(key)
        is_unknown = value is ABSENT and match.baseline is None
        if prefix not in layers or is_unknown or (key in later.get("set_up", ()) and key not in match.stored):
            continue
        layer, path = layers[prefix], (*match.path, key)
        _refuse_a_reserved_name(layer, name, match)
        if key in saved.get("set_up", ()):
            problem = (
                f"the run has set {name_of(path)!r} and has added a hook, a function or a resource, which a checkpoint "
                "cannot hold. With the flag alone, that set-up would never run again. Run it before resume()"
            )
            match.resume.request.refuse_unless_missing_is_allowed(path, problem, "to leave the flag as it is")
        elif name in own_buffers(layer) or key in saved.get("unsaved_buffers", ()):
            yield Write(functools.partial(assign, layer, name, value, "unsaved buffer"))
        else:
            yield Write(functools.partial(assign, layer, name, value, "attribute"))


def _mode_writes(layers: Layers, match: Match, changes: ModuleChanges) -> Iterator[Write]:
    """The saved modes, and the built ones for the other layers. A module that is validating stays in ``eval()``."""
    if match.resume.is_rollback and match.resume.watcher.is_validating(match.target):
        return
    built: dict[str, _BuiltLayer] = {} if match.baseline is None else match.baseline.content
    modes = {prefix: layer.training for prefix, layer in built.items()} | changes.get("training", {})
    for prefix, layer in layers.items():
        if modes.get(prefix, layer.training) != layer.training:
            yield Write(functools.partial(setattr, layer, "training", bool(modes[prefix])))

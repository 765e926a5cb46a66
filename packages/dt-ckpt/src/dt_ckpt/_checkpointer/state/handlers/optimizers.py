"""Optimizers. Their own ``load_state_dict`` is not exact, and ZeRO's ``state_dict`` would take a collective."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...._torch_files.trees import SCALARS, KeyPath, children, leaves, map_leaves, with_children
from ...torch_internals import is_optimizers_own
from .. import memory
from ..nodes import Match, Node, Write
from ..saved import ATTRIBUTES, Record, name_of
from .listings import Listing
from .objects import attributes_of, checked_changes, set_attributes
from .stateful import LATEST_HINT, StatefulHandler, groups_kept, state_dict_for

_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg")


class OptimizerHandler(StatefulHandler):
    """An optimizer whose state dict is not laid out like torch's is loaded like any other object."""

    def matches(self, value: object) -> bool:
        return isinstance(value, Optimizer)

    def state_of(self, value: Any) -> object:
        return _own_share(value) if is_zero(value) else super().state_of(value)

    def children(self, value: Optimizer) -> Mapping[Any, object]:
        parts, attributes = _parts_of(value), Listing()
        for prefix, part in parts.items():
            for name, attribute in attributes_of(part).items():
                if not is_optimizers_own(name) and f"{prefix}{name}." not in parts:
                    attributes[prefix + name] = attribute
        return {ATTRIBUTES: attributes}

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        record["dtypes"] = parameter_dtypes(node.value)
        return super().store(node, children, record)

    def saved_children(self, match: Match) -> Mapping[Any, object]:
        stored = super().saved_children(match)
        return {key: value for key, value in stored.items() if (*match.path, key) not in match.resume.kept_fresh}

    def present_children(self, match: Match) -> Mapping[Any, object]:
        return self.children(match.target) if has_usual_form(match.stored) else super().present_children(match)

    def check(self, match: Match) -> Iterator[Write]:
        if has_usual_form(match.stored):
            yield Write(functools.partial(_load, match))
        else:
            yield from super().check(match)
        if match.attributes is not None:
            parts = _parts_of(match.target)
            for key, value in checked_changes(match.target, match.attributes.present, match.attributes).items():
                prefix, dot, name = key.rpartition(".")
                if is_optimizers_own(name):
                    raise ValueError(f"it sets {name_of((*match.path, key))!r}, which no save does.")
                if prefix + dot in parts:
                    yield Write(functools.partial(set_attributes, parts[prefix + dot], {name: value}))


def _parts_of(optimizer: Optimizer) -> dict[str, Optimizer]:
    """The optimizer, and those inside it whose state is its own, by the prefix of their attributes' names."""
    parts = {} if is_zero(optimizer) else {"": optimizer}  # whose attributes only say which rank has what
    pending = list(parts.items())
    for prefix, part in pending:  # it grows
        for name, inner in attributes_of(part).items():
            is_new = issubclass(type(inner), Optimizer) and not any(inner is other for other in parts.values())
            if is_new and getattr(inner, "state", None) is getattr(optimizer, "state", ()):
                parts[f"{prefix}{name}."] = inner  # type: ignore[assignment]
                pending.append((f"{prefix}{name}.", inner))  # type: ignore[arg-type]
    return parts


def name_parameters(optimizer: Optimizer, tensors: Mapping[KeyPath, Tensor]) -> list[str]:
    """Name each parameter, for ``Record["parameters"]``. ``tensors`` are the state's."""
    paths = {id(tensor): path for path, tensor in reversed(list(tensors.items()))}
    return [name_of(paths.get(id(parameter), ())) for parameter in parameters_of(optimizer)]


def check_parameters(match: Match, by_path: Mapping[KeyPath, Tensor], weights: Mapping[KeyPath, Tensor]) -> None:
    """torch matches the moments to the parameters by position, and checks little. The tensors are the state's."""
    optimizer, stored, name = match.target, match.stored, match.name
    if not has_usual_form(stored):
        return
    try:
        _check_groups(optimizer, stored)
    except ValueError as error:
        raise ValueError(f"{name!r}: {error}") from None
    tensors = {name_of(path): tensor for path, tensor in by_path.items()}
    names_now = {id(tensor): name for name, tensor in tensors.items()}
    saved_weights = {id(each) for at, each in weights.items() if match.resume.saved.value_at(at) is not None}
    saved_names = match.record.get("parameters", [])
    indices = [index for group in stored["param_groups"] for index in group["params"]]
    for number, (index, parameter) in enumerate(zip(indices, parameters_of(optimizer), strict=True)):
        was = saved_names[number] if number < len(saved_names) else ""
        if number < len(saved_names) and not was and id(parameter) in saved_weights and id(parameter) in names_now:
            raise ValueError(
                f"the run has replaced {names_now[id(parameter)]}, and {name!r} kept training the old tensor. Make "
                "that change before resume() too, after the optimizer is built."
            )
        if tensors.get(was, parameter) is not parameter:
            raise ValueError(
                f"parameter {number} of {name!r} was {was} and is {names_now.get(id(parameter), 'another')} here, so "
                "it would get another's moments. Pass the same parameters in the same order. For a new optimizer, "
                "use a new name, and pass that name as allow_missing and the old one as allow_unexpected."
            )
        # A parameter of the state has been checked by its own handler, and other optimizers may flatten their moments.
        if was not in tensors and _is_torchs_own(optimizer) and not torch.nn.parameter.is_lazy(parameter):
            for key in _MOMENTS:
                moment = stored["state"].get(index, {}).get(key)
                if moment is not None and moment.shape != parameter.shape:
                    raise ValueError(
                        f"{name!r}: parameter {index} is {list(moment.shape)} in the checkpoint but "
                        f"{list(parameter.shape)} here. Pass the same parameters in the same order."
                    )


def is_zero(value: object) -> bool:
    """Whether this is a ZeroRedundancyOptimizer around an ordinary one. Importing its class is slow, and warns."""
    named_so = any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(value).__mro__)
    return named_so and isinstance(getattr(value, "optim", None), Optimizer)


def holder_of_moments(optimizer: Any) -> Any:
    """The optimizer that has this rank's state, which under ZeRO is the inner one."""
    return optimizer.optim if is_zero(optimizer) else optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """An optimizer's parameters, in the order in which its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameters_by_key(optimizer: Optimizer, state: Mapping[str, Any]) -> dict[Any, Tensor]:
    """An optimizer's parameters, under the keys that a state dict has for them."""
    keys = [key for group in state["param_groups"] for key in group["params"]]
    return dict(zip(keys, parameters_of(optimizer), strict=False))


def parameter_dtypes(optimizer: Optimizer) -> list[str]:
    """The distinct dtypes of its parameters, as sorted text."""
    return sorted(map(str, {parameter.dtype for parameter in parameters_of(optimizer)}))


def _own_share(zero: Any) -> dict[str, Any]:
    """The state dict of the whole optimizer, but with the state of only this rank's parameters."""
    local_state = zero.optim.state
    numbered = enumerate(parameters_of(zero))
    state = {index: local_state[parameter] for index, parameter in numbered if parameter in local_state}
    return {"state": state, "param_groups": Optimizer.state_dict(zero)["param_groups"]}


def has_usual_form(state: object) -> bool:
    """Whether a state dict is laid out as ``torch.optim.Optimizer``'s."""
    return isinstance(state, Mapping) and isinstance(state.get("state"), Mapping) and "param_groups" in state


def _check_groups(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    live_sizes = [len(group["params"]) for group in optimizer.param_groups]
    stored_sizes = [len(group["params"]) for group in state["param_groups"]]
    if live_sizes != stored_sizes:
        if len(live_sizes) < len(stored_sizes):
            advice = f"Call add_param_group before resume() for each group that the run has added; {LATEST_HINT}"
        elif len(live_sizes) > len(stored_sizes):
            advice = f"Call add_param_group after resume() for a group that is new to the checkpoint; {LATEST_HINT}"
        else:
            advice = "Build it over the same parameters."
        raise ValueError(
            f"the parameter groups have sizes {stored_sizes} in the checkpoint but {live_sizes} here. {advice}"
        )
    for live, stored in zip(optimizer.param_groups, state["param_groups"], strict=True):
        live_names, stored_names = live.get("param_names", []), stored.get("param_names", [])
        if live_names != stored_names and sorted(live_names) == sorted(stored_names):
            raise ValueError("its parameters are in another order than in the checkpoint.")


def _is_torchs_own(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith(("torch.optim.", "torch.distributed.optim."))


def _load(match: Match) -> None:
    """``load_state_dict``, after which the tensors have their saved dtypes, and are the ones that it had before."""
    optimizer, state = match.target, {"state": {}, **state_dict_for(match)}
    dtypes_are_the_same = match.record["dtypes"] == parameter_dtypes(optimizer) if "dtypes" in match.record else None
    zero: Any = optimizer if is_zero(optimizer) else None
    if zero is not None:
        optimizer, state = zero.optim, _share_of_this_rank(zero, state)
    parameters = parameters_by_key(optimizer, state)
    if read := match.resume.reads.get(match.path):
        read()
    state["state"] = _in_live_tensors(state["state"], optimizer, parameters)

    def saved_device(keys: KeyPath) -> str | None:
        return match.resume.devices.saved_type((*match.path, *keys))

    with groups_kept(match.target):
        groups_before = [dict(group) for group in optimizer.param_groups]
        with _casting():
            optimizer.load_state_dict(dict(state))
        placed: dict[object, Tensor] = {}
        for index, parameter in parameters.items():
            if index in state["state"] and parameter in optimizer.state:
                undo = _CastUndoer(optimizer, parameter, dtypes_are_the_same, saved_device, placed)
                restored = undo(optimizer.state[parameter], state["state"][index], ("state", index))
                optimizer.state[parameter].update(restored)
        _reuse_tensor_settings(groups_before, optimizer.param_groups)
        if zero is not None:  # the outer groups are the ones that count: each step copies them inward
            for outer, inner in zip(zero.param_groups, optimizer.param_groups, strict=True):
                outer.update({key: value for key, value in inner.items() if key not in ("params", "param_names")})


def _casting() -> contextlib.AbstractContextManager[object]:
    """Ask for the cast that ``_CastUndoer`` expects. torch 2.16 otherwise warns that its default will change."""
    choose = getattr(torch.optim, "preserve_state_dtype_on_load", None)
    return choose(False) if choose else contextlib.nullcontext()


def live_moments(optimizer: Optimizer, parameters: Mapping[Any, Tensor]) -> dict[KeyPath, Tensor]:
    """The tensors of its state that can be written to in place, by their parameter's key and their own."""
    present = {index: optimizer.state.get(parameter) for index, parameter in parameters.items()}
    live = {path: value for path, value in leaves(present, skip=SCALARS) if isinstance(value, Tensor)}
    if not live:
        return {}
    others = [tensor for each in parameters.values() for tensor in (each, each.grad) if tensor is not None]
    views = memory.find_views({("other", number): tensor for number, tensor in enumerate(others)} | live)
    shared = views.keys() | {view["owner"] for view in views.values()}  # as a state that begins as p.detach() is
    return {path: tensor for path, tensor in live.items() if path not in shared and not tensor.is_inference()}


def _in_live_tensors(stored: Mapping[Any, object], optimizer: Optimizer, parameters: Mapping[Any, Tensor]) -> Any:
    """Copy the stored state into the tensors that the optimizer has, which the loop or a CUDA graph may hold too."""
    live = live_moments(optimizer, parameters)
    if not live:
        return stored

    def filled(path: KeyPath, value: object) -> object:
        own = live.get(path)
        if own is None or not isinstance(value, Tensor) or (type(own), own.layout) != (type(value), value.layout):
            return value
        if (own.shape, own.dtype) != (value.shape, value.dtype):
            return value
        own.detach().copy_(value)
        return own

    return map_leaves(stored, filled)


def _share_of_this_rank(zero: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict for the inner optimizer. It keeps the whole one's numbering, which any world size can read."""
    indices = [index for group in state["param_groups"] for index in group["params"]]
    index_of = dict(zip(parameters_of(zero), indices, strict=True))
    groups = [
        {**stored, "params": [index_of[parameter] for parameter in inner["params"]]}
        for stored, inner in zip(state["param_groups"], zero.optim.param_groups, strict=True)
    ]
    own = [index for group in groups for index in group["params"]]
    return {"state": {index: state["state"][index] for index in own if index in state["state"]}, "param_groups": groups}


class _CastUndoer(NamedTuple):
    """torch gives all of a parameter's state that parameter's dtype and device as it loads. This takes that back."""

    optimizer: Optimizer
    parameter: Tensor
    dtypes_are_the_same: bool | None  # those of the parameters, as when they were saved; None if that is not known
    saved_device: Callable[[KeyPath], str | None]
    placed: dict[object, Tensor]  # by their stored memory, so that one which several parameters share stays one

    def __call__(self, loaded: Any, stored: Any, path: KeyPath) -> Any:
        if isinstance(loaded, Tensor) and isinstance(stored, Tensor) and loaded.shape == stored.shape:
            tensor = self._tensor(loaded, stored, path)
            if not memory.has_own_address(stored) or not stored.numel():
                return tensor
            key = stored.data_ptr(), stored.shape, stored.stride(), tensor.dtype, tensor.device
            return self.placed.setdefault(key, tensor)
        if isinstance(stored, str):  # torch takes it for a sequence to cast, and spoils it
            return stored
        loaded_items, stored_items = children(loaded), dict(children(stored) or ())
        if loaded_items is None or not stored_items:
            return loaded
        items = [
            (key, self(value, stored_items[key], (*path, key)) if key in stored_items else value)
            for key, value in loaded_items
        ]
        return with_children(stored if type(stored) is collections.deque else loaded, items)  # for its maxlen

    def _tensor(self, loaded: Tensor, stored: Tensor, path: KeyPath) -> Tensor:
        device = loaded.device
        if (saved := self.saved_device(path)) is not None:
            device = torch.device("cpu") if saved == "cpu" else self.parameter.device
        if loaded.dtype == self.parameter.dtype != stored.dtype and not self._needs_the_cast(stored):
            return stored.to(device)
        return loaded.to(device)

    def _needs_the_cast(self, stored: Tensor) -> bool:
        """Whether torch's cast must stay, because the user has changed the model's dtype since the save."""
        if self.dtypes_are_the_same is not None:
            return not self.dtypes_are_the_same and stored.shape == self.parameter.shape
        return _is_torchs_own(self.optimizer) and stored.shape == self.parameter.shape  # theirs have its dtype


def place_step_counts(optimizer: Any, number: int) -> None:
    """After a group's ``fused`` or ``capturable`` has changed. With either, all its state is beside the parameters."""
    inner = holder_of_moments(optimizer)
    group = optimizer.param_groups[number]
    for parameter in group["params"]:
        state = inner.state.get(parameter, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and (group.get("fused") or group.get("capturable")):
                state[key] = value.to(parameter.device)
            elif isinstance(value, Tensor) and key == "step":
                state[key] = value.cpu()


def _reuse_tensor_settings(groups_before: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
    """Put each loaded value into the tensor that the group had, which the loop or a CUDA graph may hold too."""
    filled: set[int] = set()  # groups may start with one tensor for all
    for before, group in zip(groups_before, groups, strict=False):
        for key, loaded in group.items():
            own = before.get(key)
            if isinstance(own, Tensor) and isinstance(loaded, Tensor) and own.shape == loaded.shape:
                loaded = loaded.to(own.device)
                if own.dtype == loaded.dtype and (id(own) not in filled or torch.equal(own, loaded)):
                    own.detach().copy_(loaded)
                    filled.add(id(own))
                    group[key] = own
                else:
                    group[key] = loaded

"""Optimizers. Their own ``load_state_dict`` is not exact, and ZeRO's ``state_dict`` would take a collective."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._files.trees import KeyPath, children, with_children
from ..collect import Collector
from ..plan import Item, Plan
from ..saved import Record, name_of
from .stateful import LATEST_HINT, StatefulHandler, groups_kept

_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg")


class _Content(NamedTuple):
    state: Mapping[str, Any]
    parameter_dtypes: list[str] | None  # at the save; None if the checkpoint does not say
    saved_device: Callable[[KeyPath], str | None]  # by the keys within the state dict; None if it does not say


class OptimizerHandler(StatefulHandler):
    """An optimizer whose state dict is not laid out like torch's is loaded like any other object."""

    def matches(self, value: object) -> bool:
        return isinstance(value, Optimizer)

    def state_of(self, value: Any) -> object:
        return _own_share(value) if is_zero(value) else value.state_dict()

    def collect(self, value: Optimizer, path: KeyPath, record: Record, collector: Collector) -> object:
        record["dtypes"] = parameter_dtypes(value)
        return super().collect(value, path, record, collector)

    def check(self, live: Optimizer, item: Item, plan: Plan) -> object:
        if not has_usual_form(item.stored):
            return super().check(live, item, plan)
        plan.restored[item.path] = live
        stored = dict(item.stored)
        if plan.keeps_fresh((*item.path, "state")):
            stored["state"] = {}
        state = {key: plan.visit(value, (*item.path, key)) for key, value in stored.items() if key != "state"}
        state["state"] = plan.children((*item.path, "state"), stored["state"], {})
        return _Content(state, item.record.get("dtypes"), lambda keys: plan.devices.saved_type((*item.path, *keys)))

    def restore(self, live: Optimizer, content: object) -> None:
        if not isinstance(content, _Content):
            super().restore(live, content)
            return
        with groups_kept(live):
            _load(live, content)


def name_parameters(optimizer: Optimizer, paths: Mapping[int, KeyPath]) -> list[str]:
    """Name each parameter, for ``Record["parameters"]``. ``paths`` are those of the state's tensors, by their id."""
    return [name_of(paths.get(id(parameter), ())) for parameter in parameters_of(optimizer)]


def check_parameters(optimizer: Optimizer, path: KeyPath, plan: Plan, tensors: Mapping[str, Tensor]) -> None:
    """torch matches the moments to the parameters by position, and checks little. ``tensors`` are the state's."""
    stored, name = plan.saved.value_at(path), name_of(path)
    if not has_usual_form(stored):
        return
    try:
        _check_groups(optimizer, stored)
    except ValueError as error:
        raise ValueError(f"{name!r}: {error}") from None
    names_now = {id(tensor): name for name, tensor in tensors.items()}
    saved_weights = {id(each) for at, each in plan.module_tensors.items() if plan.saved.value_at(at) is not None}
    saved_names = plan.saved.layout.records.get(path, {}).get("parameters", [])
    indices = [index for group in stored["param_groups"] for index in group["params"]]
    for number, (index, parameter) in enumerate(zip(indices, parameters_of(optimizer), strict=True)):
        was = saved_names[number] if number < len(saved_names) else ""
        if number < len(saved_names) and not was and id(parameter) in saved_weights & names_now.keys():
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


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """An optimizer's parameters, in the order in which its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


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


def _load(optimizer: Optimizer, content: _Content) -> None:
    """``load_state_dict``, after which the tensors have their saved dtypes, and a tensor ``lr`` is the one it was."""
    state = content.state
    dtypes_are_the_same = None
    if content.parameter_dtypes is not None:
        dtypes_are_the_same = content.parameter_dtypes == parameter_dtypes(optimizer)
    zero: Any = optimizer if is_zero(optimizer) else None
    if zero is not None:
        state = _share_of_this_rank(zero, state)
        optimizer = zero.optim
    groups_before = [dict(group) for group in optimizer.param_groups]
    optimizer.load_state_dict(dict(state))
    indices = [index for group in state["param_groups"] for index in group["params"]]
    for index, parameter in zip(indices, parameters_of(optimizer), strict=False):
        if index in state["state"] and parameter in optimizer.state:
            undo = _CastUndoer(optimizer, parameter, dtypes_are_the_same, content.saved_device)
            restored = undo(optimizer.state[parameter], state["state"][index], ("state", index))
            optimizer.state[parameter].update(restored)
    _reuse_tensor_settings(groups_before, optimizer.param_groups)
    if zero is not None:  # the outer groups are the ones that count: each step copies them inward
        for outer, inner in zip(zero.param_groups, optimizer.param_groups, strict=True):
            outer.update({key: value for key, value in inner.items() if key not in ("params", "param_names")})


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

    def __call__(self, loaded: Any, stored: Any, path: KeyPath) -> Any:
        if isinstance(loaded, Tensor) and isinstance(stored, Tensor) and loaded.shape == stored.shape:
            return self._tensor(loaded, stored, path)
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

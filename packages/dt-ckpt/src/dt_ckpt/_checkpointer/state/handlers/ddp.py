"""What DistributedDataParallel remembers from one step to the next: its buckets, and whether to broadcast buffers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...._core.rank import live_distributed
from ...._torch_files.torch_internals import own_children
from ... import buckets, torch_internals
from ..nodes import Turn, Write
from ..saved import DdpState


class _FirstBackward:
    """Records the order of the gradients in the backward pass from which DDP takes its buckets."""

    def __init__(self, wrapped: DistributedDataParallel) -> None:
        self.order: list[str] = []
        self._wrapped = weakref.ref(wrapped)
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._note, name))
            for name, parameter in buckets.reduced_parameters(wrapped).items()
        ]

    def _note(self, name: str, parameter: Tensor) -> None:
        wrapped = self._wrapped()
        if wrapped is not None and wrapped.require_backward_grad_sync:
            self.order.append(name)
        if wrapped is None or len(self.order) == len(self._hooks):
            self.finish(self.order)

    def finish(self, order: list[str]) -> None:
        self.order = order
        for hook in self._hooks:
            hook.remove()


_FIRST_BACKWARDS: weakref.WeakKeyDictionary[DistributedDataParallel, _FirstBackward] = weakref.WeakKeyDictionary()


def _wrappers_in(module: nn.Module) -> Iterator[DistributedDataParallel]:
    if isinstance(module, DistributedDataParallel):
        yield module
    else:
        for child in own_children(module).values():
            yield from () if child is None else _wrappers_in(child)


def _will_regroup(wrapped: DistributedDataParallel) -> bool:
    has_other_rules = wrapped.find_unused_parameters or wrapped.static_graph
    return not has_other_rules and torch_internals.has_first_buckets(wrapped) and buckets.can_regroup(wrapped)


def collect(module: nn.Module) -> list[DdpState]:
    """The state of each wrapper in a module. One that is met for the first time is watched from here on."""
    states = []
    for wrapped in _wrappers_in(module) if live_distributed() else ():
        if wrapped not in _FIRST_BACKWARDS and _will_regroup(wrapped):
            _FIRST_BACKWARDS[wrapped] = _FirstBackward(wrapped)
        order = _FIRST_BACKWARDS[wrapped].order if wrapped in _FIRST_BACKWARDS else []
        states.append(DdpState(gradient_order=list(order), syncs_buffers=wrapped.require_forward_param_sync))
    return states


def writes(module: nn.Module, states: list[DdpState]) -> Iterator[Write]:
    """Regrouping runs the communication hook, so it comes before that hook's state is restored."""
    for state, wrapped in zip(states, _wrappers_in(module), strict=False):
        yield Write(functools.partial(_restore, wrapped, state), Turn.FIRST)


def _restore(wrapped: DistributedDataParallel, state: DdpState) -> None:
    wrapped.require_forward_param_sync = state["syncs_buffers"]
    parameters, order = buckets.reduced_parameters(wrapped), state["gradient_order"]
    watcher = _FIRST_BACKWARDS.get(wrapped)
    if watcher is not None and not watcher.order and sorted(order) == sorted(parameters):
        watcher.finish(order)
        buckets.regroup(wrapped, [parameters[name] for name in order])

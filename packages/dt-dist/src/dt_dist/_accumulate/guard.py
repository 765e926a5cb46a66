"""Refuses an optimizer's step with gradients that ``accumulate`` has not finished, or has never seen."""

from __future__ import annotations

import functools
import weakref

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._core.collectives.agreement import summary

LEFT_EARLY = "the inner loop was left early, by an exception, break or return. Each microbatch must run."


class StepGuard:
    """An optimizer hook that refuses a step with gradients that are not the mean over all microbatches."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by id
        self._unfinished: set[int] = set()

    def begin(self, parameters: list[Tensor]) -> None:
        """Their gradients are incomplete from now on."""
        self._unfinished.update(map(id, parameters))
        if not self._unfinished.issubset(self._known):
            self._known.update({id(parameter): parameter for parameter in parameters})

    def finish(self, parameters: list[Tensor]) -> None:
        """Their gradients are the step's."""
        self._unfinished.difference_update(map(id, parameters))

    def __call__(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        """Check an optimizer that is about to step."""
        own = {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}
        if not (known := own.keys() & self._known):
            return
        if not known.isdisjoint(self._unfinished):
            raise RuntimeError(f"accumulate: the optimizer steps within the inner loop, or {LEFT_EARLY}")
        for parameter in (own[key] for key in own.keys() - known):
            if parameter.grad is not None:
                raise RuntimeError(
                    f"accumulate: the optimizer has a {summary(parameter)} whose gradient has not been averaged. Pass "
                    "its module too, as in accumulate([model, head], ...). Put a lone tensor in an nn.ParameterList."
                )


@functools.cache
def step_guard() -> StepGuard:
    """The process's one, which all optimizers call from then on."""
    guard = StepGuard()
    register_optimizer_step_pre_hook(torch.compiler.disable(guard.__call__))
    return guard

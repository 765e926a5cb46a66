"""Watches optimizer steps, to know which gradients are still to be used and which modules train in ``eval()``."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..._torch_files.weights import wrapped_module
from ..torch_internals import write_count


class StepWatcher:
    """It keeps nothing alive. A step that it misses only makes the checkpoint hold gradients that it need not."""

    def __init__(self) -> None:
        self._hooks: dict[int, tuple[weakref.ref[Optimizer], RemovableHandle]] = {}
        self._used: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by parameter: its gradient and its write count
        self._modules: list[weakref.ref[nn.Module]] = []
        self._stepped_in_eval: set[int] = set()

    def watch(self, optimizers: Iterable[Optimizer], modules: Iterable[nn.Module]) -> None:
        """Watch these optimizers too, and these modules in place of the earlier ones."""
        self._modules = [weakref.ref(module) for module in modules]
        for optimizer in optimizers:
            known = self._hooks.get(id(optimizer))
            if known is None or known[0]() is not optimizer:
                with contextlib.suppress(AttributeError):  # a wrapper that has not called Optimizer.__init__
                    hook = optimizer.register_step_post_hook(self._after_step)
                    self._hooks[id(optimizer)] = weakref.ref(optimizer), hook

    def stop(self) -> None:
        """Take the hooks off the optimizers."""
        for _, hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():  # the compiler would trace this hook, and compile the step again each time
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    self._used[id(parameter)] = weakref.ref(gradient), write_count(gradient)
        self.note_modes()

    def note_modes(self) -> None:
        """Record the modules' present modes as the ones that they train in."""
        modules = (reference() for reference in self._modules)
        self._stepped_in_eval = {id(module) for module in modules if module is not None and not module.training}

    def has_used(self, parameter: Tensor, gradient: Tensor) -> bool:
        """Whether a step has seen this gradient, and nothing has written to it since."""
        used = self._used.get(id(parameter))
        return used is not None and used[0]() is gradient and used[1] == write_count(gradient)

    def is_validating(self, module: nn.Module) -> bool:
        """Whether all of a module is in ``eval()``, and was not at the last step.

        A module that no optimizer trains, such as a teacher, is validating only along with one that is trained.
        """
        if not self._has_just_gone_into_eval(module):
            return False
        optimizers = filter(None, (reference() for reference, _ in self._hooks.values()))
        trained = {id(each) for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}
        modules = [module, *(other for reference in self._modules if (other := reference()) is not None)]
        in_eval = filter(self._has_just_gone_into_eval, modules)
        return not trained or any(
            id(each) in trained for other in in_eval for _, each in nn.Module.named_parameters(other)
        )

    def _has_just_gone_into_eval(self, module: nn.Module) -> bool:
        layers = (layer for layer in module.modules() if wrapped_module(layer) is None)  # a wrapper has a mode too
        return id(module) not in self._stepped_in_eval and not any(layer.training for layer in layers)

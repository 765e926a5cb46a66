"""Tells the probe where the script is between two optimizer steps, by Python's trace function.

It is on only from a step until the next forward pass that trains. torch.compile would trace a forward hook or skip it,
and so compile the script differently.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.data import DataLoader

from .loops import callers, loops_around
from .records import Loop
from .torch_internals import is_compiled_call

_MODULE_CALL = nn.Module.__call__.__code__
_BACKWARD_CALLS = (torch.autograd.backward.__code__, torch.autograd.grad.__code__)
_TORCH_SAVE = torch.save.__code__
_LOADER_START = DataLoader.__iter__.__code__


class Listener(Protocol):
    """What a ``Tracer`` calls."""

    def on_loop(self, loop: Loop, frame: FrameType, *, is_leaving: bool) -> None: ...

    def on_loader(self, loader: object) -> None: ...

    def on_torch_save(self, content: object) -> None: ...

    def on_forward(self, frame: FrameType, inputs: object) -> None: ...


class Tracer:
    """Reports each new round of the ``loops`` and each exit from them, each start of a loader, and the forward pass."""

    def __init__(self, listener: Listener, loops: list[Loop]) -> None:
        self._listener = listener
        self.loops = loops
        self._files: set[str] = set()

    def start(self) -> None:
        """Trace this thread, and also its frames that are running already."""
        self._files = {loop.file for loop in self.loops}
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            frame.f_trace = self._line_tracer(frame)
            frame = frame.f_back
        sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Callable[..., Any] | None:
        code = frame.f_code
        if code is _MODULE_CALL:
            module = frame.f_locals["self"]
            begins = torch.is_grad_enabled() and module.training and _has_trained_parameters(module)
        elif code is _LOADER_START:
            self._listener.on_loader(frame.f_locals["self"])
            return None
        elif code is _TORCH_SAVE:
            self._listener.on_torch_save(frame.f_locals["obj"])
            return None
        elif code.co_filename in self._files:
            return self._line_tracer(frame)
        else:
            begins = code in _BACKWARD_CALLS or (is_compiled_call(code) and torch.is_grad_enabled())
        if begins and torch.utils.data.get_worker_info() is None and self._is_in_the_loop(frame):
            sys.settrace(None)
            inputs = [frame.f_locals.get(name) for name in ("args", "kwargs")]
            self._listener.on_forward(frame, inputs)
        return None

    def _is_in_the_loop(self, frame: FrameType) -> bool:
        """A warm-up pass is not. While the loops around the optimizer step are unknown, any loop will do."""
        around = (loop for caller in callers(frame) for loop in loops_around(caller))
        return any(loop in self.loops or not self.loops for loop in around)

    def _line_tracer(self, frame: FrameType) -> Callable[..., Any] | None:
        code = frame.f_code
        loops = [loop for loop in self.loops if (loop.file, loop.function) == (code.co_filename, code.co_name)]
        previous = frame.f_lineno or 0

        def on_line(frame: FrameType, event: str, argument: object) -> Callable[..., Any]:
            nonlocal previous
            line = frame.f_lineno if event == "line" else 0
            for loop in reversed(loops) if event != "exception" else ():
                if loop.header <= previous < loop.first <= line <= loop.last:
                    self._listener.on_loop(loop, frame, is_leaving=False)
                elif loop.header <= previous <= loop.last and not loop.header <= line <= loop.last:
                    self._listener.on_loop(loop, frame, is_leaving=True)
            previous = line or previous
            return on_line

        return on_line if loops else None


def _has_trained_parameters(module: nn.Module) -> bool:
    return any(parameter.requires_grad for _, parameter in nn.Module.named_parameters(module))

"""This folder's uses of private names of torch. Each is looked up when it is needed, and has a test."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

_STANDARD_ATTRIBUTES = frozenset(vars(nn.Module()))


def is_compiled_call(code: CodeType) -> bool:
    """Whether this is the code through which a compiled function or module is entered."""
    if not code.co_filename.endswith("eval_frame.py"):
        return False
    if torch.__version__ >= "2.8":
        return code.co_name == "compile_wrapper"
    # torch.compiler.disable, which wraps an optimizer's methods, has a function of the same name.
    return code.co_name == "_fn" and "cleanups" in code.co_varnames


def has_compiled() -> bool:
    """Whether torch.compile has made a graph in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and utils.counters.get("stats", {}).get("unique_graphs", 0) > 0


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """``torch.compiler.disable``, which would import the compiler at once."""
    wrapped: Callable[..., Any] = torch._compile._disable_dynamo(lambda *args: function(*args))  # it marks it
    return wrapped


class ModuleContents(NamedTuple):
    """What a module holds itself, by name."""

    saved: dict[str, object]  # parameters, persistent buffers and children
    unsaved_buffers: dict[str, object]
    attributes: dict[str, object]  # but for those that every module has


def module_contents(module: nn.Module) -> ModuleContents:
    """Read what a module holds, without calling any of its methods."""
    own = vars(module)
    unsaved = {name: buffer for name, buffer in own["_buffers"].items() if name in own["_non_persistent_buffers_set"]}
    buffers = {name: buffer for name, buffer in own["_buffers"].items() if name not in unsaved}
    names = sorted(name for name in own.keys() - _STANDARD_ATTRIBUTES if not name.startswith("__composable_api"))
    return ModuleContents(
        {**own["_parameters"], **buffers, **own["_modules"]}, unsaved, {name: own[name] for name in names}
    )


class DispatchMode(TorchDispatchMode):
    """While it is entered, ``run`` gets each operation on plain tensors, in the backward pass too."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (torch.Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # a DTensor or the like then runs its local operations, which come here
        return self.run(func, args, kwargs or {})

    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """It has to call the operation, and return its result."""
        raise NotImplementedError


class Signature(NamedTuple):
    """What an operation's schema says."""

    name: str
    is_collective: bool
    arguments: list[str]
    written: set[str]
    only_written: set[str]  # such as `out`


@functools.cache
def signature_of(operation: Any) -> Signature:
    """Read an operation's schema."""
    schema = operation._schema
    namespace, _, name = schema.name.partition("::")
    written = [each for each in schema.arguments if each.alias_info is not None and each.alias_info.is_write]
    names, outs = {each.name for each in written}, {each.name for each in written if each.kwarg_only}
    return Signature(name, "c10d" in namespace, [each.name for each in schema.arguments], names, outs)


def innermost_frame_of(thread: int) -> FrameType | None:
    """Where another thread is."""
    return sys._current_frames().get(thread)

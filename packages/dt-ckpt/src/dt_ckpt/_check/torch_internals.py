"""This folder's uses of private names of torch. Each is looked up when it is needed, and has a test."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn

from .._checkpointer.torch_internals import own_attributes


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
    return ModuleContents({**own["_parameters"], **buffers, **own["_modules"]}, unsaved, own_attributes(module))

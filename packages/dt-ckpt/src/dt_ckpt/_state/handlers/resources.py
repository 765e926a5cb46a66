"""What a checkpoint cannot hold: functions, classes, locks, files and groups, which stay as they were built, and
objects whose state lives in C or in another process, which are refused."""

from __future__ import annotations

import functools
import gc
import io
import itertools
import logging
import re
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

from ..._files.trees import SCALARS, KeyPath
from ..collect import Collector
from ..plan import Item, Plan
from ..saved import ABSENT, ATTRIBUTES, FROZEN, OBJECT, RESOURCE, STATEFUL, Record, is_entry, name_of
from .base import Handler

_FUNCTIONS = (
    type,
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    types.MethodWrapperType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    functools.partial,
)
_BASES = (*_FUNCTIONS, types.ModuleType, weakref.ref, io.IOBase, threading.Thread, logging.Filterer)
# Objects of the classes in these modules, and in the modules below them, serve the process and not the run.
_MODULES = (
    *("_thread", "threading", "multiprocessing.synchronize", "concurrent", "asyncio", "_asyncio", "contextlib"),
    *("logging", "tempfile", "weakref", "_weakrefset", "re", "inspect", "typing", "functools", "operator"),
    *("torch", "tqdm", "rich", "tensorboard", "tensorboardX", "wandb", "mlflow", "pygame", "matplotlib"),
)
_STATE_IN_TORCH = ("torch.distributed.algorithms", "torch.distributions", "torch.quasirandom", "torch.utils.data")
_DT_MODULE = re.compile(r"\bdt_(ckpt|dist|log|rand)($|\._|\.compat)")  # it may be vendored


def _is_below(module: str, parents: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(tuple(f"{parent}." for parent in parents))


def is_resource(value: object) -> bool:
    """Whether a value stays as it was built."""
    kind = type(value)
    if issubclass(kind, _BASES) or kind.__name__ == "ufunc":
        return True
    module = str(kind.__module__)
    is_of_dt = _DT_MODULE.search(module) is not None
    return is_of_dt or (_is_below(module, _MODULES) and not _is_below(module, _STATE_IN_TORCH))


def describe_function(value: Any) -> str:
    """Its name, and the numbers and words that it is bound to. For another resource, the name of its type."""
    bound: list[object] = []
    if isinstance(value, functools.partial):
        name, bound = f"partial of {describe_function(value.func)}", [*value.args, *value.keywords.values()]
    elif isinstance(value, types.FunctionType):
        is_lambda = value.__name__ == "<lambda>"
        name = f"the lambda on line {value.__code__.co_firstlineno}" if is_lambda else value.__qualname__
        bound = [*(value.__defaults__ or ()), *itertools.chain(*map(gc.get_referents, value.__closure__ or ()))]
    else:
        name = str(value.__qualname__ if issubclass(type(value), _FUNCTIONS) else type(value).__name__)
    scalars = [repr(each) for each in bound if type(each) in SCALARS]
    return f"{name} with {', '.join(scalars)}" if scalars else name


def leave_as_built(value: object, path: KeyPath, record: Record, collector: Collector) -> None:
    """Record that a value is not stored."""
    record["kind"] = RESOURCE
    if origin := collector.built.origin_of(value, path):
        record["origin"] = origin
    else:
        record["class_name"] = describe_function(value)
        record["is_callable"] = issubclass(type(value), _FUNCTIONS)


class ResourceHandler(Handler):
    """In the user's own containers, all but functions are refused, since they would look as if they were saved."""

    kind = RESOURCE
    has_identity = False

    def matches(self, value: object) -> bool:
        return is_resource(value)

    def describe(self, value: object) -> str:
        return "function" if issubclass(type(value), _FUNCTIONS) else type(value).__name__

    def collect(self, value: object, path: KeyPath, record: Record, collector: Collector) -> object:
        is_in_an_object = ATTRIBUTES in path or not {OBJECT, FROZEN, STATEFUL}.isdisjoint(collector.parents)
        if is_in_an_object or (issubclass(type(value), _FUNCTIONS) and not is_entry(path)):
            leave_as_built(value, path, record, collector)
            return None
        return value  # check_saveable refuses it, unless the user has allowed torch to load it

    def build(self, item: Item, plan: Plan) -> object:
        if "origin" in item.record:
            return plan.built_at(item.record["origin"])
        first, saved = item.template, item.record["class_name"]
        has_function = first is not ABSENT and issubclass(type(first), _FUNCTIONS)
        if has_function and describe_function(first) == saved:
            return first
        # A module makes again what it has added to itself, such as a kernel that it compiles at its first call.
        is_added = ATTRIBUTES in item.path and not has_function and not plan.was_none(item.path)
        if not item.record["is_callable"] or is_added:
            return ABSENT
        if not plan.may_be_missing(item.path):
            name = name_of(item.path)
            raise ValueError(
                f"the run has set {name!r} to {saved}, and a checkpoint cannot hold a function or a class. Set it "
                f"before resume() too, or pass resume(allow_missing=[{name!r}]) if the loop sets it again."
            )
        return ABSENT


class OpaqueHandler(Handler):
    """All that no other handler matches. Among a module's attributes that is a tool, such as a tokenizer."""

    has_identity = False

    def matches(self, value: object) -> bool:
        return True

    def collect(self, value: object, path: KeyPath, record: Record, collector: Collector) -> object:
        if ATTRIBUTES not in path:
            return value  # check_saveable refuses it, unless the user has allowed torch to load it
        if OBJECT not in collector.parents and issubclass(type(value), Iterator):
            raise TypeError(
                f"Cannot save {name_of(path)!r}: the position of this {type(value).__name__} cannot be read. Keep a "
                "count in its place, or keep it outside the module."
            )
        leave_as_built(value, path, record, collector)
        return None

    def build(self, item: Item, plan: Plan) -> object:
        return item.stored

"""Fingerprints all that the user's frames can reach, within bounds, and without running the user's code.

The walk enters the user's own objects, containers, closures and modules. Of a library's objects it enters only those
that hold training state, and looks in the others for objects of the user's: the insides of loader iterators, loggers
and progress bars differ after any resume. Types are tested with ``issubclass(type(x))``, because ``isinstance`` would
run a ``__class__`` property.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import itertools
import logging
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from . import fingerprints
from .fingerprints import NUMPY_ARRAYS, is_generator
from .loops import assignments, callers
from .records import INPUT, Fingerprint, Kind, Node, Variables
from .torch_internals import module_contents
from .user_code import DT_PACKAGES, UserCode

_DEEPEST = 30
_MOST_VALUES = 100_000
_MOST_ITEMS = 200  # of one container: its first and its last hundred
_MOST_UNRELATED_ITEMS = 20  # a dict up to this size is taken for a set of variables, each a suspect of its own
_MOST_BYTES_EACH = 8 << 20
_MOST_BYTES = 1 << 30
_MOST_LIBRARY_PARTS = 1000  # that are searched in one of its objects
_WRAPPER_MODULES = ("torch.nn.parallel", "torch._dynamo", "torch.distributed")  # their attributes are bookkeeping

Contents = dict[str, object]  # by label


class _Scope(NamedTuple):
    variables: Contents
    lines: dict[str, tuple[str, int]]


class _Leaf(NamedTuple):
    """A value whose kind its owner knows."""

    kind: Kind
    value: object


class _Pending(NamedTuple):
    value: object
    node: Node
    path: str
    depth: int


def _is(value: object, *kinds: type) -> bool:
    return issubclass(type(value), kinds)


def attributes_of(value: object) -> dict[str, object]:
    """The attributes in an object's slots and its ``__dict__``. No property or ``__getattr__`` is run."""
    kind = type(value)
    found: dict[str, object] = {}
    for name, slot in (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()):
        if type(slot) is types.MemberDescriptorType:
            with contextlib.suppress(AttributeError):  # it is not set
                found[name] = slot.__get__(value)
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return found
    return found if own is value else found | dict(own)


def _dotted(attributes: Mapping[str, object]) -> Contents:
    return {f".{name}": value for name, value in attributes.items() if not name.startswith("__")}


def _scope(variables: Mapping[str, object], code: types.CodeType | None = None) -> _Scope:
    named = {name: value for name, value in variables.items() if name.isidentifier() and name.strip("_")}
    lines = {}
    if code is not None:
        assigned = assignments(code, "STORE_")
        lines = {name: (code.co_filename, assigned.get(name, code.co_firstlineno)) for name in named}
    return _Scope({name: value for name, value in named.items() if name[:2] != "__"}, lines)


def _attribute_lines(kind: type) -> dict[str, tuple[str, int]]:
    start = vars(kind).get("__init__")
    if type(start) is not types.FunctionType or not os.path.exists(start.__code__.co_filename):
        return {}
    code = start.__code__
    return {f".{name}": (code.co_filename, line) for name, line in assignments(code, "STORE_ATTR").items()}


def _scope_name(code: types.CodeType) -> str:
    name = "global" if code.co_name == "<module>" else f"{code.co_name}()"
    return f"{os.path.basename(code.co_filename)}, {name}"


def read_variables(
    frame: types.FrameType,
    user: UserCode,
    saved: Iterable[object],
    inputs: object = None,
    written: Iterable[object] = (),
) -> Variables:
    """Record the variables of ``frame`` and its callers.

    ``saved`` are the Checkpointer's entries, and ``written`` is what ``torch.save`` has been given.
    """
    scopes: Contents = {}
    for caller in reversed(list(callers(frame))):
        if user.has_globals(caller.f_globals):
            scopes.setdefault(f"{os.path.basename(caller.f_code.co_filename)}, global", _scope(caller.f_globals))
            scopes[_scope_name(caller.f_code)] = _scope(caller.f_locals, caller.f_code)
    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType and user.has_globals(vars(module)):
            scopes.setdefault(f"{os.path.basename(vars(module).get('__file__') or '')}, global", _scope(vars(module)))
    rngs = {name: _Leaf("global RNG", found) for name, found in fingerprints.of_global_rngs().items()}
    scopes["the process"] = _Scope({**rngs, INPUT: inputs}, {})
    walk = _Walk(user)
    walk.run(scopes)
    walk.mark_as_saved(saved)
    walk.mark_as_written(written)
    return Variables(walk.graph, walk.left_out)


class _Walk:
    """Breadth first, so that the bounds cut off what is furthest from a variable."""

    def __init__(self, user: UserCode) -> None:
        self.graph: list[Node] = []
        self.left_out: list[str] = []
        self._user = user
        self._numbers: dict[int, int] = {}  # of nodes, by their value's id
        self._alive: list[object] = []  # so that no id is used again
        self._bytes = 0

    def run(self, scopes: Contents) -> None:
        self.graph.append(Node("object"))
        pending = collections.deque([_Pending(scopes, self.graph[0], "", 0)])
        while pending:
            value, node, path, depth = pending.popleft()
            try:
                contents = scopes if depth == 0 else self._describe(value, node, path)
            except Exception as error:  # a lazy parameter, say
                self.left_out.append(f"{path} ({type(error).__name__})")
                continue
            if contents and (depth >= _DEEPEST or len(self.graph) + len(contents) > _MOST_VALUES):
                self.left_out.append(f"{path} ({'too deep' if depth >= _DEEPEST else 'too many values'})")
                continue
            for label, child in contents.items():
                if id(child) not in self._numbers or _is(child, *fingerprints.SCALARS):
                    self._numbers[id(child)] = len(self.graph)
                    self._alive.append(child)
                    self.graph.append(Node("object"))
                    inner_path = label if node.kind == "scope" else path + label
                    pending.append(_Pending(child, self.graph[-1], inner_path, depth + 1))
                node.children[label] = self._numbers[id(child)]

    def mark_as_saved(self, entries: Iterable[object]) -> None:
        numbers = [self._numbers[id(entry)] for entry in entries if id(entry) in self._numbers]
        while numbers:
            node = self.graph[numbers.pop()]
            if not node.is_saved and node.kind != "scope":
                node.is_saved = True
                # A saved object may well point to a model or the like that it does not save.
                numbers += [n for n in node.children.values() if node.kind != "stateful" or self.graph[n].is_plain]

    def mark_as_written(self, contents: Iterable[object]) -> None:
        for number in filter(None, (self._numbers.get(id(content)) for content in contents)):
            self.graph[number].is_written = True

    def _describe(self, value: Any, node: Node, path: str) -> Contents:
        """Fill in the node, and return what the value holds."""
        kind: Kind | None = None
        if type(value) is _Leaf:
            kind, value = value
        if type(value) is _Scope:
            node.kind, node.lines = "scope", value.lines
            return value.variables
        contents: Contents = {}
        if type(value) is Fingerprint:
            node.digest, node.brief = value
        elif _is(value, *fingerprints.SCALARS):
            node.kind = "clock" if fingerprints.is_clock_reading(value) else "scalar"
            node.digest, node.brief = fingerprints.of_scalar(value)
        elif is_generator(value):
            node.kind = "generator"
            node.digest, node.brief = fingerprints.of_generator(value)
        elif _is(value, torch.Tensor, *NUMPY_ARRAYS):
            node.kind = "tensor"
            node.digest, node.brief = self._array(value, path)
            if _is(value, torch.Tensor) and value.is_leaf and (value.requires_grad or _is(value, nn.Parameter)):
                contents = {
                    ".requires_grad": _Leaf("mode", value.requires_grad),
                    ".grad": _Leaf("gradient", value.grad),
                }
        elif _is(value, dict, list, tuple, collections.deque, set, frozenset):
            contents = self._items(value, node, path)
        else:
            node.digest = node.brief = type(value).__name__
            node.kind, contents = self._insides(value)
            node.lines = _attribute_lines(type(value)) if self._user.has_class(type(value)) else {}
        node.kind = kind or node.kind
        return contents

    def _array(self, value: Any, path: str) -> Fingerprint:
        whole = fingerprints.local_part(value)
        is_dense = _is(whole, *NUMPY_ARRAYS) or whole.layout == torch.strided
        is_a_data_file = _is(value, *NUMPY_ARRAYS) and getattr(value, "mode", None) == "r"
        if is_a_data_file or not is_dense:  # the size of a sparse tensor is unknown
            return Fingerprint("", "")
        part = fingerprints.first_part(whole, _MOST_BYTES_EACH if self._bytes < _MOST_BYTES else 64)
        self._bytes += part.nbytes
        if part is not whole:
            self.left_out.append(f"{path} (all but its first {part.nbytes:,} bytes)")
        return fingerprints.of_array(part, tuple(value.shape))

    def _items(self, value: Any, node: Node, path: str) -> Contents:
        base: Any = next(kind for kind in (dict, list, tuple, collections.deque, set, frozenset) if _is(value, kind))
        count = base.__len__(value)
        node.kind, node.digest, node.brief = "collection", f"{base.__name__} {count}", f"length {count}"
        if base in (set, frozenset):
            members = [repr(member) for member in base.__iter__(value) if _is(member, *fingerprints.SCALARS)]
            node.digest += fingerprints.of_scalar(sorted(members)).digest if count <= _MOST_VALUES else ""
            return {}
        remaining: Iterator[tuple[object, object]]
        remaining = iter(dict.items(value)) if base is dict else enumerate(base.__iter__(value))
        items = [*itertools.islice(remaining, _MOST_ITEMS // 2), *collections.deque(remaining, _MOST_ITEMS // 2)]
        if count > _MOST_ITEMS:
            self.left_out.append(f"{path} (all but {_MOST_ITEMS} of its items)")
        contents = {}
        for position, (key, item) in enumerate(items):
            contents[f"[{key!r}]" if _is(key, str, int) else f"[key {position}]"] = item
        holds_only_arrays = all(_is(item, torch.Tensor, *NUMPY_ARRAYS) for item in contents.values())
        if base is dict and count <= _MOST_UNRELATED_ITEMS and not holds_only_arrays:
            node.kind = "object"
        if self._user.has_class(type(value)):
            contents |= _dotted(attributes_of(value))
        return contents

    def _insides(self, value: Any) -> tuple[Kind, Contents]:
        kind = type(value)
        if _is(value, types.FunctionType, types.MethodType, types.GeneratorType, functools.partial):
            return "object", self._captured(value)
        if _is(value, type):
            return "object", _dotted(vars(value)) if self._user.has_class(value) else {}
        if _is(value, nn.Module):
            return "module", self._module(value)
        if _is(value, torch.optim.Optimizer):
            return "stateful", _optimizer(value)
        if _is(value, DataLoader):
            attributes = attributes_of(value)
            return "loader", {f".{name}": attributes.get(name) for name in ("dataset", "sampler", "batch_sampler")}
        is_stateful = hasattr(kind, "load_state_dict") and hasattr(kind, "state_dict")
        is_environment = hasattr(kind, "reset") and hasattr(kind, "step")
        node_kind: Kind = "stateful" if is_stateful or is_environment else "object"
        packages = kind.__module__.split(".")
        if self._user.has_class(kind):
            return node_kind, _dotted(attributes_of(value)) | {".__class__": kind}
        if is_stateful and (packages[0] == "torch" or DT_PACKAGES.intersection(packages)):
            return "stateful", _dotted(value.state_dict())  # these are known to do no more than that
        is_sampler_or_dataset = _is(value, Sampler, Dataset)
        if (
            is_stateful
            or is_environment
            or is_sampler_or_dataset
            or _is(value, argparse.Namespace, types.SimpleNamespace)
        ):
            parts = attributes_of(value).items()
            public = {name: part for name, part in parts if name[0] != "_" or is_generator(part)}
            return node_kind, _dotted(public)
        return "object", self._users_objects_in(value)

    def _users_objects_in(self, value: object) -> Contents:
        """Find the user's objects within a library's object, such as the callbacks of a framework's trainer."""
        found, parts, seen = {}, [("", value)], {id(value)}
        for path, part in parts:  # it grows
            if type(part) in (list, tuple):
                inner: Contents = {f"[{number}]": item for number, item in enumerate(part[:_MOST_ITEMS])}  # type: ignore[index]
            else:
                inner = {} if _is(part, type, types.ModuleType, logging.Logger) else _dotted(attributes_of(part))
            for label, item in inner.items():
                if id(item) not in seen and len(seen) < _MOST_LIBRARY_PARTS and not _is(item, *fingerprints.SCALARS):
                    seen.add(id(item))
                    if self._user.has_class(type(item)):
                        found[path + label] = item
                    elif not _is(item, nn.Module, torch.Tensor, Iterator):
                        parts.append((path + label, item))
        return found

    def _captured(self, value: Any) -> Contents:
        """What a callable or a suspended generator keeps."""
        if _is(value, types.MethodType):
            return {".__self__": value.__self__}
        if _is(value, functools.partial):
            return {".func": value.func, ".args": value.args, ".keywords": value.keywords}
        if _is(value, types.GeneratorType):
            frame = value.gi_frame
            is_the_users = frame is not None and self._user.has_globals(frame.f_globals)
            return {_scope_name(value.gi_code): _scope(frame.f_locals, value.gi_code)} if is_the_users else {}
        if not self._user.has_globals(value.__globals__):
            return {".__wrapped__": vars(value).get("__wrapped__")}
        cells = {}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            try:
                cells[name] = cell.cell_contents
            except ValueError:  # not set
                continue
        closure = f"{os.path.basename(value.__code__.co_filename)}, the closure of {value.__name__}()"
        return {closure: _scope(cells, value.__code__), ".__defaults__": value.__defaults__} | _dotted(vars(value))

    def _module(self, module: nn.Module) -> Contents:
        parts = module_contents(module)
        contents = _dotted(parts.saved | parts.unsaved_buffers)
        is_the_users = any(map(self._user.has_class, type(module).__mro__))
        if is_the_users or not type(module).__module__.startswith(_WRAPPER_MODULES):
            contents |= _dotted(
                {name: part for name, part in parts.attributes.items() if is_the_users or name[0] != "_"}
            )
            contents[".training"] = _Leaf("mode", vars(module)["training"])
        return contents


def _optimizer(optimizer: torch.optim.Optimizer) -> Contents:
    attributes: dict[str, Any] = attributes_of(optimizer)
    groups, state = attributes.get("param_groups", []), attributes.get("state", {})
    parameters = [parameter for group in groups for parameter in group["params"]]
    return {
        ".state": {number: state[parameter] for number, parameter in enumerate(parameters) if state.get(parameter)},
        ".param_groups": [{name: setting for name, setting in group.items() if name != "params"} for group in groups],
    }

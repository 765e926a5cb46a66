"""Loads with ``weights_only=True`` plus types that only hold data."""

from __future__ import annotations

import collections
import contextlib
import datetime
import importlib.util
import pathlib
import pickle
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.serialization import add_safe_globals, clear_safe_globals, get_safe_globals, safe_globals

from .trees import NAMESPACES, children, holds_only, values_of

_Allowed = Callable[..., object]  # a class or function that a pickle may call

_LIGHTNING_MODULES = (
    "lightning.fabric.utilities.data",
    "lightning_fabric.utilities.data",
    "lightning.pytorch.utilities.parsing",
    "pytorch_lightning.utilities.parsing",
)

_lock = threading.RLock()  # torch's allow-list belongs to the whole process


def load_harmless(source: str | BinaryIO, **options: Any) -> Any:
    """``torch.load`` with the wider allow-list. ``options`` go to it."""
    stand_ins = _StandIns()
    allowed = _data_types() | _numpy_types()
    allowed["collections.deque"] = stand_ins.deque
    allowed["collections.defaultdict"] = stand_ins.defaultdict
    with _allowing(allowed):
        content = torch.load(source, weights_only=True, **options)
    return stand_ins.replace_all(content)


def refusal_reason(error: Exception) -> str:
    """The part of torch's long message that says what it would not load."""
    if match := re.search(r"GLOBAL (\S+)", str(error)):
        return f"it needs {match[1]}"
    if match := re.search(r"WeightsUnpickler error:\s*(.*)", str(error)):
        return match[1]
    return str(error)


def explain_refusal(error: Exception) -> str:
    """Why a file was not loaded, and what would help."""
    reason = refusal_reason(error)
    trust = "If you trust the file, pass trust=True (--trust on the command line)"
    if reason.startswith("Unsupported operand"):
        return f"torch's safe reader knows only a part of pickle's protocol 2, and it uses more ({reason}). {trust}."
    needed = re.match(r"it needs (?P<package>\w+)\.", reason)
    if needed and needed["package"] not in sys.modules and not importlib.util.find_spec(needed["package"]):
        return f"{reason}, which is not installed or not on the path. Install it or add it to the path first. {trust}."
    return f"it could run code: {reason}. {trust}, or allow the class with torch.serialization.add_safe_globals."


def _data_types() -> dict[str, _Allowed]:
    """The standard library's, by the names that pickles use for them."""
    kinds: list[type] = [*NAMESPACES, range, slice, frozenset, bytes, list, dict, tuple, int, float, str, bool]
    kinds += [datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone, torch.torch_version.TorchVersion]
    allowed: dict[str, _Allowed] = {_name_of(kind): kind for kind in kinds}
    allowed.update({"builtins.xrange": range, "builtins.long": int, "builtins.unicode": str})  # protocol 2's names
    allowed.update({f"{module}.AttributeDict": dict for module in _LIGHTNING_MODULES})
    for module in ("pathlib", "pathlib._local"):
        for pure in (pathlib.PurePosixPath, pathlib.PureWindowsPath):
            is_native = isinstance(pathlib.Path(), pure)  # the other platform's concrete paths cannot be made here
            allowed[f"{module}.{pure.__name__}"] = pure
            allowed[f"{module}.{pure.__name__.removeprefix('Pure')}"] = pathlib.Path if is_native else pure
    return allowed


def _numpy_types() -> dict[str, _Allowed]:
    """Arrays, scalars and dtypes, except those that hold Python objects: their bytes would be taken for pointers."""
    allowed: dict[str, _Allowed] = {"numpy.ndarray": _refuse_array_from_buffer, "numpy.dtype": _dtype_without_objects}
    make_scalar: Any = np.float64(0).__reduce__()[0]
    for module in ("numpy.core", "numpy._core"):
        allowed[f"{module}.multiarray._reconstruct"] = lambda *args: np.empty(0, np.uint8)
        allowed[f"{module}.multiarray.scalar"] = make_scalar
    # torch sets the state only of allowed classes. No pickle can name these: a name ends at a newline.
    dtype_classes: set[type] = {type(np.dtype(code)) for code in np.typecodes["All"] if code != "O"}
    for kind in [np.ndarray, *dtype_classes]:
        allowed[f"\n{kind}"] = kind
    return allowed


def _refuse_array_from_buffer(*args: object) -> None:
    raise pickle.UnpicklingError("numpy.ndarray may not be called")


def _dtype_without_objects(*args: Any) -> np.dtype[np.generic]:
    dtype: np.dtype[np.generic] = np.dtype(*args)
    if dtype.hasobject:
        raise pickle.UnpicklingError("it holds a NumPy array of Python objects")
    return dtype


def _name_of(entry: _Allowed | tuple[_Allowed, str]) -> str:
    """The name under which an entry of torch's allow-list is found."""
    if isinstance(entry, tuple):
        return entry[1]
    return f"{entry.__module__}.{entry.__qualname__}"


@contextlib.contextmanager
def _allowing(by_name: dict[str, _Allowed]) -> Iterator[None]:
    """Allow these too, and leave the user's own list exactly as it was.

    Where the user has allowed a name, their entry counts. The two that have stand-ins are the exception.
    """
    with _lock, contextlib.ExitStack() as undo:
        users = get_safe_globals()
        suspended = [entry for entry in users if _name_of(entry) in ("collections.deque", "collections.defaultdict")]
        if suspended:
            clear_safe_globals()
            add_safe_globals([entry for entry in users if entry not in suspended])
            undo.callback(add_safe_globals, suspended)
        taken = {_name_of(entry) for entry in get_safe_globals()}
        with safe_globals([(value, name) for name, value in by_name.items() if name not in taken]):
            yield


class _StandIns:
    """torch's unpickler fills only real lists and dicts. A deque or defaultdict is read as one, then converted."""

    def __init__(self) -> None:
        self._converters: dict[int, Callable[[], object]] = {}  # by the stand-in's id
        self._replacements: dict[int, object] = {}  # by id, so that shared containers stay shared
        self._visited: list[object] = []  # keeps those ids from being used again

    def deque(self, items: tuple[object, ...] = (), maxlen: int | None = None) -> list[object]:
        stand_in = list(items)
        self._converters[id(stand_in)] = lambda: collections.deque(stand_in, maxlen)
        return stand_in

    def defaultdict(self, factory: Callable[[], object] | None = None) -> dict[object, object]:
        stand_in: dict[object, object] = {}
        self._converters[id(stand_in)] = lambda: collections.defaultdict(factory, stand_in)
        return stand_in

    def replace_all(self, node: object) -> object:
        """``node`` with the real containers in place of the stand-ins."""
        if not self._converters:
            return node
        if id(node) in self._replacements:
            return self._replacements[id(node)]
        if type(node) is tuple:
            replacement: object = tuple(self.replace_all(value) for value in node)
        elif values_of(node) is None:
            return node
        else:
            self._replacements[id(node)] = node  # in case it contains itself
            container: Any = vars(node) if type(node) in NAMESPACES else node
            for key, value in [] if holds_only(node) else children(node) or []:
                container[key] = self.replace_all(value)
            replacement = self._converters[id(node)]() if id(node) in self._converters else node
        self._visited.append(node)
        self._replacements[id(node)] = replacement
        return replacement

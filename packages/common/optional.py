"""Loads features at their first use, so that a vendored copy can do without their folders.

Several dt packages hold an identical copy of this file.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

_PACKAGE = __name__.removesuffix("._core.optional")  # it may be vendored, under any name


def require(feature: str, folder: str) -> None:
    """Raise ``ImportError`` if this copy of the package lacks the folder, or one that the folder requires."""
    found = importlib.util.find_spec(f"{_PACKAGE}.{folder}")
    if found is None or found.origin is None:  # deleting its files may have left its __pycache__
        place = os.path.dirname(os.path.dirname(__file__))
        raise ImportError(f"{feature} needs the folder {folder}/, which this copy of dt lacks. Copy it into {place}.")
    importlib.import_module(found.name)


def _is_present(folder: str) -> bool:
    try:
        require(folder, folder)
    except ImportError:
        return False
    return True


def load_on_first_use(names: dict[str, Any], modules: Mapping[str, str]) -> None:
    """Give the package further public names. Those whose folder is missing are taken out of ``__all__``.

    Args:
        names: The package's ``globals()``.
        modules: For each name, the module that defines it.
    """
    folders = {name: module.partition(".")[0] for name, module in modules.items()}
    missing = {folder for folder in set(folders.values()) if not _is_present(folder)}
    names["__all__"] = [name for name in names["__all__"] if folders.get(name) not in missing]

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {_PACKAGE!r} has no attribute {name!r}")
        require(name, folders[name])
        names[name] = getattr(importlib.import_module(f"{_PACKAGE}.{modules[name]}"), name)
        return names[name]

    names["__getattr__"] = load
    names["__dir__"] = lambda: [*names["__all__"], *(name for name in names if name.startswith("__"))]


def open_pickles_from(old_modules: Iterable[str]) -> None:
    """A pickle names a class by its module. Have the package stand in for modules that public classes have left."""
    for module in old_modules:
        while module:
            sys.modules[f"{_PACKAGE}.{module}"] = sys.modules[_PACKAGE]
            module = module.rpartition(".")[0]

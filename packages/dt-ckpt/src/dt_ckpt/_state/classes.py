"""Finds the class of an object that the run has made. A checkpoint holds only the class's name."""

from __future__ import annotations

import dataclasses
import enum
import functools
import site
import sys
import sysconfig

import torch

from .built import Built

_HARMLESS_MODULES = ("collections", "fractions", "uuid")
_HARMLESS_IN_TORCH = ("torch.distributions.",)


def class_name(kind: type) -> str:
    """The name under which a class is stored, such as ``"__main__:Transition"``."""
    return sys.intern(f"{kind.__module__}:{kind.__qualname__}")  # so that pickle stores it once


def short_name(name: str) -> str:
    """``Transition`` for ``"__main__:main.<locals>.Transition"``."""
    return name.rpartition(":")[2].rpartition(".")[2]


class Classes:
    """Looks classes up by name. Nothing is imported, and no code of the class is run.

    A file must not be able to put an object of just any loaded class into the program, whose methods the loop would
    then call. So a class must be the user's own, come from a package whose objects the state holds, or only hold data.
    """

    def __init__(self, built: Built) -> None:
        self._built = built
        self._found: dict[str, type] = {}

    @functools.cached_property
    def _in_state(self) -> set[type]:
        return {type(value) for _, value in self._built.objects()}

    def find(self, name: str) -> type:
        """The class for a ``class_name``. Raises ``LookupError``, with advice, if there is none that may be used."""
        if name not in self._found:
            self._found[name] = self._search(name)
        return self._found[name]

    def _search(self, name: str) -> type:
        module, _, qualified = name.partition(":")
        namesakes = [kind for kind in self._in_state if kind.__name__ == short_name(name)]
        imported: object = sys.modules.get(module)
        for part in qualified.rpartition("<locals>.")[2].split("."):
            imported = getattr(imported, "__dict__", {}).get(part)
        of_that_module = [kind for kind in namesakes if kind.__module__ == module]
        for kind in [*of_that_module, imported, *namesakes]:  # it may have moved to another module
            if not isinstance(kind, type):
                continue
            if not self._is_trusted(kind):
                raise LookupError(
                    "dt builds objects of other libraries' classes only if you allow it. Pass that class to "
                    "torch.serialization.add_safe_globals before resume()"
                )
            return kind
        raise LookupError(
            f"module {module} has no such class. Define it at the top level of that module, under that name, and "
            "import the module before resume()"
        )

    def _is_trusted(self, kind: type) -> bool:
        if kind in self._in_state or kind in torch.serialization.get_safe_globals():
            return True
        if hasattr(kind, "__del__"):
            return False
        if dataclasses.is_dataclass(kind) or issubclass(kind, tuple | enum.Enum):
            return True
        package = kind.__module__.partition(".")[0]
        if package == "torch" or package in sys.stdlib_module_names:
            return kind.__module__ in _HARMLESS_MODULES or kind.__module__.startswith(_HARMLESS_IN_TORCH)
        packages_in_state = {other.__module__.partition(".")[0] for other in self._in_state} - {"numpy"}
        return package in packages_in_state or not _is_installed(kind.__module__)


def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.startswith((sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()))

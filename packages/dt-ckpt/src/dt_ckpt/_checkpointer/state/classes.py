"""Finds the class of an object that the run has made. A checkpoint holds only the class's name."""

from __future__ import annotations

import dataclasses
import enum
import site
import sys
import sysconfig
from collections.abc import Set

import torch

_HARMLESS = ("collections:", "argparse:Namespace", "types:SimpleNamespace", "fractions:Fraction", "uuid:UUID")
_HARMLESS_IN_TORCH = "torch.distributions."


def class_name(kind: type) -> str:
    """The name under which a class is stored, such as ``"__main__:Critic.State"``."""
    return sys.intern(f"{kind.__module__}:{kind.__qualname__}")  # so that pickle stores it once


def display_name(name: str) -> str:
    """``Transition`` for ``"__main__:main.<locals>.Transition"``."""
    return name.rpartition(":")[2].rpartition("<locals>.")[2]


class Classes:
    """Looks classes up by their full name. Nothing is imported, and no code of the class is run.

    A file must not be able to put an object of just any loaded class into the program, whose methods the loop would
    then call. So a class must be the user's own, come from a package whose objects the state holds, or only hold data.
    """

    def __init__(self, in_state: Set[type]) -> None:
        self._packages = {str(kind.__module__).partition(".")[0] for kind in in_state} - {"numpy"}
        self._found = {class_name(kind): kind for kind in (dict, list, set, bytearray, *in_state)}

    def find(self, name: str) -> type:
        """The class for a ``class_name``. Raises ``LookupError``, with advice, if there is none that may be used."""
        if name in self._found:
            return self._found[name]
        module = name.partition(":")[0]
        kind: object = sys.modules.get(module)
        for part in display_name(name).split("."):  # one that was defined in a function may since have been moved out
            kind = getattr(kind, "__dict__", {}).get(part)
        if not isinstance(kind, type):
            raise LookupError(
                f"module {module} has no such class. Define it at the top level of that module, under that name, and "
                "import the module before resume()"
            )
        if not self._is_trusted(kind):
            raise LookupError(
                "dt builds objects of other libraries' classes only if you allow it. Pass that class to "
                "torch.serialization.add_safe_globals before resume()"
            )
        return self._found.setdefault(name, kind)

    def _is_trusted(self, kind: type) -> bool:
        if kind in self._found.values() or kind in torch.serialization.get_safe_globals():
            return True
        if hasattr(kind, "__del__"):
            return False
        if dataclasses.is_dataclass(kind) or issubclass(kind, tuple | enum.Enum):
            return True
        package = kind.__module__.partition(".")[0]
        if package == "torch" or package in sys.stdlib_module_names:
            return class_name(kind).startswith((*_HARMLESS, _HARMLESS_IN_TORCH))
        return package in self._packages or not _is_installed(kind.__module__)


def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.startswith((sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()))

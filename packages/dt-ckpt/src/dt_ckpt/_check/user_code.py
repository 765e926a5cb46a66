"""Tells the user's code from that of libraries."""

from __future__ import annotations

import glob
import os
import site
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

DT_PACKAGES = {"dt_ckpt", "dt_dist", "dt_log", "dt_rand", "dt_cli_parse", "dt_ckpt_check"}


class UserCode:
    """Tells the user's files from libraries. The script counts with its package, even if that is installed."""

    def __init__(self, script: Mapping[str, Any]) -> None:
        self._package = script.get("__package__") or ""
        libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
        libraries += [*torch.__path__, f"{torch.__path__[0]}gen"]
        here = os.path.dirname(os.path.abspath(script.get("__file__") or "script"))
        libraries += [path for path in sys.path if path not in ("", here) and glob.glob("*.dist-info", root_dir=path)]
        self._libraries = tuple(os.path.join(folder, "") for folder in libraries)
        self._script = script.get("__file__")
        self._by_file: dict[tuple[str, str], bool] = {}

    def has_globals(self, names: Mapping[str, Any]) -> bool:
        """Whether these are the globals of one of the user's modules."""
        name, file = str(names.get("__name__")).split("."), names.get("__file__")
        if DT_PACKAGES.intersection(name):
            return False
        if name == ["__main__"] and file is None:
            return True
        if not isinstance(file, str):
            return False
        if (name[0], file) not in self._by_file:
            is_installed = file.startswith(self._libraries) or "site-packages" in file or Path(file).match("bin/*")
            is_the_scripts = file == self._script or name[0] == self._package.partition(".")[0]
            self._by_file[name[0], file] = name != ["sitecustomize"] and (is_the_scripts or not is_installed)
        return self._by_file[name[0], file]

    def has_class(self, kind: type) -> bool:
        """Whether the user has written it."""
        module = sys.modules.get(kind.__module__)
        return kind.__module__ == "__main__" or (module is not None and self.has_globals(vars(module)))

"""The check copies this file to ``sitecustomize.py`` on the command's ``PYTHONPATH``, so each Python process runs it.

It runs the user's own ``sitecustomize``, and starts the probe once the process has imported torch. The command's
Python need not have dt-ckpt installed.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
import types
from typing import Any


class _AfterTorch:
    """A finder that has the real ones find torch, and adds one step to its loading."""

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # this may have been only a question whether torch is installed
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: _execute_and_watch(execute, module)
        return spec  # type: ignore[no-any-return]


def _execute_and_watch(execute: Any, torch: types.ModuleType) -> None:
    """The check's own copy of dt_ckpt is imported under another name, and without its ``__init__``."""
    execute(torch)
    package = sys.modules["dt_ckpt_check"] = types.ModuleType("dt_ckpt_check")
    package.__path__ = [json.loads(os.environ["DT_CKPT_CHECK"])["package"]]
    vars(package)["probe"] = importlib.import_module("dt_ckpt_check._check.probe").install()


def _run_the_users_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_users_sitecustomize()

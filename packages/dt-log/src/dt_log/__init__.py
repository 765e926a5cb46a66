"""Rank-aware printing, logs that keep the last line, and exact metrics. None of it needs torch to be installed."""

import importlib
import sys
from typing import TYPE_CHECKING

from . import _metrics
from ._common.clock import Timer, TimerError, time_str
from ._console.printing import print0, print_once
from ._console.routing import route_print
from ._metrics.logger import MetricLogger
from ._metrics.meter import SmoothedValue

if TYPE_CHECKING:
    from ._capture.capture import capture
    from ._capture.tee import Tee
    from ._console.log_handler import configure_logging
    from ._console.progress import tqdm0
    from ._writers.jsonl import JsonlWriter
    from ._writers.mlflow import MlflowWriter
    from ._writers.tensorboard import TensorBoardWriter
    from ._writers.wandb import WandbWriter
    from ._writers.writer import Writer

__version__ = "0.3.0"
__all__ = [
    "JsonlWriter",
    "MetricLogger",
    "MlflowWriter",
    "SmoothedValue",
    "Tee",
    "TensorBoardWriter",
    "Timer",
    "TimerError",
    "WandbWriter",
    "Writer",
    "capture",
    "configure_logging",
    "print0",
    "print_once",
    "route_print",
    "time_str",
    "tqdm0",
]

# A pickle names a class by its module. Pickles from version 1 of the formats use these names.
sys.modules[f"{__name__}._clock"] = sys.modules[Timer.__module__]
sys.modules[f"{__name__}._meter"] = sys.modules[SmoothedValue.__module__]
vars(_metrics)["MetricLogger"] = MetricLogger

# These need slow imports, which are put off until the name is used.
_LAZY = {
    "JsonlWriter": "_writers.jsonl",
    "MlflowWriter": "_writers.mlflow",
    "Tee": "_capture.tee",
    "TensorBoardWriter": "_writers.tensorboard",
    "WandbWriter": "_writers.wandb",
    "Writer": "_writers.writer",
    "capture": "_capture.capture",
    "configure_logging": "_console.log_handler",
    "tqdm0": "_console.progress",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY} - {"TYPE_CHECKING", "importlib", "sys"})

"""Rank-aware printing, logs that keep the last line, and exact metrics. None of it needs torch to be installed."""

from typing import TYPE_CHECKING

from ._core import optional as _optional
from ._core.clock import Timer, TimerError, time_str
from ._core.console.printing import print0, print_once
from ._core.console.routing import route_print
from ._core.metrics.logger import MetricLogger
from ._core.metrics.meter import SmoothedValue

if TYPE_CHECKING:
    from ._capture.capture import capture
    from ._core.console.log_handler import configure_logging
    from ._core.console.progress import tqdm0
    from ._core.console.tee import Tee
    from ._core.writers.jsonl import JsonlWriter
    from ._core.writers.tensorboard import TensorBoardWriter
    from ._core.writers.writer import Writer
    from ._trackers.mlflow import MlflowWriter
    from ._trackers.wandb import WandbWriter

__version__ = "0.4.0"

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

_optional.load_on_first_use(
    globals(),
    {
        "JsonlWriter": "_core.writers.jsonl",
        "MlflowWriter": "_trackers.mlflow",
        "Tee": "_core.console.tee",
        "TensorBoardWriter": "_core.writers.tensorboard",
        "WandbWriter": "_trackers.wandb",
        "Writer": "_core.writers.writer",
        "capture": "_capture.capture",
        "configure_logging": "_core.console.log_handler",
        "tqdm0": "_core.console.progress",
    },
)
_optional.open_pickles_from(["_clock", "_common.clock", "_meter", "_metrics.logger", "_metrics.meter"])

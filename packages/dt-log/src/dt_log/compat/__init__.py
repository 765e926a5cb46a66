"""Logging helpers under the names and call shapes that copied ``utils.py`` files use."""

from .._core.clock import TimerError, time_str
from .._core.console.printing import print0
from .._core.console.printing import print0 as mprint
from .._core.console.progress import tqdm0
from ._board import DistLogger, TensorboardLogger
from ._console import Logger, SyncPrint, Timer, echo, init_distributed_mode, prGreen, print0once, printonce, prRed
from ._meters import MetricLogger, SmoothedValue
from ._shell import os_system, os_system_get_stdout, os_system_get_stdout_stderr

__all__ = [
    "DistLogger",
    "Logger",
    "MetricLogger",
    "SmoothedValue",
    "SyncPrint",
    "TensorboardLogger",
    "Timer",
    "TimerError",
    "echo",
    "init_distributed_mode",
    "mprint",
    "os_system",
    "os_system_get_stdout",
    "os_system_get_stdout_stderr",
    "prGreen",
    "prRed",
    "print0",
    "print0once",
    "printonce",
    "time_str",
    "tqdm0",
]

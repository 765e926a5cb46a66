"""This folder's uses of private names of torch. Each is looked up when it is needed, and has a test."""

from __future__ import annotations

import sys
from multiprocessing.process import BaseProcess


def let_this_worker_follow(process: BaseProcess) -> None:
    """Have a loader's worker run while that process is alive. torch would end it once its direct parent is gone."""
    vars(sys.modules["torch.utils.data._utils.worker"])["ManagerWatchdog"] = lambda: process

"""Turns a signal to any rank into a stop at the same step on all ranks."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from .._core.durations import Duration, seconds
from .._core.signals import DEFAULT_SIGNALS
from .._core.sync.sync import Sync
from .same_call import SameCall
from .shield import shield_workers

_SAVING_THREAD = "dt-checkpoint"  # the name of each thread in which dt-ckpt saves or uploads


def _wait_for_background_saves() -> None:
    """Schedulers send SIGTERM after their warning. With the old handlers back, it would end the last save."""
    for thread in threading.enumerate():
        while thread.name == _SAVING_THREAD and thread.is_alive():
            time.sleep(0.01)  # not join, after which a Ctrl-C would keep Python from waiting for the thread at exit


@functools.cache
def _restore_handlers_after_fork() -> None:
    """A child that is busy in C code runs no handler of Python's, so with ours ``terminate()`` would not end it."""

    def restore() -> None:
        for number in signal.Signals:
            while isinstance(block := getattr(signal.getsignal(number), "__self__", None), Preemption):
                signal.signal(number, block._old_handlers[number])

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=restore)


class Preemption:
    """A block in which signals ask the loop to stop instead of killing it. All ranks must enter it.

    Args:
        signals: The default is SIGTERM and SIGUSR1. The old handlers come back afterwards; after a stop, only
            once a background save of dt_ckpt has ended.
        time_limit: Also stop once this long has passed since the object was made. Outside the main thread, which
            alone gets signals, only this works.
        group: The default is all ranks.

    >>> with Preemption(time_limit=3600) as preemption:
    ...     preemption.should_stop()
    False
    """

    def __init__(
        self,
        signals: Iterable[int] = DEFAULT_SIGNALS,
        time_limit: Duration | None = None,
        *,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self._signals = {signal.Signals(number) for number in signals}
        self._deadline = math.inf if time_limit is None else time.monotonic() + seconds("time_limit", time_limit)
        self._group = group
        self._undo: contextlib.ExitStack | None = None

    def __enter__(self) -> Preemption:
        if self._undo is not None:
            raise RuntimeError("This Preemption is already in use. Make a new one for a nested block.")
        if threading.current_thread() is not threading.main_thread() and self._deadline == math.inf:
            raise ValueError("Only the main thread gets signals, so in this thread Preemption needs a time_limit.")
        sync = Sync("Preemption", self._group)
        self._pid = os.getpid()
        self._signalled = False
        self._has_stopped = False
        _restore_handlers_after_fork()
        with contextlib.ExitStack() as undo:
            undo.enter_context(shield_workers())
            self._old_handlers: dict[signal.Signals, Any] = {}
            for number in self._signals if threading.current_thread() is threading.main_thread() else ():
                self._old_handlers[number] = signal.signal(number, self._handle) or signal.SIG_DFL
                undo.callback(signal.signal, number, self._old_handlers[number])
            self._same_call = None if sync.is_alone else SameCall(sync, "stop", repeats=False)
            if self._same_call is not None:
                undo.enter_context(self._same_call.watching(self._stop_is_wanted))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exc: object) -> None:
        if self._undo is None:
            return
        try:
            if self._stop_is_wanted() or (self._same_call is not None and self._same_call.chosen_calls):
                _wait_for_background_saves()
        finally:
            self._undo.close()
            self._undo = None

    def should_stop(self) -> bool:
        """Whether to save and leave now. Call it once per step on all ranks; it turns true on all at the same call."""
        if self._undo is None:
            raise RuntimeError("should_stop needs an open block: with dt_dist.Preemption() as preemption: ...")
        if self._same_call is None:
            self._has_stopped = self._stop_is_wanted()
        else:
            if self._stop_is_wanted():
                self._same_call.request()
            self._has_stopped |= self._same_call.count_call()
        if self._has_stopped:
            vars(sys)["dt_preempted"] = True  # dt-log's writers report that, perhaps only as the process exits
        return self._has_stopped

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() == self._pid:
            self._signalled = True
        else:  # a child that has only just been forked
            signal.signal(number, self._old_handlers[signal.Signals(number)])
            signal.raise_signal(number)

    def _stop_is_wanted(self) -> bool:
        return self._signalled or time.monotonic() >= self._deadline

"""Writes that run beside the loop."""

from __future__ import annotations

import atexit
import collections
import copy
import dataclasses
import os
import threading
from collections.abc import Callable

from .._core.errors import exit_with_failure
from .sync.sync import ROUNDS, Sync

SAVING_THREAD = "dt-checkpoint"  # the name of each thread that saves or uploads; dt_dist.Preemption waits for them


class Background:
    """Runs one write at a time. Python waits for it at exit, and exits with status 1 if nobody saw it fail.

    A rank with nothing to write has a thread too, which waits in the write's last sync. So each rank learns the
    outcome wherever the others' loops are, and none exits early, which would make the launcher end them all.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._done: threading.Event | None = None  # unlike Thread.join, waiting for it survives a Ctrl-C
        self._failure: BaseException | None = None

    @property
    def is_pending(self) -> bool:
        """Whether a write has been started, and ``finish`` has not been called since."""
        return self._done is not None

    def start(self, work: Callable[[], object]) -> None:
        """Start this rank's part."""
        done = threading.Event()
        self._failure = None
        threading.Thread(target=self._run, args=(work, done), name=SAVING_THREAD, daemon=False).start()
        self._done = done
        atexit.register(self._at_exit)

    def _run(self, work: Callable[[], object], done: threading.Event) -> None:
        try:
            work()
        except BaseException as error:
            self._failure = error
        done.set()

    def finish(self) -> None:
        """Wait for the write, if there is one, and raise if it has failed on any rank."""
        if self._done is None:
            return
        self._done.wait()
        self._done = None
        atexit.unregister(self._at_exit)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _at_exit(self) -> None:
        if os.getpid() == self._pid and self._failure is not None:
            exit_with_failure("the last checkpoint was not saved.", self._failure)


def sync_for_a_thread(sync: Sync) -> Sync:
    """A sync of the same ranks with a sequence of its own. Call it on all ranks, straight after a sync."""
    branch = copy.copy(sync)
    if not sync.is_alone:
        prefix = f"{sync.state.prefix}/thread/{sync.state.keys_used[ROUNDS]}"
        branch.state = dataclasses.replace(sync.state, prefix=prefix, keys_used=collections.Counter())
    return branch

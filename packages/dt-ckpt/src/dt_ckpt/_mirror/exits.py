"""Keeps all ranks alive while rank 0 uploads, and gives a job that never closed its Checkpointer the true status."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import weakref
from typing import TYPE_CHECKING

from .._checkpointer.background import SAVING_THREAD
from .._checkpointer.sync.sync import Sync
from .._core.errors import exit_with_failure
from .python_internals import before_thread_pools_close
from .uploads import Uploads

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_POLL_SECONDS = 0.1


class ExitGuard:
    """If one rank exits with status 75, say, torchrun ends rank 0. So the others follow its status in the store."""

    def __init__(self, mirror_id: str, group: ProcessGroup | None) -> None:
        self.unreported: Uploads | None = None  # those whose outcome the program has not been told
        self._key = f"mirror/{mirror_id}"
        self._group = None if group is None else weakref.ref(group)
        self._pid = os.getpid()
        self._failure: Exception | None = None
        before_thread_pools_close(self._finish)  # s3fs needs its thread pool
        atexit.register(self._set_the_status)

    def announce(self, sync: Sync, is_busy: bool) -> None:
        """Tell the other ranks whether rank 0 is uploading."""
        if not sync.is_alone:
            with contextlib.suppress(RuntimeError), sync.state.connection.borrow() as store:
                store.set(f"{sync.state.prefix}/{self._key}", str(int(is_busy)))

    def follow_rank0(self) -> None:
        """On the other ranks, wait while it is uploading. The ranks do not sync, so this works while one fails."""
        with contextlib.suppress(RuntimeError, ValueError):  # the group has been destroyed, or the store has gone
            sync = Sync("exit", None if self._group is None else self._group())
            if sync.index == 0 or not sync.state.prefix:
                return
            key, store = f"{sync.state.prefix}/{self._key}", sync.state.connection.store
            while store.add(key, 0) and not sync.peers.dead(sync.ranks[:1]):
                time.sleep(_POLL_SECONDS)

    def _finish(self) -> None:
        if os.getpid() != self._pid:
            return
        while any(thread.name == SAVING_THREAD for thread in threading.enumerate()):
            time.sleep(0.01)
        self.follow_rank0()
        try:
            if self.unreported is not None:
                self.unreported.wait(lambda is_busy: None)
        except Exception as error:
            self._failure = error

    def _set_the_status(self) -> None:
        if self._failure is not None:
            exit_with_failure("the last checkpoint is not in the mirror.", self._failure)

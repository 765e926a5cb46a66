"""A lock that avoids duplicate downloads. Correctness does not depend on it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from .._core.lock import try_lock
from .cache import identity
from .partial import ABANDONED_SECONDS, partials

_POLL_SECONDS = 0.1


@contextlib.contextmanager
def download_lock(side: Path) -> Iterator[None]:
    """Wait while another process downloads. Continue without the lock if locks fail, or if its holder does nothing."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            file = held.enter_context(open(side / "lock", "a"))
            activity, last_active = None, time.monotonic()
            while try_lock(file.fileno()) is False and time.monotonic() - last_active < ABANDONED_SECONDS:
                time.sleep(_POLL_SECONDS)
                latest_activity = [identity(folder) for folder in partials(side)]  # each journal entry changes it
                if latest_activity != activity:
                    activity, last_active = latest_activity, time.monotonic()
        yield

"""This folder's one use of a private name of Python's. It has a test."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable


def before_thread_pools_close(act: Callable[[], object]) -> None:
    """Like ``atexit.register``, whose functions run too late to use asyncio."""
    import concurrent.futures.thread  # noqa: F401  # it registers the closing, and later registrations run earlier

    with contextlib.suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(act)  # type: ignore[attr-defined]

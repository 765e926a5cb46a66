"""Gives each request to a store a timeout. torch's own client waits for ever if the store's host freezes."""

from __future__ import annotations

import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

NOTICE_SECONDS = 30.0  # after which a wait for other ranks is reported, once
# For one request. The store looks up the name of each new client, and answers nobody meanwhile. A lost DNS packet
# makes that take 5 s, and the resolver tries twice.
LEAST_TIMEOUT = 15.0


class StoreTimeoutError(RuntimeError):
    """The store's host is frozen or cut off."""


def start_thread(thread: threading.Thread) -> bool:
    """Whether it has started. Python 3.12 refuses while it waits for a background write at exit."""
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


class Request:
    """A call that runs on a spare thread, so that the caller can stop waiting for it."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call: Callable[[], Any] | None = call
        self._outcome: Any = None
        self._running = threading.Lock()
        self._running.acquire()

    def start(self) -> bool:
        """Hand the call to a spare thread. Returns False if no thread can be started."""
        if sys.is_finalizing():  # daemon threads no longer run
            return False
        try:
            inbox = _idle_inboxes.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            if not start_thread(threading.Thread(target=_serve, args=(inbox,), name="dt-store", daemon=True)):
                return False
        inbox.put(self)
        return True

    def _run(self, inbox: queue.SimpleQueue[Request]) -> None:
        try:
            self._outcome = self._call and self._call()
        except Exception as error:
            self._outcome = error
        self._call = None  # an idle thread must not keep a store alive
        _idle_inboxes.append(inbox)
        self._running.release()

    def wait(self, seconds: float) -> bool:
        """Whether it has ended within that time."""
        if has_ended := self._running.acquire(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX)):
            self._running.release()
        return has_ended

    def result(self) -> Any:
        """Return or raise the outcome of a request that has ended."""
        outcome, self._outcome = self._outcome, None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


_idle_inboxes: list[queue.SimpleQueue[Request]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_inboxes.clear)


def _serve(inbox: queue.SimpleQueue[Request]) -> None:
    while True:
        inbox.get()._run(inbox)


class Server:
    """The process that serves a store, as one connection sees it.

    Attributes:
        name: Such as "rank 0 (on gpu-1)".
        timeout: The seconds that a request may take.
    """

    def __init__(self, name: str, timeout: float) -> None:
        self.name, self.timeout = name, timeout
        self._unanswered: Request | None = None  # one that a caller has stopped waiting for

    def ask(self, call: Callable[[], Any]) -> Any:
        """Make a request, and raise ``StoreTimeoutError`` if it takes too long."""
        if (earlier := self._unanswered) is not None and not earlier.wait(1):
            raise self.silence()
        self._unanswered, request = None, Request(call)
        if not request.start():
            return call()
        try:
            self.wait_for(request)
        except BaseException:
            self._unanswered = request
            raise
        return request.result()

    def wait_for(self, request: Request) -> None:
        """Wait for an answer that should come at once."""
        timeout = max(self.timeout, LEAST_TIMEOUT)
        if request.wait(min(timeout, NOTICE_SECONDS)):
            return
        if timeout > NOTICE_SECONDS:
            print(f"dt: {self.silence()} Still waiting after {NOTICE_SECONDS:.0f} s.", file=sys.stderr, flush=True)
        if not request.wait(timeout - NOTICE_SECONDS):
            raise self.silence()

    def silence(self) -> StoreTimeoutError:
        """The error for a request that has no answer."""
        return StoreTimeoutError(f"{self.name}, which serves the store, does not answer. It is frozen or cut off.")


class TimedStore:
    """Passes each method of a store through ``Server.ask``."""

    def __init__(self, store: Any, server: Server) -> None:
        self.untimed = store
        self._server = server

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self.untimed, name)
        return lambda *args: self._server.ask(lambda: method(*args))

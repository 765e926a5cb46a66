"""Waits for a key in torch's key-value store.

Polling costs the server many requests. The store's own blocking read costs one, but cannot be interrupted, locks out
the process's other threads, and logs warnings if it times out. So a thread makes that read on a connection of its own,
with no timeout to speak of, while the caller waits for the thread. To give up, the caller sets the key itself.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, cast

from .requests import Request, Server, TimedStore

if TYPE_CHECKING:
    from torch.distributed import Store, TCPStore

_NO_TIMEOUT = timedelta(days=24)  # the most whose milliseconds fit a C int
_LONGEST_PAUSE = 0.1  # seconds
_FIRST_PAUSE = 0.01  # seconds until a caller whose read is blocking first asks whether to give up


def polling() -> Iterator[float]:
    """Yield the seconds waited so far, for ever, pausing for a tenth of that and at most 0.1 s."""
    start = time.monotonic()
    while True:
        waited = time.monotonic() - start
        yield waited
        time.sleep(min(waited / 10, _LONGEST_PAUSE))


def _tcp_store_behind(store: Store) -> TCPStore | None:
    dist = sys.modules["torch.distributed"]
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return cast("TCPStore", store) if isinstance(store, dist.TCPStore) else None


def connection_to(store: Store, timeout: float) -> Connection:
    """The best kind that this store allows. Older versions of torch have no ``clone``."""
    tcp_store = _tcp_store_behind(store)
    if tcp_store is None:
        return Connection(store, blocking=False)
    launcher_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or "DT_DIST_SPAWN" in os.environ
    outlives_ranks = launcher_serves and os.environ.get("MASTER_PORT") == str(tcp_store.port)
    server = Server(f"{'the launcher of rank 0' if outlives_ranks else 'rank 0'} (on {tcp_store.host})", timeout)
    return Connection(store, blocking=hasattr(tcp_store, "clone"), outlives_ranks=outlives_ranks, server=server)


class Connection:
    """A store, and further connections to it that are opened when they are needed.

    Args:
        store: For requests that are answered at once.
        blocking: Whether to wait with a blocking read. Otherwise the store is polled.
        outlives_ranks: Whether the launcher serves the store, and not one of the ranks.
        server: For a store that is reached over the network, whose requests then have a timeout.
    """

    def __init__(
        self, store: Store, *, blocking: bool, outlives_ranks: bool = False, server: Server | None = None
    ) -> None:
        self.server = server
        self.store = self._timed(store)
        self.outlives_ranks = outlives_ranks
        self.blocking = blocking
        self._idle: list[Store] = []

    def _timed(self, store: Store) -> Store:
        return store if self.server is None else cast("Store", TimedStore(store, self.server))

    def set_request_timeout(self, seconds: float) -> None:
        """Set the timeout of later requests."""
        if self.server is not None:
            self.server.timeout = seconds

    def clone_store(self) -> Store:
        """Open another connection."""
        self.store.check(["dt"])  # it raises if the server is gone, where torch would try to connect until its timeout
        connect = self.store.clone  # type: ignore[attr-defined]
        request = Request(connect)
        if not request.start():
            return cast("Store", connect())
        while not request.wait(1):
            self.store.check(["dt"])
        return cast("Store", request.result())

    @contextlib.contextmanager
    def _spare(self) -> Iterator[Store]:
        try:
            store = self._idle.pop()
        except IndexError:
            store = self.clone_store()
            store.set_timeout(_NO_TIMEOUT)
        yield store
        self._idle.append(store)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Store]:
        """A connection that no other thread is using, if there can be one."""
        if not self.blocking:
            yield self.store
            return
        with self._spare() as store:
            yield self._timed(store)

    def read(self, key: str, give_up: Callable[[float], bool], settle: Callable[[], object]) -> bytes:
        """The key's value, once it has one.

        Args:
            key: What to wait for.
            give_up: Is asked now and then, with the seconds waited so far.
            settle: Must see to it that the key is set. It is called on giving up, and on an interruption.
        """
        try:
            if self.blocking:
                with self._spare() as store:
                    if (request := Request(lambda: store.get(key))).start():
                        return self._await(request, give_up, settle)
            for waited in polling():
                if self.store.check([key]):
                    break
                if give_up(waited):
                    settle()
                    break
            return self.store.get(key)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # a read that returns while Python exits would abort the process
                settle()
            raise

    def _await(self, request: Request, give_up: Callable[[float], bool], settle: Callable[[], object]) -> bytes:
        start, pause = time.monotonic(), _FIRST_PAUSE
        while not request.wait(pause):
            if give_up(time.monotonic() - start):
                settle()
                (self.server or Server("the store", math.inf)).wait_for(request)
            pause = min(2 * pause, _LONGEST_PAUSE)
        value: bytes = request.result()
        return value

"""Lets any rank make one call of a loop special, the same on all ranks, with no collective per call.

The loop only counts its calls. A thread on each rank watches the store for a request. When there is one, every rank
holds its count still and posts it, and the chosen call is the first that none of them has answered yet.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypedDict

import torch.distributed as dist

from .._core.sync.rank_errors import RankError
from .._core.sync.rounds import Round
from .._core.sync.sync import Sync
from .._core.sync.timeouts import Deadline
from .own_connection import own_connection

POLL_SECONDS = 0.25


class _Decision(TypedDict, total=False):
    call: int
    error: str


class SameCall:
    """Agrees on calls of a loop among two or more ranks.

    Args:
        sync: The ranks.
        purpose: Ends "the request to", in errors.
        repeats: Whether there can be more than one request.
    """

    def __init__(self, sync: Sync, purpose: str, *, repeats: bool) -> None:
        self.chosen_calls: set[int] = set()
        self._sync = sync
        self._purpose = purpose
        self._repeats = repeats
        self._calls = 0
        self._failure: RankError | None = None
        self._lock = threading.Lock()  # held while the count must stay still
        self._key = sync.next_key(sync.call.lower())
        self._connection = own_connection(sync.state.connection)
        self._requests = 0  # that this rank has answered

    @contextlib.contextmanager
    def watching(self, is_wanted: Callable[[], bool], poll_seconds: float = POLL_SECONDS) -> Iterator[None]:
        """A block in which this rank answers requests, and makes one if ``is_wanted()``."""
        done = threading.Event()

        def watch() -> None:
            with contextlib.suppress(RuntimeError):  # with the store gone, no request can come
                while not done.wait(poll_seconds) and self._takes_requests():
                    number = self._requests
                    if is_wanted() or self._connection.store.check([self._request_key(number)]):
                        self._agree(number)

        thread = threading.Thread(target=watch, name=f"dt-{self._sync.call.lower()}", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._withdraw()

    def request(self) -> None:
        """Ask all ranks, and wait until a call has been chosen."""
        self._agree(self._requests)

    def count_call(self) -> bool:
        """Whether this is a chosen one."""
        with self._lock:
            if self._failure:
                raise self._failure
            self._calls += 1
            return self._calls in self.chosen_calls

    def _takes_requests(self) -> bool:
        return self._failure is None and (self._repeats or self._requests == 0)

    def _request_key(self, number: int) -> str:
        return f"{self._key}/{number}"

    def _round(self, number: int) -> Round[int, _Decision]:
        sync = self._sync
        return Round(self._connection, self._request_key(number), sync.rank, sync.ranks, self._decide)

    def _decide(self, calls_by_rank: dict[int, int]) -> _Decision:
        if missing := set(self._sync.ranks) - calls_by_rank.keys():
            peers = self._sync.peers
            dead = peers.dead(missing)  # if one has died, the others may only be slow
            return _Decision(error=f"{peers.describe(dead or missing)} did not answer the request to {self._purpose}.")
        return _Decision(call=max(calls_by_rank.values()) + 1)

    def _agree(self, number: int) -> None:
        """The loop's thread and the watching thread may both call, for the same request."""
        with self._lock:
            if number != self._requests or not self._takes_requests():
                return
            self._requests += 1
            sync, store_round = self._sync, self._round(number)
            deadline = Deadline(sync.call, sync.state, sync.timeout, store_round)
            try:
                self._connection.store.set(self._request_key(number), "1")
                store_round.arrive(self._calls)
                decision = store_round.wait(deadline.is_over)
            except RuntimeError as error:
                self._failure = sync.store_lost(error)
                return
            if "error" in decision:
                self._failure = RankError(f"{sync.call}: {decision['error']}")
            else:
                self.chosen_calls.add(decision["call"])
            self._leave(store_round, number)

    def _withdraw(self) -> None:
        """Post the final count without waiting, for ranks that make a request during their last steps."""
        if self._takes_requests() and dist.is_initialized():
            with contextlib.suppress(RuntimeError):
                store_round = self._round(self._requests)
                store_round.arrive(self._calls)
                self._leave(store_round, self._requests)

    def _leave(self, store_round: Round[int, _Decision], number: int) -> None:
        if store_round.leave():
            with contextlib.suppress(RuntimeError):
                self._connection.store.delete_key(self._request_key(number))

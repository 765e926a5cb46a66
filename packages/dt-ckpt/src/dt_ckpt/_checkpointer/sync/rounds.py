"""One agreement among ranks, through the store.

Each rank posts a message, and all read the same decision:

1. A rank appends its message to one key, and then counts its arrival.
2. The rank that arrives last reads all messages and writes the decision. The others wait for that key. So only one
   rank reads all messages, and the traffic is linear in the ranks.
3. A rank that times out decides on the messages that are in. The decision is written only if there is none yet,
   so all ranks read the same one, also one that arrives after the others have given up.
4. A rank counts its departure, and the last one deletes the keys.
5. Unless the launcher serves the store, the lowest rank may be its *host*, and about to exit. So it stays until the
   last rank releases it.

If all arrive, no rank makes more than eight requests.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from .store import Connection, polling

Message = TypeVar("Message")
Decision = TypeVar("Decision")

_LINGER_SECONDS = 5
# Three counts share one of the store's 64-bit counters, so that one request changes one and reads them all.
_ARRIVAL = 1
_DEPARTURE = 1 << 20
_BEAT = 1 << 40


class Counts(NamedTuple):
    """How far a round has come."""

    arrivals: int
    departures: int
    beats: int  # signs of life from ranks that are still at work, and will arrive later


def _add(connection: Connection, key: str, amount: int) -> Counts:
    beats, rest = divmod(connection.store.add(f"{key}/counts", amount), _BEAT)
    departures, arrivals = divmod(rest, _DEPARTURE)
    return Counts(arrivals, departures, beats)


def beat(connection: Connection, key: str) -> None:
    """Tell the ranks that wait in the round under ``key`` that this one is on its way."""
    with connection.borrow() as store:
        store.add(f"{key}/counts", _BEAT)


class Round(Generic[Message, Decision]):
    """One rank's part in a round. ``decide`` turns the messages so far, by rank, into the decision. Both are JSON."""

    def __init__(
        self,
        connection: Connection,
        key: str,
        rank: int,
        ranks: Sequence[int],
        decide: Callable[[dict[int, Message]], Decision],
    ) -> None:
        self._connection = connection
        self._store = connection.store
        self._key = key
        self._rank = rank
        self._has_host = not connection.outlives_ranks
        self._is_host = self._has_host and rank == min(ranks)
        self._size = len(ranks)
        self._decide = decide
        self._written: bytes | None = None  # the decision, if this rank has it from trying to write it
        self.all_arrived = False  # in time for the decision, and as far as this rank has learned

    def counts(self) -> Counts:
        """Read the round's counters."""
        return _add(self._connection, self._key, 0)

    def arrive(self, message: Message) -> None:
        """Post this rank's message."""
        line = json.dumps([self._rank, message]) + "\n"
        self._store.append(f"{self._key}/messages", line)  # type: ignore[attr-defined]
        if _add(self._connection, self._key, _ARRIVAL).arrivals == self._size:
            self._write_decision()

    def messages(self) -> dict[int, Message]:
        """Read the messages that have been posted, by rank."""
        messages = {}
        for line in self._store.get(f"{self._key}/messages").splitlines():
            rank, message = json.loads(line)
            messages[rank] = message
        return messages

    def _write_decision(self) -> None:
        messages = self.messages()
        text = json.dumps([len(messages) == self._size, self._decide(messages)])
        self._written = self._store.compare_set(f"{self._key}/decision", "", text)

    def wait(self, give_up: Callable[[float], bool]) -> Decision:
        """The decision. If ``give_up(seconds waited)`` comes first, it is made without the missing ranks."""
        text = self._written or self._connection.read(f"{self._key}/decision", give_up, self._write_decision)
        decision: Decision
        self.all_arrived, decision = json.loads(text)
        return decision

    def leave(self) -> bool:
        """Leave the round. Returns whether this rank was the last."""
        with contextlib.suppress(RuntimeError):  # the store may go as soon as it has counted this rank
            if _add(self._connection, self._key, _DEPARTURE).departures == self._size:
                self._clear_up()
                return True
            if self._is_host:
                self._let_others_leave()
        return False

    def _clear_up(self) -> None:
        self._store.delete_key(f"{self._key}/messages")
        self._store.delete_key(f"{self._key}/decision")
        host_is_waiting = self._has_host and self.all_arrived and not self._is_host
        if host_is_waiting:
            self._release_host()
        else:
            self._store.delete_key(f"{self._key}/counts")

    def _release_host(self) -> None:
        self._store.set(f"{self._key}/released", "1")

    def _let_others_leave(self) -> None:
        if self.all_arrived:
            self._connection.read(f"{self._key}/released", lambda waited: waited > _LINGER_SECONDS, self._release_host)
            self._store.delete_key(f"{self._key}/released")
            self._store.delete_key(f"{self._key}/counts")
            return
        for waited in polling():  # some may never come, so this is only for those that have
            counts = self.counts()
            if counts.arrivals == 0:  # the last one has cleared up, and asking has made the key again
                self._store.delete_key(f"{self._key}/counts")
            if counts.departures == counts.arrivals or waited > _LINGER_SECONDS:
                return

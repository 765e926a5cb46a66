"""A sync of the ranks: all are here, in the same call, and none has failed.

It goes through the group's key-value store, which is on the CPU under every backend and can tell who is missing.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, cast

from ..._core import rank as _rank
from . import groups, rounds
from .groups import GroupState
from .peers import Peers
from .rank_errors import Failure, RankError, as_exception, as_failure, contrast
from .requests import StoreTimeoutError, start_thread
from .roll_call import call_roll
from .timeouts import Deadline
from .torch_internals import group_timeout

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")

ROUNDS = "round"  # the topic of their keys
_BEAT_SECONDS = 0.5


class _Message(TypedDict, total=False):
    """What a rank brings: the call that it is in, and a value or a failure."""

    call: str
    value: Any
    failure: Failure


class _Decision(TypedDict, total=False):
    """What all ranks read: the merged values, or one rank's failure, or an error of the sync itself."""

    value: Any
    failure: Failure  # the exception that a rank has raised within the call
    error: str  # why the sync has failed: ranks are missing, or are in different calls
    timed_out_calls: list[str]  # with an error that ranks are missing: the calls that the others were in


class Exchange:
    """What this rank sends from an ``all_or_none`` block, and what it has received after the block."""

    sent: Any = None
    received: Any = None


class Sync:
    """The ranks of one group, for the length of one call.

    Attributes:
        call: The name of the call, for errors.
        rank: This rank, numbered as in the default group, like ``ranks``.
        index: Its position in ``ranks``.
        timeout: The seconds to wait for a rank that gives no sign of life. It starts as the group's own.
    """

    def __init__(self, call: str, group: ProcessGroup | None = None, *, alone: bool = False) -> None:
        self.call = call
        self.rank = 0
        self.ranks = [0]
        self.timeout = 0.0
        self.group = cast("ProcessGroup", None)  # stays so with no group, where nothing uses it
        self.state = cast(GroupState, None)  # likewise
        dist = _rank.live_distributed()
        if dist is not None and not alone:
            self.group = group or dist.group.WORLD
            if not isinstance(self.group, dist.ProcessGroup):
                raise ValueError(f"{call}: rank {_rank.rank()} is not in the given group. Call it on members only.")
            self.state = groups.state_of(dist, self.group)
            self.rank, self.ranks = self.state.rank, self.state.ranks
            self.timeout = group_timeout(self.group).total_seconds()
            self.state.connection.set_request_timeout(self.timeout)
        elif not alone and _rank.world_size() > 1:
            raise RuntimeError(
                f"{call}: {_rank.world_size()} ranks were launched but there is no process group. "
                "Call dt_dist.init() or torch.distributed.init_process_group() first."
            )
        self.index = self.ranks.index(self.rank)
        self.size = len(self.ranks)

    @property
    def is_alone(self) -> bool:
        """Whether there is no other rank, so that nothing has to be sent."""
        return self.size == 1

    @property
    def peers(self) -> Peers:
        """The ranks' hosts and processes. They are known from the first sync or key on."""
        return cast(Peers, self.state.peers)

    def next_key(self, topic: str) -> str:
        """A store key that the n-th use of ``topic`` gets on every rank."""
        self._call_roll()
        self.state.keys_used[topic] += 1
        return f"{self.state.prefix}/{topic}/{self.state.keys_used[topic]}"

    def store_lost(self, cause: BaseException | None) -> RankError:
        """The error for a store that does not answer."""
        if type(cause).__name__ == StoreTimeoutError.__name__:  # it may be of another package's copy of the class
            return RankError(f"{self.call}: {cause}")
        return RankError(f"{self.call}: the store is gone, so rank 0 or its launcher has died or exited. See its log.")

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        """A block that may take any time, such as a write. Ranks that wait in the next sync hear its heartbeat."""
        if self.is_alone:
            yield
            return
        key = f"{self.state.prefix}/{ROUNDS}/{self.state.keys_used[ROUNDS] + 1}"
        done = threading.Event()

        def keep_beating() -> None:
            with contextlib.suppress(RuntimeError):
                while not done.wait(_BEAT_SECONDS):
                    rounds.beat(self.state.connection, key)

        thread = threading.Thread(target=keep_beating, name="dt-heartbeat", daemon=True)
        has_started = start_thread(thread)
        try:
            yield
        finally:
            done.set()
            if has_started:
                thread.join()

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[Exchange]:
        """A block that all ranks leave together. If it raises on one, it raises on all.

        What a rank assigns to ``sent`` within the block, all ranks find in ``received`` after it, in the order of
        ``ranks``. It travels as JSON, so a tuple comes back as a list.
        """
        with self.reducing(_runs) as exchange:
            yield exchange
        exchange.received = [value for value, count in exchange.received for _ in range(count)]

    @contextlib.contextmanager
    def reducing(self, merge: Callable[[list[Any]], object]) -> Iterator[Exchange]:
        """Like ``all_or_none``, but one rank runs ``merge`` on all that was sent, and all receive its result."""
        exchange = Exchange()
        if self.is_alone:
            yield exchange
            exchange.received = merge([exchange.sent])
            return
        if outer_call := self.state.working_apart_in:
            raise RuntimeError(f"{self.call} needs all ranks, so it cannot be inside {outer_call}. Move it out.")
        self.state.connection.set_request_timeout(self.timeout)
        self._call_roll()
        try:
            yield exchange
            json.dumps(exchange.sent)  # what cannot travel is a failure like any other
        except BaseException as error:
            if not sys.is_finalizing():  # then the others learn it from this process's end
                with contextlib.suppress(RankError):
                    self._agree(_Message(call=self.call, failure=as_failure(error, self.rank)), merge)
            raise
        decision = self._agree(_Message(call=self.call, value=exchange.sent), merge)
        if "failure" in decision:
            raise as_exception(decision["failure"], self.call)
        exchange.received = decision["value"]

    def _call_roll(self) -> None:
        """Agree on a prefix for this start of the job, if that has yet to be done."""
        state = self.state
        if state.prefix:
            return
        try:
            state.prefix = call_roll(state.connection.store, self.rank, self.ranks, self.call, self.timeout).prefix
            state.peers = Peers(state.connection, state.prefix, self.rank)
        except RankError:
            raise
        except RuntimeError as error:
            raise self.store_lost(error) from error

    def _agree(self, message: _Message, merge: Callable[[list[Any]], object]) -> _Decision:
        decision = self._hold_round(message, merge)
        # If the others timed out in a call that this rank skipped, their round for this call is a later one.
        while "timed_out_calls" in decision and self.call not in decision["timed_out_calls"]:
            decision = self._hold_round(message, merge)
        if "error" in decision:
            raise RankError(f"{self.call}: {decision['error']}")
        return decision

    def _hold_round(self, message: _Message, merge: Callable[[list[Any]], object]) -> _Decision:
        state = self.state

        def decide(messages: dict[int, _Message]) -> _Decision:
            calls = {rank: message["call"] for rank, message in messages.items()}
            if len(messages) == self.size:
                return _decide([messages[rank] for rank in self.ranks], calls, merge)
            error = deadline.explain(missing=set(self.ranks) - messages.keys())
            if len(set(calls.values())) > 1:
                error += f" The others are in different calls: {contrast(calls)}."
            if not deadline.has_timed_out:
                return _Decision(error=error)
            return _Decision(error=error, timed_out_calls=sorted(set(calls.values())))

        store_round = rounds.Round(state.connection, self.next_key(ROUNDS), self.rank, self.ranks, decide)
        deadline = Deadline(self.call, state, self.timeout, store_round)
        state.waiting_in = self.call
        try:
            store_round.arrive(message)
            decision = store_round.wait(deadline.is_over)
        except RuntimeError as error:
            raise self.store_lost(error) from error
        finally:
            state.waiting_in = None
        if store_round.all_arrived and self.group is not None:
            offer_to_dt_log(self.group)
        state.connection.set_request_timeout(self.timeout)
        store_round.leave()
        return decision


def offer_to_dt_log(group: ProcessGroup) -> None:
    """Have dt-log sync in this way too. Call it only where all ranks of the group do, or they would wait apart."""
    vars(sys.modules["torch.distributed"]).setdefault("dt_syncs", weakref.WeakKeyDictionary()).setdefault(group, Sync)


def _decide(messages: list[_Message], calls: dict[int, str], merge: Callable[[list[Any]], object]) -> _Decision:
    """The decision when all ranks have arrived."""
    if len(set(calls.values())) > 1:
        return _Decision(
            error=f"the ranks are in different calls: {contrast(calls)}. Make the same calls on all ranks."
        )
    for message in messages:
        if "failure" in message:
            return _Decision(failure=message["failure"])
    return _Decision(value=merge([message["value"] for message in messages]))


def _runs(values: list[Any]) -> list[tuple[Any, int]]:
    """Each value with the number of ranks in a row that sent it, so that ranks which agree add nothing to the size."""
    return [(json.loads(text), len(list(run))) for text, run in itertools.groupby(map(json.dumps, values))]

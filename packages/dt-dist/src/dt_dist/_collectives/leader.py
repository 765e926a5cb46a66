"""Work that some ranks do while the others wait, for as long as it takes."""

from __future__ import annotations

import contextlib
import functools
import socket
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar, cast

import torch.distributed as dist

from .._common import patience
from .._common import rank as _rank
from .._common.meeting import Meeting
from .objects import broadcast_pickle, dumps

T = TypeVar("T")


def _leaders(meeting: Meeting, local: bool) -> dict[int, int]:
    """Each rank's leader."""
    places = meeting.exchange(lambda: (socket.gethostname(), _rank.local_rank()) if local else None)
    leaders: dict[int, int] = {}
    leader_by_host: dict[str, int] = {}
    for rank, place in places.items():
        if place is None:
            return dict.fromkeys(meeting.ranks, meeting.ranks[0])
        host, local_rank = place
        if local_rank == 0 or host not in leader_by_host:  # two torchrun agents on one host are two nodes
            leader_by_host[host] = rank
        leaders[rank] = leader_by_host[host]
    return leaders


@contextlib.contextmanager
def _working_apart(meeting: Meeting) -> Iterator[None]:
    """Mark this rank as working, with a heartbeat that the waiting ranks can hear."""
    if meeting.is_alone:
        yield
        return
    meeting.state.working_apart_in = meeting.call
    try:
        with meeting.at_work():
            yield
    finally:
        meeting.state.working_apart_in = None


def _extend_timeout(meeting: Meeting) -> None:
    """The user's work may hold the GIL from its start, before the first heartbeat."""
    meeting.timeout = max(meeting.timeout, patience.LEAST_SILENCE)


def _wait(meeting: Meeting) -> None:
    meeting.exchange(lambda: None)


def _raise(error: BaseException) -> NoReturn:
    raise error


def run_on_main(fn: Callable[..., T], *args: Any, local: bool = False, group: dist.ProcessGroup | None = None) -> T:
    """Run ``fn(*args)`` on the first rank, or with ``local`` on each host's, and return its result everywhere.

    All ranks must call. The others wait beyond the group's timeout, and raise if the leader raises or dies.

    >>> run_on_main(sum, [1, 2])
    3
    """
    meeting = Meeting("run_on_main", group)
    if meeting.is_alone:
        return fn(*args)
    leaders = _leaders(meeting, local)
    own_leader = leaders[meeting.rank]
    _extend_timeout(meeting)
    result: object = None
    pickled = b""

    def work() -> int:
        nonlocal result, pickled
        if meeting.rank == own_leader:
            with _working_apart(meeting):
                result = fn(*args)
                pickled = dumps(result)
        return len(pickled)

    sizes = meeting.exchange(work)
    for leader in sorted(set(leaders.values())):
        received = broadcast_pickle(pickled, sizes[leader], leader, meeting)
        if leader == own_leader and meeting.rank != own_leader:
            result = received
    return cast(T, result)


@contextlib.contextmanager
def main_first(local: bool = False, *, group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """Run the block on the first rank, or with ``local`` on each host's, and then on the others. All ranks must call.

    Ranks leave together. They wait beyond the group's timeout, and raise if the block fails on any of them.
    """
    meeting = Meeting("main_first", group)
    is_leader = _leaders(meeting, local)[meeting.rank] == meeting.rank
    _extend_timeout(meeting)
    # The ranks meet twice: when the leaders have done the block, and when the others have.
    if not is_leader:
        _wait(meeting)
    try:
        with _working_apart(meeting):
            yield
    except BaseException as error:
        meeting.exchange(functools.partial(_raise, error))  # raises here and on the other ranks
    _wait(meeting)
    if is_leader:
        _wait(meeting)

"""Work that some ranks do while the others wait, for as long as it takes."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch.distributed as dist

from .. import rank_helpers as _rank_helpers
from ..sync import timeouts
from ..sync.sync import Sync
from .barrier import values_by_rank
from .objects import broadcast_pickle, dumps

T = TypeVar("T")


def _leaders(sync: Sync, local: bool) -> dict[int, int]:
    """Each rank's leader."""
    hosts = values_by_rank(sync, (socket.gethostname(), _rank_helpers.local_rank()) if local else None)
    leaders: dict[int, int] = {}
    leader_by_host: dict[str, int] = {}
    for rank, host_and_local_rank in hosts.items():
        if host_and_local_rank is None:
            return dict.fromkeys(sync.ranks, sync.ranks[0])
        host, local_rank = host_and_local_rank
        if local_rank == 0 or host not in leader_by_host:  # two torchrun agents on one host are two nodes
            leader_by_host[host] = rank
        leaders[rank] = leader_by_host[host]
    return leaders


@contextlib.contextmanager
def working_apart(sync: Sync, name: str) -> Iterator[None]:
    """A block that the ranks do not run alike. A sync within it would hang, so it raises, and gives this name."""
    if sync.is_alone:
        yield
        return
    sync.state.working_apart_in = name
    try:
        yield
    finally:
        sync.state.working_apart_in = None


def _extend_timeout(sync: Sync) -> None:
    """The user's work may hold the GIL from its start, before the first heartbeat."""
    sync.timeout = max(sync.timeout, timeouts.LEAST_SILENCE)


def run_on_main(fn: Callable[..., T], *args: Any, local: bool = False, group: dist.ProcessGroup | None = None) -> T:
    """Run ``fn(*args)`` on the first rank, or with ``local`` on each host's, and return its result everywhere.

    All ranks must call. The others wait beyond the group's timeout, and raise if the leader raises or dies.

    >>> run_on_main(sum, [1, 2])
    3
    """
    sync = Sync("run_on_main", group)
    if sync.is_alone:
        return fn(*args)
    leaders = _leaders(sync, local)
    own_leader = leaders[sync.rank]
    _extend_timeout(sync)
    result: object = None
    pickled = b""
    with sync.all_or_none() as sizes:
        if sync.rank == own_leader:
            with working_apart(sync, sync.call), sync.at_work():
                result = fn(*args)
                pickled = dumps(result)
        sizes.sent = len(pickled)
    for leader in sorted(set(leaders.values())):
        received = broadcast_pickle(pickled, sizes.received[sync.ranks.index(leader)], leader, sync)
        if leader == own_leader and sync.rank != own_leader:
            result = received
    return cast(T, result)


@contextlib.contextmanager
def main_first(local: bool = False, *, group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """Run the block on the first rank, or with ``local`` on each host's, and then on the others. All ranks must call.

    Ranks leave together. They wait beyond the group's timeout, and raise if the block fails on any of them.
    """
    sync = Sync("main_first", group)
    is_leader = _leaders(sync, local)[sync.rank] == sync.rank
    _extend_timeout(sync)
    # The ranks sync twice: when the leaders have done the block, and when the others have.
    if not is_leader:
        values_by_rank(sync, None)
    with sync.all_or_none(), working_apart(sync, sync.call), sync.at_work():
        yield
    if is_leader:
        values_by_rank(sync, None)

"""What a rank remembers about a process group.

All packages and vendored copies in a process use the same records, so that their calls count as one sequence. A group
takes no attributes, so the records hang on ``torch.distributed``.
"""

from __future__ import annotations

import collections
import dataclasses
import os
import socket
import weakref
from types import ModuleType
from typing import TYPE_CHECKING, cast

from .peers import Peers
from .store import Connection, connection_to
from .torch_internals import group_store, group_timeout

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store

# A change to GroupState, or to what the ranks write to the store, needs another number here.
_VERSION = 2
_PREFIX = f"dt/{_VERSION}"


@dataclasses.dataclass
class GroupState:
    """One rank's record of one group. Ranks are numbered as in the default group."""

    rank: int
    ranks: list[int]
    connection: Connection
    prefix: str = _PREFIX  # of all keys; empty while a roll call is still needed
    peers: Peers | None = None  # None until then
    keys_used: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # by topic
    working_apart_in: str | None = None  # the call, such as main_first, in which only some ranks are at work
    waiting_in: str | None = None  # the call in which this rank is waiting for the others


_States = weakref.WeakKeyDictionary["ProcessGroup", GroupState]


def state_of(dist: ModuleType, group: ProcessGroup, *, is_fresh: bool = False) -> GroupState:
    """The record, which is made on first use. ``is_fresh`` says that no earlier start can have used the store."""
    states: _States = vars(dist).setdefault(f"dt_groups_{_VERSION}", weakref.WeakKeyDictionary())
    if group in states:
        return states[group]
    has_own_store = dist.get_backend(group) == "mpi"
    store = _make_store(dist, group) if has_own_store else group_store(group)
    connection = connection_to(store, group_timeout(group).total_seconds())
    state = GroupState(dist.get_rank(), dist.get_process_group_ranks(group), connection)
    if group is dist.group.WORLD or has_own_store:
        may_hold_old_keys = not is_fresh and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        state.peers = None if may_hold_old_keys else Peers(connection, _PREFIX, state.rank)
    else:
        world = state_of(dist, dist.group.WORLD)
        state.peers = world.peers if world.prefix == _PREFIX else None
    if state.peers is None:
        state.prefix = ""
    states[group] = state
    return state


def _make_store(dist: ModuleType, group: ProcessGroup) -> Store:
    """Make a store for torch's MPI backend, which has none. All ranks of the group must call."""
    host = min(dist.get_process_group_ranks(group))
    if dist.get_rank() == host:
        store = dist.TCPStore(socket.gethostname(), 0, is_master=True, wait_for_workers=False)
        dist.broadcast_object_list([store.host, store.port], host, group)
    else:
        address = [None, None]
        dist.broadcast_object_list(address, host, group)
        store = dist.TCPStore(*address)
    return cast("Store", store)

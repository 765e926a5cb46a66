"""What a rank remembers about a process group.

All packages and vendored copies in a process use the same records, so that their calls count as one sequence. A group
takes no attributes, so the records hang on ``torch.distributed``.

torchrun's store outlives restarts, and with it the keys of dead ranks. So unless ``dt_dist.init`` has made the group
on a fresh part of it, the group's first rank picks a new prefix for all keys and hands it out in a roll call:

1. Each other rank makes up a name, and appends it to one key.
2. While it waits in the group's first sync, the first rank posts the prefix under each name there. The names are
   new, so no reply from an earlier start can be taken for one.
"""

from __future__ import annotations

import collections
import dataclasses
import os
import socket
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, cast

from .._common.torch_internals import group_store, group_timeout
from .peers import Peers
from .store import Connection, connection_to

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store

# A change to GroupState, or to what the ranks write to the store, needs another number here.
_VERSION = 1
_PREFIX = f"dt/{_VERSION}"
_NAMES_KEY = f"{_PREFIX}/roll-call"
_NO_REPLY = "-"


@dataclasses.dataclass
class GroupState:
    """One rank's record of one group. Ranks are numbered as in the default group."""

    rank: int
    ranks: list[int]
    connection: Connection
    prefix: str = _PREFIX  # of all keys; empty until the roll call has told it
    peers: Peers | None = None  # None until then
    needs_roll_call: bool = False
    keys_used: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # by topic
    working_apart_in: str | None = None  # the call, such as main_first, in which only some ranks are at work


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
        state.needs_roll_call = not is_fresh and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        state.peers = None if state.needs_roll_call else Peers(connection, _PREFIX, state.rank)
    else:
        world = state_of(dist, dist.group.WORLD)
        state.needs_roll_call = world.prefix != _PREFIX
        state.peers = None if state.needs_roll_call else world.peers
    if state.needs_roll_call:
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


def learn_prefix(state: GroupState, give_up: Callable[[float], bool]) -> bool:
    """Pick the prefix or wait for it, and register under it. False if the first rank has not answered in time."""
    store = state.connection.store
    name = os.urandom(8).hex()
    if state.rank == state.ranks[0]:
        store.append(_NAMES_KEY, " ")  # type: ignore[attr-defined]
        prefix = f"{_PREFIX}/{name}"
    else:
        key = f"{_NAMES_KEY}/{name}"
        store.append(_NAMES_KEY, f"{name} ")  # type: ignore[attr-defined]
        reply = state.connection.read(key, give_up, lambda: store.compare_set(key, "", _NO_REPLY))
        store.delete_key(key)
        prefix = reply.decode()
    if prefix == _NO_REPLY:
        return False
    state.prefix = prefix
    state.peers = Peers(state.connection, prefix, state.rank)
    return True


def answer_roll_call(state: GroupState, answered: set[str]) -> None:
    """On the first rank: post the prefix under the names that are not yet in ``answered``, and add them."""
    store = state.connection.store
    for name in set(store.get(_NAMES_KEY).decode().split()) - answered:
        store.set(f"{_NAMES_KEY}/{name}", state.prefix)
        answered.add(name)


def end_roll_call(state: GroupState) -> None:
    """Call once all ranks have synced."""
    state.needs_roll_call = False
    if state.rank == state.ranks[0]:
        state.connection.store.delete_key(_NAMES_KEY)

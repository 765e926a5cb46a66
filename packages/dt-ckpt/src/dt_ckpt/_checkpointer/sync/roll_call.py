"""Gives one start of a job a fresh prefix for its keys, since torchrun's store outlives restarts.

1. Each rank makes up a name. The first rank's is the prefix, and each other rank posts its own under its number.
2. The first rank posts the prefix under each name that it finds. A name is new, so no reply from an earlier start can
   be there. But it may find an earlier start's name, so it keeps replying until the rank has signed in.
3. Each rank signs in under the prefix, and waits until all have.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from .rank_errors import RankError, name_ranks
from .store import polling
from .timeouts import absence, give_up_after

if TYPE_CHECKING:
    from torch.distributed import Store


class Roll(NamedTuple):
    """What all ranks know afterwards."""

    prefix: str
    hosts: dict[int, str]  # by rank


def call_roll(store: Store, rank: int, ranks: Sequence[int], call: str, timeout: float) -> Roll:
    """All of ``ranks`` must call. Raises ``RankError`` if one has not within ``timeout``."""
    name, is_first = os.urandom(8).hex(), rank == ranks[0]
    prefix = f"dt/{name}" if is_first else _ask_for_the_prefix(store, rank, name, ranks[0], call, timeout)
    store.append(f"{prefix}/hosts", f"{rank} {socket.gethostname()}\n")  # type: ignore[attr-defined]
    store.add(f"{prefix}/count", 1)

    def hosts() -> dict[int, str]:
        lines = (line.partition(" ") for line in store.get(f"{prefix}/hosts").decode().splitlines())
        return {int(number): host for number, _, host in lines}

    def missing() -> set[int]:
        return set(ranks) - hosts().keys()

    give_up = give_up_after(timeout, call, lambda: name_ranks(missing()))
    for waited in polling():
        if store.add(f"{prefix}/count", 0) >= len(ranks) and not missing():  # the count is far shorter to read
            break
        for other in missing() if is_first else ():
            if store.check([f"dt/name/{other}"]):
                store.set(f"dt/reply/{store.get(f'dt/name/{other}').decode()}", prefix)
        if give_up(waited):
            raise RankError(f"{call}: {absence(name_ranks(missing()), timeout)}")
    return Roll(prefix, hosts())


def _ask_for_the_prefix(store: Store, rank: int, name: str, first_rank: int, call: str, timeout: float) -> str:
    store.set(f"dt/name/{rank}", name)
    give_up = give_up_after(timeout, call, lambda: f"rank {first_rank}")
    for waited in polling():
        if store.check([f"dt/reply/{name}"]):
            break
        if give_up(waited):
            raise RankError(f"{call}: {absence(f'rank {first_rank}', timeout)}")
    return store.get(f"dt/reply/{name}").decode()

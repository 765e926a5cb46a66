"""Which hosts the other ranks are on, and whether they are alive."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
from collections.abc import Iterable
from pathlib import Path

from .rank_errors import name_ranks
from .store import Connection

_MOST_HOST_LOOKUPS = 64  # for one message


@functools.cache
def _process_table() -> str:
    """A name that two processes share exactly if they can see each other's pids."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()


class Peers:
    """The ranks that have registered under one prefix. Making this registers ``rank``."""

    def __init__(self, connection: Connection, prefix: str, rank: int, process_table: str | None = None) -> None:
        self.connection = connection
        self._prefix = prefix
        self._pids_key = f"{prefix}/pids/{process_table or _process_table()}"
        connection.store.set(f"{prefix}/host/{rank}", socket.gethostname())
        connection.store.append(self._pids_key, f"{rank}:{os.getpid()} ")  # type: ignore[attr-defined]

    def describe(self, ranks: Iterable[int]) -> str:
        """``ranks 2-3 (on gpu-7)``, with the hosts as far as they are known."""
        ranks = sorted(ranks)
        store = self.connection.store
        keys = [f"{self._prefix}/host/{rank}" for rank in ranks[:_MOST_HOST_LOOKUPS]]
        hosts = sorted({store.get(key).decode() for key in keys if store.check([key])})
        if not hosts:
            return name_ranks(ranks)
        return f"{name_ranks(ranks)} (on {', '.join(hosts)})"

    def dead(self, among: Iterable[int]) -> set[int]:
        """The ranks among these that are on this host and whose process has ended."""
        pids = {}
        for entry in self.connection.store.get(self._pids_key).split():
            rank, pid = entry.split(b":")
            pids[int(rank)] = int(pid)
        return {rank for rank in pids.keys() & among if not _is_alive(pids[rank])}


def _is_alive(pid: int) -> bool:
    if os.name != "posix":  # on Windows, signal 0 is not a probe
        return True
    with contextlib.suppress(OSError, IndexError):  # without /proc, signal 0 decides
        status = Path(f"/proc/{pid}/stat").read_bytes()  # b"1234 (python) S ..."
        state = status.rpartition(b")")[2].split()[0]
        return state not in (b"Z", b"X")  # a process that its launcher has not yet reaped still takes signals
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True

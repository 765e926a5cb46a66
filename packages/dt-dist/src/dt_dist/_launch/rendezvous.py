"""Opens the store and finds out who is there, before the process group is made.

torchrun's store outlives restarts, and with it the addresses of dead ranks. So each start works under a fresh prefix,
which rank 0 picks and hands out in a roll call:

1. Each other rank makes up a name, and posts it under ``dt/hello/<rank>``.
2. Rank 0 posts the prefix under ``dt/reply/<name>``. The name is new, so no reply from an earlier start can be there.
3. The rank confirms under the prefix. Until it has, rank 0 keeps replying, since the hello may have been an old one.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from .._common.rank import RankInfo
from .._sync.rank_errors import RankError, name_ranks
from .._sync.store import polling
from .._sync.timeouts import give_up_after
from .launchers import Address


def private_store() -> dist.Store:
    """Make a store for a single process."""
    return dist.HashStore() if hasattr(dist, "HashStore") else serve_on_loopback()  # Windows has none


def serve_on_loopback() -> dist.TCPStore:
    """A store that only this host can reach."""
    listener = socket.create_server(("127.0.0.1", 0))
    return dist.TCPStore(
        "127.0.0.1",
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        # In older versions only the other server is known to take a socket, and Windows builds may have only that.
        use_libuv=torch.__version__ >= "2.13" and os.name == "posix",
    )


@contextlib.contextmanager
def explaining_gloo(backend: str, *, spans_hosts: bool) -> Iterator[None]:
    """gloo connects by each host's name, which many systems resolve to loopback. Its error does not say so."""
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in backend or not spans_hosts:
            raise
        raise RuntimeError(
            f"init: gloo could not connect the hosts. If the name {socket.gethostname()} or another host's resolves to "
            f"loopback there, set GLOO_SOCKET_IFNAME on all ranks to the interface that joins them. ({error})"
        ) from error


def join(address: Address, rank_info: RankInfo, timeout: float) -> dist.Store:
    """A store that holds only this start's keys, once all ranks have reached it."""
    for waited in polling():
        store = _connect(address, rank_info, max(timeout - waited, 1))
        try:
            prefix = (
                _call_roll(store, rank_info, timeout)
                if rank_info.rank == 0
                else _answer_roll(store, rank_info, timeout)
            )
            break
        except dist.DistNetworkError:  # that was the store of the group before, which rank 0 has now closed
            if waited > timeout:
                raise
    store.set_timeout(timedelta(seconds=timeout))
    return dist.PrefixStore(f"dt/{prefix}", store)


def _connect(address: Address, rank_info: RankInfo, timeout: float) -> dist.Store:
    serve = rank_info.rank == 0 and not address.served
    try:
        return dist.TCPStore(
            address.host,
            address.port,
            is_master=serve,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            multi_tenant=True,  # a model from an earlier group may be keeping this process's old server alive
        )
    except RuntimeError as error:
        if serve:
            problem, fix = "listen on", "Another job may be using it: set MASTER_PORT to a free one"
        else:
            problem, fix = "reach rank 0 at", "Check that rank 0 started"
        raise RuntimeError(
            f"init: rank {rank_info.rank} cannot {problem} {address.host}, port {address.port}. {fix}. ({error})"
        ) from error


def _call_roll(store: dist.Store, rank_info: RankInfo, timeout: float) -> str:
    prefix = secrets.token_hex(8)
    missing = set(range(1, rank_info.world_size))
    give_up = give_up_after(timeout, "init", lambda: name_ranks(missing))
    for waited in polling():
        for rank in sorted(missing):
            if store.check([f"dt/{prefix}/here/{rank}"]):
                missing.remove(rank)
            elif store.check([f"dt/hello/{rank}"]):
                name = store.get(f"dt/hello/{rank}").decode()
                store.set(f"dt/reply/{name}", prefix)
        if not missing:
            break
        if give_up(waited):
            raise RankError(
                f"init: {name_ranks(missing)} of {rank_info.world_size} did not start within {timeout:g} s."
            )
    return prefix


def _answer_roll(store: dist.Store, rank_info: RankInfo, timeout: float) -> str:
    name = secrets.token_hex(8)
    store.set(f"dt/hello/{rank_info.rank}", name)
    give_up = give_up_after(timeout, "init", lambda: "rank 0")
    for waited in polling():
        if store.check([f"dt/reply/{name}"]):
            break
        if give_up(waited):
            raise RankError(
                f"init: rank 0 did not answer rank {rank_info.rank} within {timeout:g} s. Check that it started, "
                "that no two processes have the same rank, and that no other job uses the same MASTER_PORT."
            )
    prefix = store.get(f"dt/reply/{name}").decode()
    store.set(f"dt/{prefix}/here/{rank_info.rank}", "1")
    return prefix


def ranks_on_this_host(store: dist.Store, rank_info: RankInfo, timeout: float) -> list[int]:
    """The ranks that share this host. All ranks must call."""
    key = f"hosts/{socket.gethostname()}"
    store.append(key, f"{rank_info.rank} ")  # type: ignore[attr-defined]
    store.add("hosts", 1)
    for waited in polling():
        if store.add("hosts", 0) == rank_info.world_size:
            break
        if waited > timeout:
            raise RankError(
                f"init: not all {rank_info.world_size} ranks started within {timeout:g} s; see rank 0's log."
            )
    return sorted(map(int, store.get(key).split()))

"""Opens the store and finds out who is there, before the process group is made."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from ..rank import RankInfo
from ..sync.rank_errors import RankError
from ..sync.roll_call import call_roll
from ..sync.store import polling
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


def join(address: Address, rank_info: RankInfo, timeout: float) -> tuple[dist.Store, list[int]]:
    """Wait for all ranks. Returns a store that holds only this start's keys, and the ranks that share this host."""
    for waited in polling():
        store = _connect(address, rank_info, max(timeout - waited, 1))
        try:
            prefix, hosts = call_roll(store, rank_info.rank, range(rank_info.world_size), "init", timeout)
            break
        except RankError as error:
            raise RankError(
                f"{error} Check that all {rank_info.world_size} have started, that no two processes have the same "
                "rank, and that no other job uses the same MASTER_PORT."
            ) from None
        except dist.DistNetworkError:  # that was the store of the group before, which rank 0 has now closed
            if waited > timeout:
                raise
    store.set_timeout(timedelta(seconds=timeout))
    return dist.PrefixStore(prefix, store), sorted(rank for rank in hosts if hosts[rank] == hosts[rank_info.rank])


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

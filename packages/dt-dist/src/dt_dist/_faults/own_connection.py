"""A store connection for a thread that watches the job."""

from __future__ import annotations

from .._core.sync.requests import Server
from .._core.sync.store import Connection


def own_connection(shared: Connection) -> Connection:
    """One that answers also while torch blocks on the shared one, as it does in ``new_group``."""
    store = shared.clone_store() if shared.blocking else getattr(shared.store, "untimed", shared.store)
    server = shared.server and Server(shared.server.name, shared.server.timeout)
    return Connection(store, blocking=shared.blocking, outlives_ranks=shared.outlives_ranks, server=server)

"""Many ranks as threads, each with connections of its own to a real TCPStore, whose requests are counted."""

import dataclasses
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from dt_dist._core.collectives.barrier import values_by_rank
from dt_dist._core.launch.rendezvous import serve_on_loopback
from dt_dist._core.sync.groups import GroupState
from dt_dist._core.sync.peers import Peers
from dt_dist._core.sync.store import Connection
from dt_dist._core.sync.sync import Sync

RANKS_PER_HOST = 8


@dataclasses.dataclass
class Traffic:
    """Of one rank. A check is a request by which a waiting rank looks for deaths and heartbeats."""

    requests: int = 0
    bytes: int = 0
    checks: int = 0
    seconds: float = 0


class CountedStore:
    def __init__(self, store, traffic):
        self._store, self._traffic = store, traffic
        self.set_timeout = store.set_timeout  # not a request

    def clone(self):
        return CountedStore(self._store.clone(), self._traffic)

    def __getattr__(self, name):
        def request(*args):
            reply = getattr(self._store, name)(*args)
            if (name == "get" and "/pids/" in args[0]) or (name == "add" and args[1] == 0):
                self._traffic.checks += 1
            else:
                self._traffic.requests += 1
                self._traffic.bytes += sum(len(part) for part in (*args, reply) if isinstance(part, str | bytes))
            return reply

        return request


def agree(sync):
    assert values_by_rank(sync, "step 100") == dict.fromkeys(sync.ranks, "step 100")


def meet(size, late_seconds, call=agree):
    """Each rank's traffic in `call(sync)`, for which rank 1 is late, and how many keys that leaves."""
    server = serve_on_loopback()
    everyone = list(range(size))
    keys_before = []
    start = threading.Barrier(size, action=lambda: keys_before.append(server.num_keys()), timeout=300)

    def rank_main(rank):
        traffic = Traffic()
        connection = Connection(CountedStore(dist.TCPStore("127.0.0.1", server.port), traffic), blocking=True)
        with connection.borrow():  # a job opens its second connection once
            pass
        sync = Sync("test", alone=True)
        sync.rank, sync.index, sync.ranks, sync.size, sync.timeout = rank, rank, everyone, size, 300
        peers = Peers(connection, "test", rank, process_table=f"host{rank // RANKS_PER_HOST}")
        sync.state = GroupState(rank, everyone, connection, "test", peers)
        connection.store.check(["test"])  # the writes before this have then arrived
        start.wait()
        time.sleep(late_seconds if rank == 1 else 0)
        traffic.requests = traffic.bytes = traffic.checks = 0
        began = time.monotonic()
        call(sync)
        traffic.seconds = time.monotonic() - began
        return traffic

    with ThreadPoolExecutor(size) as pool:
        traffic = list(pool.map(rank_main, everyone))
    return traffic, server.num_keys() - keys_before[0]

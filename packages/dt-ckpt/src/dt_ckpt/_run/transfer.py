"""Moves more bytes between ranks than a sync should carry, with at most one piece of them on a GPU."""

from __future__ import annotations

import contextlib
import io
import struct
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from .._sync.rank_errors import RankError
from .._sync.sync import Sync

PIECE_BYTES = 16 << 20
SMALL_BYTES = 128 << 10  # up to this much from each rank goes through the store
_HEADER = struct.Struct("<II")  # a payload's rank and length


def broadcast(
    sync: Sync, source: int, size: int, read: Callable[[int], bytes], write: Callable[[memoryview], object] | None
) -> None:
    """Send ``size`` bytes from ``read(count)`` on rank ``source`` to ``write`` on the ranks that have one.

    All ranks must call. One whose disk fails still takes part to the end, and raises then.
    """
    buffer = torch.empty(min(size, PIECE_BYTES), dtype=torch.uint8, device=_device(sync.group))
    failure: OSError | None = None
    for start in range(0, size, PIECE_BYTES):
        piece = buffer[: size - start]
        if sync.rank == source and failure is None:
            try:
                data = bytearray(read(len(piece)).ljust(len(piece), b"\0"))  # a file that is cut fails its CRCs
                piece.copy_(torch.frombuffer(data, dtype=torch.uint8))
            except OSError as error:
                failure = error
        _send(sync, source, piece)
        if write is not None and failure is None:
            try:
                write(piece.cpu().numpy().data)
            except OSError as error:
                failure = error
    if failure is not None:
        raise failure


def _device(group: dist.ProcessGroup) -> str:
    backends = dist.get_backend_config(group).split(",")  # such as "cpu:gloo,cuda:nccl"
    device_types = [backend.partition(":")[0] for backend in backends]
    return "cpu" if "cpu" in device_types else device_types[0]


def _send(sync: Sync, source: int, piece: torch.Tensor) -> None:
    try:
        dist.broadcast(piece, source, sync.group)
    except RuntimeError as error:  # the backend names nobody
        time.sleep(0.1)  # a dying process closes its sockets first
        if dead := sync.peers.dead(sync.ranks):
            raise RankError(f"{sync.call}: {sync.peers.describe(dead)} died or exited.") from error
        raise


class Payloads:
    """Gathers the other ranks' bytes on the first. They ``post``, then all ranks sync, and then all ``gather``."""

    def __init__(self, sync: Sync) -> None:
        self._sync = sync
        self._key = "" if sync.is_alone else sync.next_key("payloads")
        self._large = b""
        self._received: dict[int, bytes] = {}

    def post(self, data: bytes) -> int:
        """Send a small payload through the store. A large one is kept for ``gather``, which needs the size returned."""
        if len(data) > SMALL_BYTES:
            self._large = data
        else:
            payload = _HEADER.pack(self._sync.rank, len(data)) + data
            self._sync.state.connection.store.append(self._key, payload)  # type: ignore[attr-defined]
        return len(self._large)

    def gather(self, large_sizes: list[int]) -> list[bytes]:
        """On the first rank, the payloads in the order of the ranks.

        Large ones are broadcast in turn. Under nccl, a gather would take GPU buffers for each other rank.
        """
        sync = self._sync
        if any(large_sizes):
            with sync.all_or_none(), sync.at_work():
                for rank, size in zip(sync.ranks, large_sizes, strict=True):
                    if size:
                        received = io.BytesIO()
                        write = received.write if sync.index == 0 else None
                        broadcast(sync, rank, size, io.BytesIO(self._large).read, write)
                        self._received[rank] = received.getvalue()
        if sync.index > 0:
            return []
        self._take_from_store()
        return [self._received[rank] for rank in sync.ranks[1:]]

    def __enter__(self) -> Payloads:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc: object) -> None:
        if kind is not None and self._sync.index == 0:
            with contextlib.suppress(RuntimeError):
                self._take_from_store()  # so that no key is left behind

    def _take_from_store(self) -> None:
        if self._sync.is_alone:
            return
        store = self._sync.state.connection.store
        if store.check([self._key]):
            payloads = io.BytesIO(store.get(self._key))
            store.delete_key(self._key)
            while header := payloads.read(_HEADER.size):
                rank, length = _HEADER.unpack(header)
                self._received[rank] = payloads.read(length)

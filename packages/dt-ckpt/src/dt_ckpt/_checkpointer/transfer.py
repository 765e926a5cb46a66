"""Moves more bytes between ranks than a sync should carry, with at most one piece of them on a GPU."""

from __future__ import annotations

import contextlib
import io
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from .sync.rank_errors import RankError
from .sync.sync import Sync

PIECE_BYTES = 16 << 20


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
        with _naming_dead_ranks(sync):
            dist.broadcast(piece, source, sync.group)
        if write is not None and failure is None:
            try:
                write(piece.cpu().numpy().data)
            except OSError as error:
                failure = error
    if failure is not None:
        raise failure


def gather(sync: Sync, data: bytes, sizes: list[int]) -> list[io.BytesIO]:
    """Return every rank's ``data`` on the first rank, given all their sizes. All ranks must call.

    It uses ``all_gather``, since under nccl a ``gather`` would take GPU buffers for each other rank.
    """
    received = [io.BytesIO() for _ in sizes] if sync.index == 0 else []
    share = PIECE_BYTES // sync.size
    for start in range(0, max(sizes), share):
        length = min(share, max(sizes) - start)
        padded = bytearray(data[start : start + length].ljust(length, b"\0"))
        own = torch.frombuffer(padded, dtype=torch.uint8).to(_device(sync.group))
        pieces = own.new_empty(sync.size, length)
        with _naming_dead_ranks(sync):
            dist.all_gather(list(pieces), own, sync.group)
        if sync.index == 0:
            for file, size, piece in zip(received, sizes, pieces.cpu().numpy(), strict=True):
                file.write(piece[: max(size - start, 0)].data)
    for file in received:
        file.seek(0)
    return received


def _device(group: dist.ProcessGroup) -> str:
    backends = dist.get_backend_config(group).split(",")  # such as "cpu:gloo,cuda:nccl"
    device_types = [backend.partition(":")[0] for backend in backends]
    return "cpu" if "cpu" in device_types else device_types[0]


@contextlib.contextmanager
def _naming_dead_ranks(sync: Sync) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # the backend names nobody
        time.sleep(0.1)  # a dying process closes its sockets first
        if dead := sync.peers.dead(sync.ranks):
            raise RankError(f"{sync.call}: {sync.peers.describe(dead)} died or exited.") from error
        raise

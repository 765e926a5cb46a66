"""Moves more bytes between ranks than a sync should carry, with at most one piece of them on a GPU.

Call these functions within ``Sync.all_or_none``, which tells a failure to the ranks that have finished their part.
"""

from __future__ import annotations

import concurrent.futures
import io
import json
import threading
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from .._core.errors import say
from .._core.own_gpu import own_gpu
from .sync.rank_errors import RankError, as_exception, as_failure
from .sync.requests import start_thread
from .sync.sync import Sync

PIECE_BYTES = 16 << 20
_POLL_SECONDS = 0.25


def broadcast(
    sync: Sync, source: int, size: int, read: Callable[[int], bytes], write: Callable[[memoryview], object] | None
) -> None:
    """Send ``size`` bytes from ``read(count)`` on rank ``source`` to ``write`` on the ranks that have one.

    All ranks must call. One whose disk fails still takes part to the end, and raises then, so the group stays usable.
    """
    device = _device(sync.group)
    disk_errors: list[OSError] = []

    def send_pieces() -> None:
        buffer = torch.empty(min(size, PIECE_BYTES), dtype=torch.uint8, device=device)
        for start in range(0, size, PIECE_BYTES):
            piece = buffer[: size - start]
            if sync.rank == source and not disk_errors:
                try:
                    piece.copy_(_as_tensor(read(len(piece)).ljust(len(piece), b"\0")))  # a cut file fails its CRCs
                except OSError as error:
                    disk_errors.append(error)
            dist.broadcast(piece, source, sync.group)
            if write is not None and not disk_errors:
                try:
                    write(piece.cpu().numpy().data)
                except OSError as error:
                    disk_errors.append(error)

    _run_together(send_pieces, sync)
    if disk_errors:
        raise disk_errors[0]


def gather(sync: Sync, data: bytes, sizes: list[int]) -> list[io.BytesIO]:
    """Return every rank's ``data`` on the first rank, given all their sizes. All ranks must call.

    The pieces are cut from all ranks' data laid end to end, so each byte travels once however the sizes differ.
    """
    received = [io.BytesIO() for _ in sizes] if sync.index == 0 else []
    device, bounds, own = _device(sync.group), np.cumsum([0, *sizes]), io.BytesIO(data)

    def send_pieces() -> None:
        nothing = [0] * sync.size
        for start in range(0, bounds[-1], PIECE_BYTES):
            lengths = np.diff(bounds.clip(start, start + PIECE_BYTES)).tolist()  # of each rank's part of this piece
            sent = _as_tensor(own.read(lengths[sync.index])).to(device)
            expected = lengths if sync.index == 0 else nothing
            piece = sent.new_empty(sum(expected))
            dist.all_to_all_single(piece, sent, expected, [len(sent), *nothing[1:]], sync.group)
            arrived = io.BytesIO(piece.cpu().numpy().data)
            for file, length in zip(received, lengths, strict=False):
                file.write(arrived.read(length))

    _run_together(send_pieces, sync)
    for file in received:
        file.seek(0)
    return received


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data), dtype=np.uint8))


def _device(group: dist.ProcessGroup) -> torch.device:
    backends = dist.get_backend_config(group).split(",")  # such as "cpu:gloo,cuda:nccl"
    device_types = [backend.partition(":")[0] for backend in backends]
    return torch.device("cpu") if "cpu" in device_types else own_gpu(group, device_types[0])


def _run_together(collectives: Callable[[], None], sync: Sync) -> None:
    """A rank cannot leave a collective that another has failed to join. So a thread runs them, and can be left behind.

    The rank that fails says so in the store, where the others look while they wait for their threads.
    """
    key, store = sync.next_key("failed transfer"), sync.state.connection.store
    outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def run() -> None:
        try:
            collectives()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    if not start_thread(threading.Thread(target=run, name="dt-transfer", daemon=True)):
        run()
    while not concurrent.futures.wait([outcome], _POLL_SECONDS).done:
        _raise_if_a_rank_has_died(sync, cause=None)
        if store.check([key]):
            raise as_exception(json.loads(store.get(key)), sync.call)
    if (failure := outcome.exception()) is not None:
        time.sleep(0.1)  # a dying process closes its sockets first
        _raise_if_a_rank_has_died(sync, cause=failure)
        say(f"{sync.call}: rank {sync.rank} cannot exchange data with the others: {type(failure).__name__}: {failure}")
        store.set(key, json.dumps(as_failure(failure, sync.rank)))
        raise failure


def _raise_if_a_rank_has_died(sync: Sync, cause: BaseException | None) -> None:
    """The backend names nobody."""
    if dead := sync.peers.dead(sync.ranks):
        raise RankError(f"{sync.call}: {sync.peers.describe(dead)} died or exited.") from cause

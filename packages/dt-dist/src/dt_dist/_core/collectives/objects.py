"""Collectives on picklable objects."""

from __future__ import annotations

import io
import pickle
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..own_gpu import own_gpu
from ..sync.rank_errors import RankError, contrast
from ..sync.sync import Sync
from .agreement import check_source
from .tensors import gather_bytes
from .wire import wire_device

T = TypeVar("T")


class _Announcement(NamedTuple):
    """What each rank says before a broadcast."""

    src: int
    size: int  # of the pickle; 0 on the ranks that receive


def _to_own_gpu(tensor: Tensor) -> Tensor:
    return (
        tensor.to(own_gpu(cast(dist.ProcessGroup, dist.group.WORLD), "cuda")) if torch.cuda.is_available() else tensor
    )


class _Pickler(pickle.Pickler):
    """Plain pickle would put a CUDA tensor on the sender's GPU in every receiving process."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, Tensor) and type(obj) is Tensor and obj.is_cuda:
            return _to_own_gpu, (obj.detach().cpu(),)
        return NotImplemented


def dumps(obj: object) -> bytes:
    """Pickle for another rank."""
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(obj)
    return buffer.getvalue()


def _tensor(data: bytes, sync: Sync) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(wire_device(sync.group, prefer_cpu=True))


def _loads(data: Tensor) -> Any:
    return pickle.loads(data.cpu().numpy().data)


def broadcast_pickle(data: bytes, size: int, src: int, sync: Sync) -> object:
    """Broadcast ``src``'s pickle, whose size all ranks know. Returns the object on the other ranks."""
    if sync.rank == src:
        dist.broadcast(_tensor(data, sync), src, sync.group)
        return None
    buffer = torch.empty(size, dtype=torch.uint8, device=wire_device(sync.group, prefer_cpu=True))
    dist.broadcast(buffer, src, sync.group)
    return _loads(buffer)


def broadcast_object(obj: T, src: int = 0, *, group: dist.ProcessGroup | None = None) -> T:
    """Rank ``src``'s object. All ranks must call; the others' ``obj`` is ignored.

    >>> broadcast_object({"run": 7})
    {'run': 7}
    """
    sync = Sync("broadcast_object", group)
    with sync.all_or_none() as exchange:
        src = check_source(sync, src)
        data = dumps(obj) if sync.rank == src and not sync.is_alone else b""
        exchange.sent = _Announcement(src, len(data))
    announcements = {rank: _Announcement(*fields) for rank, fields in zip(sync.ranks, exchange.received, strict=True)}
    sources = {rank: announcement.src for rank, announcement in announcements.items()}
    if any(source != src for source in sources.values()):
        raise RankError(f"broadcast_object: src is {contrast(sources)}.")
    if sync.is_alone:
        return obj
    received = broadcast_pickle(data, announcements[src].size, src, sync)
    return obj if sync.rank == src else cast(T, received)


def all_gather_object(obj: T, *, group: dist.ProcessGroup | None = None) -> list[T]:
    """Every rank's object, by rank. All ranks must call."""
    sync = Sync("all_gather_object", group)
    if sync.is_alone:
        return [obj]
    with sync.all_or_none() as sizes:
        data = dumps(obj)
        sizes.sent = len(data)
    parts = gather_bytes(_tensor(data, sync), sizes.received, sync)
    return [_loads(part) for part in parts]

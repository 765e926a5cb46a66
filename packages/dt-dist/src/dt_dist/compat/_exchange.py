"""Collectives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import SupportsFloat, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.collectives import barrier as _barrier
from .._core.collectives import broadcast as _broadcast
from .._core.collectives import tensors as _collectives
from .._core.collectives.objects import all_gather_object
from .._core.collectives.tensors import all_reduce
from .._core.sync.sync import Sync

T = TypeVar("T")


def barrier() -> None:
    """Wait for all ranks, if there is a group."""
    if dist.is_initialized():
        _barrier.barrier()


def broadcast_tensors(tensors: Iterable[Tensor], src: int = 0) -> None:
    """Overwrite the tensors with rank ``src``'s."""
    _broadcast.broadcast_tensors(tensors, src)


def sync_params(params: Iterable[Tensor]) -> None:
    """Overwrite the tensors with rank 0's."""
    broadcast_tensors(params)


def broadcast(t: Tensor, src_rank: int) -> None:
    """Overwrite one tensor with rank ``src_rank``'s."""
    broadcast_tensors([t], src_rank)


def allreduce(t: Tensor, async_op: bool = False) -> torch.futures.Future[Tensor] | None:
    """Sum in place. With ``async_op`` it returns something to ``wait()`` on, which is already done."""
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(all_reduce(t))
    return done if async_op else None


def allgather(t: Tensor, cat: bool = True) -> Tensor | list[Tensor]:
    """All ranks' tensors, joined along dimension 0 or as a list. Their lengths may differ."""
    joined = _collectives.all_gather(t)
    if cat:
        return joined
    if t.ndim == 0:
        return list(joined.unbind())
    return list(joined.split(all_gather_object(len(t))))


def dist_fmt_vals(val: float, fmt: str | None = "%.2f") -> Tensor | list[str]:
    """Every rank's value as text, or as a tensor if ``fmt`` is None."""
    values = all_gather_object(float(val))
    return torch.tensor(values) if fmt is None else [fmt % value for value in values]


def all_gather(data: T) -> list[T]:
    """Every rank's picklable value."""
    return all_gather_object(data)


def all_reduce_mean(x: SupportsFloat) -> float:
    """The mean of a number over the ranks."""
    number = float(x.detach() if isinstance(x, Tensor) else x)
    with Sync("all_reduce_mean").reducing(lambda numbers: sum(numbers) / len(numbers)) as mean:
        mean.sent = number
    return float(mean.received)


def reduce_dict(values: Mapping[str, Tensor | float], average: bool = True) -> dict[str, Tensor]:
    """Scalars summed or averaged over the ranks, matched by key. A key is averaged over the ranks that have it."""
    tensors = {key: torch.as_tensor(value).detach() for key, value in values.items()}

    def combine(by_rank: list[dict[str, float]]) -> dict[str, float]:
        totals = {}
        for key in sorted(set().union(*by_rank)) if len(by_rank) > 1 else by_rank[0]:
            numbers = [own[key] for own in by_rank if key in own]
            totals[key] = sum(numbers) / len(numbers) if average else sum(numbers)
        return totals

    with Sync("reduce_dict").reducing(combine) as exchange:
        for key, tensor in tensors.items():
            if tensor.numel() != 1 or not isinstance(key, str):
                raise ValueError(
                    f"reduce_dict takes scalars under text keys, but {key!r} has shape {list(tensor.shape)}."
                )
        exchange.sent = {key: tensor.item() for key, tensor in tensors.items()}
    reduced = {}
    for key, number in exchange.received.items():
        like = tensors.get(key, next(iter(tensors.values()), torch.zeros(())))
        reduced[key] = torch.tensor(number, dtype=like.dtype if like.is_floating_point() else None, device=like.device)
    return reduced

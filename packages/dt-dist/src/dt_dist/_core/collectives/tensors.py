"""Checked collectives on tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..sync.sync import Sync
from .agreement import Fact, check_usable, same_on_all_ranks, summary
from .wire import as_bytes, pieces, travels_as_it_is, wire_device

_TORCH_OPS = {"sum": "SUM", "mean": "SUM", "min": "MIN", "max": "MAX", "prod": "PRODUCT"}
_OTHER_NAMES = {"avg": "mean", "product": "prod"}
# Backends do not reduce these dtypes.
_WIDER = {torch.int16: torch.int32, torch.uint16: torch.int64, torch.uint32: torch.int64, torch.bool: torch.uint8}


def all_reduce(
    tensor: Tensor, op: Any = "sum", *, check: bool = True, group: dist.ProcessGroup | None = None
) -> Tensor:
    """Combine ``tensor`` over the ranks, in place and outside autograd, and return it. All ranks must call.

    Args:
        tensor: Any dtype, strides and device. For bools, sum and max mean "any", and prod and min "all".
        op: ``"sum"``, ``"mean"``, ``"min"``, ``"max"``, ``"prod"``, or the matching ``ReduceOp``.
        check: Compare shape, dtype and ``op`` first. Without it a mismatch can hang or corrupt, as in plain torch.
        group: The default is all ranks.

    >>> all_reduce(torch.tensor([1.0, 2.0]), "mean")
    tensor([1., 2.])
    """
    sync = Sync("all_reduce", group)
    name = str(getattr(op, "name", op)).lower()
    name = _OTHER_NAMES.get(name, name)
    if check:
        with same_on_all_ranks(sync, "Pass the same shape, dtype and op on every rank.") as facts:
            _check_reducible(tensor, name, op)
            facts += [Fact("op", name), Fact("the tensor", summary(tensor))]
    else:
        _check_reducible(tensor, name, op)
    if not sync.is_alone and tensor.numel():
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            for piece in pieces(tensor.detach()):
                _reduce(piece, name, sync)
    return tensor


def _check_reducible(tensor: Tensor, name: str, given_op: object) -> None:
    check_usable("all_reduce", [0], [tensor], written=True)
    if name not in _TORCH_OPS:
        raise ValueError(f"all_reduce: op must be one of {', '.join(_TORCH_OPS)}, got {given_op!r}.")
    if name == "mean" and not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(f"all_reduce: {summary(tensor)} cannot hold a mean. Convert it with .double() first.")
    if tensor.is_complex() and name not in ("sum", "mean"):
        raise TypeError(f"all_reduce: complex tensors take sum and mean, got {name!r}.")


def _reduce(piece: Tensor, op: str, sync: Sync) -> None:
    if piece.dtype == torch.bool:  # a sum would leave bytes above 1
        op = "max" if op in ("sum", "max") else "min"
    work = _as_reducible(_staged(piece, wire_device(sync.group)), op)
    # Whether a backend's min or max keeps a NaN depends on which rank had it, so NaNs travel apart.
    is_nan = work.isnan().to(torch.uint8) if op in ("min", "max") and work.is_floating_point() else None
    dist.all_reduce(work, getattr(dist.ReduceOp, _TORCH_OPS[op]), sync.group)
    if is_nan is not None:
        dist.all_reduce(is_nan, dist.ReduceOp.MAX, sync.group)
        work.masked_fill_(is_nan.bool(), torch.nan)
    if op == "mean":
        work.div_(sync.size)
    if piece.dtype == torch.uint64:
        work = _flip_sign_bit_for_order(work, op).view(torch.uint64)
    if work is not piece:
        piece.copy_(work)


def _as_reducible(tensor: Tensor, op: str) -> Tensor:
    """``tensor`` in a dtype in which a backend gives the right result. It is not copied if it has one."""
    if tensor.is_floating_point():
        is_float8 = tensor.element_size() == 1
        sum_may_overflow = tensor.element_size() == 2 and op == "mean"  # where the mean itself would not
        return tensor.float() if is_float8 or sum_may_overflow else tensor
    if tensor.dtype == torch.uint64:
        return _flip_sign_bit_for_order(tensor.view(torch.int64), op)
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))


def _flip_sign_bit_for_order(bits: Tensor, op: str) -> Tensor:
    """uint64 travels as int64. Sums and products have the same bits either way; the order needs the top bit flipped."""
    return bits ^ -(2**63) if op in ("min", "max") else bits


def all_gather(tensor: Tensor, *, check: bool = True, group: dist.ProcessGroup | None = None) -> Tensor:
    """All ranks' tensors, joined along dimension 0 in rank order, outside autograd. All ranks must call.

    Lengths may differ, and a 0-d tensor counts as one row. ``check=False`` skips comparing dtypes and row shapes.
    """
    sync = Sync("all_gather", group)
    if check:
        with same_on_all_ranks(sync, "Only dimension 0 may differ between ranks.") as facts:
            check_usable(sync.call, [0], [tensor], written=False)
            facts.append(Fact("the tensor", summary(tensor, any_length=True)))
    rows: Tensor = torch.atleast_1d(tensor.detach())
    if sync.is_alone:
        return rows.clone(memory_format=torch.contiguous_format)
    device = wire_device(sync.group)
    data = as_bytes(_staged(rows, device))
    own_sizes = torch.tensor([len(rows), len(data)], device=device)
    sizes = [torch.empty_like(own_sizes) for _ in sync.ranks]
    dist.all_gather(sizes, own_sizes, sync.group)
    lengths, byte_counts = torch.stack(sizes).T.tolist()
    joined = torch.empty((sum(lengths), *rows.shape[1:]), dtype=rows.dtype, device=device)
    torch.cat(gather_bytes(data, byte_counts, sync), out=as_bytes(joined))
    return joined.to(tensor.device)


def gather_bytes(data: Tensor, sizes: Sequence[int], sync: Sync) -> list[Tensor]:
    """Every rank's uint8 vector, given their sizes. Backends gather equal sizes only, so they travel padded."""
    parts = [data.new_empty(max(sizes)) for _ in sizes]
    if max(sizes):
        dist.all_gather(parts, torch.nn.functional.pad(data, (0, max(sizes) - len(data))), sync.group)
    return [part[:size] for part, size in zip(parts, sizes, strict=True)]


def _staged(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor`` itself if it travels as it is, and else a copy that does."""
    if travels_as_it_is(tensor, device):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)

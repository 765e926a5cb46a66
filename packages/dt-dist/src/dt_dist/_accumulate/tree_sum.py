"""Sums the microbatches' gradients in one binary tree, which is the same at any world size.

The leaves are the microbatches. A *subtree* holds 2**k of them, and starts at a multiple of 2**k. Each rank adds up the
whole subtrees within its run of microbatches. Then each rank gets one slice of every subtree, finishes the tree for
that slice, and shares the result. No backend's reduction is used, so the order is ours under any backend.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.collectives.wire import as_bytes, wire_device
from .._core.sync.sync import Sync
from .torch_internals import add_each, concatenate, split_like

_BUCKET_BYTES = 4 << 20  # of gradients that travel together
_all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its earlier name


@dataclasses.dataclass
class Subtree:
    """The sum over ``size`` microbatches from ``start`` on: a tensor for each parameter, or None where it is unused."""

    start: int
    size: int
    sums: list[Tensor | None]

    @torch.no_grad()
    def add(self, other: Subtree) -> None:
        """Add the subtree to its right, in place."""
        both = [(a, b) for a, b in zip(self.sums, other.sums, strict=True) if a is not None and b is not None]
        if both:
            add_each(*zip(*both, strict=True))
        self.sums = [b if a is None else a for a, b in zip(self.sums, other.sums, strict=True)]
        self.size += other.size


def push(subtrees: list[Subtree], new: Subtree) -> None:
    """Append a subtree, and join it with its siblings."""
    subtrees.append(new)
    while len(subtrees) > 1 and subtrees[-2].size == subtrees[-1].size and subtrees[-1].start // subtrees[-1].size % 2:
        right = subtrees.pop()
        subtrees[-1].add(right)


def _starts_of_subtrees(start: int, count: int) -> Iterator[int]:
    """Where the subtrees begin that ``push`` leaves of ``count`` microbatches from ``start`` on."""
    end = start + count
    while start < end:
        yield start
        size = 1
        while start % (2 * size) == 0 and start + 2 * size <= end:
            size *= 2
        start += size


def _levels(starts: list[int]) -> Iterator[list[tuple[int, int]]]:
    """The additions that join the subtrees with these starts, level by level: pairs of a left and a right one."""
    unjoined, size = list(range(len(starts))), 2
    while len(unjoined) > 1:
        if pairs := [(a, b) for a, b in itertools.pairwise(unjoined) if starts[a] // size == starts[b] // size]:
            yield pairs
        joined = {right for _, right in pairs}
        unjoined, size = [number for number in unjoined if number not in joined], 2 * size


def _as_index(rows: Sequence[int], device: torch.device) -> slice | Tensor:
    """Evenly spaced rows, which are the usual case, can be added with no copy."""
    spacing = rows[1] - rows[0] if len(rows) > 1 else 1
    if list(rows) == list(range(rows[0], rows[-1] + 1, spacing)):
        return slice(rows[0], rows[-1] + 1, spacing)
    return torch.tensor(rows, device=device)


class _Top:
    """The tree above the ranks' subtrees. It is worked out once in a step, so a bucket takes one addition a level.

    Args:
        counts: The number of microbatches on each rank.
    """

    def __init__(self, counts: list[int], sync: Sync) -> None:
        firsts = itertools.accumulate(counts, initial=0)
        starts = [list(_starts_of_subtrees(first, count)) for first, count in zip(firsts, counts, strict=False)]
        self.microbatches, self._sync = sum(counts), sync
        self._subtrees_by_rank = list(map(len, starts))
        self._subtrees = sum(self._subtrees_by_rank)
        self._levels = list(_levels(list(itertools.chain(*starts))))
        if not sync.is_alone:
            self._device = device = wire_device(sync.group)
            self._indices = [[_as_index(rows, device) for rows in zip(*pairs, strict=True)] for pairs in self._levels]

    def total(self, rows: list[Tensor]) -> Tensor:
        """The root, given a vector for each of this rank's subtrees. Those are overwritten."""
        sync = self._sync
        if sync.is_alone:
            for left, right in itertools.chain(*self._levels):
                rows[left] += rows[right]
            return rows[0]
        slices = [row.to(self._device).view(sync.size, -1) for row in rows]
        sent = torch.stack(slices, dim=1) if len(slices) > 1 else slices[0]  # by receiving rank, then by subtree
        received = sent.new_empty(self._subtrees, sent.shape[-1])
        sent_bytes, received_bytes = as_bytes(sent).view(sync.size * len(rows), -1), received.view(torch.uint8)
        dist.all_to_all_single(received_bytes, sent_bytes, self._subtrees_by_rank, group=sync.group)
        for lefts, rights in self._indices:
            received[lefts] += received[rights]
        _all_gather_single(as_bytes(slices[0]), as_bytes(received[0]), sync.group)
        return slices[0].flatten()


def buckets(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """The tensors' numbers, in groups that have one dtype and device and fit a bucket, or are alone in it."""
    filling: dict[object, tuple[list[int], int]] = {}
    for number, tensor in enumerate(tensors):
        bucket, size = filling.get(kind := (tensor.dtype, gradient_dtype(tensor), tensor.device), ([], 0))
        if bucket and size + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(number)
        filling[kind] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())


def totals(
    own: list[Subtree],
    counts: list[int],
    forms: Sequence[Tensor],
    used: list[list[int]],
    sync: Sync,
    *,
    as_means: bool = False,
) -> list[Tensor | None]:
    """The sums over all ranks' microbatches, or None for one that is in no ``used`` bucket. All ranks must call.

    Args:
        own: This rank's subtrees, which are used up.
        counts: The number of microbatches on each rank.
        forms: For each sum, a tensor that it is laid out like, such as its parameter.
        used: Buckets of their numbers.
        sync: The ranks.
        as_means: Divide by the number of microbatches, and give each the dtype of its form's gradient.
    """
    top = _Top(counts, sync)
    results: list[Tensor | None] = [None] * len(forms)
    for bucket in filter(None, used):
        members = [forms[number] for number in bucket]
        length = sum(map(Tensor.numel, members))
        padding = -length % sync.size if length else sync.size  # a shard may be empty
        total = top.total([_take_flat(subtree, bucket, members, padding) for subtree in own])
        total = total[:length].to(members[0].device)
        if as_means:  # on the parameters' device, since a GPU rounds this differently from a CPU
            total = total.mul_(1 / top.microbatches).to(gradient_dtype(members[0]))
        for number, form, part in zip(bucket, members, split_like(total, members), strict=True):
            is_laid_out = form.is_contiguous() and form.numel()
            results[number] = (
                part if is_laid_out else torch.empty_like(form, dtype=part.dtype).copy_(part.view_as(form))
            )
    return results


def sum_of(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Add in place. None is nothing."""
    if first is None:
        return second
    return first if second is None else first.add_(second.to(first.dtype))


@torch.no_grad()
def _take_flat(subtree: Subtree, bucket: list[int], members: list[Tensor], padding: int) -> Tensor:
    """Move a bucket's sums out of the subtree, into one vector."""
    parts = []
    for number, parameter in zip(bucket, members, strict=True):
        part, subtree.sums[number] = subtree.sums[number], None
        # Adding -0.0 changes no bit of any number, whereas 0.0 + -0.0 is 0.0.
        parts.append(torch.zeros_like(parameter, dtype=sum_dtype(parameter)).neg_() if part is None else part)
    return concatenate([*parts, parts[0].new_zeros(padding)] if padding else parts)


def gradient_dtype(tensor: Tensor) -> torch.dtype:
    """Newer versions of torch let a parameter choose it."""
    return (getattr(tensor, "grad_dtype", None) if tensor.is_leaf else None) or tensor.dtype


def sum_dtype(parameter: Tensor) -> torch.dtype:
    """A sum in float16 could overflow where the mean does not."""
    return torch.float32 if (dtype := gradient_dtype(parameter)) == torch.float16 else dtype

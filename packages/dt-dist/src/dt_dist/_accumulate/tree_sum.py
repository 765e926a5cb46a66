"""Sums the microbatches' gradients in one binary tree, which is the same at any world size.

The leaves are the microbatches. A *subtree* holds 2**k of them, and starts at a multiple of 2**k. Each rank adds up the
whole subtrees within its run of microbatches. Then each rank gets one slice of every subtree, finishes the tree for
that slice, and shares the result. No backend's reduction is used, so the order is ours under any backend.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.collectives.wire import as_bytes, wire_device
from .._core.sync.sync import Sync
from .torch_internals import add_each, concatenate, split_like

_BUCKET_BYTES = 4 << 20  # of gradients that travel together

Spans = list[list[tuple[int, int]]]  # for each rank, the start and size of each of its subtrees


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


def _total(subtrees: Iterable[Subtree]) -> Tensor:
    """The root, given subtrees of one tensor each that cover all microbatches."""
    joined: list[Subtree] = []
    for subtree in subtrees:
        push(joined, subtree)
    while len(joined) > 1:
        right = joined.pop()
        joined[-1].add(right)
    return cast(Tensor, joined[0].sums[0])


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


def means(
    own: list[Subtree], spans: Spans, parameters: Sequence[Tensor], used: list[list[int]], sync: Sync
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter in the ``used`` buckets, with its mean gradient."""
    count = sum(size for _, size in itertools.chain(*spans))
    for bucket in filter(None, used):
        members = [parameters[number] for number in bucket]
        length = sum(map(Tensor.numel, members))
        rows = [_take_flat(subtree, bucket, members, padding=-length % sync.size) for subtree in own]
        if sync.is_alone:
            total = _total(Subtree(each.start, each.size, [row]) for each, row in zip(own, rows, strict=True))
        else:
            total = _total_over_ranks(rows, spans, sync)
        # Each rank scales on the parameters' device, since a GPU rounds that step differently from a CPU.
        mean = total[:length].to(members[0].device).mul_(1 / count).to(gradient_dtype(members[0]))
        for parameter, gradient in zip(members, split_like(mean, members), strict=True):
            if not parameter.is_contiguous():
                gradient = torch.empty_like(parameter, dtype=gradient.dtype).copy_(gradient)
            yield parameter, gradient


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


def _total_over_ranks(rows: list[Tensor], spans: Spans, sync: Sync) -> Tensor:
    slices = [row.to(wire_device(sync.group)).view(sync.size, -1) for row in rows]
    sent = torch.stack(slices, dim=1) if len(slices) > 1 else slices[0]  # by receiving rank, then by subtree
    received = sent.new_empty(sum(map(len, spans)), sent.shape[-1])
    sizes = [len(each) * received[0].nbytes for each in spans]
    dist.all_to_all_single(as_bytes(received), as_bytes(sent), output_split_sizes=sizes, group=sync.group)
    pairs = zip(itertools.chain(*spans), received, strict=True)
    own_slice = _total(Subtree(start, size, [row]) for (start, size), row in pairs)
    dist.all_gather([as_bytes(each) for each in slices[0]], as_bytes(own_slice), sync.group)
    return slices[0].flatten()

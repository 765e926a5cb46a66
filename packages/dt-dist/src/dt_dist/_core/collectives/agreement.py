"""Checks that the ranks' tensors fit together, and names the first one that does not."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import operator
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import TensorMismatchError
from ..sync.rank_errors import contrast, name_ranks
from ..sync.sync import Sync
from .barrier import values_by_rank

Tensors = torch.nn.Module | Tensor | Mapping[str, Tensor] | Iterable[Tensor]


class Fact(NamedTuple):
    """One thing that must be the same on all ranks, in the words of an error: "<subject> is <value>"."""

    subject: str
    value: str


def named(source: Tensors, *, buffers: bool) -> tuple[Sequence[str | int], list[Tensor]]:
    """The names, or else the positions, and the tensors of whatever the user passed."""
    if isinstance(source, torch.nn.Module):
        source = dict(itertools.chain(source.named_parameters(), source.named_buffers() if buffers else ()))
    if isinstance(source, Mapping):
        return [str(key) for key in source], list(source.values())
    tensors = [source] if isinstance(source, Tensor) else list(source)
    return range(len(tensors)), tensors


def label(name: str | int) -> str:
    """How a message refers to a tensor."""
    return repr(name) if isinstance(name, str) else f"tensor {name}"


def summary(tensor: Tensor, *, any_length: bool = False) -> str:
    """``float32[10, 512]``."""
    sizes = ["*", *tensor.shape[1:]] if any_length else list(tensor.shape)
    return f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(map(str, sizes))}]"


def _are_all_ordinary(tensors: list[Tensor]) -> bool:
    """The usual case, decided without a Python loop: a model may have thousands of tensors."""
    if not set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}:
        return False
    kinds = set(map(operator.attrgetter("layout", "is_meta", "is_quantized"), tensors))
    return kinds <= {(torch.strided, False, False)} and all(map(Tensor.is_contiguous, tensors))


def check_usable(call: str, names: Sequence[str | int], tensors: list[Tensor], *, written: bool) -> None:
    """Refuse now what would fail halfway through a transfer, with the other ranks waiting."""
    if _are_all_ordinary(tensors):
        return
    for name, tensor in zip(names, tensors, strict=True):
        if not isinstance(tensor, Tensor) or hasattr(tensor, "device_mesh") or torch.nn.parameter.is_lazy(tensor):
            raise TypeError(f"{call}: {label(name)} is a {type(tensor).__name__}. Pass ordinary tensors.")
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            raise TypeError(
                f"{call}: {label(name)} is sparse, nested, quantized or on the meta device. Pass dense data."
            )
        is_expanded = any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if written and is_expanded and tensor.numel():
            raise ValueError(f"{call}: {label(name)} is an expanded view, which cannot be written to. Clone it.")


def check_source(sync: Sync, src: int) -> int:
    """``src`` as a plain int, if it is a member."""
    if src not in sync.ranks:
        raise ValueError(f"{sync.call}: src={src!r}, but the group has {name_ranks(sync.ranks)}.")
    return int(src)


@contextlib.contextmanager
def same_on_all_ranks(sync: Sync, advice: str) -> Iterator[list[Fact]]:
    """A block that lists facts. After it, all ranks raise if the block has failed on one, or if their facts differ."""
    facts: list[Fact] = []
    with sync.all_or_none() as digests:
        yield facts
        digests.sent = hashlib.sha256(repr(facts).encode()).hexdigest()
    if len(set(digests.received)) > 1:
        raise mismatch_error(sync, facts, advice)


def mismatch_error(sync: Sync, facts: list[Fact], advice: str) -> TensorMismatchError:
    """Find the first fact that differs between the ranks, and return the error that names it. All ranks must call."""
    index = _first_difference(sync, facts)
    own_fact = facts[index] if index < len(facts) else Fact("", "missing")
    by_rank = {rank: Fact(*fact) for rank, fact in values_by_rank(sync, own_fact).items()}
    if all(fact.subject == own_fact.subject for fact in by_rank.values()):
        subject = own_fact.subject
        values = {rank: fact.value for rank, fact in by_rank.items()}
    else:
        subject = "the next tensor"
        values = {rank: f"{fact.subject} {fact.value}" for rank, fact in by_rank.items()}
    return TensorMismatchError(f"{sync.call}: {subject} is {contrast(values)}.\n{advice}")


def _first_difference(sync: Sync, facts: list[Fact]) -> int:
    """A binary search over checksums of the first so many facts. All the facts could be megabytes."""
    equal_count = 0
    unequal_count = max(values_by_rank(sync, len(facts)).values())
    while unequal_count - equal_count > 1:
        middle = (equal_count + unequal_count) // 2
        checksums = values_by_rank(sync, zlib.crc32(repr(facts[:middle]).encode()))
        if len(set(checksums.values())) == 1:
            equal_count = middle
        else:
            unequal_count = middle
    return equal_count

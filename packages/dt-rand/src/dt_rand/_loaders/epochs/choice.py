"""Picks how a loader is resumed, and refuses those that cannot be."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from ..._core import rank as _rank
from ..parts import attribute_parts
from .base import EpochSource
from .recorded import ReplayedSource, SkippingSource
from .seeded import SeededMapSource, SeededStreamSource


def is_stock(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether it is a ``DataLoader`` that iterates as torch's does."""
    return issubclass(type(loader), DataLoader) and type(loader).__iter__ is DataLoader.__iter__  # type: ignore[attr-defined]


def can_skip(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether batches can be left out without loading them."""
    return is_stock(loader) and not isinstance(loader.dataset, IterableDataset)


def choose_source(loader: Iterable[object], seed: int | None, rank: int, shared_shuffle: bool | None) -> EpochSource:
    """The ``EpochSource`` for a loader."""
    if not isinstance(loader, Iterable) or isinstance(loader, Iterator):
        raise TypeError(
            f"ResumableLoader needs a DataLoader, or another iterable that starts anew each time, and got a "
            f"{type(loader).__name__}. Wrap the loader itself, and not an iterator over it."
        )
    parts = [loader] if is_stock(loader) else [part.value for part in attribute_parts(loader).values()]
    inner = [part for part in parts if is_stock(part) and part.num_workers > 0]
    if not all(getattr(each, "in_order", True) for each in inner):
        raise ValueError("ResumableLoader: with in_order=False the order depends on timing. Remove it.")
    if seed is not None:
        if not is_stock(loader):
            raise TypeError(
                f"ResumableLoader: seed= needs a DataLoader that iterates as torch's does, and this is a "
                f"{type(loader).__name__}. Leave out seed=."
            )
        return (SeededMapSource if can_skip(loader) else SeededStreamSource)(loader, seed, rank, shared_shuffle)
    if shared_shuffle is not None:
        raise ValueError("ResumableLoader: shared_shuffle= has a meaning only with seed=. Leave it out.")
    if can_skip(loader):
        return SkippingSource(loader)
    if any(each.persistent_workers for each in inner):
        raise ValueError(
            "ResumableLoader: this loader has to be replayed, and what its persistent workers have drawn in earlier "
            "epochs cannot be. Pass persistent_workers=False to the DataLoader."
        )
    return ReplayedSource(loader)


def refuse_if_accelerate_should_split(loader: object) -> None:
    """``Accelerator.prepare`` hands a ``ResumableLoader`` back as it is, so every rank would load all the data."""
    accelerate = sys.modules.get("accelerate.state")
    if accelerate is None or not accelerate.is_initialized() or _rank.world_size() == 1 or not can_skip(loader):
        return
    is_batched_by_torch = loader.batch_sampler is None or loader.batch_size is not None
    sampler = loader.sampler if is_batched_by_torch else loader.batch_sampler
    if type(sampler.sampler if type(sampler) is BatchSampler else sampler) in (RandomSampler, SequentialSampler):
        raise ValueError(
            "ResumableLoader: Accelerate has not sharded this loader across the ranks. Prepare it, and then wrap it: "
            "ResumableLoader(accelerator.prepare(loader)). If each rank is meant to go through all of this dataset, "
            "pass rank=accelerator.process_index."
        )

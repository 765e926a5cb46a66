"""What a ``ResumableLoader`` asks of the source of its epochs. A *position* counts the batches of an epoch."""

from __future__ import annotations

import array
import sys
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..._core import rank as _rank

_PROGRESS_SECONDS = 10


class Batch(NamedTuple):
    """A batch, and a checksum of its indices if they are ints."""

    content: object
    checksum: int = 0


class Start(NamedTuple):
    """Where an epoch is to begin."""

    epoch: int
    is_resumed: bool  # whether the saved run had begun it
    position: int
    failed: list[int]  # the earlier positions whose batches have raised
    wants_previous: bool  # whether the batch before the position is to be made again


class Epoch(NamedTuple):
    """An epoch that has begun."""

    next_batch: Callable[[], Batch]  # like a DataLoader's iterator, it can be called again after it has raised
    previous: Batch | None = None


class ReplayError(Exception):
    """The epoch cannot be brought to its position again."""


class EpochSource:
    """Iterates over the user's loader, one epoch at a time."""

    def set_epoch(self, epoch: int) -> None:
        """Tell the sampler and the dataset, and leave all generators as they were."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Called before each epoch, after which the attributes of the sampler are still put back."""

    def begin(self, start: Start) -> Epoch:
        """Set the epoch and start on it. If it is resumed, all generators are left as they were."""
        raise NotImplementedError

    def state(self, *, is_within_epoch: bool) -> dict[str, Any]:
        """What the next batch depends on, beside the epoch and the position, as plain values."""
        raise NotImplementedError

    def load(self, state: Mapping[str, Any]) -> None:
        """The inverse of ``state``. It is empty if that is not known."""
        raise NotImplementedError


def replay(next_batch: Callable[[], Batch], start: Start) -> Batch | None:
    """Load and drop the batches before the position, and return the last."""
    batch, failed, next_line = None, set(start.failed), time.monotonic()
    for position in range(start.position):
        if time.monotonic() >= next_line and _rank.rank() == 0:
            next_line = time.monotonic() + _PROGRESS_SECONDS
            print(
                f"ResumableLoader: replaying epoch {start.epoch}, {position}/{start.position} batches", file=sys.stderr
            )
        try:
            batch = next_batch()
        except StopIteration:
            if not start.wants_previous:  # the position is another rank's
                return None
            raise ReplayError(f"the data now ends after {position} batches") from None
        except Exception:
            if position not in failed:
                raise
    return batch


def worker_settings(loader: DataLoader[Any]) -> dict[str, Any]:
    """The arguments for another ``DataLoader`` with the same workers."""
    names = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
    return {name: getattr(loader, name) for name in names}


def index_checksum(indices: Any) -> int:
    """A checksum of a batch's indices, or 0 if they are not ints."""
    try:
        return zlib.crc32(array.array("q", [int(indices)] if isinstance(indices, int | np.integer) else indices))
    except (TypeError, OverflowError):  # keys of another kind
        return 0


def own_copy(indices: object) -> object:
    """A sampler may fill one list or array again and again."""
    if isinstance(indices, torch.Tensor):
        return indices.clone()
    if isinstance(indices, list | np.ndarray):
        return indices.copy()
    return indices

"""Waits for the other ranks, with no tensor involved."""

from __future__ import annotations

from typing import TypeVar

import torch.distributed as dist

from ..durations import Duration, seconds
from ..sync.sync import Sync

T = TypeVar("T")


def barrier(*, timeout: Duration | None = None, group: dist.ProcessGroup | None = None) -> None:
    """Wait until all ranks have called this, for ``timeout`` or else the group's. It does not wait for the device.

    Raises:
        RankError: Names the ranks and hosts that did not arrive. The group stays usable.
    """
    sync = Sync("barrier", group)
    if timeout is not None:
        sync.timeout = seconds("timeout", timeout)
    values_by_rank(sync, None)


def values_by_rank(sync: Sync, own_value: T) -> dict[int, T]:
    """Wait for all ranks, and return each one's value by rising rank. The values travel as JSON."""
    with sync.all_or_none() as exchange:
        exchange.sent = own_value
    return dict(sorted(zip(sync.ranks, exchange.received, strict=True)))

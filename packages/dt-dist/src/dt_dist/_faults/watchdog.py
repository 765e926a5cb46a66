"""Notices a stalled job, and says which rank is holding it up and where."""

from __future__ import annotations

import copy
import faulthandler
import functools
import itertools
import math
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, TypedDict

import torch.distributed as dist

from .._core.durations import Duration, seconds
from .._core.sync.rank_errors import contrast, name_ranks
from .._core.sync.rounds import Round
from .._core.sync.store import Connection
from .._core.sync.sync import ROUNDS, Sync
from .._core.torch_internals import collectives_started
from .own_connection import own_connection

_ANSWER_SECONDS = 3.0  # how long the ranks' threads get to post their stacks


class _Progress(NamedTuple):
    """How far a rank has come. The fields are compared in this order."""

    collectives: int
    ticks: int
    inside_torch_distributed: bool


class _Status(TypedDict):
    """What a rank posts when the job has stalled."""

    host: str
    progress: _Progress  # a list once it has travelled
    torch_collectives: int  # those among its collectives that are not dt's syncs
    waiting_in: str | None  # a call of dt's
    idle_seconds: float
    stack: str


class Watchdog:
    """A block in which every rank must call ``tick`` at least every ``timeout``. All ranks must enter it.

    On a stall, each rank writes a report to stderr that names the laggard. It uses ``faulthandler``'s one timer.

    Args:
        timeout: Longer than the slowest step, saves and evaluation included.
        abort: After the report, end every rank at once with status 1.
        group: The default is all ranks.
    """

    def __init__(self, timeout: Duration, *, abort: bool = True, group: dist.ProcessGroup | None = None) -> None:
        self._timeout = seconds("timeout", timeout)
        self._abort = abort
        self._group = group
        self._ticks = 0
        self._ticked = time.monotonic()

    def __enter__(self) -> Watchdog:
        self._sync = Sync("Watchdog", self._group)
        self._connection: Connection | None = None
        self._key = ""
        if not self._sync.is_alone:
            self._key = self._sync.next_key("watchdog")
            self._connection = own_connection(self._sync.state.connection)
            self._connection.set_request_timeout(_ANSWER_SECONDS)
            self._peers = copy.copy(self._sync.peers)
            self._peers.connection = self._connection
        self._watched_thread = threading.get_ident()
        self._ticked = time.monotonic()
        self._done = threading.Event()
        self._arm()
        self._thread = threading.Thread(target=self._watch, name="dt-watchdog", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exc: object) -> None:
        self._done.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def tick(self) -> None:
        """Say that this rank has made progress."""
        self._ticks += 1
        self._ticked = time.monotonic()

    def _arm(self) -> None:
        """A rank stuck with the GIL held stops the watching thread too. faulthandler's timer needs no GIL."""
        faulthandler.dump_traceback_later(self._timeout + 3 * _ANSWER_SECONDS, file=2, exit=self._abort)

    def _watch(self) -> None:
        reported_at_tick = None
        for stall_number in itertools.count():
            request_key = f"{self._key}/{stall_number}"
            while True:
                if self._done.wait(min(self._timeout / 4, 1.0)):
                    return
                self._arm()
                stalled = time.monotonic() - self._ticked > self._timeout and self._ticks != reported_at_tick
                if stalled or self._another_rank_asks(request_key):
                    break
            reported_at_tick = self._ticks
            os.write(2, self._report(request_key).encode(errors="backslashreplace"))
            if self._abort:
                if self._connection is not None:
                    time.sleep(0.5)  # launchers kill the other ranks once one ends; let them write
                os._exit(1)

    def _another_rank_asks(self, request_key: str) -> bool:
        try:
            return self._connection is not None and self._connection.store.check([request_key])
        except RuntimeError:
            return False

    def _own_status(self) -> _Status:
        frame = sys._current_frames().get(self._watched_thread)
        sync = self._sync
        syncs, torch_collectives, waiting_in = 0, 0, None
        if not sync.is_alone:
            syncs, waiting_in = sync.state.keys_used[ROUNDS], sync.state.waiting_in
            torch_collectives = collectives_started(sync.group)
        return _Status(
            host=socket.gethostname(),
            progress=_Progress(syncs + torch_collectives, self._ticks, _inside_torch_distributed(frame)),
            torch_collectives=torch_collectives,
            waiting_in=waiting_in,
            idle_seconds=time.monotonic() - self._ticked,
            stack="".join(traceback.format_stack(frame, limit=20)),
        )

    def _report(self, request_key: str) -> str:
        """Ask all ranks for their status. With no store to ask through, report on this rank alone."""
        sync = self._sync
        status, cause = self._own_status(), None
        if (connection := self._connection) is not None:
            try:
                connection.store.set(request_key, "1")
                explain = functools.partial(_explain, ranks=sync.ranks, describe=self._peers.describe)
                store_round: Round[_Status, str] = Round(connection, request_key, sync.rank, sync.ranks, explain)
                store_round.arrive(status)
                report = store_round.wait(lambda waited: waited > _ANSWER_SECONDS)
                if store_round.leave():
                    connection.store.delete_key(request_key)
                return report
            except RuntimeError as error:
                cause = error
        report = _explain({sync.rank: status}, [sync.rank], name_ranks)
        if not sync.is_alone:
            return f"{sync.store_lost(cause)}\n{report}"
        return report


def _inside_torch_distributed(frame: FrameType | None) -> bool:
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("torch.distributed")


def _calls_that_wait(statuses: dict[int, _Status]) -> dict[int, str]:
    """The ranks that wait in a call of dt's, and those that have begun a collective which none of them has."""
    calls = {rank: status["waiting_in"] for rank, status in statuses.items() if status["waiting_in"] is not None}
    begun = max((statuses[rank]["torch_collectives"] for rank in calls), default=math.inf)
    ahead = [rank for rank, status in statuses.items() if status["torch_collectives"] > begun]
    return calls | dict.fromkeys(ahead, "a collective of torch's, such as DDP's backward pass")


def _explain(statuses: dict[int, _Status], ranks: list[int], describe: Callable[[set[int]], str]) -> str:
    """The report. The laggard is a rank that does not answer, or else the one that has made the least progress."""
    progress = {rank: _Progress(*statuses[rank]["progress"]) for rank in sorted(statuses)}
    least = min(progress.values())
    behind = [rank for rank in progress if progress[rank] == least]
    if silent := set(ranks) - statuses.keys():
        who = describe(silent)
        finding = f"The laggard is {who}: dead, outside the block, or stuck holding the GIL."
    elif len(set((calls := _calls_that_wait(statuses)).values())) > 1:
        finding = f"The ranks are in different calls: {contrast(calls)}. Make the same calls on all ranks."
    elif len(behind) < len(ranks) or len(ranks) == 1:
        finding = f"The laggard is {name_ranks(behind)} (on {statuses[behind[0]]['host']})."
    else:
        finding = "No rank is behind the others."
    lines = [f"Watchdog: the job has stalled. {finding}"]
    ranks_by_status: dict[tuple[_Progress, str], list[int]] = {}
    for rank in progress:
        ranks_by_status.setdefault((progress[rank], statuses[rank]["stack"]), []).append(rank)
    for (shared_progress, stack), alike in sorted(ranks_by_status.items()):
        idle = max(statuses[rank]["idle_seconds"] for rank in alike)
        lines.append(f"{name_ranks(alike)}: tick {shared_progress.ticks}, {idle:.1f} s ago, now at\n{stack}")
    return "\n".join(lines) + "\n"

"""How long a rank waits in a sync, and why it stopped."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, cast

from .groups import GroupState
from .peers import Peers
from .requests import NOTICE_SECONDS
from .rounds import Round

LEAST_SILENCE = 60.0  # seconds after a heartbeat; a C call that holds the GIL stops that too
_SECONDS_BETWEEN_CHECKS = 1.0  # each takes two requests


def absence(who: str, waited: float) -> str:
    """The error for ranks that are missing."""
    return f"{who} did not arrive within {waited:.0f} s. Every rank must make this call."


def report_the_wait(call: str, waited: float, who: str) -> None:
    """Long before the timeout, say what a job that looks frozen is waiting for."""
    print(
        f"dt: {call} has waited {waited:.0f} s for {who}. All ranks must make this call, so check that it is not under "
        "`if rank == 0`, and that no rank has left its loop early.",
        file=sys.stderr,
        flush=True,
    )


def give_up_after(timeout: float, call: str, who: Callable[[], str]) -> Callable[[float], bool]:
    """Return a function that tells whether the seconds waited exceed the timeout. It reports a long wait once."""
    has_reported = False

    def give_up(waited: float) -> bool:
        nonlocal has_reported
        if waited > NOTICE_SECONDS and not has_reported:
            has_reported = True
            report_the_wait(call, waited, who())
        return waited > timeout

    return give_up


class Deadline:
    """A wait is over when a rank on this host has died, or when ``timeout`` has passed with no heartbeat."""

    def __init__(self, call: str, state: GroupState, timeout: float, store_round: Round[Any, Any]) -> None:
        self._call = call
        self._state = state
        self._peers = cast(Peers, state.peers)
        self._timeout = timeout
        self._round = store_round
        self._waited = 0.0
        self._deadline = timeout
        self._next_check = _SECONDS_BETWEEN_CHECKS
        self._report_at = NOTICE_SECONDS
        self._next_notice = max(timeout, LEAST_SILENCE)
        state.connection.set_request_timeout(timeout)
        self._beats = 0
        self._dead: set[int] = set()

    @property
    def has_timed_out(self) -> bool:
        """Whether the wait has ended for that reason."""
        return self._waited > self._deadline and not self._dead

    def is_over(self, waited: float) -> bool:
        """Call often, with the seconds waited so far."""
        self._waited = waited
        if waited > min(self._next_check, self._deadline):
            self._next_check = waited + _SECONDS_BETWEEN_CHECKS
            self._state.connection.set_request_timeout(self._deadline - waited)
            self._dead = self._peers.dead(self._state.ranks)
            beats = self._round.counts().beats
            if beats != self._beats:
                self._beats = beats
                self._deadline = waited + max(self._timeout, LEAST_SILENCE)
                self._report_at = max(self._report_at, waited + NOTICE_SECONDS)
                self._notice_long_work()
            elif self._report_at < waited <= self._deadline:
                self._report_at = math.inf
                arrived = self._round.messages().keys()
                if self._state.rank == min(arrived) and (missing := set(self._state.ranks) - arrived):
                    report_the_wait(self._call, waited, self._peers.describe(missing))
        return bool(self._dead) or self.has_timed_out

    def _notice_long_work(self) -> None:
        """Work has no deadline, so say now and then what is being waited for. Two ranks do, as one may be at work."""
        if self._waited > self._next_notice and self._state.rank in self._state.ranks[:2]:
            self._next_notice *= 2
            missing = self._peers.describe(set(self._state.ranks) - self._round.messages().keys())
            print(f"dt: {self._call} has waited {self._waited:.0f} s for work on {missing}.", file=sys.stderr)

    def explain(self, missing: set[int]) -> str:
        """The error for all ranks, when this one has stopped waiting for the ``missing``."""
        if self._dead:
            return f"{self._peers.describe(self._dead)} died or exited. See the log there."
        if self.has_timed_out:
            return absence(self._peers.describe(missing), self._waited)
        return f"rank {self._state.rank} was interrupted while it waited for {self._peers.describe(missing)}."

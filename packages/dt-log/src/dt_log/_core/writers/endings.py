"""Tells how the program is ending, for a tracker's status."""

from __future__ import annotations

import functools
import sys
from typing import Literal, NoReturn

Status = Literal["finished", "failed", "preempted"]

_RUN_ME_AGAIN = 75  # EX_TEMPFAIL
_exit_codes: list[object] = []


@functools.cache
def watch_sys_exit() -> None:
    """Python does not tell exit handlers the status, so ``sys.exit`` is wrapped to note it."""
    original = sys.exit

    @functools.wraps(original)
    def note_and_exit(code: str | int | None = None, /) -> NoReturn:
        _exit_codes[:] = [code]
        original(code)

    sys.exit = note_and_exit


def status(*, is_at_exit: bool) -> Status:
    """Tell the status from the exception being handled, or at exit from the one that has ended the program."""
    error = sys.exc_info()[1]
    if is_at_exit and not hasattr(sys, "ps1"):  # a notebook's last error has ended nothing
        error = getattr(sys, "last_value", None) or SystemExit(*_exit_codes)
    code = error.code if isinstance(error, SystemExit) else error
    was_preempted = "dt_preempted" in vars(sys)  # dt_dist.Preemption sets it
    if code == _RUN_ME_AGAIN or (not code and was_preempted):
        return "preempted"
    return "failed" if code else "finished"

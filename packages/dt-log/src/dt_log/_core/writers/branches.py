"""How a log follows the rollbacks of the run in whose folder it lies.

dt-ckpt lists the rollbacks and forks that have led to the run's present state: its *branches*. A hidden file beside a
log lists those that the log has followed. When the two differ, the log is put away under a new name, and only what both
have in common stays. A rollback that never saves leaves the list again, and the log then gets its later points back.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..versions import check_version
from . import lines
from .point_log import PointLog, as_line


class Branch(NamedTuple):
    """A rollback or a fork."""

    id: str
    step: int  # from which it continued


Branches = list[Branch]  # oldest first


def as_branches(stored: Iterable[Iterable[Any]]) -> Branches:
    """From the lists that JSON makes of them."""
    return [Branch(*fields) for fields in stored]


class _Copy(NamedTuple):
    """A log that has been put away."""

    name: str
    branches: Branches


class Run(NamedTuple):
    """What a run's folder says in ``.dt-run``."""

    branches: Branches
    step: int  # at which it was last resumed
    is_this_job: bool  # whether this process has resumed it, and still holds it


def read_run(folders: list[str]) -> Run | None:
    """The run in the first of these folders that has one."""
    for folder in folders:
        if os.access(path := f"{folder}/.dt-run", os.R_OK):
            with open(path, "rb", buffering=0) as file:
                fields = json.loads(file.read())
            check_version(path, fields, version=1, package="dt-log")
            is_this_job = fields["job"] == f"{os.getpid()} {socket.gethostname()}"
            return Run(as_branches(fields["branches"]), fields["step"], is_this_job)
    return None


def last_shared_step(first: Branches, second: Branches) -> float:
    """The step after which two histories part. It is infinite if they are the same."""
    return min((each.step for each in (*first, *second) if (each in first) != (each in second)), default=math.inf)


class Versions:
    """The branches of a log, and of the copies that have been put away."""

    def __init__(self, log: PointLog, run: Run) -> None:
        self._log, self._wanted = log, run.branches
        self._path = log.path.with_name(f".{log.path.name}.dt-branch")
        # A log without that file has followed each rollback that the run has saved after.
        self._own: Branches = [each for each in run.branches if each.step < run.step or not log.size]
        self._copies: list[_Copy] = []
        self._is_put_away = False  # whether a kill has interrupted `follow`
        with contextlib.suppress(FileNotFoundError):
            fields = json.loads(self._path.read_bytes())
            check_version(str(self._path), fields, version=1, package="dt-log")
            self._own, self._is_put_away = as_branches(fields["branches"]), fields["is_put_away"]
            copies = (_Copy(name, as_branches(stored)) for name, stored in fields["copies"])
            self._copies = [copy for copy in copies if log.path.with_name(copy.name).exists()]
        self.last_unchanged = -math.inf if self._is_put_away else last_shared_step(self._own, self._wanted)

    def _store(self, branches: Branches, *, is_put_away: bool) -> None:
        fields = {"version": 1, "branches": branches, "is_put_away": is_put_away, "copies": self._copies}
        lines.replace(self._path, [as_line(fields)])

    def follow(self) -> None:
        """Give the log the points of the run's present history."""
        log, shared = self._log, last_shared_step(self._own, self._wanted)
        if self.last_unchanged == math.inf and self._path.exists():
            return
        better = [copy for copy in reversed(self._copies) if last_shared_step(copy.branches, self._wanted) > shared]
        if self._is_put_away or better or log.highest_step > shared:
            if not self._is_put_away:
                with open(log.path, "rb") as file:
                    lines.replace(copy := Path(f"{log.path}.{os.urandom(4).hex()}.dropped"), file)
                self._copies.append(_Copy(copy.name, self._own))
                self._store(self._own, is_put_away=True)
            rows = self._rows(self._copies[-1].name, -math.inf, shared)
            if better:
                name, branches = max(better, key=lambda copy: last_shared_step(copy.branches, self._wanted))
                rows += self._rows(name, shared, last_shared_step(branches, self._wanted))
            lines.replace(log.path, rows)
            log.load()
        self._store(self._wanted, is_put_away=False)

    def _rows(self, name: str, after: float, last: float) -> list[bytes]:
        chunks = self._log.read(self._log.path.with_name(name))
        return [as_line(row) for _, rows in chunks for row in rows if after < row["step"] <= last]

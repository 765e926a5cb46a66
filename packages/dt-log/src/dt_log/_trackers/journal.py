"""The log, in the run's folder, of all that is meant for one run of a tracker.

In format version 1, the first line is ``{"version": 1, "id": "1f2e...", "given_id": null}``, and after a rollback it
has the run's ``branches`` too, and the last one's id as ``branch``.
Each start of the job adds ``{"start": 500}``, and each write a point.
"""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable
from typing import NamedTuple

from .._core.versions import check_version
from .._core.writers import lines
from .._core.writers.branches import Branches, as_branches
from .._core.writers.point_log import PointLog, as_line
from .._core.writers.points import Point


class Identity(NamedTuple):
    """What names a tracker's run."""

    id: str
    given_id: str | None  # the user's, which a new history may have left
    branch: str | None = None  # the rollback that it began with

    @property
    def run_id(self) -> str:
        """The id in the tracker."""
        return self.id if self.branch is None else f"{self.id}-{self.branch}"


class Journal(PointLog):
    """It only grows."""

    @property
    def identity(self) -> Identity:
        """From its first line."""
        header = self.notes[0] if self.notes else {}
        if "version" not in header:
            raise ValueError(f"{self.path} has lost its first line. Move it away, and pass the run's id as id=.")
        check_version(str(self.path), header, version=1, package="dt-log")
        return Identity(header["id"], header.get("given_id"), header.get("branch"))

    @property
    def last_start(self) -> int:
        """The step at which the latest job began."""
        return int(self.notes[-1].get("start", 0))

    def branches(self, of_the_run: Branches) -> Branches:
        """The rollbacks that it has followed. A journal of dt 0.3 names only the last."""
        ids = [None, *(each.id for each in of_the_run)]
        known = of_the_run[: ids.index(self.identity.branch)] if self.identity.branch in ids else of_the_run[:-1]
        return as_branches(self.notes[0].get("branches", known))

    def switch_to(self, identity: Identity, branches: Branches, past: Iterable[Point]) -> bool:
        """Become the journal that was put away under this id, or else a new one with that past. True if it is new."""
        wanted = self.path.with_suffix(f".{_file_name(identity)}.jsonl")
        if is_new := not wanted.exists():
            header = {"version": 1, **identity._asdict(), "branches": branches}
            lines.replace(wanted, map(as_line, itertools.chain([header], (point._asdict() for point in past))))
        if self.path.exists():
            with open(self.path, "rb") as file:
                lines.replace(self.path.with_suffix(f".{_file_name(self.identity)}.jsonl"), file)
        os.replace(wanted, self.path)
        self.load()
        return is_new


def _file_name(identity: Identity) -> str:
    return "".join(letter if letter.isalnum() else "-" for letter in identity.run_id)[-100:]


def as_point(line: bytes) -> Point | None:
    """Parse a journal's line. Returns None for a line that is not a point."""
    row = json.loads(line.strip() or b"{}")
    return Point(**row) if "values" in row else None

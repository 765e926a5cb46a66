"""A rollback counts only once it has saved. Until then, a copy of the log stays with the run's newest checkpoint."""

from __future__ import annotations

import glob
import itertools
import json
import os
from pathlib import Path

from . import lines
from .resumes import Resume

_settled: set[tuple[Path, Resume]] = set()  # a program may open one log several times


def settle(log: Path, resume: Resume) -> int | None:
    """Undo an earlier rollback that never saved, and prepare for this one. Returns the first step that has changed."""
    if (log, resume) in _settled or not log.exists():
        return None
    _settled.add((log, resume))
    copy, first_changed = log.with_name(f"{log.name}.as-of-{resume.newest}.jsonl"), None
    if copy.exists():
        with open(log, "rb") as now, open(copy, "rb") as before:
            rest = itertools.dropwhile(lambda pair: pair[0] == pair[1], itertools.zip_longest(now, before))
            changed = (line for pair in rest for line in pair if line and line.endswith(b"}\n"))
            first_changed = min((int(json.loads(line)["step"]) for line in changed), default=None)
        os.replace(copy, log)
    for outdated in log.parent.glob(f"{glob.escape(log.name)}.as-of-*.jsonl"):
        outdated.unlink()
    if resume.is_rollback:
        with open(log, "rb") as file:
            lines.replace(copy, file)
    return first_changed

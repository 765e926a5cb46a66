"""What a writer learns from the ``Checkpointer`` objects in its process."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Protocol


class Resume(Protocol):
    """Where a ``Checkpointer`` has taken up its run."""

    step: int
    branch: str | None  # the id of the latest rollback in the run's history
    is_rollback: bool  # whether this resume is that one
    newest: str  # names the checkpoint that a resume with no step would have taken


def resume_for(path: Path) -> Resume | None:
    """The latest resume of the run whose folder holds this path, or else the latest resume of any run."""
    resumes: dict[Path, Resume] = vars(sys).get("dt_resumes", {})  # by the run's folder
    own = (resumes[folder] for folder in (path, *path.parents) if folder in resumes)
    return next(own, None) or next(reversed(resumes.values()), None)

"""What a ``Checkpointer`` tells others in its process: dt-log's writers, and ``dt-ckpt check``."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple, Protocol


class Resume(NamedTuple):
    """Where a ``Checkpointer`` has taken up its run."""

    step: int
    branch: str | None  # the id of the latest rollback in the run's history
    is_rollback: bool  # whether this resume is that one
    newest: str  # names the checkpoint that a resume with no step would have taken


def tell_the_writers(folder: Path, resume: Resume | None) -> None:
    """None says that the folder's ``Checkpointer`` has been closed.

    A writer may lie outside the run's folder and share no object with the ``Checkpointer``, so this is kept on ``sys``.
    """
    resumes = vars(sys).setdefault("dt_resumes", {})
    resumes.pop(folder := folder.resolve(), None)
    if resume is not None:
        resumes[folder] = resume


class Probe(Protocol):
    """The part of ``dt-ckpt check`` that runs within the script."""

    def created(self, folder: Path) -> None: ...

    def resumed(self, step: int, entries: list[object]) -> None: ...

    def saved(self, step: int, entries: list[object]) -> None: ...


def probe_of_the_check() -> Probe | None:
    """None unless the script runs under the check, which has then imported its own copy of this package."""
    return getattr(sys.modules.get("dt_ckpt_check"), "probe", None)

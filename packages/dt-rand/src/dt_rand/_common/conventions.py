"""What the dt packages tell each other without an import. Several of them hold an identical copy of this file."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, TypeVar

T = TypeVar("T")

# For an object whose state differs between ranks, when a run resumes at another world size: either every rank
# loads rank 0's state, or every rank keeps the state that the program has built.
Resizing = Literal["load rank 0's", "keep fresh"]

SAVING_THREAD = "dt-checkpoint"  # the name of each thread that saves or uploads; Preemption waits for them
CHECK_VARIABLE = "DT_CKPT_CHECK"  # is set under dt-ckpt check, whose runs reach no tracker

_RESIZING = "__dt_resizing__"
# These are kept on the sys module, where vendored copies find them too.
_ANY_WORLD_SIZE = "dt_any_world_size"
_PREEMPTED = "dt_preempted"
_RESUMES = "dt_resumes"
_OBSERVER = "dt_checkpoint_observer"


def when_resized(policy: Resizing) -> Callable[[type[T]], type[T]]:
    """A class decorator that lets a ``Checkpointer`` resume the class's objects at another world size."""

    def mark(kind: type[T]) -> type[T]:
        setattr(kind, _RESIZING, policy)
        return kind

    return mark


def resizing_policy(value: object) -> Resizing | None:
    """What ``when_resized`` has declared for this object's class."""
    policy: Resizing | None = getattr(type(value), _RESIZING, None)
    return policy


def note_any_world_size() -> None:
    """Record that the loop's steps, and the global RNG states between them, do not depend on the number of ranks."""
    vars(sys)[_ANY_WORLD_SIZE] = True


def runs_on_any_world_size() -> bool:
    """Whether this process has called ``note_any_world_size``."""
    return _ANY_WORLD_SIZE in vars(sys)


def note_preemption() -> None:
    """Record that the loop has been told to stop before its end."""
    vars(sys)[_PREEMPTED] = True


def was_preempted() -> bool:
    """Whether this process has called ``note_preemption``."""
    return _PREEMPTED in vars(sys)


class Resume(NamedTuple):
    """Where a ``Checkpointer`` has taken up its run."""

    step: int
    branch: str | None  # the id of the latest rollback in the run's history
    is_rollback: bool  # whether this resume is that one
    newest: str  # names the checkpoint that a resume with no step would have taken


def note_resume(folder: Path, resume: Resume | None) -> None:
    """Tell the metric writers. None says that the folder's ``Checkpointer`` has been closed."""
    resumes = vars(sys).setdefault(_RESUMES, {})
    resumes.pop(folder := folder.resolve(), None)
    if resume is not None:
        resumes[folder] = resume


def resume_for(path: Path) -> Resume | None:
    """The latest resume of the run whose folder holds this path, or else the latest resume of any run."""
    resumes: dict[Path, Resume] = vars(sys).get(_RESUMES, {})
    own = (resumes[folder] for folder in (path, *path.parents) if folder in resumes)
    return next(own, None) or next(reversed(resumes.values()), None)


class Observer(Protocol):
    """What a ``Checkpointer`` tells ``dt-ckpt check``, if the script runs under it."""

    def created(self, folder: Path) -> None: ...

    def resumed(self, step: int, entries: list[object]) -> None: ...

    def saved(self, step: int, entries: list[object]) -> None: ...


def set_observer(new: Observer) -> None:
    """Have every ``Checkpointer`` of this process report to ``new``."""
    vars(sys)[_OBSERVER] = new


def observer() -> Observer | None:
    """The one that ``set_observer`` was given, if any."""
    found: Observer | None = vars(sys).get(_OBSERVER)
    return found

"""The folder of one run: what is in it, and every change to it. Each change is safe to interrupt."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

from .._core import lock
from .._core.atomic import delete, make_folder, sync_folder, temporary_name
from .._core.checkpoint import Checkpoint
from .._core.errors import NO_RENAMES, warn_user
from .._torch_files.run_format.format import (
    DCP_INDEX,
    LOCK,
    NAME,
    SKELETON,
    checksum_file,
    name_for,
    outline,
    private_part,
)
from .._torch_files.run_format.history import History
from .records import IDENTITY, Identity, read_identity, tell_the_writers, unless_the_disk_is_full, write_identity
from .retention import Retention, Summary

SET_ASIDE = "set-aside"
_TEMPORARY = re.compile(rf"\.{NAME.pattern}\.[0-9a-f]{{12}}\.tmp")  # .step-00000500.pt.1f2e3d4c5b6a.tmp
_REPLACED = re.compile(rf"\.(?P<name>{NAME.pattern})\.replaced")  # .step-00000500.replaced


class Stored(NamedTuple):
    """What a checkpoint says about itself."""

    summary: Summary
    history: History


class _FileVersion(NamedTuple):
    """A value that changes when a checkpoint is written again, or a folder gains or loses an entry."""

    inode: int
    modified_ns: int


def _version_of(path: Path) -> _FileVersion:
    status = path.stat()
    return _FileVersion(status.st_ino, status.st_mtime_ns)


def _may_be_ours(path: Path) -> bool:
    """A folder with none of a checkpoint's files is the user's: a step's samples, say."""
    is_named_as_a_file = bool(path.suffix)
    if is_named_as_a_file or checksum_file(path):
        return True
    return (path / SKELETON).exists() or (path / DCP_INDEX).exists()


def by_step(summaries: dict[Checkpoint, Summary]) -> dict[int, Summary]:
    """Key the summaries by step, as ``Retention`` takes them."""
    return {checkpoint.step: summary for checkpoint, summary in summaries.items()}


class RunFolder:
    """A run's folder. It only ever looks at names that a Checkpointer gives."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._claim: contextlib.ExitStack | None = None
        self._summaries: dict[Checkpoint, tuple[_FileVersion, Stored]] = {}
        self._listed: dict[str, Checkpoint] = {}  # by name; to make their paths is most of a listing's time
        self._last_commit: tuple[Checkpoint, _FileVersion] | None = None  # with the folder's version after it
        self.can_rename_folders = True
        self.identity: Identity | None = None  # as of the last claim or `read_identity`
        self._stored: Identity | None = None  # what this object has last written

    def checkpoints(self) -> list[Checkpoint]:
        """List the checkpoints by rising step."""
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return []
        matches = filter(None, map(NAME.fullmatch, set(names) - self._listed.keys()))
        new = [Checkpoint(int(match["step"]), self.path / match[0]) for match in matches]
        known = self._listed | {checkpoint.path.name: checkpoint for checkpoint in new if _may_be_ours(checkpoint.path)}
        self._listed = {name: known[name] for name in names if name in known}
        return sorted(self._listed.values())

    def newest(self) -> list[Checkpoint]:
        """The newest checkpoint, if there is one. The folder is listed only if it has changed since the last commit."""
        if self._last_commit is not None and self._last_commit[1] == _version_of(self.path):
            return [self._last_commit[0]]
        return self.checkpoints()[-1:]

    def for_step(self, step: int) -> list[Checkpoint]:
        """The step's file and its sharded folder, as far as they exist."""
        paths = [self.path / name_for(step, sharded) for sharded in (False, True)]
        return [Checkpoint(step, path) for path in paths if os.path.lexists(path) and _may_be_ours(path)]

    def claim(self, advice: str = "Stop it, use another folder, or pass read_only=True to only read.") -> None:
        """Lock the folder, clear up after a writer that was killed, and see whose checkpoints it holds."""
        if self._claim is not None:
            return
        make_folder(self.path)
        self.mark_if_unused(None)
        with contextlib.ExitStack() as claim:
            claim.enter_context(lock.hold(self.path / LOCK, doing=f"writing checkpoints to {self.path}", advice=advice))
            self._recover()
            self._try_renames()
            self._fork_if_copied()
            self._claim = claim.pop_all()

    def _try_renames(self) -> None:
        """Each commit is a rename, which mounted buckets lack for folders or altogether."""
        first, second = (temporary_name(self.path / "step-00000000") for _ in range(2))
        try:
            first.mkdir()
            (first / "a").touch()
        except OSError:  # a full disk, which the first save reports
            return
        try:
            (first / "a").rename(first / "b")
        except OSError as error:
            raise OSError(f"Files cannot be renamed in {self.path} ({error.strerror}). {NO_RENAMES}.") from None
        else:
            try:
                first.rename(second)
            except OSError:
                self.can_rename_folders = False
        finally:
            for path in (first, second):
                with contextlib.suppress(OSError):
                    delete(path)

    def _recover(self) -> None:
        """Undo or finish a ``commit`` or a ``roll_back`` that was interrupted, and delete what never got that far."""
        self.identity, self._stored = read_identity(self.path), None
        self._finish_rollback()
        steps = {checkpoint.step for checkpoint in self.checkpoints()}
        for name in os.listdir(self.path):
            replaced = _REPLACED.fullmatch(name)
            if replaced and int(replaced["step"]) not in steps:
                os.rename(self.path / name, self.path / replaced["name"])
            elif replaced or _TEMPORARY.fullmatch(name):
                delete(self.path / name)

    def mark_if_unused(self, history: History | None) -> None:
        """Give an identity to a folder that no job has locked. Only a folder of an earlier release then has none."""
        if not (self.path / LOCK).exists() and (history or not (self.path / IDENTITY).exists()):
            self._store(Identity(history.run_id if history else None, history=history))

    def _store(self, identity: Identity) -> None:
        identity = identity._replace(folder=str(self.path))
        if identity != self._stored or not (self.path / IDENTITY).exists():
            with unless_the_disk_is_full():
                write_identity(self.path, identity)
                self._stored = identity
        self.identity = identity

    def note_run(self, run_id: str | None = None) -> None:
        """Record whose checkpoints the folder is to hold. The default is the run that ``claim`` has found there."""
        if run_id is not None:
            self._store((self.identity or Identity())._replace(run_id=run_id))
        elif self.identity is not None:
            self._store(self.identity)

    def adopt(self, history: History) -> None:
        """Record that the run has this history, which a rollback or a fork may have given to its newest checkpoint."""
        self._store(Identity(history.run_id, history=history))

    @contextlib.contextmanager
    def assuming(self, history: History) -> Iterator[None]:
        """A block in which the checkpoints are read as if the folder had adopted this history."""
        identity, self.identity = self.identity, Identity(history.run_id, history=history)
        try:
            yield
        finally:
            self.identity = identity

    def newest_history(self) -> History | None:
        """That of the newest checkpoint that can be read."""
        stored = next(filter(None, map(self.read, reversed(self.checkpoints()))), None)
        return stored.history if stored else None

    def _fork_if_copied(self) -> None:
        """A copy of a checkpoint, or of a whole folder that is still there, must not pass for the original run."""
        identity, newest = self.identity, self.newest_history()
        if identity is None or newest is None:
            return
        original = read_identity(was := Path(identity.folder))
        is_a_copy = original is not None and original.run_id == identity.run_id and not was.samefile(self.path)
        if is_a_copy or newest.run_id != identity.run_id:
            history = newest.forked()
            self.identity = Identity(history.run_id, history=history)  # not stored yet: the start may be refused

    def roll_back(self, history: History) -> None:
        """Set aside the checkpoints after this history's. The record is the commit, and ``_recover`` does the rest."""
        later = tuple(path.name for step, path in self.checkpoints() if step > history.last.last_step)
        self.identity = Identity(history.run_id, str(self.path), history, later)
        write_identity(self.path, self.identity)
        tell_the_writers(self.path, history, history.last.last_step)
        self._finish_rollback()

    def _finish_rollback(self) -> None:
        if self.identity is not None and self.identity.to_set_aside:
            for name in self.identity.to_set_aside:
                with contextlib.suppress(FileNotFoundError):
                    self.set_aside(self.path / name, "superseded")
            sync_folder(self.path)
            self.identity = self.identity._replace(to_set_aside=())
            write_identity(self.path, self.identity)

    def release(self) -> None:
        """Unlock the folder."""
        if self._claim is not None:
            self._claim.close()
            self._claim = None

    def name_for_set_aside(self, path: Path, reason: str) -> Path:
        """An unused name in ``set-aside/``, where nothing looks at a file or deletes it."""
        shelf = self.path / SET_ASIDE
        make_folder(shelf)
        names = (shelf / f"{reason}-{number}-{path.name}" for number in itertools.count(1))
        return next(name for name in names if not os.path.lexists(name))

    def set_aside(self, path: Path, reason: str) -> Path:
        """Move a checkpoint there, and return its new path."""
        os.rename(path, target := self.name_for_set_aside(path, reason))
        return target

    def commit(self, temporary: Path, final: Checkpoint, superseded: list[Path]) -> None:
        """Give a finished, durable checkpoint its name, in place of any other for its step.

        A kill at any point leaves a whole checkpoint to resume from:

        1. The ``superseded`` ones are set aside, oldest first, so that the newest of them is the last to go.
        2. An old checkpoint for this step is moved to ``.<name>.replaced``, unless one rename can replace it, which
           holds only for a file with the same name. If the kill comes now, ``_recover`` moves it back.
        3. One rename gives the new checkpoint its name. This is the commit; the folder is synced to make it durable.
        4. What step 2 moved is deleted, here or by ``_recover``.
        """
        for path in superseded:
            self.set_aside(path, "superseded")
        moved = {}
        for old in self.for_step(final.step):
            if old.path.is_dir() or old.path != final.path:
                moved[old.path] = old.path.with_name(f".{old.path.name}.replaced")
        for path, away in moved.items():
            os.rename(path, away)
        try:
            os.replace(temporary, final.path)
        except OSError:
            for path, away in moved.items():
                os.rename(away, path)
            raise
        sync_folder(self.path)
        for away in moved.values():
            delete(away)
        self._last_commit = final, _version_of(self.path)

    def remember(self, checkpoint: Checkpoint, stored: Stored) -> None:
        """Spare ``read`` the opening of a checkpoint that this job has just written."""
        self._summaries[checkpoint] = _version_of(checkpoint.path), stored

    def read(self, checkpoint: Checkpoint) -> Stored | None:
        """Read what a checkpoint says about itself, once. None if it is damaged, gone or another tool's."""
        try:
            version = _version_of(checkpoint.path)
            known_version, stored = self._summaries.get(checkpoint, (None, None))
            if version != known_version:
                private = private_part(outline(checkpoint.path), checkpoint.step)
                summary = Summary(private["metric"], private.get("has_nan", False))
                stored = Stored(summary, History.read(private.get("history"), checkpoint.step))
                self._summaries[checkpoint] = version, stored
        except Exception:
            return None
        if stored is not None and self.identity is not None and self.identity.history is not None:
            return stored._replace(history=self.identity.history.applied_to(stored.history))
        return stored

    def summary(self, checkpoint: Checkpoint) -> Summary | None:
        """A checkpoint's metric and NaN flag, or None if it cannot be read."""
        stored = self.read(checkpoint)
        return stored and stored.summary

    def histories(self) -> dict[Checkpoint, History]:
        """The history of each checkpoint that can be read, by rising step."""
        return {checkpoint: stored.history for checkpoint in self.checkpoints() if (stored := self.read(checkpoint))}

    def summaries(self) -> dict[Checkpoint, Summary]:
        """The summary of each checkpoint that can be read, by rising step."""
        return {checkpoint: summary for checkpoint in self.checkpoints() if (summary := self.summary(checkpoint))}

    def prune(self, retention: Retention, spared: Container[Path] = ()) -> None:
        """Delete what no rule keeps."""
        if retention.keeps_all or self._claim is None:
            return
        present = {checkpoint.step: checkpoint for checkpoint in self.checkpoints()}
        summary_of = functools.cache(lambda step: self.summary(present[step]))  # which spares a stat for each rival
        for step, path in sorted(present[step] for step in retention.surplus(present, summary_of)):
            if path in spared:
                continue
            self._summaries.pop(Checkpoint(step, path), None)
            try:
                if path.is_dir():  # renamed first, so that a kill never leaves half a folder under a checkpoint's name
                    delete(path.rename(temporary_name(path)))
                else:
                    delete(path)
            except OSError as error:
                warn_user(f"Cannot prune {path} ({error}). The new checkpoint is safe.")

"""Gives a checkpoint a new history, in its own folder or in a new one. The checkpoint itself is never rewritten."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .._checkpointer.folder import SET_ASIDE, RunFolder
from .._checkpointer.records import read_identity, tell_the_writers
from .._checkpointer.retention import Retention
from .._checkpointer.run import Run
from .._checkpointer.sync.sync import Sync
from .._core.atomic import make_folder, staging, sync_folder, temporary_name
from .._core.checkpoint import Checkpoint
from .._core.errors import CorruptCheckpointError, truncated_list
from .._core.optional import require
from .._torch_files.run_format.format import may_be_in_a_mirror, name_for
from .._torch_files.run_format.history import History
from .._torch_files.verify import verify
from .metric_files import copy_metrics

if TYPE_CHECKING:
    from .._mirror.mirroring import Mirroring

_KEEP_ALL = Retention(None, None, 0, "min")


class RolledBack(NamedTuple):
    """The outcome of a rollback."""

    step: int
    set_aside: list[int]  # the later steps
    mirror: str | None


class Forked(NamedTuple):
    """The outcome of a fork."""

    step: int
    path: str
    metrics: list[str]  # the files within the new folder


def _mirroring(address: str, folder: RunFolder) -> Mirroring:
    require("A mirror", "_mirror")
    from .._mirror.mirroring import Mirroring

    return Mirroring(address, folder, _KEEP_ALL, None)


def _recorded_mirror(path: Path) -> str | None:
    if not (path / ".dt-mirror").exists():
        return None
    require("A mirror", "_mirror")
    from .._mirror.lineage import recorded_mirror

    return recorded_mirror(path)


def _no_such_step(run: str | Path, step: int, steps: Iterable[int]) -> FileNotFoundError:
    listed = truncated_list(sorted(set(steps), reverse=True)) or "none"
    message = f"The run has no checkpoint for step {step}. Its steps are: {listed}."
    if path := max(Path(run, SET_ASIDE).glob(f"superseded-*-{name_for(step, sharded=True)}*"), default=None):
        message += f" To continue from {path}, copy it into a new folder as {name_for(step, not path.suffix)}."
    return FileNotFoundError(message)


def _verified_history(folder: RunFolder, checkpoint: Checkpoint) -> History:
    verify(checkpoint.path)
    if (stored := folder.read(checkpoint)) is None:
        raise CorruptCheckpointError(f"{checkpoint.path.name} is not a checkpoint that a Checkpointer can resume.")
    return stored.history


def roll_back(run: str, step: int, mirror: str | None) -> RolledBack:
    """Make this step the run's newest. ``run`` is a folder, or a mirror whose job has no folder here."""
    if may_be_in_a_mirror(run):
        with tempfile.TemporaryDirectory() as temporary:
            return _roll_back(RunFolder(Path(temporary)), step, run)
    folder = RunFolder(Path(run).absolute())
    os.listdir(run)  # a mistyped folder is an error here
    mirror = mirror or _recorded_mirror(folder.path)
    if not mirror and not folder.for_step(step):  # before anything is written into a folder that may be no run's
        raise _no_such_step(run, step, (found.step for found in folder.checkpoints()))
    return _roll_back(folder, step, mirror)


def _roll_back(folder: RunFolder, step: int, mirror: str | None) -> RolledBack:
    """The mirror goes first. After a kill, a start on any disk then finds the run either rolled back or as it was."""
    folder.claim("Stop it, and then roll back. dt-ckpt fork works beside a live job.")
    with contextlib.closing(Run(folder, _KEEP_ALL, _mirroring(mirror, folder) if mirror else None)) as run:
        mirroring, steps = run.mirroring, set[int]()
        if mirroring is not None:
            mirroring.reconcile({}, read_only=False)
            if mirroring.newest is None and mirroring.name != _recorded_mirror(folder.path):
                raise FileNotFoundError(f"{mirroring.name} holds no checkpoint of a run. Check the address.")
            mirroring.fetch_if_newer(step, {}, read_only=False)
            steps.update(mirroring.steps())
        steps.update(found.step for found in folder.checkpoints())
        if not (found := folder.for_step(step)):
            raise _no_such_step(folder.path, step, steps)
        history = _verified_history(folder, found[0])
        history = history.rolled_back(mirroring.id if mirroring else "", run.newest_histories())
        if mirroring is not None:
            folder.note_run()
            with folder.assuming(history):
                mirroring.take_over(step, sync := Sync("rollback", alone=True))
                mirroring.wait(sync, is_closing=True)
        folder.roll_back(history)
    return RolledBack(step, sorted(later for later in steps if later > step), mirroring.name if mirroring else None)


@contextlib.contextmanager
def _readable(run: str, step: int) -> Iterator[RunFolder]:
    """A folder that has the step. From a mirror it is downloaded, with the small files."""
    address: str | None = run
    steps: list[int] = []
    if not may_be_in_a_mirror(run):
        os.listdir(run)  # a mistyped folder is an error here
        folder = RunFolder(Path(run).absolute())
        folder.identity = read_identity(folder.path)
        if folder.for_step(step):
            yield folder
            return
        address, steps = _recorded_mirror(folder.path), [found.step for found in folder.checkpoints()]
    with tempfile.TemporaryDirectory() as temporary:
        folder = RunFolder(Path(temporary))
        if address is not None:
            mirroring = _mirroring(address, folder)
            mirroring.reconcile({}, read_only=True)
            mirroring.fetch_if_newer(step, {}, read_only=True)
            steps += mirroring.steps()
            if folder.for_step(step):
                mirroring.fetch_small_files()
                yield folder
                return
    raise _no_such_step(run, step, steps)


def fork(run: str, new: Path, step: int) -> Forked:
    """Make a new run from this step. It is built under a hidden name, and ``run`` is only read."""
    new = new.absolute()
    if os.path.lexists(new) and (not new.is_dir() or os.listdir(new) or new.samefile(".")):
        raise FileExistsError(f"{new} exists already. A fork needs a new folder.")
    with _readable(run, step) as source, staging(new, temporary := temporary_name(new)):
        make_folder(temporary)
        original, target = source.for_step(step)[0].path, RunFolder(temporary)
        try:
            if original.is_dir():
                shutil.copytree(original, temporary / original.name)
            else:
                shutil.copy(original, temporary)
        except (FileNotFoundError, shutil.Error):
            if original.exists():
                raise
            raise _no_such_step(run, step, (found.step for found in source.checkpoints())) from None
        target.identity = source.identity
        history = _verified_history(target, target.for_step(step)[0]).forked()
        metrics = copy_metrics(source.path, temporary, step)
        target.adopt(history)
        tell_the_writers(temporary, history, step)
        _make_durable(temporary)
        os.rename(temporary, new)
        sync_folder(new.parent)
    return Forked(step, str(new), metrics)


def _make_durable(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        if path.is_dir():
            sync_folder(path)
        else:
            with open(path, "rb") as file:
                os.fsync(file.fileno())

"""Chooses the checkpoint to resume from, and gets the same one onto every rank."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._core.checkpoint import Checkpoint
from .._core.errors import CorruptCheckpointError, truncated_list, warn_user
from .._core.optional import require
from .._torch_files.file_kinds import file_kind
from .._torch_files.run_format.format import NAME, fingerprint, live_job_in
from .._torch_files.single_file import load_file
from .._torch_files.unread import NOTHING_UNREAD, Unread, load_deferring
from . import transfer
from .folder import RunFolder
from .run import Run
from .state.tracked import TrackedState
from .sync.sync import Exchange, Sync


class Loaded(NamedTuple):
    """A checkpoint and what it holds."""

    checkpoint: Checkpoint
    content: Any
    unread: Unread


class _Choice(NamedTuple):
    """The checkpoint that rank 0 wants to try, without its folder, which ranks may reach by different paths."""

    step: int
    name: str
    fingerprint: str | None  # of a file whose structure is whole
    size: int


class _FolderView(NamedTuple):
    """What one rank has seen in the folder."""

    choice: _Choice | None  # on rank 0
    has_checkpoints: bool


class _Reading(NamedTuple):
    """How one rank's reading went."""

    damage: str | None = None
    lacks_file: bool = False


def find(
    run: Run, step: int | None, tracked: TrackedState, sync: Sync, files: contextlib.ExitStack, *, read_only: bool
) -> Loaded | None:
    """Load the newest valid checkpoint, or that for ``step``. None on a new run. All ranks must call.

    Rank 0's view of the folder counts. Damaged checkpoints are set aside only once a valid one is found: with nothing
    usable, the next start must fail in the same way and not begin a new run. ``files`` keeps the checkpoint open.
    """
    folder = run.folder
    damaged: dict[str, str] = {}  # what is wrong, by name in the folder or by address in the mirror
    has_found_damage = False
    while choice := _agree_on_a_choice(run, step, damaged, sync, read_only):
        path = folder.path / choice.name
        try:
            if path.suffix:
                content, unread = _read_file(path, choice, tracked, sync, files)
            else:
                content, unread = _read_folder(path, tracked, sync, may_be_pruned=read_only)
        except CorruptCheckpointError as error:
            damaged[choice.name] = str(error)
            has_found_damage = True
        except FileNotFoundError:
            with sync.all_or_none() as is_listed:
                is_listed.sent = sync.index == 0 and any(found.path == path for found in folder.checkpoints())
            if is_listed.received[0]:
                raise  # otherwise the job that owns the folder has just pruned it, and there is a newer one
        else:
            # Damage in the mirror is known only to rank 0, so the others could not sync with it for that.
            with sync.all_or_none() if has_found_damage else contextlib.nullcontext():
                if sync.index == 0:
                    _set_aside(folder, damaged, choice.step, read_only)
            return Loaded(Checkpoint(choice.step, path), content, unread)
    return None


def _agree_on_a_choice(
    run: Run, step: int | None, damaged: dict[str, str], sync: Sync, read_only: bool
) -> _Choice | None:
    with sync.all_or_none() as views, sync.at_work():
        choice = None
        if sync.index == 0:
            if run.mirroring is not None:
                run.mirroring.reconcile(damaged, read_only=read_only)
                run.mirroring.fetch_if_newer(step, damaged, read_only=read_only)
            choice = _choose(run.folder, step, damaged, sync)
            if choice is None and step is not None and read_only and not damaged and live_job_in(run.folder.path):
                choice = _next_after_a_pruned_step(run.folder, step, sync)
            if choice is None:
                _raise_unless_new_run(run, step, damaged, read_only)
        views.sent = _FolderView(choice, sync.index > 0 and step != 0 and bool(run.folder.checkpoints()))
    seen = [_FolderView(*fields) for fields in views.received]
    if seen[0].choice is not None:
        return _Choice(*seen[0].choice)
    for rank, view in zip(sync.ranks, seen, strict=True):
        if view.has_checkpoints:
            raise RuntimeError(
                f"Rank {sync.ranks[0]} sees no checkpoint in {run.folder.path}, but rank {rank} does. With "
                "node-local disks, it must run on the node that it saved on, or have the files copied to it."
            )
    return None


def _choose(folder: RunFolder, step: int | None, damaged: dict[str, str], sync: Sync) -> _Choice | None:
    present = folder.checkpoints()
    candidates = [found for found in present if found.path.name not in damaged and step in (None, found.step)]
    if not candidates:
        return None
    newest_step, path = candidates[-1]
    if path.suffix and not sync.is_alone:
        with contextlib.suppress(FileNotFoundError):  # reading it will tell
            return _Choice(newest_step, path.name, fingerprint(path), path.stat().st_size)
    return _Choice(newest_step, path.name, None, 0)


def _next_after_a_pruned_step(folder: RunFolder, step: int, sync: Sync) -> _Choice | None:
    for later in folder.checkpoints():
        if later.step > step and (choice := _choose(folder, later.step, {}, sync)):
            warn_user(f"The live run in {folder.path} has no step {step} now, so resume() returns step {later.step}.")
            return choice
    return None


def _set_aside(folder: RunFolder, damaged: dict[str, str], resumed_step: int, read_only: bool) -> None:
    for name, problem in damaged.items():
        if read_only or not NAME.fullmatch(name):
            warn_user(f"{problem} It is skipped; resuming from step {resumed_step}.")
        else:
            new_path = folder.set_aside(folder.path / name, "damaged")
            warn_user(f"{problem} It is now {new_path}; resuming from step {resumed_step}.")


def _raise_unless_new_run(run: Run, step: int | None, damaged: dict[str, str], read_only: bool) -> None:
    folder, mirroring = run.folder, run.mirroring
    if not damaged and (step is None or (step == 0 and not read_only)):
        return
    steps = {found.step for found in folder.checkpoints()}
    if mirroring is not None:
        steps.update(mirroring.steps())
    other_steps = truncated_list([other for other in sorted(steps, reverse=True) if other != step]) or "none"
    if not damaged:
        raise FileNotFoundError(f"{folder.path} has no checkpoint for step {step}. Its steps are: {other_steps}.")
    if step is not None:
        raise CorruptCheckpointError(f"{' '.join(damaged.values())} The folder's other steps are: {other_steps}.")
    advice = "Restore one from a backup, or move them away to start again from step 0."
    if mirroring is not None:
        advice += " That also takes a new mirror."
    raise CorruptCheckpointError("\n".join([f"No checkpoint in {folder.path} is usable.", *damaged.values(), advice]))


@contextlib.contextmanager
def _reading(sync: Sync) -> Iterator[Exchange]:
    """A block in which all ranks read. Damage that any finds is raised on all, in the finder's words."""
    with sync.all_or_none() as readings, sync.at_work():
        readings.sent = _Reading()
        try:
            yield readings
        except CorruptCheckpointError as error:
            readings.sent = _Reading(damage=str(error))
    readings.received = [_Reading(*fields) for fields in readings.received]
    for reading in readings.received:
        if reading.damage is not None:
            raise CorruptCheckpointError(reading.damage)


def _read_folder(path: Path, tracked: TrackedState, sync: Sync, *, may_be_pruned: bool) -> tuple[object, Unread]:
    require("A sharded checkpoint", "_sharded")
    from .._sharded.checksums import verify_folder
    from .._sharded.resharding import read_as_sharded_now

    with _reading(sync):
        verify_folder(path, part=sync.index, parts=sync.size)
    with _reading(sync):
        content, unread = read_as_sharded_now(path, tracked)
        if may_be_pruned:
            unread.read_all(content)
            unread = NOTHING_UNREAD
    return content, unread


def _read_file(
    path: Path, choice: _Choice, tracked: TrackedState, sync: Sync, files: contextlib.ExitStack
) -> tuple[object, Unread]:
    """Rank 0's file counts. A rank that has none, another or a damaged one gets rank 0's bytes."""
    content, unread = None, NOTHING_UNREAD
    with _reading(sync) as readings:
        if sync.index == 0:
            content, unread = _load(path, tracked, files)
        else:
            readings.sent = _Reading(lacks_file=True)
            with contextlib.suppress(FileNotFoundError, CorruptCheckpointError):
                if choice.fingerprint is not None and fingerprint(path) == choice.fingerprint:
                    content, unread = _load(path, tracked, files)
                    readings.sent = _Reading()
    if any(reading.lacks_file for reading in readings.received):
        is_wanted = readings.sent.lacks_file
        with sync.all_or_none(), sync.at_work(), _copied(path, choice.size, sync, wanted=is_wanted) as copy:
            if copy is not None:
                content = load_file(copy, map_location="cpu")
    return content, unread


def _load(path: Path, tracked: TrackedState, open_files: contextlib.ExitStack) -> tuple[object, Unread]:
    moments_too = bool(tracked.program.devices())  # on the CPU, they stay in the memory that they are read into
    file = open_files.enter_context(open(path, "rb"))  # noqa: SIM115
    if file_kind(file, str(path)) == "zip" and (loaded := load_deferring(file, str(path), moments_too=moments_too)):
        return loaded
    return load_file(path, map_location="cpu"), NOTHING_UNREAD


@contextlib.contextmanager
def _copied(path: Path, size: int, sync: Sync, *, wanted: bool) -> Iterator[Path | None]:
    """A temporary copy of rank 0's file on the ranks that want one. All ranks must call."""
    with contextlib.ExitStack() as stack:
        # Files are opened on first use, so that a rank which fails to still takes part in the transfer.
        source = functools.cache(lambda: stack.enter_context(open(path, "rb")))
        target = functools.cache(lambda: Path(stack.enter_context(tempfile.TemporaryDirectory()), path.name))

        def append(data: memoryview) -> None:
            with open(target(), "ab") as file:
                file.write(data)

        transfer.broadcast(sync, sync.ranks[0], size, lambda count: source().read(count), append if wanted else None)
        yield target() if wanted else None

"""Saves and resumes a run."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat

from .._core.checkpoint import Checkpoint
from .._core.checks import whole_number
from .._core.errors import NO_RENAMES, say, warn_user
from .._core.optional import require
from .._core.paths import local_path
from .._core.rank import live_distributed
from .._torch_files.run_format.format import PrivatePart
from .._torch_files.weights import as_names
from . import finding, restoring, saving
from .background import Background, sync_for_a_thread
from .config import Config
from .folder import RunFolder
from .listeners import probe_of_the_check
from .records import read_identity
from .retention import Retention
from .run import Run
from .snapshot import Snapshots
from .state import rng
from .state.request import Request
from .state.tracked import TrackedState
from .sync.sync import Sync

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Checkpointer:
    """Keeps a run's checkpoints in ``directory``. All ranks must make the same calls.

    Args:
        directory: One run's folder. Files with other names are left alone.
        state: Names for all that the loop changes: modules, optimizers and anything else with ``state_dict()``,
            plain objects, random generators, tensors, arrays, and containers of these and of plain values. ``resume``
            restores them in place. Of their attributes, it restores those that the run has changed, and leaves the
            others as this program builds them. What differs between ranks is noticed, and stored for each.
        per_rank: More such names, for what is stored for each rank without being compared.
        config: Settings that must not change on resume: a dict, a namespace, a dataclass, an OmegaConf config or
            a pydantic model. Text under a key such as ``hf_token`` or ``api_key`` is stored only as a digest.
        keep_last: Keep the newest few. With no ``keep_`` option, all are kept.
        keep_every: Keep the steps that this divides.
        keep_best: Keep the few with the best ``metric``.
        best_mode: Whether the lowest or the highest metric is best.
        background: Let ``save`` return once the state is copied.
        read_only: Never lock, move, prune or save. For a job that evaluates a live run.
        group: The ranks that take part. The default is all.
        mirror: A second copy of the run: a path, or a URL that fsspec knows, such as ``s3://bucket/run``. Each save
            is uploaded beside the loop, with the folder's logs and small files. ``resume`` brings them back.
        global_rng: Save and restore the global RNG states of Python, NumPy, torch and each GPU. They are
            left alone in any case for a ``read_only`` job.

    >>> import tempfile
    >>> progress = {"tokens": 7}
    >>> with tempfile.TemporaryDirectory() as out, Checkpointer(out, {"progress": progress}) as ckpt:
    ...     ckpt.save(100)
    ...     progress["tokens"] = 0
    ...     ckpt.resume(), progress
    (100, {'tokens': 7})
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        per_rank: Mapping[str, Any] | None = None,
        config: object = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int = 0,
        best_mode: Literal["min", "max"] = "min",
        background: bool = False,
        read_only: bool = False,
        group: ProcessGroup | None = None,
        mirror: str | os.PathLike[str] | None = None,
        global_rng: bool = True,
    ) -> None:
        self._tracked = TrackedState(state, {} if per_rank is None else per_rank)
        self._has_global_rng = global_rng and not read_only
        self._config = Config(config)
        retention = Retention(keep_last, keep_every, keep_best, best_mode)
        folder = RunFolder(Path(local_path(directory)).absolute())
        self._probe = None if read_only else probe_of_the_check()
        if self._probe is not None:
            self._probe.created(folder.path)
        mirroring = None
        if mirror is not None and probe_of_the_check() is None:  # the check leaves the real run's mirror alone
            require("mirror=", "_mirror")
            from .._mirror.mirroring import Mirroring

            mirroring = Mirroring(mirror, folder, retention, group)
        self._run = Run(folder, retention, mirroring)
        self._snapshots = Snapshots() if background else None
        self._read_only = read_only
        self._group = group
        sync = Sync("Checkpointer", group)
        self._had_no_group = sync.group is None
        self._size = sync.size
        self._background = Background()

    def _new_sync(self, call: str) -> Sync:
        """Make the sync for one call. Keeping one would keep the group and its store alive."""
        sync = Sync(call, self._group, alone=self._had_no_group)
        if sync.size != self._size:
            raise RuntimeError(f"{call}: the process group that this Checkpointer was made with has been destroyed.")
        return sync

    @property
    def best(self) -> Checkpoint | None:
        """The checkpoint on disk with the best metric. Any one rank may ask; ``wait()`` first to include a write."""
        return self._run.best()

    def resume(
        self,
        step: int | None = None,
        *,
        allow_changed: Iterable[str] = (),
        allow_missing: Iterable[str] = (),
        allow_unexpected: Iterable[str] = (),
        keep_settings: Iterable[str] = (),
    ) -> int:
        """Restore the newest valid checkpoint, or the one for ``step``, and return its step: 0 on a new run.

        Call it last, just before the loop. What the program does to the state after it counts as part of the run.

        Args:
            step: After a rollback, the later checkpoints are set aside at the next save. With 0, a new process starts
                the run again. A ``read_only`` job gets the next newer one if a live job has pruned this one.
            allow_changed: Keys of ``config`` that may differ from the stored ones.
            allow_missing: Names that the checkpoint may lack, such as ``"ema"`` or ``"nets.critic"``, or may hold only
                for another world size. They then keep their fresh value.
            allow_unexpected: Names that the checkpoint may hold although the program no longer has them.
            keep_settings: Names whose edited values stand although the checkpoint holds others, such as
                ``"ema.decay"`` or ``"optimizer"``. An optimizer's moments are still restored, and its schedulers are
                stepped to where they were. It also takes an attribute that dt cannot store, and leaves that as built.

        Raises:
            CorruptCheckpointError: There are checkpoints, and none is valid.
            FileNotFoundError: There is none for ``step``, or none at all for a ``read_only`` job.
            ValueError: The checkpoint does not fit the objects or the config.
        """
        if step is not None:
            step = whole_number("step", step, 0)
        request = Request(
            allow_changed=as_names(allow_changed),
            allow_missing=as_names(allow_missing),
            allow_unexpected=as_names(allow_unexpected),
            keep_settings=as_names(keep_settings),
            is_read_only=self._read_only,
        )
        sync, run = self._new_sync("resume"), self._run
        is_writer, is_first_resume = sync.index == 0 and not self._read_only, run.history is None

        # 1. Finish what is under way, record what the program has built, and lock the folder.
        with sync.all_or_none(), sync.at_work():
            self._background.finish()
            if run.mirroring is not None and is_writer:
                run.mirroring.wait(sync)
            self._tracked.begin_resume(request)
            if self._tracked.program.is_sharded:  # the first save would tell, but that may be hours away
                require("A state that holds DTensors", "_sharded")
            if is_writer:
                run.folder.claim()
            elif sync.index == 0:
                run.folder.identity = read_identity(run.folder.path)
            if not run.folder.can_rename_folders and self._tracked.collect().is_sharded:
                raise OSError(f"A sharded save renames a folder, which {run.folder.path} cannot do. {NO_RENAMES}.")

        with contextlib.ExitStack() as files:
            # 2. Find the newest valid checkpoint, and verify it.
            loaded = finding.find(run, step, self._tracked, sync, files, read_only=self._read_only)
            if loaded is None and self._read_only:
                raise _nothing_to_read(run)
            if loaded is None and step == 0 and self._tracked.is_rollback:
                raise _no_way_back(run)

            # 3. Match it to the objects, and check that it fits. No rank changes anything until all have.
            restore = restoring.NEW_RUN
            if loaded is not None:
                restore = restoring.plan(loaded, self._tracked, self._config, request, sync)

            # 4. Restore. The mirror is claimed only now, so that a job which cannot resume fences off no live one.
            with sync.all_or_none(), sync.at_work():
                if is_writer and run.mirroring is not None:
                    run.folder.note_run()
                    run.mirroring.take_over(-1 if loaded is None else restore.step, sync)
                if sync.index == 0 and run.mirroring is not None:
                    run.mirroring.fetch_best(restore.step)
                for write in restore.writes:
                    write.run()
                if self._has_global_rng:
                    rng.restore(restore.rng, self._tracked.program.devices())  # last, since loading an object may draw

        if is_writer:
            run.continue_from(loaded and loaded.checkpoint)
        if loaded is not None and sync.index == 0:
            _report(restore, loaded.checkpoint, run)
        if is_writer and step is not None and run.history is not None and run.history.last.is_rollback:
            if loaded is None:
                say("resume(0) starts the run again. Its checkpoints move to set-aside/ at the next save.")
            elif is_first_resume:
                say(
                    f"resume({step}) rolls the run back at every start. To do that once, call resume() with no step, "
                    f"and run: {run.rollback_command(step)}"
                )
        if self._probe is not None:
            self._probe.resumed(restore.step, self._tracked.entries())
        return restore.step

    def save(self, step: int, *, metric: SupportsFloat | None = None) -> None:
        """Save the state after ``step`` finished steps, then prune. ``metric`` is rank 0's score for ``keep_best``.

        Call it last in the step. Unless ``background`` is on, the checkpoint is durable when this returns. A failure
        raises on all ranks.
        """
        if self._read_only:
            raise RuntimeError("This Checkpointer has read_only=True, so it cannot save.")
        sync = self._new_sync("save")

        # 1. Collect the state, copy it for a background save, and tell the other ranks its digest.
        with sync.all_or_none() as reports:
            self._finish_background(sync)
            step = whole_number("step", step, 0)
            private = PrivatePart(metric=_as_float(metric), config=self._config.values)
            state = self._tracked.collect()
            rng_states = rng.capture(state.devices) if self._has_global_rng else None
            with sync.at_work():
                captured = saving.capture(step, state, self._snapshots, sync)
            reports.sent = captured.report()

        # 2. Send what differs between the ranks to rank 0, which checks that the folder takes this step.
        job = saving.prepare(self._run, captured, reports.received, rng_states, private, sync)

        # 3. Write, commit and prune.
        write = functools.partial(saving.write_and_commit, self._run, job, sync_for_a_thread(sync), sync)
        if self._snapshots is None:
            write()
        else:
            self._background.start(write)
        if self._probe is not None:
            self.wait()
            self._probe.saved(step, self._tracked.entries())

    def wait(self) -> None:
        """Wait until the last save is on the disk and in the mirror. If it cannot get there, all ranks raise."""
        self._wait(is_closing=False)

    def _wait(self, *, is_closing: bool) -> None:
        mirroring = None if self._read_only else self._run.mirroring
        if not self._background.is_pending and mirroring is None:
            return
        # A rank that is failing or exiting cannot sync with the others, which may be anywhere.
        can_sync = live_distributed() is not None and not (is_closing and sys.exc_info()[1] is not None)
        sync = self._new_sync("wait") if can_sync else Sync("wait", alone=True)
        with sync.all_or_none(), sync.at_work():
            self._background.finish()
            if mirroring is not None:
                mirroring.wait(sync, is_closing=is_closing)
                self._run.prune()

    def _finish_background(self, sync: Sync) -> None:
        if self._background.is_pending:
            with sync.at_work():
                self._background.finish()

    def close(self) -> None:
        """``wait``, then free the buffers and unlock the folder."""
        try:
            self._wait(is_closing=True)
        finally:
            self._run.close()
            self._tracked.watcher.stop()
            if self._snapshots is not None:
                self._snapshots = Snapshots()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: type[BaseException] | None, raised: object, traceback: object) -> None:
        try:
            self.close()
        except Exception as error:
            if kind is None or kind is SystemExit:
                raise
            if str(error) != str(raised):  # the exception that is under way continues
                warn_user(f"The last checkpoint was not saved: {error}")


def _as_float(metric: Any) -> float | None:
    if metric is None:
        return None
    return float(metric.item() if hasattr(metric, "item") else metric)


def _nothing_to_read(run: Run) -> FileNotFoundError:
    nor_mirror = "" if run.mirroring is None else ", nor does its mirror"
    return FileNotFoundError(
        f"{run.folder.path} holds no checkpoint{nor_mirror}, so a read_only job has nothing to load. Check the path. "
        "To wait for a run's first checkpoint, catch this error and call resume() again."
    )


def _no_way_back(run: Run) -> FileNotFoundError:
    return FileNotFoundError(
        f"{run.folder.path} has no checkpoint for step 0, and the objects may have been trained since. To start again, "
        "call resume(0) first thing in a new process. To go back within one, call save(0) before the loop."
    )


def _report(restore: restoring.Restore, checkpoint: Checkpoint, run: Run) -> None:
    for line in restore.notes:
        say(line)
    for text in restore.warnings:
        warn_user(text)
    if restore.has_nan:
        warn_user(f"{checkpoint.path} has NaN in its parameters. {run.advice_on_nan()}")

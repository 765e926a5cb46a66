"""Saves and resumes a run."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat

from .._common.atomic import delete, temporary_name
from .._common.checks import whole_number
from .._common.errors import warn_user
from .._common.meeting import Meeting
from .._common.paths import local_path
from .._common.rank import live_distributed
from .._files.format import VERSION, PrivatePart, name_for, private_part
from .._files.lookup import Checkpoint
from .._files.weights import as_names
from .._state.context import Notice
from .._state.layout import PER_RANK, STATE, Layout
from .._state.tracked import RESERVED, Plan, Request, TrackedState
from . import config as _config
from . import resume as _resume
from . import saving as _saving
from .background import Background
from .folder import RunFolder, by_step
from .mirroring import Mirroring
from .retention import Retention
from .snapshot import Snapshots
from .transfer import Parcels

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Checkpointer:
    """Keeps a run's checkpoints in ``directory``. All ranks must make the same calls.

    Args:
        directory: One run's folder. Files with other names are left alone.
        state: Names for what is the same on all ranks, or sharded over them: objects with ``state_dict()`` and
            ``load_state_dict()``, random generators, tensors, arrays, and containers and dataclasses of these and of
            plain values. ``resume`` gives each of them, at any depth, its saved content in place.
        per_rank: The same for what differs between ranks.
        config: Settings that must not change on resume: a dict, a namespace, a dataclass, an OmegaConf config or
            a pydantic model.
        keep_last: Keep the newest few. With no ``keep_`` option, all are kept.
        keep_every: Keep the steps that this divides.
        keep_best: Keep the few with the best ``metric``.
        best_mode: Whether the lowest or the highest metric is best.
        background: Let ``save`` return once the state is copied.
        read_only: Never lock, move, prune or save. For a job that evaluates a live run.
        group: The ranks that take part. The default is all.
        mirror: A second home for the run: a path, or a URL that fsspec knows, such as ``s3://bucket/run``. Each save
            is uploaded beside the loop, and ``resume`` takes the newest valid checkpoint of both places.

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
    ) -> None:
        self._tracked = TrackedState(state, {} if per_rank is None else per_rank)
        self._config = None if config is None else _config.flatten(config)
        self._config_in_older_form = None if config is None else _config.flatten(config, models_as_text=True)
        self._retention = Retention(keep_last, keep_every, keep_best, best_mode)
        self._folder = RunFolder(Path(local_path(directory)).absolute())
        self._mirroring = None if mirror is None else Mirroring(mirror, self._folder, self._retention, group)
        self._snapshots = Snapshots() if background else None
        self._read_only = read_only
        self._group = group
        meeting = Meeting("Checkpointer", group)
        self._had_no_group = meeting.group is None
        self._rank, self._size = meeting.index, meeting.size  # here, ranks count within the group
        self._background = Background()
        self._step: int | None = None  # the last one resumed or saved
        self._abandoned: set[Checkpoint] = set()  # those after the step that was resumed

    def _meet(self, call: str) -> Meeting:
        """One per call: to keep it would keep the group and its store alive."""
        meeting = Meeting(call, self._group, alone=self._had_no_group)
        if meeting.size != self._size:
            raise RuntimeError(f"{call}: the process group that this Checkpointer was made with has been destroyed.")
        return meeting

    @property
    def best(self) -> Checkpoint | None:
        """The checkpoint on disk with the best metric. Any one rank may ask; ``wait()`` first to include a write."""
        summaries = self._folder.summaries()
        ranked = self._retention.ranked(by_step(summaries))
        if not ranked:
            return None
        return next(checkpoint for checkpoint in summaries if checkpoint.step == ranked[0])

    def resume(
        self,
        step: int | None = None,
        *,
        allow_changed: Iterable[str] = (),
        allow_missing: Iterable[str] = (),
        keep_settings: Iterable[str] = (),
    ) -> int:
        """Restore the newest valid checkpoint, or the one for ``step``, and return its step: 0 on a new run.

        Args:
            step: After going back, the later checkpoints are set aside at the next save.
            allow_changed: Keys of ``config`` that may differ from the stored ones.
            allow_missing: Entries that the checkpoint may lack, such as ``"ema"`` or ``"nets.critic"``. They then keep
                their fresh value.
            keep_settings: Optimizers and torch schedulers that go on with the settings that this program built them
                with. The moments are restored, and a scheduler is stepped to where it was. Naming an optimizer or one
                of its schedulers counts for them all.

        Raises:
            CorruptCheckpointError: There are checkpoints, and none is valid.
            ValueError: The checkpoint does not fit the objects or the config.
        """
        if step is not None:
            step = whole_number("step", step, 0)
        request = Request(as_names(allow_missing), as_names(keep_settings), changes=[])
        meeting = self._meet("resume")
        with contextlib.ExitStack() as open_files:
            loaded = _resume.find(
                self._folder,
                step,
                self._tracked.sections()[STATE],
                meeting,
                functools.partial(self._begin_resume, meeting, request),
                read_only=self._read_only,
                mirroring=self._mirroring,
                open_files=open_files,
            )
            if loaded is None:
                self._start_afresh(meeting)
                return 0
            self._restore(meeting, loaded, as_names(allow_changed), request)
        self._step = loaded.checkpoint.step
        self._abandoned = {later for later in self._folder.checkpoints() if later.step > self._step}
        return self._step

    def _begin_resume(self, meeting: Meeting, request: Request) -> None:
        self._background.finish()
        if self._mirroring is not None:
            self._mirroring.wait(meeting)
        self._tracked.begin(request.keep_settings)
        if self._rank == 0 and not self._read_only:
            self._folder.claim()

    def _start_afresh(self, meeting: Meeting) -> None:
        if self._mirroring is not None:
            meeting.run_on_first(lambda: self._take_over_the_mirror(meeting, None))
        if self._read_only and self._rank == 0:
            nor_mirror = "" if self._mirroring is None else ", nor does its mirror"
            warn_user(f"{self._folder.path} holds no checkpoint{nor_mirror}, so nothing was loaded.")

    def _restore(self, meeting: Meeting, loaded: _resume.Loaded, allow_changed: list[str], request: Request) -> None:
        """No rank changes anything until all have found that the checkpoint fits."""

        def make_plan() -> Plan:
            with meeting.at_work():
                return self._plan_restore(loaded, allow_changed, request)

        def carry_out(plan: Plan) -> None:
            self._take_over_the_mirror(meeting, loaded.checkpoint)
            with meeting.at_work():
                for action in plan.actions:
                    action()

        plan = meeting.run_or_raise_on_all(make_plan)
        meeting.run_or_raise_on_all(lambda: carry_out(plan))

    def _take_over_the_mirror(self, meeting: Meeting, resumed: Checkpoint | None) -> None:
        """This comes late, so that a job which cannot resume does not fence off a live one."""
        if self._mirroring is not None and self._rank == 0 and not self._read_only:
            with meeting.at_work():
                self._mirroring.take_over(resumed, meeting)

    def _plan_restore(self, loaded: _resume.Loaded, allow_changed: list[str], request: Request) -> Plan:
        checkpoint, content, unread = loaded
        rank = self._rank
        try:
            private = private_part(content, checkpoint.step)
            if rank == 0:  # its config is the stored one; the others' may hold their own rank
                config = self._config if "layout" in private else self._config_in_older_form
                request = request._replace(changes=_config.check_unchanged(private["config"], config, allow_changed))
            stored = {STATE: {name: entry for name, entry in content.items() if name not in RESERVED}}
            same_ranks = len(private["per_rank"]) == self._size
            if same_ranks:
                stored[PER_RANK] = private["per_rank"][rank]
            plan = self._tracked.plan_restore(
                stored, _layout_for(private, rank if same_ranks else None), request, unread
            )
        except ValueError as error:
            raise ValueError(f"Cannot resume from {checkpoint.path}: {error}") from None
        per_rank_names = ", ".join(self._tracked.sections()[PER_RANK])
        if per_rank_names and not same_ranks and rank == 0:
            warn_user(
                f"{checkpoint.path} was saved on {len(private['per_rank'])} ranks and this run has {self._size}, "
                f"so the per-rank state ({per_rank_names}) starts afresh."
            )
        if private.get("has_nan") and rank == 0:
            warn_user(f"{checkpoint.path} has NaN in its parameters. {self._advice_on_nan()}")
        is_evaluator = self._read_only and not self._tracked.has_optimizer()
        if not is_evaluator:  # one takes only what it needs, and sets that up in its own way
            self._warn(plan.warnings)
        return plan

    def _warn(self, notices: list[Notice]) -> None:
        for notice in notices:
            if notice.section == PER_RANK or self._rank == 0:
                warn_user(notice.text)

    def _advice_on_nan(self) -> str:
        steps = [step for step, summary in by_step(self._folder.summaries()).items() if not summary.has_nan]
        if not steps:
            return "No checkpoint in the folder is without."
        return f"The newest one without is kept, and resume({steps[-1]}) goes back to it."

    def save(self, step: int, *, metric: SupportsFloat | None = None) -> None:
        """Save the state after ``step`` finished steps, then prune. ``metric`` is rank 0's score for ``keep_best``.

        Unless ``background`` is on, the checkpoint is durable when this returns. A failure raises on all ranks.
        """
        if self._read_only:
            raise RuntimeError("This Checkpointer has read_only=True, so it cannot save.")
        meeting = self._meet("save")
        # The phases, each ended by a meeting: collect; admit on rank 0 and snapshot; write, commit and prune. The last
        # runs in a thread with background=True, and has two meetings if the state is sharded.
        gathered, reports = self._collect(meeting, step, metric)
        writing = meeting.for_a_thread()
        parcels = Parcels(writing, {rank: report.large_size for rank, report in reports.items()})
        plan, temporary = self._prepare(meeting, gathered, parcels)
        commit = functools.partial(self._commit_and_prune, meeting, plan)
        if self._snapshots is None:
            self._write(writing, plan, temporary, commit)
        else:
            self._background.start(functools.partial(self._write, writing, plan, temporary, commit))

    def _collect(
        self, meeting: Meeting, step: int, metric: object
    ) -> tuple[_saving.Gathered, dict[int, _saving.RankReport]]:
        """This rank's state, and what each rank says about its own."""
        gathered: _saving.Gathered

        def collect() -> _saving.RankReport:
            nonlocal gathered
            self._finish_background(meeting)
            gathered = _saving.collect(step, self._tracked, metric, self._rank)
            self._warn(gathered.state.warnings)
            return gathered.report

        reports = {rank: _saving.RankReport(*fields) for rank, fields in meeting.exchange(collect).items()}
        _saving.check_ranks_agree(reports)
        return gathered, reports

    def _prepare(self, meeting: Meeting, gathered: _saving.Gathered, parcels: Parcels) -> tuple[_saving.SavePlan, Path]:
        """This rank's plan, and the temporary path that rank 0 has chosen."""
        plan: _saving.SavePlan
        temporary = temporary_name(self._folder.path / name_for(gathered.report.step, gathered.report.sharded))

        def prepare() -> str:
            nonlocal plan
            with meeting.at_work():
                parcels.send(gathered.contribution)
                plan = self._admit_and_snapshot(gathered)
                if self._rank == 0 and plan.state.sharded:
                    temporary.mkdir()
            return temporary.name

        try:
            name = meeting.merge(prepare, lambda names: names[0])
        except BaseException:
            if self._rank == 0:
                with contextlib.suppress(OSError, RuntimeError):
                    delete(temporary)
                    parcels.take_from_store()
            raise
        if self._rank == 0:
            plan.contributions.extend(parcels.receive())
        return plan, temporary.with_name(name)

    def _admit_and_snapshot(self, gathered: _saving.Gathered) -> _saving.SavePlan:
        step, state, metric = gathered.report.step, gathered.state, gathered.metric
        superseded: list[Path] = []
        private = None
        if self._rank == 0:
            superseded = self._admit(step)
            if metric is None and step == self._step:  # saved again, say on preemption after an evaluation
                earlier = by_step(self._folder.summaries()).get(step)
                metric = None if earlier is None else earlier.metric
            private = PrivatePart(version=VERSION, metric=metric, config=self._config)
        else:  # it has at most its shards to write
            state = state._replace(sections={STATE: state.sections[STATE] if state.sharded else {}})
        if self._snapshots is not None:
            state = state._replace(sections=self._snapshots.take(state.sections))
        checkpoint = Checkpoint(step, self._folder.path / name_for(step, state.sharded))
        return _saving.SavePlan(checkpoint, state, private, [], superseded)

    def _admit(self, step: int) -> list[Path]:
        """Refuse a save that would mix two runs in one folder. Returns the checkpoints to set aside."""
        self._folder.claim()
        present = self._folder.checkpoints()
        kept_steps = [checkpoint.step for checkpoint in present if checkpoint not in self._abandoned]
        if kept_steps:
            newest = kept_steps[-1]
            saving_again = step == newest == self._step
            if step <= newest and not saving_again:
                raise ValueError(
                    f"Cannot save step {step}: {self._folder.path} already holds step {newest}. Call resume() and "
                    "count on from the step that it returns, or resume(step) to go back, or use a new folder."
                )
        if self._mirroring is not None:
            self._mirroring.admit(step)
        return [checkpoint.path for checkpoint in present if checkpoint in self._abandoned]

    def _write(self, meeting: Meeting, plan: _saving.SavePlan, temporary: Path, commit: Callable[[Path], None]) -> None:
        """It may run in a thread."""

        def write_file() -> bool:
            with meeting.at_work():
                return _saving.write_file(plan, temporary, commit)

        if plan.state.sharded:
            from .._files import sharded_writer  # Distributed Checkpoint is slow to import

            assemble = functools.partial(_saving.assemble, plan)
            has_nan = sharded_writer.write(assemble, temporary, plan.checkpoint.path, commit, meeting)
        else:
            has_nan = meeting.run_on_first(write_file)
        if has_nan and self._rank == 0:
            warn_user(f"The parameters hold NaN at step {plan.checkpoint.step}. {self._advice_on_nan()}")

    def _commit_and_prune(self, meeting: Meeting, plan: _saving.SavePlan, temporary: Path) -> None:
        self._folder.commit(temporary, plan.checkpoint, plan.superseded)
        self._step = plan.checkpoint.step
        self._abandoned = set()
        if self._mirroring is not None:
            self._mirroring.offer(plan.checkpoint, meeting)
        self._folder.prune(self._retention, () if self._mirroring is None else self._mirroring.needed_paths())

    def wait(self) -> None:
        """Wait for the background write, and then for the uploads. If the write has failed, all ranks raise."""
        has_group = live_distributed() is not None
        if self._background.is_pending and has_group:
            meeting = self._meet("wait")
            meeting.run_or_raise_on_all(lambda: self._finish_background(meeting))
        self._background.finish()
        if self._mirroring is not None:
            self._mirroring.wait(self._meet("wait") if has_group else Meeting("wait", alone=True))
            self._folder.prune(self._retention, self._mirroring.needed_paths())

    def _finish_background(self, meeting: Meeting) -> None:
        if self._background.is_pending:
            with meeting.at_work():
                self._background.finish()

    def close(self) -> None:
        """``wait``, then free the buffers and unlock the folder."""
        try:
            self.wait()
        finally:
            self._folder.release()
            if self._snapshots is not None:
                self._snapshots = Snapshots()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc: object) -> None:
        try:
            if kind is not None:  # the other ranks may be anywhere, so there is no meeting them
                self._background.finish()
        except Exception as error:
            if kind is SystemExit:
                raise
            warn_user(f"The last checkpoint was not saved: {error}")  # the user's exception goes on
        finally:
            self.close()


def _layout_for(private: PrivatePart, rank: int | None) -> Layout | None:
    """Rank 0's rows for the shared state and ``rank``'s for its own, or None for a checkpoint that has no layout."""
    if "layout" not in private:
        return None
    rank0 = Layout()
    rank0.add(private["layout"][0])
    if rank == 0:
        return rank0
    layout = rank0.only(lambda where: where[0] == STATE)
    if rank is not None:
        layout.add(private["layout"][rank])
    return layout

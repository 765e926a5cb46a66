"""The phases of ``Checkpointer.save``. Each ends with all ranks learning whether any has failed."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._core.atomic import delete, errors_naming, staging, synced_file, temporary_name
from .._core.checkpoint import Checkpoint
from .._core.errors import truncated_list, warn_user
from .._core.optional import require
from .._torch_files.run_format.format import PRIVATE, VERSION, PrivatePart, name_for
from .._torch_files.run_format.packing import packed
from .._torch_files.save import dump, has_large_tensors
from .._torch_files.trees import SCALARS, KeyPath, dotted, is_sharded, leaves, map_leaves
from . import surroundings, transfer
from .nan import has_nan
from .retention import Summary
from .run import Run
from .snapshot import Snapshots
from .state import ranks
from .state.digests import Branch, digest_tree
from .state.rng import States
from .state.saved import PER_RANK, SavedState
from .state.tracked import Collected
from .sync.sync import Sync
from .torch_internals import dtensor_rng_device


class Report(NamedTuple):
    """What each rank tells the others about its state before anything is written."""

    step: int
    is_sharded: bool
    digest: str
    digests_size: int  # on rank 0, the bytes that it takes to tell the others what it holds


class Contribution(NamedTuple):
    """What only one rank has."""

    per_rank: dict[str, object]
    differences: ranks.Patch | None
    shares: list[tuple[Any, ...]]  # each a ranks.Share
    rng: States | None
    has_nan: bool  # in a parameter of per_rank


class Captured(NamedTuple):
    """One rank's state, ready to be compared and written."""

    step: int
    live: Collected  # it is valid only until ``save`` returns
    to_write: SavedState  # in a background save, a copy
    shares: list[ranks.Share]
    digests: int | Branch
    pickled_digests: bytes  # on rank 0

    def report(self) -> Report:
        """Sum up the state for the other ranks."""
        digest = hashlib.sha256(repr(self.digests).encode(errors="backslashreplace")).hexdigest()
        return Report(self.step, self.live.is_sharded, digest, len(self.pickled_digests))


class Job(NamedTuple):
    """What one rank has to write. In a background save, nothing in it changes any more."""

    checkpoint: Checkpoint
    temporary: Path
    saved: SavedState
    parameters: list[KeyPath]
    # The rest is only on rank 0.
    private: PrivatePart
    own: Contribution | None
    others: list[io.BytesIO]  # the other ranks' contributions, from torch.save
    superseded: list[Path]  # checkpoints of an abandoned attempt, which the commit sets aside


class _Readiness(NamedTuple):
    temporary_name: str  # rank 0's choice
    contribution_size: int  # in bytes
    unmatched_shards: list[str]  # its DTensors that rank 0 lacks


def capture(step: int, live: Collected, snapshots: Snapshots | None, sync: Sync) -> Captured:
    """For a background save, copy what this rank will write. If there are other ranks, digest the state for them."""
    if live.is_sharded:
        require("A state that holds DTensors", "_sharded")
    saved, is_first = live.saved, sync.index == 0
    shares = [ranks.take_share(saved, path) for path in live.partitioned]
    values = {name: table for name, table in vars(saved).items() if name != "layout"}
    values["moments"] = [share.moments for share in shares]
    if not is_first:  # it has at most its shards to write
        values = map_leaves(values, _only_shards) if live.is_sharded else {name: {} for name in values}
    checksums: dict[tuple[int, int], int] = {}
    if snapshots is not None:
        values = snapshots.take(values, checksums if sync.size > 1 else None)
    digests = digest_tree(ranks.tables_of(saved) if sync.size > 1 else {}, checksums)
    moments = values.pop("moments")
    if is_first:
        shares = [share._replace(moments=copy) for share, copy in zip(shares, moments, strict=True)]
    pickled = pickle.dumps(digests) if is_first else b""
    return Captured(step, live, dataclasses.replace(saved, **values), shares, digests, pickled)


def _only_shards(path: KeyPath, value: object) -> object:
    return value if is_sharded(value) else None


def _check_ranks_agree(reports: list[Report], sync: Sync) -> None:
    """Refuse a save in which the ranks mean different things."""
    first_rank, first = sync.ranks[0], reports[0]
    for rank, report in zip(sync.ranks, reports, strict=True):
        if report.step != first.step:
            raise ValueError(
                f"Rank {first_rank} is saving step {first.step} but rank {rank} step {report.step}. Pass the same step."
            )
        if report.is_sharded != first.is_sharded:
            raise ValueError(
                f"The state holds DTensors on only one of ranks {first_rank} and {rank}. Pass the same state."
            )


def prepare(run: Run, captured: Captured, sent: list[Any], rng: States | None, private: PrivatePart, sync: Sync) -> Job:
    """Get what the other ranks hold for themselves to rank 0, which also makes sure that the folder takes the save."""
    reports = [Report(*fields) for fields in sent]
    _check_ranks_agree(reports, sync)
    is_first, live = sync.index == 0, captured.live
    checkpoint = Checkpoint(captured.step, run.folder.path / name_for(captured.step, live.is_sharded))
    temporary, superseded = temporary_name(checkpoint.path), []
    with _deleted_on_failure(temporary, sync):
        with sync.all_or_none() as readiness, sync.at_work():
            own = _contribution(captured, reports, rng, sync)
            unmatched, payload = _unmatched_shards(own.differences), io.BytesIO()
            if is_first:
                superseded = run.admit(captured.step, sync)
                private["history"] = run.history_at(captured.step).stored()
                if private["metric"] is None:
                    private["metric"] = run.earlier_metric(captured.step)
                private["dtensor_rng"] = dtensor_rng_device()
                world_size = None if live.suits_any_world_size else sync.size
                private["surroundings"] = surroundings.describe(world_size, live.replica_size, live.devices)
                if live.is_sharded:
                    temporary.mkdir()
            elif not unmatched:
                torch.save(tuple(own), payload)  # which is a copy, and holds no device's memory
            readiness.sent = _Readiness(temporary.name if is_first else "", payload.tell(), unmatched[:8])
        answers = [_Readiness(*fields) for fields in readiness.received]
        _check_shards_match(answers, sync)
        others = []
        if not sync.is_alone:
            with sync.all_or_none():
                others = transfer.gather(sync, payload.getvalue(), [each.contribution_size for each in answers])[1:]
    return Job(
        checkpoint=checkpoint,
        temporary=temporary.with_name(answers[0].temporary_name),
        saved=captured.to_write,
        parameters=live.parameters,
        private=private,
        own=own if is_first else None,
        others=others,
        superseded=superseded,
    )


def _contribution(captured: Captured, reports: list[Report], rng: States | None, sync: Sync) -> Contribution:
    """Rank 0's has to last until it is written. Another rank's is sent at once, so it needs no copy."""
    differences = _differences_from_rank0(captured, reports, sync)
    shares = list(map(tuple, captured.shares))
    if sync.index == 0:
        return Contribution(captured.to_write.per_rank, differences, shares, rng, has_nan=False)
    live = captured.live
    own_parameters = [path for path in live.parameters if path[0] == PER_RANK]
    return Contribution(live.saved.per_rank, differences, shares, rng, has_nan(live.saved, own_parameters))


def _unmatched_shards(differences: ranks.Patch | None) -> list[str]:
    """The names of this rank's DTensors that rank 0 lacks."""
    changed = ranks.differing({}, differences) if differences else ()
    found = (path for keys, value in changed for path, leaf in leaves(value, keys, skip=SCALARS) if is_sharded(leaf))
    return [dotted(path[1:]) for path in found]


@contextlib.contextmanager
def _deleted_on_failure(temporary: Path, sync: Sync) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if sync.index == 0:
            with contextlib.suppress(OSError):
                delete(temporary)
        raise


def _differences_from_rank0(captured: Captured, reports: list[Report], sync: Sync) -> ranks.Patch | None:
    if all(report.digest == reports[0].digest for report in reports):
        return None
    received = io.BytesIO()
    read = io.BytesIO(captured.pickled_digests).read
    transfer.broadcast(sync, sync.ranks[0], reports[0].digests_size, read, received.write)
    first = pickle.loads(received.getvalue())  # the bytes come from this job, so they are trusted
    return ranks.make_patch(ranks.tables_of(captured.live.saved), captured.digests, first)


def _check_shards_match(answers: list[_Readiness], sync: Sync) -> None:
    for rank, answer in zip(sync.ranks, answers, strict=True):
        if answer.unmatched_shards:
            raise ValueError(
                f"Rank {rank} holds {truncated_list(answer.unmatched_shards)}, which rank {sync.ranks[0]} lacks, so "
                "it could not be resumed. Give each pipeline stage a Checkpointer of its own, with its own folder and "
                "group=."
            )


def write_and_commit(run: Run, job: Job, sync: Sync, loop_sync: Sync) -> None:
    """Write the checkpoint under its temporary name and commit it. It may run in a thread."""
    path, is_first = job.checkpoint.path, sync.index == 0
    shards = None if path.suffix else _write_shards(job, sync)
    with sync.all_or_none(), sync.at_work():
        if is_first:
            with staging(path, job.temporary):
                content = _write_file(job) if shards is None else _seal_folder(run, job, shards, sync)
                summary = Summary(job.private["metric"], content[PRIVATE]["has_nan"])
                run.commit(job.temporary, job.checkpoint, summary, job.superseded, loop_sync)
    if is_first and content[PRIVATE]["has_nan"]:
        warn_user(f"The parameters hold NaN at step {job.checkpoint.step}. {run.advice_on_nan()}")


def _write_file(job: Job) -> dict[str, Any]:
    content = _assemble(job)
    with synced_file(job.temporary) as file:
        values = content | {PRIVATE: content[PRIVATE] | {"layout": None}}  # which holds no tensor, and is slow to walk
        dump(content, file, fast_crcs=has_large_tensors(values))
    return content


def _write_shards(job: Job, sync: Sync) -> dict[str, Any]:
    """Write this rank's shards, and return the rest of the content."""
    from .._sharded.writer import write_own_part

    with (
        _deleted_on_failure(job.temporary, sync),
        sync.all_or_none() as found_nan,
        sync.at_work(),
        errors_naming(job.checkpoint.path, job.temporary),
    ):
        skeleton = write_own_part(_assemble(job), job.temporary, sync)
        found_nan.sent = skeleton[PRIVATE]["has_nan"]
    skeleton[PRIVATE]["has_nan"] = any(found_nan.received)
    return skeleton


def _seal_folder(run: Run, job: Job, skeleton: dict[str, Any], sync: Sync) -> dict[str, Any]:
    from .._sharded.writer import seal

    seal(job.temporary, skeleton, sync.ranks, run.known_index)
    return skeleton


def _assemble(job: Job) -> dict[str, Any]:
    """The checkpoint's content: rank 0's state with all ranks' contributions. On another rank, only its shards."""
    saved = job.saved
    private = job.private | PrivatePart(
        version=VERSION, gradients=saved.gradients, has_nan=has_nan(saved, job.parameters)
    )
    private["attributes"] = {path: packed(value) for path, value in saved.attributes.items()}
    if job.own is not None:
        contributions = [job.own, *_read_contributions(job.others)]
        for contribution in contributions:
            for share in contribution.shares:
                ranks.add_share(saved, ranks.Share(*share))
        has_packed_attributes = any(
            value is not saved.attributes[path] for path, value in private["attributes"].items()
        )
        # The layout holds their keys too.
        private["layout"] = packed(vars(saved.layout)) if has_packed_attributes else vars(saved.layout)
        private["per_rank"] = [contribution.per_rank for contribution in contributions]
        private["differences"] = [packed(contribution.differences) for contribution in contributions]
        private["rng"] = [contribution.rng for contribution in contributions]
        private["has_nan"] |= any(contribution.has_nan for contribution in contributions)
    return {**saved.state, "step": job.checkpoint.step, PRIVATE: private}


def _read_contributions(payloads: Iterable[io.BytesIO]) -> list[Contribution]:
    """The bytes come from this job, so they are trusted."""
    return [Contribution(*torch.load(payload, "cpu", weights_only=False)) for payload in payloads]

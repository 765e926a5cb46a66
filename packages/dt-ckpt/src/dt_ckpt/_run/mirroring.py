"""A Checkpointer's dealings with its mirror. Only rank 0 touches the mirror; the others only wait for it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import time
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .._common.atomic import make_folder, staging, temporary_name
from .._common.errors import CorruptCheckpointError, warn_user
from .._common.meeting import Meeting
from .._common.torch_internals import before_thread_pools_close
from .._files.lookup import Checkpoint
from .._files.mirror import Entry, Mirror
from .._files.stores import is_url, open_store
from .._files.verify import verify
from . import lineage
from .background import THREAD_NAME
from .folder import RunFolder
from .retention import Retention
from .uploads import BUSY, FENCED, Uploads, summaries_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_POLL_SECONDS = 0.1


class Mirroring:
    """``damaged`` arguments map names to what is wrong. A mirror's checkpoint has its full address as its name."""

    def __init__(
        self, location: str | os.PathLike[str], folder: RunFolder, retention: Retention, group: ProcessGroup | None
    ) -> None:
        self._mirror = Mirror(open_store(location))
        is_path = not is_url(location)
        if not os.fspath(location) or (
            is_path and Path(self._mirror.name).resolve().is_relative_to(folder.path.resolve())
        ):
            raise ValueError(f"mirror must be None or a place outside {folder.path}, got {os.fspath(location)!r}.")
        self._folder = folder
        self._retention = retention
        self._uploads: Uploads | None = None  # on rank 0, once it has claimed the mirror
        self._abandoned: set[str] = set()  # the mirror's names for what the run has gone back from
        self._later: set[str] = set()  # and for what it goes back from, if it saves
        self._record: lineage.ClaimRecord  # from the claim on
        self._status_key = f"mirror/{zlib.crc32(os.fsencode(self._mirror.name)):08x}"  # in the ranks' store
        weak_group = None if group is None else weakref.ref(group)
        before_thread_pools_close(functools.partial(_wait_at_exit, self._status_key, weak_group))

    @contextlib.contextmanager
    def _reaching_it(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"Cannot use the mirror {self._mirror.name} ({error}). It may hold this run, so the run does not start "
                "without it. Check the address, the credentials and the network."
            ) from None

    def entries(self) -> list[Entry]:
        """By rising step."""
        with self._reaching_it():
            return [entry for entry in self._mirror.newest().checkpoints if entry.stored_as not in self._abandoned]

    def reconcile(self, damaged: dict[str, str], *, read_only: bool) -> None:
        """Take the folder's checkpoints out of the running that belong to another history than the mirror's."""
        with self._reaching_it():
            manifest, record = self._mirror.newest(), lineage.read_record(self._folder, self._mirror)
            conflicts = lineage.conflicts(self._folder, self._mirror, manifest, record)
        if record is not None and all(entry.job <= record.claim for entry in manifest.checkpoints):
            self._abandoned = set(record.abandoned) & {entry.stored_as for entry in manifest.checkpoints}
        if conflicts and record is None and not read_only:
            raise ValueError(
                f"{conflicts[-1].path} is not of the run in {self._mirror.name}, as far as can be told. Use an empty "
                "folder to go on with the mirror's run, or a new mirror to go on with the folder's."
            )
        for _, path in conflicts:
            problem = f"The run has gone on in {self._mirror.name} without {path}."
            if read_only:
                damaged[path.name] = problem
            else:
                warn_user(f"{problem} It is now {self._folder.set_aside(path, 'superseded')}.")

    def fetch_if_newer(self, step: int | None, damaged: dict[str, str], *, read_only: bool) -> None:
        """Bring the newest checkpoint, or that for ``step``, into the folder, unless that has one as new."""
        while True:
            present = [found for found in self._folder.checkpoints() if step in (None, found.step)]
            newest = max((found.step for found in present if found.path.name not in damaged), default=-1)
            wanted = [entry for entry in self.entries() if entry.step > newest and step in (None, entry.step)]
            if read_only:  # which may not move a damaged file out of the way
                wanted = [entry for entry in wanted if entry.name not in damaged]
            wanted = [entry for entry in wanted if self._address(entry) not in damaged]
            if not wanted:
                return
            try:
                self._fetch(wanted[-1], damaged)
            except CorruptCheckpointError as error:
                if wanted[-1] in self.entries():  # or else a live job has just pruned it
                    damaged[self._address(wanted[-1])] = str(error)

    def _address(self, entry: Entry) -> str:
        return f"{self._mirror.name}/{entry.name}"

    def _fetch(self, entry: Entry, damaged: dict[str, str]) -> None:
        """It is not synced, since a copy that a power cut damages is fetched again."""
        final = self._folder.path / entry.name
        temporary = temporary_name(final)
        make_folder(self._folder.path)
        with staging(final, temporary):
            with self._reaching_it():
                self._mirror.download(entry, temporary)
            if entry.name in damaged:
                try:
                    verify(temporary)
                except CorruptCheckpointError as error:
                    raise CorruptCheckpointError(str(error).replace(str(temporary), self._address(entry))) from None
                new_path = self._folder.set_aside(final, "damaged")
                warn_user(f"{damaged.pop(entry.name)} It is now {new_path}; the mirror's copy takes its place.")
            os.rename(temporary, final)

    def take_over(self, resumed: Checkpoint | None, meeting: Meeting) -> None:
        """Claim the mirror after a resume, and even out what only it or only the folder has."""
        step = -1 if resumed is None else resumed.step
        entries = self._claim(step)
        earlier = {entry.step: entry for entry in entries if entry.step <= step}
        present = {found.step: found for found in self._folder.checkpoints() if found.step <= step}
        missing = present.keys() - earlier.keys()
        if missing:  # the newest, and what keep_best and keep_every want, if the mirror is new or a job was killed
            rules = dataclasses.replace(self._retention, keep_last=1)
            surplus = rules.surplus(present, lambda step: self._folder.summary(present[step]))
            for wanted in sorted(missing - set(surplus), reverse=True):
                self.offer(present[wanted], meeting)
        best = self._retention.ranked(summaries_of(list(earlier.values())))[:1]
        if best and best[0] not in present:  # for Checkpointer.best
            try:
                self._fetch(earlier[best[0]], {})
            except CorruptCheckpointError as error:
                warn_user(f"{error} It was the best one.")

    def _claim(self, resumed_step: int) -> list[Entry]:
        with self._reaching_it():
            # A job that resumes again, say after a NaN, must not take the mirror back from a newer one.
            claim = self._mirror.claim() if self._uploads is None else self._mirror.newest_of(self._uploads.owner)
        entries = [entry for entry in claim.checkpoints if entry.stored_as not in self._abandoned]
        self._later = {entry.stored_as for entry in entries if entry.step > resumed_step}
        self._uploads = Uploads(self._mirror, claim.owner, self._abandoned, self._retention)
        self._record = lineage.ClaimRecord(claim.claims[-1], claim.owner, sorted(self._abandoned))
        lineage.write_record(self._folder, self._record)
        return entries

    def admit(self, step: int) -> None:
        """Refuse a save by a job that is fenced off, or that would mix two runs in the mirror."""
        if self._uploads is None:
            entries = self.entries()
            if entries and step <= entries[-1].step:
                raise ValueError(
                    f"Cannot save step {step}: {self._mirror.name} already holds step {entries[-1].step}. Call "
                    "resume() to continue that run, or use a new mirror."
                )
            self._claim(step)
        elif self._uploads.is_fenced:
            raise self._mirror.fenced()
        if self._later:  # noted first, so that a kill before the upload does not bring them back
            self._abandoned.update(self._later)
            self._later = set()
            lineage.write_record(self._folder, self._record._replace(abandoned=sorted(self._abandoned)))

    def offer(self, checkpoint: Checkpoint, meeting: Meeting) -> None:
        """Have a checkpoint uploaded that is committed in the folder."""
        summary = self._folder.summary(checkpoint)
        if self._uploads is not None and summary is not None:
            self._uploads.offer(checkpoint, summary, lambda status: self._announce(meeting, status))

    def needed_paths(self) -> set[Path]:
        """What local pruning must spare."""
        return set() if self._uploads is None else self._uploads.needed_paths()

    def _announce(self, meeting: Meeting, status: int) -> None:
        if not meeting.is_alone:
            with contextlib.suppress(RuntimeError), meeting.state.connection.borrow() as store:
                store.set(f"{meeting.state.prefix}/{self._status_key}", str(status))

    def wait(self, meeting: Meeting) -> None:
        """Until rank 0's uploads have ended. The ranks do not meet, so this also works while one of them fails.

        The others must wait too: if one exits with status 75, say, torchrun ends rank 0.
        """
        if self._uploads is None:
            is_fenced = _follow_rank0(self._status_key, meeting) == FENCED
        else:
            self._uploads.wait(lambda status: self._announce(meeting, status))
            is_fenced = self._uploads.is_fenced
        if is_fenced:
            raise self._mirror.fenced()


def _follow_rank0(status_key: str, meeting: Meeting) -> int | None:
    """Wait while it is uploading, and return its status."""
    if meeting.index == 0 or meeting.state.needs_roll_call:
        return None
    key, store = f"{meeting.state.prefix}/{status_key}", meeting.state.connection.store
    try:
        while (status := store.add(key, 0)) == BUSY and not meeting.peers.dead(meeting.ranks[:1]):
            time.sleep(_POLL_SECONDS)
    except RuntimeError:  # the store has gone with rank 0
        return None
    return status


def _wait_at_exit(status_key: str, group: weakref.ref[ProcessGroup] | None) -> None:
    """Python would wait for the threads anyway, but only once s3fs can no longer use its thread pool."""
    while any(thread.name == THREAD_NAME for thread in threading.enumerate()):
        time.sleep(0.01)
    with contextlib.suppress(RuntimeError, ValueError):  # the group has been destroyed
        _follow_rank0(status_key, Meeting("exit", None if group is None else group()))

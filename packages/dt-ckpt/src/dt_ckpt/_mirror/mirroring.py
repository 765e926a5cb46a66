"""All that a Checkpointer asks of its mirror. Only rank 0 touches the mirror."""

from __future__ import annotations

import contextlib
import functools
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .._checkpointer.folder import RunFolder
from .._checkpointer.retention import Retention
from .._checkpointer.sync.sync import Sync
from .._core.atomic import make_folder, staging, temporary_name
from .._core.checkpoint import Checkpoint
from .._core.errors import CorruptCheckpointError, warn_user
from .._torch_files.run_format.format import LOCK, fingerprint, is_url
from .._torch_files.run_format.history import UNKNOWN_LEG, History
from .._torch_files.verify import verify
from . import lineage, small_files
from .exits import ExitGuard
from .protocol import Entry, Manifest, Mirror
from .stores import open_store
from .uploads import Uploads, summaries_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Mirroring:
    """``damaged`` arguments map names to what is wrong. A mirror's checkpoint has its full address as its name.

    Attributes:
        name: The mirror's address.
        id: A checksum of the mirror's address.
        newest: The history of its newest checkpoint, as of ``reconcile``.
    """

    def __init__(
        self, location: str | os.PathLike[str], folder: RunFolder, retention: Retention, group: ProcessGroup | None
    ) -> None:
        self._mirror = Mirror(open_store(location))
        is_inside = not is_url(location) and Path(self._mirror.name).resolve().is_relative_to(folder.path.resolve())
        if not os.fspath(location) or is_inside:
            raise ValueError(f"mirror must be None or a place outside {folder.path}, got {os.fspath(location)!r}.")
        self.id = f"{zlib.crc32(os.fsencode(self._mirror.name)):08x}"
        self.name = self._mirror.name
        self.newest: History | None = None
        self._folder = folder
        self._retention = retention
        self._ahead: History | None = None  # the folder's history, if that counts and the mirror lacks it
        self._was_emptied = False  # whether the folder has been seen with no checkpoint, while the mirror had one
        self._uploads: Uploads | None = None  # once the mirror is claimed
        self._exit = ExitGuard(self.id, group)

    @contextlib.contextmanager
    def _reaching_it(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"Cannot use the mirror {self._mirror.name} ({error}). It may hold this run, so the run does not start "
                "without it. Check the address, the permissions or credentials, and the network."
            ) from None

    def _entries(self) -> list[Entry]:
        """The mirror's checkpoints that belong to the history being continued, by rising step."""
        with self._reaching_it():
            entries = self._mirror.newest().checkpoints
        return [entry for entry in entries if self._ahead is None or self._ahead.includes(entry.point)]

    def steps(self) -> list[int]:
        """The steps of the checkpoints that can be fetched."""
        return [entry.step for entry in self._entries()]

    def reconcile(self, damaged: dict[str, str], *, read_only: bool) -> None:
        """Decide which history counts, and take the folder's checkpoints out of the running if they are not of it."""
        with self._reaching_it():
            manifest = self._mirror.newest()
            claim = lineage.last_claim(self._folder, self._mirror, manifest)
        self.newest, self._ahead, histories = manifest.newest_history, None, self._folder.histories()
        self._was_emptied |= self.newest is not None and not histories
        if self.newest is None or not histories:
            self._ahead = next(reversed(histories.values()), None)
            self._adopt(read_only)
            return
        own, theirs = histories[max(histories)], self.newest
        if own.run_id == theirs.run_id and UNKNOWN_LEG in (own.last.id, theirs.last.id):
            verdict = lineage.compare_without_history(list(map(_checksum, histories)), manifest, claim)
        else:
            verdict = lineage.compare(own, theirs, self.id)
        if verdict == "folder":
            self._ahead = None if own.last == theirs.last else own
            return
        if verdict != "mirror" and not read_only:
            problem = "different runs" if verdict == "different runs" else lineage.describe_fork(own, theirs)
            raise ValueError(
                f"{self._folder.path} (at step {own.last.last_step}) and its mirror {self._mirror.name} (at step "
                f"{theirs.last.last_step}) hold {problem}. Nothing has been changed. A fork is a run of its own, "
                "and so is a copy while the original is in its place. To continue the folder's, give it a new mirror. "
                "To continue the mirror's, move the folder away."
            )
        has_only_downloads = verdict == "mirror" and not (self._folder.path / LOCK).exists()  # an evaluator's own
        listed = {entry.step: entry.checksum for entry in manifest.checkpoints}
        for checkpoint, history in histories.items():
            if checkpoint.step in listed or history.last.id == UNKNOWN_LEG:
                is_shared = listed.get(checkpoint.step) == _checksum(checkpoint)
            else:
                is_shared = theirs.includes(history.last)
            problem = f"The run has continued in {self._mirror.name} without {checkpoint.path}."
            if not is_shared and read_only and not has_only_downloads:
                damaged[checkpoint.path.name] = problem
            elif not is_shared:
                warn_user(f"{problem} It is now {self._folder.set_aside(checkpoint.path, 'superseded')}.")
        self._adopt(read_only)

    def _adopt(self, read_only: bool) -> None:
        """The mirror's history counts. It may hold a rollback or a fork of which its checkpoints say nothing."""
        if self.newest is not None and read_only:
            make_folder(self._folder.path)
            self._folder.mark_if_unused(self.newest)
        elif self.newest is not None:
            self._folder.adopt(self.newest)

    def fetch_if_newer(self, step: int | None, damaged: dict[str, str], *, read_only: bool) -> None:
        """Bring the newest checkpoint, or that for ``step``, into the folder, unless that has one as new."""
        while True:
            present = [found for found in self._folder.checkpoints() if step in (None, found.step)]
            newest = max((found.step for found in present if found.path.name not in damaged), default=-1)
            wanted = [entry for entry in self._entries() if entry.step > newest and step in (None, entry.step)]
            if read_only:  # which may not move a damaged file out of the way
                wanted = [entry for entry in wanted if entry.name not in damaged]
            wanted = [entry for entry in wanted if self._address(entry) not in damaged]
            if not wanted:
                return
            try:
                self._fetch(wanted[-1], damaged)
            except CorruptCheckpointError as error:
                if wanted[-1] in self._entries():  # or else a live job has just pruned it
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

    def take_over(self, step: int, sync: Sync) -> None:
        """Claim the mirror for a job that continues after ``step``, and even out what only one of the places has."""
        with self._reaching_it():
            # A job that resumes again, say after a NaN, must not take the mirror back from a newer one.
            manifest = self._mirror.claim() if self._uploads is None else self._mirror.newest_of(self._uploads.owner)
            self._restore_small_files(manifest)
        lineage.write_record(self._folder, lineage.ClaimRecord(manifest.claims[-1], manifest.owner, self._mirror.name))
        self._uploads = self._exit.unreported = Uploads(
            self._mirror, manifest.owner, self._retention, self._folder.path
        )

        theirs = {entry.step: entry for entry in self._entries() if entry.step <= step}
        own = {found.step: found for found in self._folder.checkpoints() if found.step <= step}
        summaries = summaries_of(theirs.values()) | {
            found.step: summary for found, summary in self._folder.summaries().items() if found.step <= step
        }
        surplus = self._retention.surplus(summaries, summaries.get)
        for found in sorted(own.values(), reverse=True):
            if found.step not in surplus and not self._has(theirs.get(found.step), found):
                self.offer(found, sync)

    def _has(self, entry: Entry | None, checkpoint: Checkpoint) -> bool:
        """Whether the entry is this checkpoint, and the mirror knows of any rollback to it."""
        stored = self._folder.read(checkpoint)
        is_known = stored is None or self.newest is None or self.newest.includes(stored.history.last)
        return entry is not None and entry.checksum == _checksum(checkpoint) and is_known

    def fetch_best(self, step: int) -> None:
        """Bring the best checkpoint up to that step into the folder, for ``Checkpointer.best``."""
        theirs = {entry.step: entry for entry in self._entries() if entry.step <= step}
        best = self._retention.ranked(summaries_of(theirs.values()))[:1]
        if best and not os.path.lexists(self._folder.path / theirs[best[0]].name):
            try:
                self._fetch(theirs[best[0]], {})
            except CorruptCheckpointError as error:
                warn_user(f"{error} It was the best one.")

    def fetch_small_files(self) -> None:
        """Bring those into the folder that it lacks."""
        with self._reaching_it():
            small_files.restore(self._folder, self._mirror.newest().files, self._mirror, replace=False)

    def _restore_small_files(self, manifest: Manifest) -> None:
        claim = lineage.last_claim(self._folder, self._mirror, manifest)
        is_from_another_disk = claim is None or manifest.last_writer > claim
        if is_from_another_disk or self._was_emptied:
            small_files.restore(self._folder, manifest.files, self._mirror, replace=self._ahead is None)

    def admit(self, step: int, sync: Sync) -> None:
        """Refuse a save by a job that is fenced off, or that has not resumed and would mix two runs."""
        if self._uploads is None:
            self.reconcile({}, read_only=False)
            if (steps := self.steps()) and step <= steps[-1]:
                raise ValueError(
                    f"Cannot save step {step}: {self._mirror.name} already holds step {steps[-1]}. Call resume() to "
                    "continue that run, or use a new mirror."
                )
            self.take_over(step - 1, sync)
        elif self._uploads.is_fenced:
            self._exit.unreported = None
            raise self._mirror.fenced()

    def offer(self, checkpoint: Checkpoint, sync: Sync) -> None:
        """Have a checkpoint uploaded that is committed in the folder."""
        if self._uploads is not None and (stored := self._folder.read(checkpoint)):
            self._exit.unreported = self._uploads
            self._uploads.offer(checkpoint, stored, functools.partial(self._exit.announce, sync))

    def needed_paths(self) -> set[Path]:
        """What local pruning must spare."""
        return set() if self._uploads is None else self._uploads.needed_paths()

    def wait(self, sync: Sync, *, is_closing: bool = False) -> None:
        """Wait for the uploads. On rank 0 it raises if the mirror lacks a checkpoint."""
        if self._uploads is None:
            self._exit.follow_rank0()
            return
        self._exit.unreported = None
        self._uploads.wait(functools.partial(self._exit.announce, sync))
        if not is_closing:
            self._exit.unreported = self._uploads


def _checksum(checkpoint: Checkpoint) -> str | None:
    try:
        return fingerprint(checkpoint.path)
    except FileNotFoundError:  # damaged, which resume deals with
        return None

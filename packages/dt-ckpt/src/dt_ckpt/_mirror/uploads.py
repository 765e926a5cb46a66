"""Uploads checkpoints and the small files to the mirror, beside the loop."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from .._checkpointer.background import SAVING_THREAD
from .._checkpointer.folder import Stored
from .._checkpointer.retention import Retention, Summary
from .._checkpointer.sync.requests import start_thread
from .._core.checkpoint import Checkpoint, size_on_disk
from .._core.errors import CorruptCheckpointError, say
from .._torch_files.run_format.format import fingerprint
from .protocol import Entry, FencedError, Manifest, Mirror
from .small_files import SmallFiles

_PAUSES = (1.0, 5.0)  # seconds before the second and the third attempt
_NOTICE_SECONDS = 60.0

Announce = Callable[[bool], None]  # tells the other ranks whether an upload is under way


class _Upload(NamedTuple):
    checkpoint: Checkpoint
    stored: Stored


class Uploads:
    """The uploads under one claim of the mirror, on rank 0. A thread runs while there is something to upload.

    The newest checkpoint goes first, and those that it has overtaken follow if the ``keep_`` rules want them. After
    three failures in a row the thread ends, and the next ``offer`` or ``wait`` tries again.
    """

    def __init__(self, mirror: Mirror, owner: str, retention: Retention, folder: Path) -> None:
        self._mirror = mirror
        self.owner = owner
        self._retention = retention
        self._files = SmallFiles(folder)
        self._lock = threading.Lock()
        self._waiting: dict[int, _Upload] = {}  # by step
        self._wants_files = False  # although no checkpoint may be waiting
        self._in_flight: set[Path] = set()  # one at most
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._error: Exception | None = None  # of the last attempt
        self.is_fenced = False

    def needed_paths(self) -> set[Path]:
        """What local pruning must spare."""
        with self._lock:
            return self._in_flight | {upload.checkpoint.path for upload in self._waiting.values()}

    def offer(self, checkpoint: Checkpoint, stored: Stored, announce: Announce) -> None:
        """Queue a checkpoint for upload."""
        with self._lock:
            self._waiting[checkpoint.step] = _Upload(checkpoint, stored)
            summaries = {step: upload.stored.summary for step, upload in self._waiting.items()}
            for step in self._retention.surplus(summaries, summaries.get):
                del self._waiting[step]
        self._start(announce)

    def wait(self, announce: Announce) -> None:
        """Wait until the mirror has everything, and raise if it lacks a checkpoint."""
        self._join()
        self._wants_files = self._files.have_changed()
        self._start(announce)
        self._join()
        if self._waiting and self.is_fenced:
            raise self._mirror.fenced()
        if self._waiting:
            raise OSError(
                f"Step {max(self._waiting)} is not in the mirror {self._mirror.name} ({self._error}). It is on the "
                "disk, and wait() or the job's next start on this disk uploads it."
            )

    def _join(self) -> None:
        seconds = _NOTICE_SECONDS
        while not self._is_idle.wait(seconds):
            say(f"still waiting for the upload to {self._mirror.name}.")
            seconds *= 2

    def _has_work(self) -> bool:
        return (bool(self._waiting) or self._wants_files) and not self.is_fenced

    def _start(self, announce: Announce) -> None:
        with self._lock:
            if not self._has_work() or not self._is_idle.is_set():
                return
            self._is_idle.clear()
            announce(True)
        if not start_thread(threading.Thread(target=self._run, args=(announce,), name=SAVING_THREAD, daemon=False)):
            self._run(announce)

    def _run(self, announce: Announce) -> None:
        failures = 0
        while True:
            with self._lock:
                if not self._has_work() or failures > len(_PAUSES):
                    self._in_flight = set()
                    announce(False)
                    self._is_idle.set()
                    return
                upload = self._waiting[max(self._waiting)] if self._waiting else None
                self._in_flight = {upload.checkpoint.path} if upload else set()
            try:
                self._upload(upload)
                failures = 0
            except FencedError:
                self.is_fenced = True
            except Exception as error:
                self._error, failures = error, failures + 1
                if failures <= len(_PAUSES):
                    time.sleep(_PAUSES[failures - 1])
                else:
                    say(f"cannot upload to {self._mirror.name} ({error}). The next save or wait() tries again.")

    def _upload(self, upload: _Upload | None) -> None:
        """Upload the small files and maybe a checkpoint, and commit them together."""
        manifest = self._mirror.newest_of(self.owner)
        self._mirror.delete_unlisted(manifest)  # what a failed upload has left may be why the mirror is full
        if upload is not None:
            step, path = upload.checkpoint
            if (checksum := fingerprint(path)) is None:
                raise CorruptCheckpointError(f"{path} is damaged")
            same = (
                entry.stored_as for entry in manifest.checkpoints if (entry.step, entry.checksum) == (step, checksum)
            )
            stored_as = next(same, None) or self._mirror.upload(path, manifest)  # a rollback changes only its history
            if fingerprint(path) != checksum:  # the step has been saved again meanwhile
                return
            summary, history = upload.stored
            size = size_on_disk(path)
            entry = Entry(step, path.name, stored_as, checksum, size, time.time(), *summary, history.last.id)
            manifest = self._pruned(manifest.with_entry(entry, history))
        files = self._files.upload(manifest.files, functools.partial(self._mirror.upload_piece, manifest))
        self._mirror.newest_of(self.owner)  # on a store without conditional writes, this is the only fence
        self._mirror.commit(manifest._replace(files=files, last_writer=manifest.claims[-1]))
        self._files.note_commit()
        with self._lock:
            self._wants_files = False
            if upload is not None and self._waiting.get(upload.checkpoint.step) is upload:
                del self._waiting[upload.checkpoint.step]

    def _pruned(self, manifest: Manifest) -> Manifest:
        summaries = summaries_of(manifest.checkpoints)
        surplus = self._retention.surplus(summaries, summaries.get)
        return manifest._replace(checkpoints=[entry for entry in manifest.checkpoints if entry.step not in surplus])


def summaries_of(entries: Iterable[Entry]) -> dict[int, Summary]:
    """Each entry's summary by its step, as ``Retention`` takes them."""
    return {entry.step: Summary(entry.metric, entry.has_nan) for entry in entries}

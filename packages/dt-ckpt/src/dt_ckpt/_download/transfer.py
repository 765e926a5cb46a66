"""One try at one URL: connections fill the file while this thread hashes it."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .._core.hashing import CHUNK, new_hash
from . import spans as _spans
from .cache import Digest
from .http import Client, FetchError, Response
from .partial import Partial
from .progress import Progress
from .spans import Span

_JOURNAL_SECONDS = 0.2
_ALONE_SECONDS = 0.05  # seconds to try one connection before opening more


class RangeError(FetchError):
    """The file changed, or the server stopped honouring ranges."""


class Fetched(NamedTuple):
    """The complete, durable bytes, and their digest."""

    partial: Partial
    digest: Digest


class _Job(NamedTuple):
    span: Span
    response: Response | None = None  # if the request has been made already


class Transfer:
    """Fetches the file into a ``Partial``.

    Each connection is a thread that takes jobs from one queue. They are daemon threads and not a
    ``ThreadPoolExecutor``, which is joined at exit: Ctrl-C would then wait for a silent server's timeout.

    Args:
        connect: Makes a client for the URL.
        connections: How many requests to run at once.
        use_ranges: If false, there is one plain request.
        hash_is_checked: The caller will check a hash, so ranges may be joined also without a validator.
    """

    def __init__(
        self, connect: Callable[[], Client], connections: int, *, use_ranges: bool, hash_is_checked: bool
    ) -> None:
        self._connect = connect
        self._connections = connections
        self._use_ranges = use_ranges
        self._hash_is_checked = hash_is_checked
        self._jobs: collections.deque[_Job] = collections.deque()
        self._errors: list[Exception] = []
        self._working: set[Client] = set()
        self._changed = threading.Event()  # bytes have come, or a connection has ended
        self._stopping = threading.Event()

    def run(self, side: Path, source: str, algorithm: str, progress: Progress) -> Fetched:
        """Fetch what earlier tries have not. On a failure, what did arrive stays for the next try."""
        with contextlib.ExitStack() as on_error:
            client = on_error.enter_context(self._connect())
            response = self._first_response(client)
            on_error.callback(response.close)
            self._partial = Partial(side, source, response.version, resume=not response.is_stream)
            on_error.pop_all()  # the first connection's thread closes both
        self._resumed_bytes = self._partial.byte_count
        first_job = self._plan_jobs(response)
        spare_connections = min(self._connections - 1, len(self._jobs))
        journal_thread = threading.Thread(target=self._keep_journal, name="dt-journal", daemon=True)
        try:
            journal_thread.start()
            self._start_connection(client, first_job)
            digest = self._hash_while_fetching(algorithm, progress, spare_connections)
            self._raise_unless_complete()
        except BaseException:
            with contextlib.suppress(OSError):
                self._stop(journal_thread)
            raise
        self._stop(journal_thread)
        return Fetched(self._partial, digest)

    def _first_response(self, client: Client) -> Response:
        """Ask for the first bytes. That tells the size and version, and whether ranges work; HEAD may not."""
        if self._use_ranges:
            response = client.fetch(Span(0, _spans.LEAST_REQUEST))
            ranges_can_be_joined = response.start == 0 and (response.version.validator or self._hash_is_checked)
            if response.covers_all or ranges_can_be_joined:
                return response
            response.close()
        return client.fetch()

    def _plan_jobs(self, response: Response) -> _Job:
        """Return the job of reading the first response, and queue the jobs for what it leaves."""
        size = response.version.size
        if size is None or response.covers_all:
            return _Job(Span(0, size or sys.maxsize), response)
        first = Span(0, min(_spans.LEAST_REQUEST, size))
        missing = _spans.gaps([*self._partial.spans, first], within=Span(0, size))
        self._jobs.extend(_Job(span) for span in _spans.requests_for(missing, self._connections))
        return _Job(first, response)

    def _raise_unless_complete(self) -> None:
        for error in self._errors:
            if not isinstance(error, FetchError):  # a full disk, say: no retry would help
                raise error
        size = self._partial.version.size
        complete = not self._errors if size is None else self._partial.gapless_bytes == size
        if complete:
            return
        for error in self._errors:
            if isinstance(error, RangeError):  # the caller counts these, to give up on ranges
                raise error
        if self._errors:
            raise self._errors[0]
        raise FetchError("the transfer broke off")

    def _stop(self, journal_thread: threading.Thread) -> None:
        self._stopping.set()
        with contextlib.closing(self._partial):
            journal_thread.join()
            self._partial.write_journal()

    def _keep_journal(self) -> None:
        try:
            while not self._stopping.wait(_JOURNAL_SECONDS):
                self._partial.write_journal()
        except OSError as error:  # a failed fsync is reported once, and the bytes are then not to be trusted
            self._errors.append(error)
            self._stopping.set()

    def _hash_while_fetching(self, algorithm: str, progress: Progress, spare_connections: int) -> Digest:
        """Hash the bytes as they come, until all connections have ended.

        The spare connections are opened once the hash is found waiting for the network, or the first one fails. While
        one connection outruns the hash, more would only take its CPU away.
        """
        partial = self._partial
        digest = new_hash(algorithm)
        hashed_bytes = 0
        buffer = memoryview(bytearray(CHUNK))
        began = time.monotonic()
        with open(partial.path, "rb", buffering=0) as file:
            while True:
                self._changed.clear()
                all_ended = not self._working  # looked at before the file is, so that no last write is missed
                progress.show(partial.byte_count, partial.version.size)
                hash_has_caught_up = hashed_bytes >= partial.byte_count - self._resumed_bytes
                one_is_too_slow = hash_has_caught_up and time.monotonic() - began >= _ALONE_SECONDS
                if spare_connections and (one_is_too_slow or self._errors):
                    for _ in range(spare_connections):
                        self._start_connection(self._connect())
                    spare_connections = 0
                    continue
                size = file.readinto(buffer[: min(partial.gapless_bytes - hashed_bytes, CHUNK)])
                if size:
                    digest.update(buffer[:size])
                    hashed_bytes += size
                elif all_ended:
                    return Digest(algorithm, digest.hexdigest())
                else:
                    self._changed.wait(0.01 if spare_connections else 0.2)

    def _start_connection(self, client: Client, first_job: _Job | None = None) -> None:
        self._working.add(client)
        threading.Thread(target=self._work, args=(client, first_job), name="dt-download", daemon=True).start()

    def _next_job(self) -> _Job | None:
        try:
            return self._jobs.popleft()
        except IndexError:
            return None

    def _work(self, client: Client, first_job: _Job | None) -> None:
        """Do jobs until there are none. After a network error, leave the rest to the other connections."""
        job = first_job or self._next_job()
        try:
            with client:
                while job is not None and not self._stopping.is_set():
                    self._do(job, client)
                    job = self._next_job()
        except Exception as error:
            self._errors.append(error)
            if not isinstance(error, FetchError) or isinstance(error, RangeError):
                self._stopping.set()
            elif job is not None and self._jobs:
                self._jobs.appendleft(_Job(job.span))
        finally:
            self._working.discard(client)
            self._changed.set()

    def _do(self, job: _Job, client: Client) -> None:
        """Fill the job's span. That may take several requests, since a server may send less than was asked for."""
        if job.response is not None:
            self._store(job.response, job.span)
            if job.response.is_stream:
                return
        while not self._stopping.is_set():
            missing = _spans.gaps(self._partial.spans, within=job.span)
            if not missing:
                return
            response = client.fetch(missing[0], self._partial.version.validator)
            self._store(response, missing[0])
            if response.is_stream:
                return

    def _store(self, response: Response, wanted: Span) -> None:
        """Write the wanted bytes of a response, and close it. A server may start earlier than it was asked to."""
        with contextlib.closing(response):
            same_version = response.version == self._partial.version
            starts_in_time = response.start is not None and response.start <= wanted.start
            range_was_ignored = response.is_stream and wanted.start > 0
            if not same_version or not starts_in_time or range_was_ignored:
                raise RangeError("the file kept changing on the server")
            position = wanted.start
            for offset, chunk in response.chunks():
                if self._stopping.is_set() or offset >= wanted.stop:
                    break
                useful = memoryview(chunk)[max(wanted.start - offset, 0) : wanted.stop - offset]
                if useful:
                    self._partial.write(position, useful)
                    position += len(useful)
                    self._changed.set()
            if position == wanted.start and not response.is_stream:
                raise RangeError("the server sent other bytes than were asked for")

"""Gets a file from one of its URLs, once, and gives it its name only when it is whole and right."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .._core.atomic import delete, make_folder, sync_folder
from .._core.checks import whole_number
from .._core.errors import DownloadError
from .._core.optional import require
from .._core.paths import local_path
from . import cache as _cache
from .cache import Digest
from .http import Client, FetchError, check_request, redact_url
from .one_at_a_time import download_lock
from .partial import partials
from .progress import Progress
from .transfer import Fetched, RangeError, Transfer

_MOST_CONNECTIONS = 64
_MOST_FRUITLESS_TRIES = 5  # in a row that bring no new byte
_FIRST_PAUSE = 0.5  # seconds; it doubles with each of them
_LONGEST_PAUSE = 120


@dataclasses.dataclass(frozen=True)
class _Wanted:
    """The file that the caller asks for."""

    target: Path  # with symlinks resolved
    digest: Digest | None
    sources: list[str]  # key_of each URL
    connections: int

    def is_ready(self) -> bool:
        return _cache.is_ready(self.target, self.digest, self.sources)


def download(
    url: str | Sequence[str],
    dest: str | os.PathLike[str] | None = None,
    *,
    hash: str | None = None,
    headers: Mapping[str, str] | None = None,
    connections: int = 8,
) -> Path:
    """Download a file unless it is already there, and return its path. Any number of processes may ask at once.

    Args:
        url: An http or https URL, or a list of URLs to try in turn.
        dest: The file's path. The default is in ``$DT_CKPT_CACHE``, or else in the user's cache.
        hash: ``algo:hex``, or a bare MD5, SHA-1 or SHA-256 digest.
        headers: Sent to the first URL's origin, and to no other.
        connections: How many ranges to fetch at once.

    Raises:
        DownloadError: No URL gave the right file. The next call continues from the bytes that did arrive.
    """
    urls = [text.strip() for text in ([url] if isinstance(url, str) else url)]
    headers = {name.strip(): value.strip() for name, value in (headers or {}).items()}
    connections = whole_number("connections", connections, 1)
    if not urls or connections > _MOST_CONNECTIONS:
        raise ValueError(
            f"download needs a URL and 1 to {_MOST_CONNECTIONS} connections, got {len(urls)} and {connections!r}."
        )
    for each_url in urls:
        check_request(each_url, headers)
    expected = None if hash is None else _cache.parse_digest(hash)
    path = _cache.default_path(urls[0], expected) if dest is None else Path(local_path(Path(dest).expanduser()))
    target = Path(os.path.realpath(path))
    if (target.exists() and not target.is_file()) or os.fspath(dest or "").endswith(("/", os.sep)):
        raise ValueError(f"dest={os.fspath(dest or path)!r} is a folder or a device. Give the path of the file.")
    wanted = _Wanted(target, expected, [_cache.key_of(each_url) for each_url in urls], connections)
    rejected = _cache.identity(target)
    if wanted.is_ready():
        return path
    side = _cache.side_folder(target)
    make_folder(side)
    failures = []
    with download_lock(side), contextlib.closing(Progress(path.name)) as progress:
        for each_url in urls:
            its_headers = headers if _origin(each_url) == _origin(urls[0]) else {}
            try:
                _download_from(each_url, its_headers, wanted, rejected, progress)
            except FetchError as failure:
                failures.append(f"{redact_url(each_url)}: {failure}")
            else:
                return path
    raise DownloadError("\n  ".join([f"Cannot download {path.name}.", *failures]))


def load_url(url: str | Sequence[str], *, hash: str | None = None, **load_options: Any) -> Any:
    """``download`` into the cache, then ``load``, which takes ``map_location=`` and ``trust=``."""
    require("load_url", "_torch_files")
    from .._torch_files.load import load

    return load(download(url, hash=hash), **load_options)


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc


def _download_from(
    url: str, headers: Mapping[str, str], wanted: _Wanted, rejected: _cache.Identity | None, progress: Progress
) -> None:
    """Fetch and publish, unless another process has. ``rejected`` is the file that was found not to be the one."""
    while True:
        present = _cache.identity(wanted.target)
        if present != rejected and wanted.is_ready():
            return
        rejected = present
        try:
            _publish(_fetch(url, headers, wanted, progress), wanted)
            return
        except FileNotFoundError:  # without working locks, another process may finish first and clear up
            if _cache.identity(wanted.target) == rejected:
                raise


def _fetch(url: str, headers: Mapping[str, str], wanted: _Wanted, progress: Progress) -> Fetched:
    """Get the right file from one URL. A wrong one is fetched once more in one piece, in case ranges spoiled it."""
    progress.peak = 0
    for use_ranges in (True, False):
        fetched = _transfer_with_retries(url, headers, wanted, progress, use_ranges=use_ranges)
        problems = _problems_with(fetched, wanted)
        if not problems:
            return fetched
        delete(fetched.partial.folder)
    raise FetchError("; ".join(problems))


def _transfer_with_retries(
    url: str, headers: Mapping[str, str], wanted: _Wanted, progress: Progress, *, use_ranges: bool
) -> Fetched:
    """Try again for as long as tries bring new bytes, and a few times more."""
    if wanted.digest is None:
        source, algorithm = _cache.key_of(url), "sha256"
    else:  # a URL with a new signature is the same source
        source, algorithm = _cache.key_of(f"{redact_url(url)} {wanted.digest}"), wanted.digest.algorithm
    fruitless_tries = 0
    range_errors = 0
    while True:
        peak_before = progress.peak
        transfer = Transfer(
            lambda: Client(url, headers, hash_is_checked=wanted.digest is not None),
            wanted.connections,
            use_ranges=use_ranges and range_errors < 2,
            hash_is_checked=wanted.digest is not None,
        )
        try:
            return transfer.run(_cache.side_folder(wanted.target), source, algorithm, progress)
        except FetchError as failure:
            if isinstance(failure, RangeError):
                range_errors += 1
            fruitless_tries = 0 if progress.peak > peak_before else fruitless_tries + 1
            if failure.retry_after is None or fruitless_tries >= _MOST_FRUITLESS_TRIES:
                raise
            if failure.retry_after > _LONGEST_PAUSE:
                request = f"the server asks to wait {failure.retry_after:.0f} s. Try again after that"
                raise FetchError(f"{failure}, and {request}") from None
            backoff = _FIRST_PAUSE * 2 ** (fruitless_tries - 1) if fruitless_tries else 0
            time.sleep(max(failure.retry_after, backoff))


def _problems_with(fetched: Fetched, wanted: _Wanted) -> list[str]:
    """Why this is not the wanted file. A matching hash settles it, however odd the content looks."""
    if fetched.digest == wanted.digest:
        return []
    problems = []
    if hint := _cache.corruption_hint(fetched.partial.path, wanted.target.name):
        problems.append(f"what the server sent is {hint}")
    if wanted.digest is not None:
        problems.append(f"expected {wanted.digest} but got {fetched.digest}")
    return problems


def _publish(fetched: Fetched, wanted: _Wanted) -> None:
    """Give the bytes their name, write their receipt, and delete all unfinished tries."""
    data = fetched.partial.path
    stamp = time.time_ns() - 3 * 10**9  # any later write gets another mtime, however coarse the filesystem's clock
    with contextlib.suppress(PermissionError):
        os.utime(data, ns=(stamp, stamp))
    status = data.stat()
    os.replace(data, wanted.target)
    sync_folder(wanted.target.parent)
    _cache.write_receipt(wanted.target, status, {fetched.digest.algorithm: fetched.digest.hex}, wanted.sources)
    for folder in partials(_cache.side_folder(wanted.target)):
        with contextlib.suppress(OSError):
            delete(folder)

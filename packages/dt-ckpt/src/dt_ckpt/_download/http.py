"""One GET, and what its response means under RFC 9110. No message from here holds a query, a password or a header."""

from __future__ import annotations

import contextlib
import email.utils
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

import requests
import urllib3

from .._core.hashing import CHUNK
from .spans import Span

TIMEOUT = (15.0, 60.0)  # seconds to connect, and of silence
_NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)
_PERMANENT_ERRORS = (requests.exceptions.SSLError, requests.TooManyRedirects, ValueError)
_TEMPORARY_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_WHOLE_FILE_STATUSES = (200, 203)
_PARTIAL_CONTENT, _RANGE_NOT_SATISFIABLE = 206, 416

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # a token (section 5.6.2)
_HEADER_VALUE = re.compile(r"[\t -~\x80-\xff]*")  # no control character (section 5.5)
_CONTENT_RANGE = re.compile(  # bytes 0-499/1234
    r"bytes[ =](?P<first>[0-9]{1,18})-(?P<last>[0-9]{1,18})/(?P<size>[0-9]{1,18})", re.IGNORECASE
)


class FetchError(Exception):
    """A try that failed. ``retry_after`` is the least wait in seconds, or None if trying again is pointless."""

    def __init__(self, reason: str, retry_after: float | None = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class RemoteVersion(NamedTuple):
    """One state of the remote file. Bytes of different versions are never joined."""

    size: int | None
    validator: str | None  # a strong ETag or date, for If-Range


def redact_url(url: str) -> str:
    """The URL without its secrets."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def check_request(url: str, headers: Mapping[str, str]) -> None:
    """Refuse what requests would refuse with the secret in its message."""
    try:
        usable = urlsplit(url).scheme in ("http", "https") and bool(requests.Request("GET", url).prepare().url)
    except ValueError:
        usable = False
    if not usable:
        visible = re.sub(r"//[^/]*@", "//", re.split("[?#]", url)[0])
        raise ValueError(f"{visible!r} is not an http or https URL.")
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(value):
            raise ValueError(f"The header {name.partition(':')[0]!r} holds a character that HTTP does not allow.")


def _reason(error: BaseException) -> str:
    """requests' own messages quote the whole URL, so go by the root cause."""
    kind = type(error).__name__
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, TimeoutError):
        return "the server did not answer in time"
    if isinstance(error, OSError) and error.strerror:
        return f"{kind}: {error.strerror}"
    return f"{kind}: {type(error).__name__}"


def _timestamp(http_date: str | None) -> float | None:
    parsed = email.utils.parsedate_tz(http_date or "")
    with contextlib.suppress(ValueError, OverflowError):
        return email.utils.mktime_tz(parsed) if parsed else None
    return None


def _retry_after(response: requests.Response) -> float | None:
    """The least wait in seconds after an error status, or None if trying again is pointless."""
    signed_url_expired = response.status_code == 403 and bool(response.history)  # the next redirect gives a new one
    if response.status_code not in _TEMPORARY_STATUSES and not signed_url_expired:
        return None
    try:
        return urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return 0.0


class Client(requests.Session):
    """A session for one URL, whose caller's headers stop at a redirect to another origin."""

    def __init__(self, url: str, headers: Mapping[str, str], *, hash_is_checked: bool) -> None:
        super().__init__()
        self._url = url
        self._user_headers = headers
        self._hash_is_checked = hash_is_checked

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        if self.should_strip_auth(response.request.url, prepared_request.url):  # type: ignore[no-untyped-call]
            for name in self._user_headers:
                if name.lower() not in ("user-agent", "accept"):
                    prepared_request.headers.pop(name, None)
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]

    def fetch(self, span: Span | None = None, validator: str | None = None) -> Response:
        """GET the file, or the bytes in ``span``. Redirects are followed afresh, so none expires."""
        headers = {**self._user_headers, "Accept-Encoding": "identity"}
        if span is not None:
            headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
            if validator:
                headers["If-Range"] = validator
        try:
            response = self.get(self._url, headers=headers, stream=True, timeout=TIMEOUT)
        except _NETWORK_ERRORS as error:
            raise FetchError(_reason(error), None if isinstance(error, _PERMANENT_ERRORS) else 0.0) from None
        status = response.status_code
        answers_range = span is not None and status in (_PARTIAL_CONTENT, _RANGE_NOT_SATISFIABLE)
        if status in _WHOLE_FILE_STATUSES or answers_range:
            return Response(response, self._url, validator, self._hash_is_checked)
        response.close()
        raise FetchError(f"HTTP {status}", _retry_after(response))


class Response:
    """A 200, 203, 206 or 416, with its body still to be read.

    Attributes:
        is_stream: The server sends the file from its start to its end, whatever range was asked for.
        start: The offset of the body's first byte in the file, or None if its bytes cannot be placed.
        version: Which state of the file the bytes belong to.
    """

    def __init__(self, response: requests.Response, url: str, if_range: str | None, hash_is_checked: bool) -> None:
        self._response = response
        self.is_stream = response.status_code in _WHOLE_FILE_STATUSES
        coding = response.headers.get("Content-Encoding", "identity").strip().lower()
        # Some servers label a .gz file as gzip-coded. The caller wants the file, not what is in it.
        self._decode = coding not in ("", "identity") and not urlsplit(url).path.endswith((".gz", ".tgz"))
        if self._decode and coding not in response.raw.CONTENT_DECODERS:
            if hash_is_checked:  # object stores repeat any label from the upload, such as aws-chunked or UTF-8
                self._decode = False
            elif self.is_stream:
                response.close()
                reason = f"the server used the content coding {coding[:20]!r}, which cannot be undone here"
                raise FetchError(f"{reason}. If that is only a label, pass hash= to accept the bytes as they are", None)
        self.start: int | None = None
        self._stop: int | None = None
        size = None
        if self.is_stream:
            if not self._decode:
                size = response.raw.length_remaining
            self.start, self._stop = 0, size
        elif response.status_code == _PARTIAL_CONTENT and not self._decode:
            match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
            if match and int(match["first"]) <= int(match["last"]) < int(match["size"]):
                self.start, self._stop = int(match["first"]), int(match["last"]) + 1
                size = int(match["size"])
        self.version = RemoteVersion(size, self._strong_validator(if_range))

    def _strong_validator(self, if_range: str | None) -> str | None:
        headers = self._response.headers
        if tag := headers.get("ETag"):
            return None if tag.startswith("W/") else tag
        if not self.is_stream and "Last-Modified" not in headers and _timestamp(if_range):
            return if_range  # the 206 says that the date matched, and should not repeat it (section 15.3.7)
        modified, now = _timestamp(headers.get("Last-Modified")), _timestamp(headers.get("Date"))
        if modified and now and now - modified >= 60:  # a newer file may change again under the same date
            return headers["Last-Modified"]
        return None

    @property
    def covers_all(self) -> bool:
        """Whether the whole file is in this response, as a stream or as one range."""
        return self.start == 0 and self._stop == self.version.size

    def chunks(self) -> Iterator[tuple[int, bytes]]:
        """The body, with each chunk's offset in the file."""
        offset = self.start or 0
        try:
            while chunk := self._response.raw.read(CHUNK, decode_content=self._decode):
                if self._stop is not None and offset + len(chunk) > self._stop:
                    raise FetchError("the server sent more bytes than it announced")
                yield offset, chunk
                offset += len(chunk)
        except _NETWORK_ERRORS as error:
            raise FetchError(f"the transfer broke off ({_reason(error)})") from None
        if self._stop not in (None, offset):
            raise FetchError("the transfer broke off")

    def close(self) -> None:
        self._response.close()

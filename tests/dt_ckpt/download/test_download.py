import base64
import contextlib
import email.utils
import gzip
import hashlib
import io
import os
import random
import shutil
import signal
import ssl
import subprocess
import sys
import time
import traceback

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dt_ckpt
from dt_ckpt import DownloadError, download
from dt_ckpt._commands import cli as _cli
from dt_ckpt._download import cache as _cache
from dt_ckpt._download import download as _download
from dt_ckpt._download import http as _http
from dt_ckpt._download import partial as _partial
from dt_ckpt._download import spans as _spans
from dt_ckpt._download import transfer as _transfer

from ...programs import Program, wait_until
from ...server import Reply, Server

CONTENT = random.Random(0).randbytes(50_000)
OTHER = random.Random(1).randbytes(50_000)
MD5 = hashlib.md5(CONTENT).hexdigest()
EITHER = pytest.mark.parametrize("digest", [None, MD5], ids=["no hash", "hash"])


@pytest.fixture(autouse=True)
def small_and_quick(monkeypatch, tmp_path):
    monkeypatch.setattr(_spans, "LEAST_REQUEST", 4000)
    monkeypatch.setattr(_transfer, "_ALONE_SECONDS", 0)
    monkeypatch.setattr(_download, "_FIRST_PAUSE", 0.001)
    monkeypatch.setenv("DT_CKPT_CACHE", str(tmp_path / "cache"))
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def server():
    with Server(CONTENT) as server:
        yield server


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "out" / "w.pt"


def on(numbers, change):
    return lambda request, reply: change(request, reply) if request.number in numbers else None


def headers(**changes):
    return lambda request, reply: reply.headers.update({name.replace("_", "-"): v for name, v in changes.items()})


def setting(**fields):
    return lambda request, reply: vars(reply).update(fields)


def shifted(before, after):
    def cue(request, reply):
        span = request.span()
        return span and request.server.reply((max(span[0] + before, 0), span[1] + after))

    return cue


def chunked(request, reply):
    return Reply(
        200,
        {"Transfer-Encoding": "chunked", "Content-Length": None},
        b"%x\r\n%b\r\n0\r\n\r\n" % (len(CONTENT), CONTENT),
    )


def coded(request, reply):
    return Reply(reply.status, {**reply.headers, "Content-Encoding": "gzip"}, gzip.compress(reply.body))


CUES = {
    "well behaved": lambda request, reply: None,
    "always drops": lambda request, reply: setting(cut=1500)(request, reply) if len(reply.body) > 1500 else None,
    "stalls": on({0, 3}, setting(cut=100, stall=True)),
    "500 twice": on({0, 1}, lambda *_: Reply(500, {})),
    "refuses extra connections": on(range(1, 9), lambda *_: Reply(429, {})),
    "ignores ranges": lambda request, reply: request.server.reply(None),
    "stops honouring ranges": on(range(2, 999), lambda request, reply: request.server.reply(None)),
    "no length": lambda *_: Reply(200, {"Content-Length": None}, CONTENT),
    "chunked": chunked,
    "chunked and cut": lambda request, reply: Reply(
        **{**vars(chunked(request, reply)), "cut": None if request.number else 99}
    ),
    "gzip unasked": coded,
    "starts earlier": shifted(-2, 0),
    "sends more": shifted(0, 700),
    "sends less": lambda request, reply: (span := request.span()) and request.server.reply((span[0], span[0] + 900)),
    "starts later": shifted(2, 0),
    "416": lambda request, reply: request.span() and Reply(416, {}),
    "unknown total": lambda request, reply: request.span() and headers(Content_Range="bytes 0-3999/*")(request, reply),
    "multipart": lambda request, reply: request.span() and Reply(206, {"Content-Type": "multipart/byteranges"}, b"--x"),
    "weak validator": headers(ETag='W/"1"'),
    "no validator": headers(ETag=None),
    "a new tag each time": lambda request, reply: reply.headers.update(ETag=f'"{request.number}"'),
}


@EITHER
@pytest.mark.parametrize("name", CUES)
def test_the_exact_bytes_whatever_the_server_does(server, dest, name, digest, monkeypatch):
    if name == "stalls":
        monkeypatch.setattr(_http, "TIMEOUT", (15, 0.5))
    server.cue = CUES[name]
    assert download(server.url, dest, hash=digest).read_bytes() == CONTENT
    assert set(os.listdir(dest.parent / ".w.pt.dt")) <= {"lock", "receipt.json"}
    assert name != "well behaved" or (len(server.requests), server.sent) == (13, len(CONTENT))


@pytest.mark.parametrize(("alone", "connections"), [(1000, 1), (0.05, 8)])
def test_more_connections_open_once_the_first_falls_behind(server, dest, alone, connections, monkeypatch):
    monkeypatch.setattr(_transfer, "_ALONE_SECONDS", alone)
    clients = set()

    def cue(request, reply):
        clients.add(request.client_address)
        if request.number:  # nothing more is sent until all connections are there
            server.lock.release()
            wait_until(lambda: len(clients) >= connections, 30)
            server.lock.acquire()

    server.cue = cue
    assert download(server.url, dest).read_bytes() == CONTENT
    assert len(clients) == connections


@pytest.mark.parametrize("validator", ["etag", "ignored etag", "weak", "date", "fresh date", "none"])
@pytest.mark.parametrize("new", [OTHER, OTHER[:3000]], ids=["same size", "shorter"])
def test_never_a_splice_of_two_versions(server, dest, validator, new):
    def cue(request, reply):
        if validator != "etag":
            reply = server.reply(request.span())
        if validator == "weak":
            reply.headers["ETag"] = 'W/"1"'
        elif "etag" not in validator:
            age = 1000 + len(server.content) + server.content[0]
            date = email.utils.formatdate(10**9 + age if validator == "date" else began, usegmt=True)
            reply.headers.update({"ETag": None, "Last-Modified": None if validator == "none" else date})
        server.serve(new)
        return reply

    began, server.cue = time.time(), cue
    assert download(server.url, dest).read_bytes() == new


@pytest.mark.parametrize("changed", [False, True])
def test_a_range_need_not_repeat_the_date_that_it_was_asked_under(server, dest, changed):
    """RFC 9110, 15.3.7: a 206 to a request with If-Range should leave out Last-Modified."""

    def cue(request, reply):
        date = email.utils.formatdate(10**9 + server.content[0], usegmt=True)
        asked = request.headers["If-Range"]
        reply = server.reply(request.span() if asked in (None, date) else None)
        reply.headers.update({"ETag": None, "Last-Modified": None if asked == date else date})
        server.serve(OTHER if changed else CONTENT)
        return reply

    server.cue = cue
    assert download(server.url, dest).read_bytes() == (OTHER if changed else CONTENT)
    assert changed or (len(server.requests), server.sent) == (13, len(CONTENT))


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("owner", ["gone", "on another host"])
def test_a_later_call_goes_on(server, dest, changed, owner, monkeypatch):
    server.cue = on(range(10, 999), lambda *_: Reply(404, {}))
    with pytest.raises(DownloadError, match="HTTP 404"):
        download(server.url, dest)
    assert not dest.exists()
    if owner != "gone":
        monkeypatch.setattr(_partial, "_host", lambda: "0")
    server.cue, server.sent = CUES["well behaved"], 0
    server.serve(OTHER if changed else CONTENT)
    assert download(server.url, dest).read_bytes() == server.content
    assert server.sent == len(CONTENT) if changed else server.sent <= 16_000


@pytest.mark.parametrize(
    ("reply", "message", "most"),
    [
        (Reply(404, {}, b"Not found"), "HTTP 404", 1),
        (Reply(503, {}), "HTTP 503", 5),
        (Reply(429, {"Retry-After": "3600"}), "asks to wait 3600 s", 1),
        (Reply(302, {"Location": "/w.pt?token=SECRET"}), "TooManyRedirects", 31),
        (Reply(200, {}, b"<!doctype html><title>Sign in"), "is a web page", 2),
        (Reply(200, {}, b"version https://git-lfs.github.com/spec/v1\n"), "is a Git LFS pointer", 2),
        (Reply(200, {"Content-Length": None}, b"PK\x03\x04 and so on"), "cut short", 2),
        (Reply(200, {"Content-Encoding": "magic"}, b"x"), "content coding 'magic'", 1),
        (Reply(200, {}, CONTENT, cut=10), "broke off", 6),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failures_are_clear_bounded_and_leave_no_file_or_secret(server, tmp_path, reply, message, most, capsys):
    server.cue = lambda *_: reply
    url, secret = server.url.replace("//", "//me:SECRET@") + "?signature=SECRET", {"X-Token": "SECRET"}
    with pytest.raises(DownloadError, match=message) as caught:
        download(url, headers=secret)
    assert len(server.requests) == most
    assert list(tmp_path.rglob("w.pt")) == []
    stored = [f"{path} {path.is_file() and path.read_bytes()}" for path in tmp_path.rglob("*")]
    assert "SECRET" not in "".join([*traceback.format_exception(caught.value), *stored, *capsys.readouterr()])


@pytest.mark.parametrize("form", [lambda: "7", lambda: email.utils.formatdate(time.time() + 7.5, usegmt=True)])
def test_retry_after(server, dest, form, monkeypatch):
    pauses = []
    monkeypatch.setattr(_download.time, "sleep", pauses.append)
    server.cue = on({0}, lambda *_: Reply(503, {"Retry-After": form()}))
    assert download(server.url, dest).read_bytes() == CONTENT
    assert 6 <= max(pauses) <= 8


@pytest.mark.parametrize(
    "text",
    [
        *(MD5.upper(), f"\ufeff md5:{MD5}\r\n", f"{MD5}  w.pt", hashlib.sha1(CONTENT).hexdigest()),
        *(f"SHA-256: {hashlib.sha256(CONTENT).hexdigest()}", f"sha512={hashlib.sha512(CONTENT).hexdigest()}"),
    ],
)
def test_digests_as_people_paste_them(server, text):
    assert download(server.url, hash=text).read_bytes() == CONTENT
    assert server.sent == len(CONTENT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"hash": text}, "not a whole digest") for text in ("", MD5[:8], f"sha256:{MD5}", "z" * 32)],
        ({"hash": f"crc:{MD5}"}, "Unknown hash algorithm"),
        ({"headers": {"Authorization": "a\r\nX: SECRET"}}, "'Authorization' holds a character"),
        ({"dest": "."}, "is a folder"),
        ({"connections": 0}, "1 or more"),
        ({"connections": 65}, "1 to 64"),
        ({"url": "file:///w.pt?SECRET"}, "'file:///w.pt' is not an http"),
    ],
)
def test_bad_arguments_fail_before_any_request(server, options, message):
    with pytest.raises(ValueError, match=message):
        download(**{"url": server.url, **options})
    assert not server.requests


def test_wrong_content_gives_both_digests_and_spares_the_users_file(server, dest):
    dest.parent.mkdir()
    dest.write_bytes(b"mine")
    server.serve(OTHER)
    with pytest.raises(DownloadError, match=f"expected md5:{MD5} but got md5:{hashlib.md5(OTHER).hexdigest()}"):
        download(server.url, dest, hash=MD5)
    assert server.sent == 2 * len(OTHER)
    assert download(server.url, dest).read_bytes() == b"mine"
    server.serve(CONTENT)
    assert download(server.url, dest, hash=MD5).read_bytes() == CONTENT


@EITHER
def test_a_cached_file_costs_nothing_and_a_changed_one_is_noticed(server, digest, monkeypatch):
    path = download(server.url, hash=digest)
    count = len(server.requests)
    with monkeypatch.context() as patch:
        for name in ("file_hash", "atomic_file"):
            patch.setattr(_cache, name, None)
        patch.setattr(_download, "make_folder", None)
        path.chmod(0o444)
        assert download(server.url, hash=digest) == path
    path.chmod(0o644)
    os.utime(path)
    assert download(server.url, hash=digest) == path
    assert len(server.requests) == count
    for content in (CONTENT[:100], OTHER):
        path.write_bytes(content)
        assert download(server.url, hash=digest).read_bytes() == CONTENT


def test_another_url_for_the_same_dest(server, dest):
    download(server.url, dest)
    server.serve(OTHER)
    assert download(f"{server.url}?revision=2", dest).read_bytes() == OTHER


def test_names_stay_in_the_cache_and_apart(server, tmp_path):
    server.cue = headers(Content_Disposition='attachment; filename="../../evil"')
    base = server.url.removesuffix("w.pt")
    names = ["a/w.pt", "b/w.pt", "a/w.pt?id=2", "..%2F..%2Fw.pt", "%2E%2E", "", "%00", "é" * 300]
    paths = {download(base + name).resolve() for name in names}
    assert len(paths) == len(names)
    assert {path.parent.parent for path in paths} == {tmp_path / "cache"}


def test_where_the_cache_is(server, tmp_path, monkeypatch):
    monkeypatch.setenv("DT_CKPT_CACHE", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    for xdg, root in [(tmp_path / "xdg", tmp_path / "xdg"), ("relative", tmp_path / ".cache")]:
        monkeypatch.setenv("XDG_CACHE_HOME", str(xdg))
        assert download(server.url).parent.parent == root / "dt-ckpt"


def test_signed_redirects_expire_and_secrets_stay_at_their_origin(server, dest):
    used = set()

    def once(request, reply):
        expired = request.path in used or request.number == 3
        used.add(request.path)
        return Reply(403, {}) if expired else None

    with Server() as front:
        front.cue = lambda request, reply: Reply(302, {"Location": f"{server.url}?signature={request.number}"})
        server.cue = once
        secrets = {"Authorization": "Bearer SECRET\n", "Private-Token": "SECRET", "Cookie": "a=SECRET"}
        assert download(front.url, dest, headers=secrets).read_bytes() == CONTENT
    assert all(sent["Authorization"] == "Bearer SECRET" for _, sent in front.requests)
    assert all("Range" in sent and "SECRET" not in str(sent) for _, sent in server.requests)


def test_mirrors_are_tried_in_turn(server, dest):
    with Server() as gone:
        pass
    with Server(OTHER) as wrong:
        urls = [f"{gone.url}?SECRET", wrong.url, server.url]
        with pytest.raises(DownloadError, match=r"w.pt: ConnectionError: Connection refused\n.*but got"):
            download(urls[:2], dest, hash=MD5)
        assert download(urls, dest, hash=MD5, headers={"Authorization": "SECRET"}).read_bytes() == CONTENT
    assert "SECRET" not in str(server.requests)


def test_proxies_and_netrc(server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password word\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with Server(OTHER) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/w.pt"))
        assert download(server.url).read_bytes() == OTHER
    expected = server.url, "Basic " + base64.b64encode(b"me:word").decode()
    assert {(path, sent["Authorization"]) for path, sent in proxy.requests} == {expected}


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_ca_bundles(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Server(CONTENT, tls=tls) as server:
        with pytest.raises(DownloadError, match="certificate verify failed"):
            download(server.url)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        assert download(server.url).read_bytes() == CONTENT


def test_too_little_space_is_reported_before_the_transfer(server, dest):
    server.cue = headers(Content_Range=f"bytes 0-3999/{10**17}")
    with pytest.raises(OSError, match="needs 100,000,000,000,000,000 more bytes"):
        download(server.url, dest)
    assert len(server.requests) == 1


def test_an_empty_file_and_a_gz_file(server):
    server.serve(b"")
    assert download(f"{server.url}.txt").read_bytes() == b""
    server.serve(gzip.compress(CONTENT))
    server.cue = headers(Content_Encoding="gzip")
    assert download(f"{server.url}.gz").read_bytes() == server.content


def test_load_url_and_the_command(server, dest, capsys):
    torch.save(torch.arange(3), buffer := io.BytesIO())
    server.serve(buffer.getvalue())
    assert dt_ckpt.load_url(server.url).tolist() == [0, 1, 2]
    assert _cli.main(["fetch", server.url, "-o", str(dest), "-H", "X-Name: a: b"]) == 0
    assert capsys.readouterr().out == f"{dest}\n"
    assert server.requests[-1][1]["X-Name"] == "a: b"
    assert _cli.main(["fetch", server.url, "--hash", MD5]) == 1


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60))), st.integers(0, 60), st.integers(1, 8))
def test_requests_cover_exactly_what_is_missing(spans, size, connections):
    spans = [(start * 500, stop * 500) for start, stop in spans]
    requests = _spans.requests_for(_spans.gaps(spans, (0, size * 500)), connections)
    missing = set(range(size * 500)).difference(*(range(*span) for span in spans))
    assert [byte for request in requests for byte in range(*request)] == sorted(missing)


BIG = random.Random(2).randbytes(24 << 20)


def fetching(server, dest, setup="pass"):
    source = f"import errno, fcntl, sys, dt_ckpt; {setup}; dt_ckpt.download(*sys.argv[1:3], hash=sys.argv[3])"
    return Program([sys.executable, "-c", source, server.url, dest, hashlib.md5(BIG).hexdigest()])


def stall_late(server, dest):
    """Let three quarters through; returns a test for their being in the journal."""
    server.cue = lambda request, reply: (
        setting(cut=0, stall=True)(request, reply) if request.span()[0] >= 18 << 20 else None
    )
    return lambda: any(f"[[0, {18 << 20}]]" in path.read_text() for path in dest.parent.glob(".*/*/journal.json"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_download_goes_on(dest, number):
    with Server(BIG) as server:
        recorded = stall_late(server, dest)
        with fetching(server, dest) as job:
            job.wait_for(recorded)
            job.process.send_signal(number)
            assert job.wait(20) == -number
            assert not dest.exists()
        server.cue, server.sent = CUES["well behaved"], 0
        with fetching(server, dest) as job:
            assert job.wait() == 0, job.output
        assert dest.read_bytes() == BIG
        assert server.sent == 7 << 20


@pytest.mark.parametrize(
    "locks",
    [
        "pass",
        "fcntl.fcntl = lambda *a: None",
        "fcntl.fcntl = lambda *a: (_ for _ in ()).throw(OSError(errno.ENOLCK, ''))",
    ],
    ids=["work", "succeed for all", "fail"],
)
def test_eight_processes_at_once(dest, locks):
    with Server(BIG, rate=2 << 20) as server, contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(fetching(server, dest, locks)) for _ in range(8)]
        assert [job.wait() for job in jobs] == [0] * 8, [job.output for job in jobs]
        assert dest.read_bytes() == BIG
        if locks == "pass":
            assert server.sent == len(BIG)
            assert sum(bool(job.output) for job in jobs) == 1


def test_a_waiting_process_takes_over(dest):
    with Server(BIG) as server:
        recorded = stall_late(server, dest)
        with fetching(server, dest) as first:
            first.wait_for(recorded)
            with fetching(server, dest, "import dt_ckpt._download.download; print('asking', flush=True)") as second:
                wait_until(lambda: second.output)
                server.cue, server.sent = CUES["well behaved"], 0
                first.kill()
                assert second.wait() == 0, second.output
        assert dest.read_bytes() == BIG
        assert server.sent == 7 << 20


def test_a_login_page_or_another_mirror_does_not_cost_the_progress(server, dest):
    for cue in (on(range(10, 999), lambda *_: Reply(404, {})), lambda *_: Reply(200, {}, b"<html>")):
        server.cue = cue
        with pytest.raises(DownloadError):
            download(server.url, dest)
    server.cue, server.sent = CUES["well behaved"], 0
    assert download(server.url, dest).read_bytes() == CONTENT
    assert server.sent <= 16_000
    with Server(CONTENT) as first:
        first.cue, server.cue = on(range(12, 999), lambda *_: Reply(404, {})), CUES["always drops"]
        assert download([first.url, server.url]).read_bytes() == CONTENT


@pytest.mark.parametrize(
    "body",
    [b'{"error": "quota"}', b'\xef\xbb\xbf [{"code": 1}]', b"<?xml version='1.0'?><Error/>", b"Access denied\n"],
)
def test_a_message_with_status_200_is_not_kept(body, monkeypatch):
    with Server(body) as server:
        with pytest.raises(DownloadError, match="what the server sent is a text message"):
            download(server.url)
        assert download(server.url.replace("w.pt", "w.json")).read_bytes() == body
        with monkeypatch.context() as as_an_older_release:
            as_an_older_release.setattr(_cache, "_is_a_message", lambda head: False)
            download(server.url)
        server.serve(b"{" + CONTENT)
        assert download(server.url).read_bytes() == b"{" + CONTENT


@pytest.mark.parametrize("coding", ["aws-chunked", "UTF-8"])
def test_a_content_coding_that_is_only_a_label(coding):
    with Server(CONTENT) as server:
        server.cue = lambda request, reply: reply.headers.update({"Content-Encoding": coding})
        with pytest.raises(DownloadError, match="pass hash="):
            download(server.url)
        with pytest.raises(DownloadError, match="expected md5"):
            download(server.url, hash="0" * 32)
        assert download(server.url, hash=MD5).read_bytes() == CONTENT

import itertools
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dt_log
from dt_log._core.console import logfile as _logfile

from ...programs import python


def cleaned(chunks):
    written = []
    lines = _logfile.Lines(written.append)
    for chunk in chunks:
        lines.feed(chunk)
    lines.finish()
    return b"".join(written)


@given(st.lists(st.integers(0, 120)))
def test_however_the_writes_are_cut(cuts):
    data = "héllo ✓\r\n\x1b[1;31mred\x1b[0m\n\r1/3\r2/3\x1b[K\r3/3\r\x1b[?25h\n".encode()
    data += b"\x1b]0;title\x07a\r\r\n\n\rinner\x1b[A\nend"
    edges = [0, *sorted(cuts), len(data)]
    assert cleaned(data[a:b] for a, b in itertools.pairwise(edges)).decode() == "héllo ✓\nred\n3/3\na\n\nend\n"


def test_frames_collapse_with_a_snapshot_now_and_then(monkeypatch):
    now = [0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    def frames():
        for index in range(10_000):
            now[0] = index / 128
            yield b"\r%d" % index

    assert cleaned(frames()) == b"3841\n7682\n9999\n"


def test_a_line_without_end_is_not_held():
    written = []
    lines = _logfile.Lines(written.append)
    for _ in range(1000):
        lines.feed(b"x" * 1000)
    assert len(b"".join(written)) > 900_000
    lines.finish()
    assert b"".join(written) == b"x" * 1_000_000 + b"\n"


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_tees_close_in_any_order(tmp_path, capsys, order):
    before = sys.stdout, sys.stderr
    tees = [dt_log.Tee(tmp_path / str(index)) for index in range(3)]
    for index in order:
        print(index)
        tees[index].close()
    assert (sys.stdout, sys.stderr) == before
    assert capsys.readouterr().out.split() == list(map(str, order))
    for count, index in enumerate(order, 1):
        assert (tmp_path / str(index)).read_text().split() == list(map(str, order[:count]))


def test_a_tee_is_a_complete_stream(tmp_path):
    source = """
        import faulthandler, gc, logging, subprocess, sys, dt_log
        real = sys.stdout
        with dt_log.Tee(sys.argv[1]):
            assert (sys.stdout.isatty(), sys.stdout.fileno(), sys.stdout.encoding) == (False, 1, real.encoding)
            faulthandler.enable()
            subprocess.run(["true"], stdout=sys.stdout, check=True)
            sys.stdout.buffer.write(b"bytes\\n")
            sys.stdout.writelines(["a", "b\\n"])
            logging.basicConfig(format="%(message)s")
            logging.warning("early")
        logging.warning("late")
        dt_log.Tee(sys.argv[1])
        gc.collect()
        print("unfinished", end="")
    """
    assert sorted(python(source, tmp_path / "log").split()) == ["ab", "bytes", "early", "late", "unfinished"]
    assert (tmp_path / "log").read_text() == "bytes\nab\nearly\nunfinished\n"


def test_a_full_disk_costs_one_warning(capsys):
    with dt_log.Tee("/dev/full"):
        print("a")
        print("b")
    out, err = capsys.readouterr()
    assert out == "a\nb\n"
    assert err.count("cannot write to /dev/full") == 1

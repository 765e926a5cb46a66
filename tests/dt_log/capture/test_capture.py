import contextlib
import fcntl
import os
import re
import signal
import struct
import subprocess
import sys
import termios
import textwrap

import pytest

import dt_log

from ...programs import Program, python, run, wait_until


@pytest.fixture
def log(tmp_path):
    return tmp_path / "out dir; $x" / "rank0.log"


def command(log, body):
    head = "import ctypes, os, signal, subprocess, sys, time, dt_log\ncapture = dt_log.capture(sys.argv[1])\n"
    return [sys.executable, "-c", head + textwrap.dedent(body), log.parent]


def test_python_c_children_and_the_traceback_in_order(log):
    body = """
        print("\\x1b[32mpython\\x1b[0m")
        os.write(2, b"descriptor\\n")
        subprocess.run(["echo", "child"])
        import atexit; atexit.register(ctypes.CDLL(None).puts, b"buffered in C until exit")
        raise KeyError("uncaught")
    """
    output = run(command(log, body), status=1)
    assert log.read_text().startswith("python\ndescriptor\nchild\nTraceback")
    assert log.read_text().endswith("KeyError: 'uncaught'\nbuffered in C until exit\n")
    assert output == log.read_text().replace("python", "\x1b[32mpython\x1b[0m", 1)


def test_streams_stay_apart_and_a_restart_gets_a_banner(log):
    for _ in range(2):
        body = "print('out'); print('err', file=sys.stderr); sys.exit(75)"
        result = subprocess.run(command(log, body), capture_output=True, text=True, timeout=60)
        assert result.returncode == 75
        assert result.stdout == "out\n"
        assert result.stderr == "err\n"
    runs = re.split(r"(?s)\n===== RESTART .* =====\n", log.read_text())
    assert [sorted(part.split()) for part in runs] == [["err", "out"]] * 2


def test_a_segfault_leaves_its_stack(log):
    run(command(log, "def crash(): ctypes.string_at(0)\ncrash()"), status=-signal.SIGSEGV)
    assert "Segmentation fault" in log.read_text()
    assert "in crash" in log.read_text()


def test_the_last_line_before_kill_9_of_the_group(log):
    body = "for i in range(20000): print(i)\nprint('\\rbar', end='', flush=True)\nos.killpg(0, signal.SIGKILL)"
    run(command(log, body), status=-signal.SIGKILL)
    assert log.read_text().split() == [*map(str, range(20000)), "bar"]


def test_the_helper_outlives_a_signal_to_every_process(log):
    body = "signal.signal(signal.SIGTERM, lambda *_: sys.exit('saved'))\nprint('ready')\nwhile True: time.sleep(0.01)"
    with Program(command(log, body)) as job:
        job.wait_for(lambda: "ready" in job.output)
        for process in job.processes():
            process.terminate()
        job.wait()
        job.assert_nothing_left()
    assert log.read_text() == "ready\nsaved\n"


def test_megabytes_from_c_with_the_gil_held(log):
    run(command(log, "ctypes.PyDLL(None).write(1, b'x' * 20_000_000, 20_000_000)"), seconds=60)
    assert log.stat().st_size == 20_000_001


def test_a_reader_that_goes_away(log):
    with Program(command(log, "for i in range(200000): print(i)"), stdout=subprocess.PIPE) as job:
        assert job.process.stdout.readline() == b"0\n"
        job.process.stdout.close()
        assert job.wait() == 0
        job.assert_nothing_left()
    assert log.read_text().split()[-1] == "199999"


def test_close_does_not_wait_for_a_forked_child(log):
    body = """
        reader, writer = os.pipe()
        if os.fork() == 0:
            os.read(reader, 1)
            print("child")
            sys.exit()
        print("before")
        capture.close()
        assert open(sys.argv[1] + "/rank0.log").read() == "before\\n"
        print("after", flush=True)
        os.write(writer, b"x")
        os.wait()
    """
    assert run(command(log, body)) == "before\nafter\nchild\n"
    assert log.read_text() == "before\n"


def test_forked_loader_workers(log):
    body = """
        import torch
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        list(torch.utils.data.DataLoader(range(4), collate_fn=lambda batch: print("worker", batch), **options))
    """
    run(command(log, body))
    assert log.read_text().count("worker [") == 4


def test_captures_close_in_any_order(log):
    body = """
        capture.__enter__()
        inner = dt_log.capture(sys.argv[1] + "/inner")
        print("both")
        capture.close()
        print("inner")
        inner.close()
        print("neither")
    """
    assert run(command(log, body)) == "both\ninner\nneither\n"
    assert log.read_text() == "both\n"
    assert (log.parent / "inner" / "rank0.log").read_text() == "both\ninner\n"


def test_each_run_of_a_sweep_has_its_own_log(log):
    body = """
        with dt_log.capture(sys.argv[1] + "/0"):
            print("run 0")
        print("between")
        for number in (1, 2):
            dt_log.capture(f"{sys.argv[1]}/{number}")
            print("run", number)
    """
    assert run(command(log, body)) == "run 0\nbetween\nrun 1\nrun 2\n"
    assert log.read_text() == "between\n"
    assert [(log.parent / f"{n}/rank0.log").read_text() for n in range(3)] == ["run 0\n", "run 1\n", "run 2\n"]


def test_a_full_disk_costs_one_warning(log):
    log.parent.mkdir()
    log.symlink_to("/dev/full")
    output = run(command(log, "print('a'); time.sleep(0.1); print('b')"))
    assert output.count("cannot write to") == 1
    assert output.endswith("b\n")


def test_a_terminal_stays_a_terminal(log):
    body = """
        import fcntl, pdb, termios
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        print("tty", sys.stdout.isatty(), sys.stderr.isatty(), os.get_terminal_size().columns, "\\x1b[31mred\\x1b[0m")
        for _ in dt_log.tqdm0(range(3), mininterval=0, ascii=True):
            pass
        while os.get_terminal_size().columns != 99:
            time.sleep(0.01)
        answer = 6 * 7
        os.environ["PYTHON_BASIC_REPL"] = "1"  # Python 3.15's line editor raises when its terminal is closed
        pdb.Pdb(nosigint=True).set_trace()
        try:
            print("waiting")
            while True:
                time.sleep(0.01)
        except KeyboardInterrupt:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            print("interrupted")
        while os.isatty(0):
            time.sleep(0.01)
        print("the terminal is gone\\n" * 10000)
    """
    terminal, device = os.openpty()
    os.set_blocking(terminal, False)
    screen = bytearray()

    def resize(columns):
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            screen.extend(os.read(terminal, 4096))
        return text in screen

    resize(123)
    with Program(command(log, body), stdin=device, stdout=device, stderr=device) as job:
        os.close(device)
        wait_until(lambda: shows(b"tty True True 123 \x1b[31mred\x1b[0m\r\n") and shows(b"3/3"))
        resize(99)
        for prompt, keys in [(b"(Pdb) ", b"p answer\n"), (b"42\r\n", b"c\n"), (b"waiting\r\n", b"\x03")]:
            wait_until(lambda prompt=prompt: shows(prompt))
            os.write(terminal, keys)
        wait_until(lambda: shows(b"interrupted"))
        os.close(terminal)
        assert job.wait() == 0, log.read_text()[-2000:]
        job.assert_nothing_left()
    lines = log.read_text().splitlines()
    assert lines[0] == "tty True True 123 red"
    assert lines.count("the terminal is gone") == 10000
    assert b"1/3" in screen
    assert "3/3" in lines[1]
    assert len(lines[1]) in (122, 123)


def test_the_fallback_says_so(log, capsys):
    with pytest.warns(UserWarning, match="only Python's own output"), dt_log.capture(log.parent) as tee:
        print("kept")
    assert isinstance(tee, dt_log.Tee)
    assert log.read_text() == "kept\n"


def test_the_file_is_named_after_the_rank(tmp_path):
    python("import sys, dt_log; dt_log.capture(sys.argv[1]); print(3)", tmp_path, env={"RANK": "3", "WORLD_SIZE": "4"})
    assert (tmp_path / "rank3.log").read_text() == "3\n"


@pytest.mark.parametrize(
    "block", ["dt_log.capture(sys.argv[1])", "capture.close() or dt_log.Tee(sys.argv[1] + '/rank0.log')"]
)
def test_an_exception_that_leaves_the_block_is_logged_once(log, block):
    output = run(command(log, f"with {block}:\n    print('before')\n    raise KeyError('boom')"), status=1)
    for text in (output, log.read_text()):
        assert text.count("before\n") == 1
        assert text.count("KeyError: 'boom'") == 1


def test_a_nested_block_leaves_the_outer_capture_running(log):
    run(command(log, "with dt_log.capture(sys.argv[1]): print('in')\nprint('on')\ncapture.close()\nprint('off')"))
    assert log.read_text() == "in\non\n"


def test_a_notebook_cell_that_is_run_three_times(log, capsys):
    with pytest.warns(UserWarning, match="only Python's own output"):
        captures = [dt_log.capture(log.parent) for _ in range(3)]
    print("once")
    captures[-1].close()
    print("off")
    assert log.read_text() == "once\n"


@pytest.mark.parametrize("ending", ["progress.stop(); print('after')", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_of_a_display_with_several_lines_the_last_frame_stays(log, ending):
    body = f"""
        from rich.console import Console
        from rich.progress import Progress
        progress = Progress("{{task.description}} {{task.completed}}", console=Console(force_terminal=True))
        progress.start()
        tasks = [progress.add_task(name) for name in "abc"]
        for step in range(100):
            [progress.advance(task) for task in tasks]
            if step % 50 == 0:
                print("step", step)
            progress.refresh()
        {ending}
    """
    run(command(log, body), status=None, env={"TERM": "xterm"})
    lines = [line.strip() for line in log.read_text().splitlines()]
    assert lines == ["step 0", "step 50", "a 100", "b 100", "c 100", *(["after"] if "stop" in ending else [])]

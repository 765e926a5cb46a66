"""Runs real command lines with a deadline, and ends every process they start."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def torchrun(ranks, *options):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        *options,
    ]


def script(folder, source, name="script.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(source))
    return path


def wait_until(condition, seconds=90):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, f"{condition} was still false after {seconds} s"
        time.sleep(0.005)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Program:
    """A started command. Its processes are known by a mark in their environment, which outlives their parents."""

    def __init__(self, command, *, env=None, **options):
        self._mark = uuid.uuid4().hex
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        env = {**os.environ, "OMP_NUM_THREADS": "1", **(env or {}), "DT_TEST_MARK": self._mark}
        options = {"stdin": subprocess.DEVNULL, "stdout": self._output, "stderr": self._output, **options}
        self.process = subprocess.Popen([str(word) for word in command], env=env, start_new_session=True, **options)

    @property
    def output(self):
        return os.pread(self._output.fileno(), 1 << 26, 0).decode(errors="replace")

    def processes(self):
        import psutil  # here, so that the nccl suite starts without it

        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("DT_TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def wait(self, seconds=120):
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {seconds} s:\n{self.output}") from None

    def wait_for(self, condition, seconds=120):
        wait_until(lambda: condition() or self.process.poll() is not None, seconds)
        assert condition(), f"ended early:\n{self.output}"

    def assert_nothing_left(self):
        wait_until(lambda: not self.processes(), 20)

    def kill(self):
        """SIGKILL by pid: a signal to torchrun's process group does not reach its workers."""
        import psutil

        self.process.kill()
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exc):
        self.kill()
        self._output.close()


def run(command, *, status=0, seconds=120, **options):
    """The command's output, after checking its exit status and that it left no process."""
    with Program(command, **options) as program:
        actual = program.wait(seconds)
        program.assert_nothing_left()
        assert status is None or actual == status, f"exit status {actual}:\n{program.output}"
        return program.output


def python(source, *args, **options):
    return run([sys.executable, "-c", textwrap.dedent(source), *args], **options)


def mostly_long(cases, quick):
    """Parameters for a test, of which all but the quick ones run only in the session `chaos`."""
    assert set(quick) <= set(cases)
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.optin("chaos")) for case in cases]

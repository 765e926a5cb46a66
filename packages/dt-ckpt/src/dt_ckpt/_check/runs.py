"""Starts the user's command in a scratch folder, and ends all that it has started."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from .records import ENVIRONMENT_VARIABLE, Records, RunSettings

_PROGRESS_SECONDS = 30
_LAUNCHER_SECONDS = 5  # for srun or mpirun to end their ranks on other hosts
_LAST_LINES = 20


class RunError(RuntimeError):
    """The command has not done what the check needs."""


class Runner:
    """Every start gets the same ``{out}``, so that paths do not differ between runs."""

    def __init__(self, command: Sequence[str], scratch: Path, timeout: float) -> None:
        self.out = scratch / "out"
        self._command = [word.replace("{out}", str(self.out)) for word in command]
        self._scratch = scratch
        self._timeout = timeout
        self._starts = 0

    def error(self, text: str) -> RunError:
        """With the end of the latest start's output."""
        with open(self._scratch / "output", "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 100_000))
            lines = file.read().decode(errors="replace").splitlines()
        # Under torchrun, its own summary would be all that is shown.
        launcher = next(
            (n for n, line in enumerate(lines) if "distributed/elastic/multiprocessing/api.py:" in line), None
        )
        shown = lines[:launcher][-_LAST_LINES:] or lines[-_LAST_LINES:]
        if not shown:
            return RunError(f"{text} It printed nothing.")
        return RunError("\n".join([f"{text} Its output ends with:", *(f"  | {line}" for line in shown)]))

    def start(self, title: str, saves: int) -> Records:
        """Run the command until it has saved ``saves`` times, or has ended well."""
        self._starts += 1
        records = Records(self._scratch / f"records-{self._starts}")
        records.folder.mkdir()
        self.out.mkdir(exist_ok=True)
        settings = json.dumps(RunSettings(str(self.out), str(records.folder), saves))
        env = {**os.environ, ENVIRONMENT_VARIABLE: settings, "PYTHONUNBUFFERED": "1", "WANDB_MODE": "disabled"}
        print(f"dt-ckpt check: {title}", file=sys.stderr, flush=True)
        with open(self._scratch / "output", "wb") as output:
            process = subprocess.Popen(
                self._command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
            try:
                self._wait(process, records, saves)
            finally:
                _end_all(process, f"{ENVIRONMENT_VARIABLE}={settings}".encode())
        if refusals := records.read("refused"):
            raise self.error(f"{refusals[min(refusals)]} Put {{out}} where the command takes the run's folder.")
        return records

    def _wait(self, process: subprocess.Popen[bytes], records: Records, saves: int) -> None:
        began = last_line = time.monotonic()
        while not (records.read("stopped") or records.read("refused")):
            if process.poll() == 0:
                return
            if process.returncode is not None:
                raise self.error(f"The command failed with status {process.returncode}.")
            now = time.monotonic()
            progress = f"{len(records.steps())} of {saves} saves after {now - began:.0f} s"
            if now - began > self._timeout:
                raise self.error(f"The command has made {progress}. Have it save more often, or raise --timeout.")
            if now - last_line > _PROGRESS_SECONDS:
                last_line = now
                print(f"dt-ckpt check: {progress}", file=sys.stderr, flush=True)
            time.sleep(0.05)


def _marked_processes(mark: bytes) -> set[int]:
    """On Linux, those with this in their environment. torchrun's ranks are in sessions of their own."""
    pids = set()
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark in (path / "environ").read_bytes().split(b"\0"):
                pids.add(int(path.name))
    return pids


def _end_all(process: subprocess.Popen[bytes], mark: bytes) -> None:
    def send(pid: int, number: int) -> None:
        with contextlib.suppress(OSError):
            os.kill(pid, number)

    endings = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, endings)  # a second Ctrl-C must not cut this short
    try:
        send(-process.pid, signal.SIGTERM)
        others = _marked_processes(mark) - {process.pid}
        for pid in others:
            send(pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_LAUNCHER_SECONDS)
        send(-process.pid, signal.SIGKILL)
        process.wait()
        while others := _marked_processes(mark):
            for pid in others:
                send(pid, signal.SIGKILL)
            time.sleep(0.01)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

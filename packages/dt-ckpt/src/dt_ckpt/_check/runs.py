"""Starts the user's command in a scratch folder, and waits until it has done its part."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .processes import end_all
from .records import ENVIRONMENT_VARIABLE, Records, Save, Settings

_PROGRESS_SECONDS = 30
_OTHER_RANKS_SECONDS = 20  # to finish their records, once rank 0 has
_LAST_LINES = 20


class RunError(RuntimeError):
    """The command has not done what the check needs."""


class Start(NamedTuple):
    """How one start of the command went."""

    records: Records
    ending: Literal["halted", "finished", "failed", "timed out"]
    output: str  # its last lines, as a sentence for an error


def waiting_for(records: Records) -> str:
    """What the unbroken run has yet to show."""
    if not records.events("update"):
        return "No optimizer step was seen"
    steps, saves = len(records.events("update")), len(records.events("save"))
    return f"{saves} save(s) in {steps} steps" if saves else f"No file was saved under {{out}} in {steps} steps"


class Runner:
    """Every start gets the same ``{out}``, so that paths do not differ between runs."""

    def __init__(
        self, command: Sequence[str], resume_with: Sequence[str], scratch: Path, timeout: float, name: str = "check"
    ) -> None:
        self.is_enough: Callable[[Records], bool] = lambda records: False  # asked all the time while a command runs
        self._name = name
        self.out = scratch / "out"
        self._command, self._resume_with = command, resume_with
        self._scratch = scratch
        self._timeout = timeout
        self._starts = 0
        (scratch / "hook").mkdir()
        shutil.copy(Path(__file__).with_name("startup.py"), scratch / "hook" / "sitecustomize.py")

    def _say(self, text: str) -> None:
        sys.stderr.write(f"dt-ckpt {self._name}: {text}\n")

    def resume(self, title: str, unbroken: Records, save: Save, **options: Any) -> Start:
        """Resume the command in a copy of the folder as it was after that save."""
        words = [word.replace("{save}", save.path) for word in self._resume_with]
        options |= {"unbroken": str(unbroken.folder), "saved_after": save.update}
        return self.start(title, unbroken.copy_of(save.number), words, **options)

    def start(self, title: str, saved: Path | None = None, more_words: Sequence[str] = (), **options: Any) -> Start:
        """Run the command in an empty folder, or in a copy of ``saved``. ``options`` are ``Settings``."""
        self._say(title)
        self._starts += 1
        records = Records(self._scratch / f"records-{self._starts}")
        records.folder.mkdir()
        shutil.rmtree(self.out, ignore_errors=True)
        if saved is None:
            self.out.mkdir()
        else:
            shutil.copytree(saved, self.out, symlinks=True)
        settings = Settings(str(Path(__file__).parent.parent), str(self.out), str(records.folder), **options)
        words = [word.replace("{out}", str(self.out)) for word in [*self._command, *more_words]]
        status = self._run(words, json.dumps(settings._asdict()), records)
        records.refresh()
        output = _last_lines(self._scratch / "output")
        for rank in records.ranks_with("refused"):
            refusal = records.events("refused", rank)[0]
            raise RunError(f"{refusal} {output}")
        if records.events("halted"):
            return Start(records, "halted", output)
        if status is None:
            return Start(records, "timed out", output)
        return Start(records, "failed" if status else "finished", f"It exited with status {status}. {output}")

    def _environment(self, settings: str) -> dict[str, str]:
        paths = filter(None, [str(self._scratch / "hook"), os.environ.get("PYTHONPATH")])
        no_trackers = {
            "WANDB_MODE": "disabled",
            "MLFLOW_TRACKING_URI": (self._scratch / "mlruns").as_uri(),
            "MLFLOW_ALLOW_FILE_STORE": "true",
            "COMET_START_ONLINE": "0",
            "NEPTUNE_MODE": "debug",
        }
        own = {ENVIRONMENT_VARIABLE: settings, "PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        return {**os.environ, **no_trackers, **own}

    def _run(self, words: list[str], settings: str, records: Records) -> int | None:
        """The command's exit status, or None if it had to be ended."""
        with open(self._scratch / "output", "wb") as output:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(words, env=self._environment(settings), start_new_session=True, **streams)
            try:
                return self._wait(process, records)
            finally:
                end_all(process, settings)

    def _wait(self, process: subprocess.Popen[bytes], records: Records) -> int | None:
        progress = (
            waiting_for
            if self._starts == 1 and self._name == "check"
            else lambda records: f"{len(records.events('update'))} steps"
        )
        began = last_line = time.monotonic()
        deadline, has_told_the_size = began + self._timeout, False
        while process.poll() is None and (now := time.monotonic()) < deadline:
            records.refresh()
            if records.ranks_with("refused") or _have_all_ended(records) or self.is_enough(records):
                return None
            if records.events("halted"):
                deadline = min(deadline, now + _OTHER_RANKS_SECONDS)
            if records.saves() and not has_told_the_size and self._starts == 1:
                has_told_the_size = True
                size, free = records.saves()[0].size / 2**20, shutil.disk_usage(self._scratch).free / 2**20
                self._say(
                    f"a save takes {size:,.2f} MiB. The check needs about ten times that in {self._scratch}, where "
                    f"{free:,.0f} MiB are free"
                )
            if now - last_line > _PROGRESS_SECONDS:
                last_line = now
                self._say(f"after {now - began:.0f} s: {progress(records)}")
            time.sleep(0.02)
        return process.returncode


def _have_all_ended(records: Records) -> bool:
    """Whether rank 0 has halted, and the others have recorded that update too."""
    if not records.events("halted"):
        return False
    last, world_size = records.events("done")[-1]
    return all(any(done >= last for done, _ in records.events("done", rank)[-1:]) for rank in range(world_size))


def _last_lines(path: Path) -> str:
    with open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 100_000))
        lines = file.read().decode(errors="replace").splitlines()
    # Under torchrun, its own summary would be all that is shown.
    launcher = next((n for n, line in enumerate(lines) if "distributed/elastic/multiprocessing/api.py:" in line), None)
    shown = lines[:launcher][-_LAST_LINES:] or lines[-_LAST_LINES:]
    return "\n".join(["Its output ends with:", *(f"  | {line}" for line in shown)]) if shown else "It printed nothing."

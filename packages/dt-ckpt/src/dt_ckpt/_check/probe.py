"""The ``Checkpointer`` that a script gets under the resume check. It writes ``Records``, and stops when told to."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, SupportsFloat

import torch
from torch import nn

from .._common import rank as _rank
from .._common.paths import local_path
from .._common.torch_internals import is_compiled_call
from .._files.trees import leaves
from .._run import checkpointer as _checkpointer
from .._state.saved import PER_RANK, STATE, name_of
from . import fingerprints
from .records import ENVIRONMENT_VARIABLE, Records, RunSettings
from .walk import UserCode, read_variables

_WAIT_TO_BE_KILLED_SECONDS = 60


class Checkpointer(_checkpointer.Checkpointer):
    """Only the first one that resumes, and may save, is watched."""

    _one_is_watched = False

    def __init__(self, directory: str | os.PathLike[str], state: Mapping[str, Any], **options: Any) -> None:
        self._settings = RunSettings(*json.loads(os.environ[ENVIRONMENT_VARIABLE]))
        self._records = Records(self._settings.records)
        self._last_step: int | None = None  # None unless this one is watched
        self._saves = 0
        is_in_scratch = Path(local_path(directory)).resolve().is_relative_to(self._settings.out)
        if not is_in_scratch and not options.get("read_only"):
            self._halt("refused", f"The script keeps its checkpoints in {directory}, which is not under {{out}}.")
        options.pop("mirror", None)  # the real run's mirror is left alone
        super().__init__(directory, state, **options)

    def resume(self, step: int | None = None, **options: Any) -> int:
        """Also starts the watch."""
        resumed = super().resume(step, **options)
        if not self._read_only and not Checkpointer._one_is_watched:
            Checkpointer._one_is_watched = True
            self._user = UserCode(sys._getframe(1))
            self._last_step = resumed
            self._records.write("resumed", _rank.rank(), resumed)
            self._watch_for_the_next_step(resumed)
        return resumed

    def save(self, step: int, *, metric: SupportsFloat | None = None) -> None:
        """A step's first save counts."""
        super().save(step, metric=metric)
        if self._last_step is None or step <= self._last_step:
            return
        self._last_step = int(step)
        self._saves += 1
        self._write_fingerprints(self._last_step)
        if self._saves == self._settings.saves:
            self.wait()
            self._meet("dt-ckpt check").run_on_first(lambda: None)  # all have then written their records
            self._halt("stopped", None)
        self._write_variables(f"at-save-{self._last_step}", sys._getframe(1))
        self._watch_for_the_next_step(self._last_step)

    def _write_fingerprints(self, step: int) -> None:
        saved = self._tracked.collect().saved
        values = [*leaves(saved.state, (STATE,)), *leaves(saved.per_rank, (PER_RANK,))]
        found = {}
        for path, value in values:
            name = name_of(path)
            if name in found:  # state has an entry of the same name
                name = f"{name} (in {path[0]})"
            found[name] = fingerprints.of_saved_value(value)
        self._records.write(f"save-{step}", _rank.rank(), found)

    def _write_variables(self, name: str, frame: FrameType, inputs: object = None) -> None:
        entries = [entry for section in self._tracked.sections.values() for entry in section.values()]
        self._records.write(name, _rank.rank(), read_variables(frame, self._user, entries, inputs))

    def _watch_for_the_next_step(self, step: int) -> None:
        _when_a_step_begins(lambda frame, inputs: self._write_variables(f"begun-{step}", frame, inputs))

    def _halt(self, name: str, content: object) -> NoReturn:
        """The check kills the command. An exit would let a shell script go on to its next line."""
        sys.stdout.flush()
        self._records.write(name, _rank.rank(), content)
        time.sleep(_WAIT_TO_BE_KILLED_SECONDS)
        os._exit(1)


def _when_a_step_begins(act: Callable[[FrameType, object], None]) -> None:
    """Act once: at the next forward pass that trains something, or else at the next backward pass.

    A profile function sees those calls from the outside. torch.compile would trace a forward hook or skip it, and so
    compile the two runs differently.
    """
    pid = os.getpid()
    module_call = nn.Module.__call__.__code__
    backward_calls = (torch.autograd.backward.__code__, torch.autograd.grad.__code__)

    def on_event(frame: FrameType, event: str, argument: object) -> None:
        if event != "call":
            return
        if os.getpid() != pid:  # a forked loader worker
            sys.setprofile(None)
            return
        code = frame.f_code
        if code is module_call:
            module = frame.f_locals["self"]
            is_trained = module.training and any(parameter.requires_grad for parameter in nn.Module.parameters(module))
            begins = is_trained and torch.is_grad_enabled()
        else:
            begins = code in backward_calls or (is_compiled_call(code) and torch.is_grad_enabled())
        if begins:
            sys.setprofile(None)
            act(frame, frame.f_locals.get("args"))

    sys.setprofile(on_event)

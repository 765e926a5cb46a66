"""Watches one process of the checked script from the inside, and writes ``Records``. ``startup.py`` installs it."""

from __future__ import annotations

import collections
import functools
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import fingerprints
from .loops import callers, loops_around
from .operations import OperationTracer
from .records import (
    ENVIRONMENT_VARIABLE,
    FORWARD,
    UPDATED,
    Framework,
    Loop,
    Moment,
    Records,
    Save,
    Script,
    Settings,
    Update,
)
from .saves import RunFolder
from .stops import StopChooser
from .torch_internals import has_compiled, never_compiled
from .tracing import Tracer
from .user_code import UserCode
from .walk import read_variables

_WAIT_TO_BE_KILLED_SECONDS = 60
_POLL_SECONDS = 0.001
_FRAMEWORKS: dict[str, Framework] = {
    "transformers": "transformers",
    "lightning": "lightning",
    "pytorch_lightning": "lightning",
}


def install() -> _Probe:
    """Start to watch this process. A ``Checkpointer`` reports to the result."""
    settings = Settings(**json.loads(os.environ[ENVIRONMENT_VARIABLE]))
    kind = _ComparedProbe if settings.is_compared else _UnbrokenProbe if settings.unbroken is None else _ResumedProbe
    probe = kind(settings)
    register_optimizer_step_pre_hook(never_compiled(probe.before_step))
    register_optimizer_step_post_hook(never_compiled(probe.after_step))
    probe.start()
    return probe


def _rank_and_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), 1


class _Probe:
    """What the probes of a compared, an unbroken and a resumed run have in common."""

    def __init__(self, settings: Settings, loops: list[Loop], update: int) -> None:
        self.tracer = Tracer(self, loops)
        self._settings, self._records = settings, Records(settings.records)
        self._update = update  # the number of the last one
        self._pause = 0
        self._moments: list[str] = []  # that have been reached in this pause
        self._depth = 0  # of optimizer steps within each other
        self._before = ""
        self._has_optimizer = False
        self._entries: list[object] = []  # of a Checkpointer's state
        self._saved_step: int | None = None  # as a Checkpointer was told
        self._has_checkpointer = False
        self._written: collections.deque[object] = collections.deque(maxlen=3)  # what torch.save has last been given
        self._operations: OperationTracer | None = None
        self._script: Script | None = None

    def start(self) -> None:
        self.tracer.start()
        self._trace_if_due(0)

    def _trace_if_due(self, update: int) -> None:
        if self._settings.traced_after == update:
            self._operations = OperationTracer(self._user)

    @functools.cached_property
    def _user(self) -> UserCode:
        return UserCode(vars(sys.modules["__main__"]))

    def _log(self, kind: str, content: object = None) -> None:
        self._records.log(_rank_and_size()[0], kind, content)

    def _halt(self, kind: str, content: object = None) -> NoReturn:
        """The check kills the command. An exit would let a shell script continue to its next line."""
        sys.stdout.flush()
        self._log(kind, content)
        time.sleep(_WAIT_TO_BE_KILLED_SECONDS)
        os._exit(1)

    # Moments

    def _reach(self, name: str, frame: FrameType, inputs: object = None) -> None:
        if name in self._moments:
            return
        moment = Moment(self._update, self._pause, name, is_recorded=self._wants_variables(name))
        if moment.is_recorded:
            variables = read_variables(frame, self._user, self._entries, inputs, self._written)
            self._records.write_variables(_rank_and_size()[0], moment, variables)
            self._log("moment", moment)
        self._moments.append(name)

    def _wants_variables(self, name: str) -> bool:
        raise NotImplementedError

    def _begin_pause(self) -> None:
        self._pause, self._moments = self._pause + 1, []
        self.tracer.start()

    def on_loop(self, loop: Loop, frame: FrameType, *, is_leaving: bool) -> None:
        self._reach(f"{'the exit from' if is_leaving else 'a round of'} {loop.file}:{loop.header}", frame)

    def on_loader(self, loader: object) -> None:
        pass

    def on_torch_save(self, content: object) -> None:
        self._written.append(content)

    def on_forward(self, frame: FrameType, inputs: object) -> None:
        self._reach(FORWARD, frame, inputs)

    # Updates

    def before_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._halt(
                "refused",
                "The script captures optimizer.step() in a CUDA graph, whose replays the check cannot watch. Turn the "
                "capture off for the check.",
            )
        self._depth += 1
        if self._depth == 1:
            self._before = "" if self._settings.is_compared else self._checksum_of(optimizer)
            if self._operations is not None:
                self._operations.before_step(optimizer)

    def after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._has_optimizer = True
            if self._operations is not None and (trace := self._operations.finish(optimizer)):
                self._records.write_trace(_rank_and_size()[0], trace)
            self._operations = None
            self._note_update(self._checksum_of(optimizer), id(optimizer), sys._getframe())
            self._trace_if_due(self._update)

    def _checksum_of(self, optimizer: Optimizer) -> str:
        """Of two compared programs, only one may give its optimizer the frozen parameters too."""
        parameters = [each for group in optimizer.param_groups for each in group["params"] if not is_lazy(each)]
        if self._settings.is_compared:
            parameters = [each for each in parameters if each.grad is not None] or parameters
        return fingerprints.of_weights(parameters)

    def _end_the_update(self, *, is_last: bool = False) -> None:
        self._log("done", [self._update, _rank_and_size()[1]])
        if is_last or self._update >= (self._settings.last_update or math.inf):
            self._halt("halted")

    def _note_update(self, after: str, optimizer: int, frame: FrameType) -> None:
        raise NotImplementedError

    # What a Checkpointer tells

    def created(self, folder: Path) -> None:
        self._has_checkpointer = True
        if not folder.resolve().is_relative_to(self._settings.out):
            advice = "Put {out} where the command takes the run's folder."
            self._halt("refused", f"The script keeps its checkpoints in {folder}, which is not under {{out}}. {advice}")

    def resumed(self, step: int, entries: list[object]) -> None:
        self._entries = entries
        if not self._has_optimizer:
            self._before = f"{step} {_checksum_of_entries(entries)}"

    def saved(self, step: int, entries: list[object]) -> None:
        self._entries, self._saved_step = entries, step
        after = "" if self._has_optimizer else f"{step} {_checksum_of_entries(entries)}"
        if after and after != self._before and not _has_an_optimizer(entries):  # its saves then count as its updates
            self._note_update(after, 0, sys._getframe())
            self._before = after
        if FORWARD in self._moments:
            self._begin_pause()


def _leaves(value: object) -> list[object]:
    found, seen = [value], {id(value)}
    for each in found:  # it grows
        if not isinstance(each, dict | list | tuple | collections.deque):
            continue
        for item in each.values() if isinstance(each, dict) else each:
            if id(item) not in seen:
                seen.add(id(item))
                found.append(item)
    return found


def _checksum_of_entries(entries: list[object]) -> str:
    values = _leaves([dict(entry.state_dict()) if isinstance(entry, torch.nn.Module) else entry for entry in entries])
    return fingerprints.of_weights(value for value in values if isinstance(value, torch.Tensor))


def _has_an_optimizer(entries: list[object]) -> bool:
    return any(isinstance(value, Optimizer) for value in _leaves(entries))


class _ComparedProbe(_Probe):
    """It records only the weights."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, loops=[], update=0)

    def start(self) -> None:
        self._trace_if_due(0)

    def _note_update(self, after: str, optimizer: int, frame: FrameType) -> None:
        self._update += 1
        if (script := Script(_rank_and_size()[1], "torch", has_compiled(), False, [])) != self._script:
            self._script = script
            self._log("script", script)
        self._log("update", Update(self._update, "", after))
        self._end_the_update()


class _UnbrokenProbe(_Probe):
    """It copies the run's folder after each save, and records the variables from there until the next update.

    Rank 0 watches the folder. The other ranks wait for it at each moment, to learn whether there has been a save.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, loops=[], update=0)
        self._is_recording = False  # whether there has been a save since the last update
        self._steps: collections.Counter[int] = collections.Counter()  # by optimizer
        self._training_loader = 0  # its id
        self._has_persistent_workers = False
        self._epochs, self._has_ended_an_epoch, self._has_gradients = 0, False, False
        self._saves = 0
        self._spare_copies: collections.deque[Path] = collections.deque()

    @functools.cached_property
    def _folder(self) -> RunFolder:
        return RunFolder(self._settings.out)

    @functools.cached_property
    def _chooser(self) -> StopChooser:
        return StopChooser(self._settings)

    def _end_an_epoch(self) -> None:
        self._epochs += not self._has_ended_an_epoch
        self._has_ended_an_epoch = True

    def on_loop(self, loop: Loop, frame: FrameType, *, is_leaving: bool) -> None:
        if is_leaving:
            self._end_an_epoch()
        super().on_loop(loop, frame, is_leaving=is_leaving)

    def on_loader(self, loader: object) -> None:
        if self._update == 0:
            self._training_loader = id(loader)
            self._has_persistent_workers = bool(getattr(loader, "persistent_workers", False))
        elif id(loader) == self._training_loader:
            self._end_an_epoch()

    def on_forward(self, frame: FrameType, inputs: object) -> None:
        super().on_forward(frame, inputs)
        self._has_gradients = True

    def _wants_variables(self, name: str) -> bool:
        if self._update == 0:
            return name == FORWARD  # to tell later what is constant
        if name != UPDATED:
            self._look_for_a_save(name)
        return self._is_recording

    def _look_for_a_save(self, name: str) -> None:
        rank, size = _rank_and_size()
        self._folder.wait_for_threads()
        here = [self._pause, name]
        if size > 1:
            self._log("arrived", here)
        if rank > 0:
            self._wait_until(lambda: self._has_passed("decided", 0, here))
            decisions = reversed(self._records.events("decided"))
            self._is_recording |= next((event[2] for event in decisions if event[:2] == here), False)
            return
        if self._folder.has_new_save():
            self._wait_until(lambda: all(self._has_passed("arrived", other, here) for other in range(1, size)))
            self._folder.wait_until_whole()
            self._note_save()
        if size > 1:
            self._log("decided", [*here, self._is_recording])

    def _has_passed(self, kind: str, rank: int, here: list[Any]) -> bool:
        """A rank that takes another way through the script is waited for only until its next forward pass."""
        latest = self._records.events(kind, rank)[-50:]
        return any(event[:2] in (here, [here[0], FORWARD]) or event[0] > here[0] for event in latest)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        self._records.refresh()
        while not condition():
            time.sleep(_POLL_SECONDS)
            self._records.refresh()

    def _note_save(self) -> None:
        self._saves, self._is_recording = self._saves + 1, True
        step = max(self._steps.values()) if self._saved_step is None else self._saved_step
        is_chosen = self._chooser.choose(step, self._epochs, ends_an_epoch=self._has_ended_an_epoch)
        size = self._folder.copy_to(copy := self._records.copy_of(self._saves))
        save = Save(
            number=self._saves,
            step=step,
            update=self._update,
            pause=self._pause,
            moments_before=list(self._moments),
            is_chosen=is_chosen,
            ends_an_epoch=self._has_ended_an_epoch,
            has_gradients=self._has_gradients,
            size=size,
            path=self._folder.path_of_the_save(),
        )
        self._log("save", save)
        if not is_chosen:  # the latest few are kept, since the check resumes from the last one that a step follows
            self._spare_copies.append(copy)
            if len(self._spare_copies) > 3:
                shutil.rmtree(self._spare_copies.popleft())

    def created(self, folder: Path) -> None:
        super().created(folder)
        self._folder.has_new_save()  # what is there now is no save

    def saved(self, step: int, entries: list[object]) -> None:
        last = self._update
        super().saved(step, entries)
        if self._update > last:
            self._look_for_a_save("a save that counts as an update")

    def before_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._update == 0:
            self._folder.has_new_save()  # a save before the first step is not one to resume from
        elif self._depth == 0 and _rank_and_size()[1] == 1:
            self._look_for_a_save("the start of an update")  # there may have been one between two microbatches
        super().before_step(optimizer, args, kwargs)

    def _note_update(self, after: str, optimizer: int, frame: FrameType) -> None:
        self._update += 1
        self._steps[optimizer] += 1
        self._describe_the_script(frame)
        self._log("update", Update(self._update, self._before, after))
        self._reach(UPDATED, frame)
        may_end = self._is_recording and _rank_and_size()[0] == 0 and self._settings.last_update is None
        self._end_the_update(is_last=may_end and self._chooser.has_enough())
        self._is_recording = self._has_ended_an_epoch = self._has_gradients = False
        self._begin_pause()

    def _describe_the_script(self, frame: FrameType) -> None:
        """It is done at each optimizer's first step, since two may be in different loops."""
        if self._script is not None and 1 not in self._steps.values() and self._script.is_compiled == has_compiled():
            return
        frames = list(callers(frame))[::-1]
        for loop in (loop for each in frames if self._user.has_globals(each.f_globals) for loop in loops_around(each)):
            if loop not in self.tracer.loops:
                self.tracer.loops.append(loop)
        packages = [str(each.f_globals.get("__name__")).partition(".")[0] for each in frames]
        framework: Framework = "accelerate" if "accelerate" in packages else "torch"
        framework = next((_FRAMEWORKS[name] for name in packages if name in _FRAMEWORKS), framework)
        framework = "dt" if self._has_checkpointer else framework
        self._script = Script(
            _rank_and_size()[1], framework, has_compiled(), self._has_persistent_workers, self.tracer.loops
        )
        self._log("script", self._script)


class _ResumedProbe(_Probe):
    """It finds its place in the unbroken run by its weights, and records the variables where that run has."""

    def __init__(self, settings: Settings) -> None:
        self._unbroken = Records(settings.unbroken or "")
        self._unbroken.refresh()
        script = self._unbroken.script()
        super().__init__(settings, script.loops if script else [], update=-1)
        last = settings.last_update
        recorded = [moment.update for moment in self._unbroken.moments(0) if moment.name == UPDATED]
        self._compared = {settings.saved_after + 1, last or max(recorded, default=0)}  # the updates
        self._has_read = False
        sys.addaudithook(self._on_audit)

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not self._has_read and arguments[1] == "r" and isinstance(arguments[0], str | Path):
            path = os.path.abspath(arguments[0])
            if path.startswith(os.path.join(self._settings.out, "")) and os.path.isfile(path):
                self._has_read = True
                self._log("read")

    def _wants_variables(self, name: str) -> bool:
        return self._update < 0 or (name == UPDATED and self._update in self._compared)

    def _note_update(self, after: str, optimizer: int, frame: FrameType) -> None:
        if self._update < 0:
            expected = self._settings.saved_after + 1
            updates = self._unbroken.updates(_rank_and_size()[0])
            alike = [update.number for update in updates if update.before == self._before]
            self._update = min(alike, key=lambda number: abs(number - expected), default=expected) - 1
        self._update += 1
        self._log("update", Update(self._update, self._before, after))
        self._reach(UPDATED, frame)
        self._end_the_update()
        self._pause, self._moments = self._pause + 1, []
        sys.settrace(None)

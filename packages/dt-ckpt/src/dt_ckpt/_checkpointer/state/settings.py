"""The settings of optimizers and schedulers: noticing that the program has changed them, and ``keep_settings``.

A run *follows* the settings that its objects were built with when it started, or when it last kept new ones. Each
checkpoint records those. So ``keep_settings`` acts only where the program now builds something else, and whatever else
the run has done to its optimizer comes back as usual, at this resume and at every later one.
"""

from __future__ import annotations

import copy
import functools
import warnings
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..._core.errors import truncated_list
from ..._torch_files.trees import SCALARS, KeyPath, leaves
from .. import torch_internals
from .built import Program
from .handlers.optimizers import holder_of_moments, place_step_counts
from .handlers.stateful import is_stateful
from .nodes import Built, Match, Node, Resume, Write
from .saved import STATEFUL, SavedState, Settings, name_of

_LONGEST_TEXT = 80
_PLATEAU_SETTINGS = {"mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "min_lrs", "eps"}


class FollowedSettings:
    """The settings that the program has built, and those that the run follows."""

    def __init__(self, program: Program) -> None:
        self._as_built = {built: describe(tunable) for built, tunable in _tunables(program.stateful).items()}
        self._followed = dict(self._as_built)

    @property
    def has_any(self) -> bool:
        """Whether the program has an optimizer or a scheduler."""
        return bool(self._as_built)

    def record(self, stateful: Mapping[KeyPath, Node], saved: SavedState) -> None:
        """Add the followed settings to a save."""
        for path, node in stateful.items():
            if (built := node.baseline or node.replaces) in self._followed and built.cls is type(node.value):
                saved.layout.settings[path] = self._followed[built]

    def check(self, matches: list[Match], resume: Resume) -> tuple[set[int], list[Write]]:
        """Refuse a restore that would undo an edit of the program, unless ``keep_settings`` names the object.

        Returns the ids of the schedulers that must not be loaded, and the writes that come after all loading.
        """
        by_target = {id(match.target): match for match in matches if match.handler.kind == STATEFUL}
        tunables = _tunables(self._as_built)
        matched = {built: by_target[id(built.value)] for built in tunables if id(built.value) in by_target}
        states = {built: match.stored for built, match in matched.items()}
        saved = {built: resume.saved.layout.settings.get(match.path, {}) for built, match in matched.items()}
        followed, replayed, writes = dict(self._followed), set[int](), []
        for unit in _units(tunables):
            if any(resume.request.keeps(built.path) for built in unit):
                keeper = _Keeper(unit, self._as_built, saved, states)
                replayed.update(id(built.value) for built in keeper.replayed)
                writes.append(Write(keeper.apply))
                followed.update({built: self._as_built[built] for built in unit})
                continue
            for built in filter(matched.__contains__, unit):
                followed[built] = saved[built]
                if changes := _changes(saved[built], self._as_built[built]):
                    name = name_of(built.path)
                    raise ValueError(
                        f"the restore would undo this program's settings of {name!r}: {truncated_list(changes, 3)}. To "
                        f"use this program's, pass resume(keep_settings=[{name!r}]). To continue with the "
                        "checkpoint's, change them back."
                    )
        return replayed, [*writes, Write(functools.partial(setattr, self, "_followed", followed))]


def _tunables(stateful: Iterable[Built]) -> dict[Built, Any]:
    tunables = {built: tunable_in(built.value) for built in stateful}
    return {built: tunable for built, tunable in tunables.items() if tunable is not None}


def tunable_in(value: Any) -> Optimizer | LRScheduler | None:
    """The value if it is an optimizer or a torch scheduler, or the scheduler whose state dict it gives as its own."""
    if isinstance(value, Optimizer | LRScheduler):
        return value
    if isinstance(value, nn.Module) or not is_stateful(value):
        return None
    inner = [each for each in getattr(value, "__dict__", {}).values() if issubclass(type(each), LRScheduler)]
    if len(inner) == 1 and isinstance(state := value.state_dict(), Mapping):
        return inner[0] if state.keys() == inner[0].state_dict().keys() else None
    return None


def _class_of(value: Any) -> str:
    return type(holder_of_moments(value)).__name__


def _text(value: object) -> str:
    """Only the numbers and words in a value, because other things have no text that is the same in each process."""
    if isinstance(value, Tensor) or type(value) in SCALARS:
        text = repr(value.tolist() if hasattr(value, "tolist") else value)
    elif isinstance(value, dict):
        text = "{" + ", ".join(f"{_text(key)}: {_text(item)}" for key, item in value.items()) + "}"
    elif isinstance(value, list | tuple):
        text = "[" + ", ".join(map(_text, value)) + "]"
    else:
        text = "..."
    if len(text) > _LONGEST_TEXT:  # a learning rate for every step, say
        return f"{text[:_LONGEST_TEXT]}... (CRC {zlib.crc32(text.encode()):08x})"
    return text


def _group_settings(optimizer: Optimizer) -> dict[str, tuple[int, str]]:
    """Each setting's group number and key, by its name."""
    return {
        f"param_groups.{number}.{key}": (number, key)
        for number, group in enumerate(optimizer.param_groups)
        for key in group
        if key not in ("params", "param_names")
    }


def describe(value: Optimizer | LRScheduler) -> Settings:
    """Read the object's present settings."""
    described = {"class": _class_of(value)}
    if isinstance(value, Optimizer):
        groups = value.param_groups
        return described | {name: _text(groups[number][key]) for name, (number, key) in _group_settings(value).items()}
    parts = torch_internals.inner_schedulers(value)
    for name, item in value.state_dict().items():
        is_states_of_parts = bool(parts) and isinstance(item, list) and all(isinstance(x, dict) for x in item)
        if not is_states_of_parts:
            described[name] = _text(item)
    for number, function in enumerate(getattr(value, "lr_lambdas", ())):
        if isinstance(function, functools.partial):  # as in the schedules of transformers
            described.update({f"lr_lambdas.{number}.{name}": _text(item) for name, item in function.keywords.items()})
    for number, part in enumerate(parts):
        described.update({f"schedulers.{number}.{name}": text for name, text in describe(part).items()})
    return described


def _changes(followed: Settings, built: Settings) -> list[str]:
    """What differs, in words. A setting that only one side has, as of a group that was added, does not count."""
    return [
        f"{name} is {followed[name]} in the checkpoint's run and {now} here"
        for name, now in built.items()
        if name in followed and followed[name] != now and not _equal_numbers(followed[name], now)
    ]


def _equal_numbers(a: str, b: str) -> bool:
    try:
        return float(a) == float(b)
    except ValueError:
        return False


def _optimizer_of(value: Any) -> Optimizer:
    optimizer: Optimizer = value if isinstance(value, Optimizer) else value.optimizer
    return optimizer


def _units(objects: Mapping[Built, object]) -> list[dict[Built, Any]]:
    """Each optimizer together with its schedulers. They write to the same groups, so they are kept as one."""
    by_groups: dict[int, dict[Built, Any]] = {}
    for origin, value in objects.items():
        by_groups.setdefault(id(_optimizer_of(value).param_groups), {})[origin] = value  # a wrapper has them too
    return list(by_groups.values())


class _Replay(NamedTuple):
    scheduler: LRScheduler
    steps: int


class _Keeper:
    """Keeps the built settings of one optimizer and its schedulers. Make it before the restore, and apply it after.

    Args:
        unit: The objects by origin.
        built: Their settings as this program built them.
        followed: Those that the checkpoint's run followed, as far as it says.
        stored: The checkpoint's state dicts, by origin.

    Attributes:
        replayed: The origins of the schedulers that must not be loaded, since they are stepped instead.
    """

    def __init__(
        self,
        unit: Mapping[Built, Any],
        built: Mapping[Built, Settings],
        followed: Mapping[Built, Settings],
        stored: Mapping[Built, Any],
    ) -> None:
        self._optimizer = _optimizer_of(next(iter(unit.values())))
        changed = {origin: _names_that_differ(built[origin], followed.get(origin, {})) for origin in unit}
        schedulers = {origin: value for origin, value in unit.items() if _can_replay(value)}
        changed_names = {name for names in changed.values() for name in names}
        lr_changed = any(name.endswith((".lr", ".initial_lr")) for name in changed_names)
        scheduler_changed = bool(schedulers) and (lr_changed or any(changed[origin] for origin in schedulers))
        is_fresh = all(describe(value) == built[origin] for origin, value in schedulers.items())
        if scheduler_changed and not is_fresh:
            raise ValueError("keep_settings needs schedulers that have not been stepped. Use it in the first resume().")
        is_alone = sum(isinstance(value, LRScheduler) for value in unit.values()) == 1
        may_have_changed = is_alone and is_fresh and any(map(_calls_users_code, schedulers.values()))
        self.replayed: set[Built] = set()
        self._replays: list[_Replay] = []
        if scheduler_changed or may_have_changed:
            self.replayed = set(schedulers)
            self._replays = _plan_replays(unit, stored)
        self._group_values = {}
        for name, (number, key) in _group_settings(self._optimizer).items():
            if name in changed_names or (self.replayed and key in ("lr", "initial_lr")):
                self._group_values[number, key] = copy.deepcopy(self._optimizer.param_groups[number][key])
        self._attributes = []
        for origin, value in unit.items():
            if isinstance(value, ReduceLROnPlateau):  # its position depends on past metrics, so it is loaded
                names = _PLATEAU_SETTINGS.intersection(changed[origin])
                self._attributes += [(value, name, copy.deepcopy(getattr(value, name))) for name in names]

    def apply(self) -> None:
        """Put the settings back, and step the schedulers to where they were."""
        for (number, key), value in self._group_values.items():
            group = self._optimizer.param_groups[number]
            if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                group[key].detach().copy_(value)
            else:
                group[key] = value
        for number in {number for number, key in self._group_values if key in ("fused", "capturable")}:
            place_step_counts(self._optimizer, number)
        for scheduler, name, value in self._attributes:
            setattr(scheduler, name, value)
        steps = max((replay.steps for replay in self._replays), default=0)  # they all have the same
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")  # that it should have been called first
            for _ in range(steps):
                for replay in self._replays:
                    replay.scheduler.step()


def _plan_replays(unit: Mapping[Built, Any], stored: Mapping[Built, Any]) -> list[_Replay]:
    """Count the steps of each scheduler. The counts tell their order only if the run stepped them together."""
    stepped = {}
    for origin, value in unit.items():
        is_saved_scheduler = isinstance(value, LRScheduler) and origin in stored
        if is_saved_scheduler and (steps := _position(stored[origin]) - _position(value.state_dict())) > 0:
            stepped[name_of(origin.path)] = _Replay(value, steps)
    replays = list(stepped.values())
    if len({replay.steps for replay in replays}) > 1 or not all(_can_replay(replay.scheduler) for replay in replays):
        counts = " and ".join(f"{name!r} {replay.steps} times" for name, replay in stepped.items())
        raise ValueError(
            f"keep_settings cannot work out the new learning rate, since the run has stepped {counts}. It can replay "
            "only schedulers that were stepped equally often, and no ReduceLROnPlateau. Leave keep_settings out and "
            "build them as before. After resume(), set each group's lr and each scheduler's base_lrs yourself."
        )
    return replays


def _names_that_differ(built: Settings, followed: Settings) -> list[str]:
    return [name for name in built if followed.get(name) != built[name]]


def _can_replay(value: object) -> bool:
    return isinstance(value, LRScheduler) and not isinstance(value, ReduceLROnPlateau)


def _calls_users_code(scheduler: LRScheduler) -> bool:
    """Its settings may then be inside a function, where no change can be seen."""
    parts: Iterable[LRScheduler] = torch_internals.inner_schedulers(scheduler)
    is_torchs_own = type(scheduler).__module__.startswith("torch.optim.")
    return not is_torchs_own or torch_internals.has_function(scheduler) or any(map(_calls_users_code, parts))


def _position(state: Mapping[str, Any]) -> int:
    """How many times a scheduler has been stepped. A ChainedScheduler leaves the count to its parts."""
    counts = [value for keys, value in leaves(state) if keys[-1:] == ("last_epoch",)]
    count = state.get("last_epoch", counts[0] if counts else None)
    if not isinstance(count, int | float):
        raise ValueError("keep_settings cannot tell how far the scheduler had come: its state has no last_epoch.")
    return int(count)

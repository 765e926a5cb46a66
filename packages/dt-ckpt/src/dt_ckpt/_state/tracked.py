"""The user's ``state`` and ``per_rank``, from one save or resume to the next."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .._common.errors import truncated_list
from .._common.torch_internals import module_versions
from .._files.format import PRIVATE
from .._files.save import check_saveable
from .._files.trees import SCALARS, KeyPath, is_sharded, leaves
from .._files.unread import Unread
from . import edits, gradients, memory
from .built import Built
from .collect import Collector
from .direct_reads import plan_reads
from .handlers import optimizers
from .handlers.objects import attributes_of
from .handlers.stateful import optimizers_in
from .handlers.table import Table
from .plan import Plan, Request, Step
from .saved import CONSTANT, ENUM, FROZEN, PER_RANK, STATE, TUPLE, SavedState, is_within, name_of
from .settings import FollowedSettings
from .steps import StepWatcher

RESERVED = ("step", PRIVATE)
# Keys of the state dicts of an optimizer, a scheduler and a GradScaler.
_TELLTALE_KEYS = ({"state", "param_groups"}, {"last_epoch", "base_lrs"}, {"scale", "_growth_tracker"})
_ADVICE = (
    "Its state is not in Python attributes, or it has none to save. Give it state_dict() and load_state_dict(), or "
    "give them to the object that holds it, or keep it outside the state"
)


class Collected(NamedTuple):
    """One rank's state at the moment of a save. It shares memory with the live objects."""

    saved: SavedState
    is_sharded: bool
    parameters: list[KeyPath]  # the tensors to look for NaN in
    partitioned: list[KeyPath]  # the optimizers in ``state`` of which each rank has only its share


class TrackedState:
    """Holds the user's own mappings, so that an entry which is added later is saved too.

    Attributes:
        sections: Those mappings, by ``STATE`` and ``PER_RANK``.
        built: What the program had put into them when the run began: at the first resume, if there was one.
    """

    def __init__(self, state: Mapping[str, object], per_rank: Mapping[str, object]) -> None:
        self.sections = {STATE: state, PER_RANK: per_rank}
        for argument, entries in self.sections.items():
            _check_entries(argument, entries)
        self.watcher = StepWatcher()
        weakref.finalize(self, self.watcher.stop)
        self._has_begun = self._is_rollback = False
        _check_saveable(self._survey().saved)

    def _survey(self) -> Collector:
        self.built = Built()
        survey = Collector(Table().for_value, self.built, self.watcher, is_survey=True)
        survey.collect(self.sections)
        self.built.stateful = set(survey.stateful)
        self.built.views = memory.find_views(survey.arrays)
        tensors = gradients.leaf_tensors(survey.arrays)
        self.built.requires_grad = {path: tensor.requires_grad for path, tensor in tensors.items()}
        self._settings = FollowedSettings(self.built)
        self._watch(survey.stateful)
        return survey

    def _watch(self, stateful: Mapping[KeyPath, object]) -> None:
        wrapped = [optimizer for value in stateful.values() for optimizer in optimizers_in(value)]
        self.watcher.watch(wrapped, [value for value in stateful.values() if isinstance(value, nn.Module)])

    def entries(self) -> list[object]:
        """The objects in ``state`` and ``per_rank``."""
        return [entry for section in self.sections.values() for entry in section.values()]

    def begin_resume(self, keep_settings: list[str]) -> None:
        """Call at each ``resume``. What the program has built up to the first one counts as its own."""
        self._is_rollback, self._has_begun = self._has_begun, True
        if not self._is_rollback:
            self._survey()
        entries = [name for entries in self.sections.values() for name in entries]
        for name in keep_settings:
            if name not in self._settings.names and not name.startswith(tuple(f"{entry}." for entry in entries)):
                known = truncated_list([repr(known) for known in self._settings.names]) or "there are none"
                raise ValueError(
                    f"keep_settings names {name!r}, which is not one of the optimizers and torch schedulers in the "
                    f"state: {known}."
                )

    def collect(self) -> Collected:
        """Ask the objects for their state, and refuse what could not be loaded again."""
        self._has_begun = True
        for argument, entries in self.sections.items():
            _check_names(argument, entries)
        walk = Collector(Table().for_value, self.built, self.watcher)
        saved = walk.collect(self.sections)
        layout = saved.layout
        _check_saveable(saved)
        tensors = gradients.leaf_tensors(walk.arrays)
        gradients.collect(tensors, self.built, self.watcher, saved)
        layout.built = self.built.listed | layout.built
        layout.views = memory.record_views(walk.arrays, walk.inner_arrays, self.built)
        self._settings.record(saved, walk.stateful)
        paths = {id(tensor): path for path, tensor in reversed(tensors.items())}
        for path, value in walk.stateful.items():
            if isinstance(value, Optimizer) and path in layout.records:
                layout.records[path]["parameters"] = optimizers.name_parameters(value, paths)
        self._watch(walk.stateful)
        arrays = walk.arrays | walk.inner_arrays
        return Collected(
            saved=saved,
            is_sharded=any(is_sharded(array) for path, array in arrays.items() if path[0] == STATE),
            parameters=[
                path for path, tensor in tensors.items() if tensor.requires_grad or type(tensor) is nn.Parameter
            ],
            partitioned=[
                path for path, value in walk.stateful.items() if path[0] == STATE and optimizers.is_zero(value)
            ],
        )

    def walk_before_restore(self) -> Collector:
        """Walk over the objects before a restore. Those that have no state to give before their first step are None."""
        collector = Collector(Table().for_value, self.built, self.watcher, tolerated=(Exception,))
        collector.collect(self.sections)
        return collector

    def plan_restore(
        self, saved: SavedState, unread: Unread, request: Request, changes: list[edits.Change], fresh: list[KeyPath]
    ) -> Plan:
        """Check all that can be checked without changing anything. The paths in ``fresh`` are not restored."""
        if edits.holds_an_old_value(saved, changes):
            edits.apply(saved, self.walk_before_restore().saved, changes, self._settings.names, request.keep_settings)
        plan = Plan(Table(), saved, self.built, self.watcher, request, fresh)
        plan.is_evaluator = request.is_read_only and not self._settings.names
        plan.live = self.walk_before_restore().saved if self._is_rollback else None
        plan.reads = plan_reads(unread, saved, self.built)
        for section, entries in self.sections.items():
            plan.add_section(section, entries)
        arrays = plan.module_tensors | plan.arrays
        tensors = gradients.leaf_tensors(arrays)
        by_name = {name_of(path): tensor for path, tensor in tensors.items()}
        for path, value in plan.restored.items():
            if isinstance(value, Optimizer):
                optimizers.check_parameters(value, path, plan, by_name)
        self._settings.plan(plan)
        _plan_memory(plan, arrays)
        if not plan.is_evaluator:
            plan.steps.append(Step(None, functools.partial(gradients.restore, tensors, self.built, saved)))
        plan.steps.append(Step(None, functools.partial(self._watch, plan.restored)))
        if not self._is_rollback:
            plan.steps.append(Step(None, self.watcher.note_modes))
        return plan


def _plan_memory(plan: Plan, arrays: dict[KeyPath, Any]) -> None:
    """Separate tensors before anything is written to them, and join them once all is."""
    inner = {path: value for path, value in plan.inner.items() if isinstance(value, memory.Array)}
    live = {path: array for path, array in arrays.items() if plan.built.origin_of(array, path)} | inner
    views = plan.saved.layout.views
    first_steps = []
    for path, owner in memory.to_separate(live, views).items():
        tensor = live[path]
        if tensor is live[owner] or not isinstance(tensor, Tensor):
            raise _tied(path, owner)
        first_steps.append(Step(tensor, functools.partial(memory.separate, tensor)))
        if path in inner:
            first_steps.append(Step(tensor, functools.partial(_check_separated, plan, path, owner, live[owner])))
    plan.steps[:0] = first_steps
    for path, view in views.items():
        if view["is_new"] and isinstance(arrays.get(path), Tensor) and view["owner"] in arrays:
            plan.steps.append(
                Step(arrays[path], functools.partial(memory.join, arrays[path], arrays[view["owner"]], view))
            )


def _check_separated(plan: Plan, path: KeyPath, owner: KeyPath, owner_array: memory.Array) -> None:
    """An object's state dict may give a view of its tensor, so that separating that has had no effect."""
    holder = max((outer for outer in plan.restored if is_within(path, outer)), key=len)
    state = dict(leaves(plan.restored[holder].state_dict(), holder, skip=SCALARS))
    if memory.find_views({owner: owner_array, path: state[path]}):  # type: ignore[dict-item]
        raise _tied(path, owner)


def _tied(path: KeyPath, owner: KeyPath) -> ValueError:
    return ValueError(
        f"{name_of(owner)} and {name_of(path)} are tied here but were saved apart, so one would overwrite the other. "
        "Give each its own tensor before resume(), as with .clone()."
    )


def _check_names(argument: str, entries: Mapping[str, object]) -> None:
    reserved = RESERVED if argument == STATE else ()
    for name in entries:
        if not isinstance(name, str) or name in reserved:
            others = f" other than {truncated_list(reserved)}" if reserved else ""
            raise ValueError(f"{argument} cannot use the name {name!r}. Use a string{others}.")


def _check_entries(argument: str, entries: Mapping[str, object]) -> None:
    """Refuse entries that a resume could not reach, since the caller may not have kept the mapping."""
    if not isinstance(entries, Mapping):
        raise TypeError(
            f"{argument} must map names to objects, like {{'model': model}}; got a {type(entries).__name__}."
        )
    _check_names(argument, entries)
    for name, value in entries.items():
        if isinstance(value, Generator):
            raise TypeError(
                f"{argument}[{name!r}] is a Python generator, which cannot be saved. For parameters(), pass the "
                "module itself or dict(module.named_parameters())."
            )
        if _is_immutable(value):
            raise TypeError(
                f"{argument}[{name!r}] is a {type(value).__name__}, which cannot be restored in place. Put it into a "
                f"dict that the loop reads it from, such as progress = {{{name!r}: ...}}, and pass that dict."
            )
        if isinstance(value, dict) and _is_state_dict(value):
            raise TypeError(f"{argument}[{name!r}] is the result of state_dict(). Pass the object itself.")


def _is_immutable(value: Any) -> bool:
    """Whether it is, or holds, a constant that only its container could be given another value for."""
    kind = Table().for_value(value).kind
    if kind in (TUPLE, FROZEN):
        parts = list(value if kind == TUPLE else attributes_of(value).values())
        return not parts or any(map(_is_immutable, parts))
    return kind in (CONSTANT, ENUM)


def _is_state_dict(value: dict[str, object]) -> bool:
    return module_versions(value) is not None or any(keys <= value.keys() for keys in _TELLTALE_KEYS)


def _check_saveable(saved: SavedState) -> None:
    check_saveable(saved.state, sharded=True, advice=_ADVICE)
    check_saveable(saved.per_rank, advice=_ADVICE)
    for path, value in saved.attributes.items():
        if type(value) not in SCALARS:
            check_saveable({name_of(path): value}, sharded=path[0] == STATE, advice=_ADVICE)

"""The user's ``state`` and ``per_rank``, from one save or resume to the next."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._common.errors import truncated_list
from .._common.torch_internals import module_versions
from .._files.format import PRIVATE
from .._files.save import check_saveable
from .._files.trees import SCALARS, Where, children, is_sharded, leaves, value_at
from .._files.unread import Unread
from . import fit, optimizers, records, settings, sharing
from .changes import Change, holds_old_setting, settings_overwritten, warn_of_overwritten_config
from .context import Context, Notice, modes_of, signature
from .direct_reads import plan_reads
from .layout import PER_RANK, STATE, Layout, name_of
from .restore import Restore
from .walk import Walk, is_mutable

RESERVED = ("step", PRIVATE)
# Keys of the state dicts of an optimizer, a scheduler and a GradScaler.
_TELLTALE_KEYS = ({"state", "param_groups"}, {"last_epoch", "base_lrs"}, {"scale", "_growth_tracker"})
_ADVICE = (
    "Give it state_dict() and load_state_dict(), keep its values in a dict or a dataclass, or pass its class to "
    "torch.serialization.add_safe_globals"
)


class Collected(NamedTuple):
    """One rank's state at the moment of a save. It shares memory with the live objects."""

    sections: dict[str, dict[str, Any]]
    layout: Layout
    sharded: bool
    parameters: list[Where]  # the places to look for NaN at
    partitioned: list[Where]  # the optimizers in ``state`` of which each rank has only its share
    warnings: list[Notice]


class Request(NamedTuple):
    """What the caller of ``resume`` has asked for."""

    allow_missing: list[str]
    keep_settings: list[str]
    changes: list[Change]


class Plan(NamedTuple):
    """A restore that has been checked."""

    actions: list[Callable[[], object]]
    warnings: list[Notice]


class TrackedState:
    """Holds the user's own mappings, so that an entry which is added later is saved too."""

    def __init__(self, state: Mapping[str, object], per_rank: Mapping[str, object]) -> None:
        _check_entries(STATE, state)
        _check_entries(PER_RANK, per_rank)
        self._mappings = {STATE: state, PER_RANK: per_rank}
        self._has_begun = False
        self._said: set[Notice] = set()
        _check_saveable(self._record_beginning())

    def sections(self) -> dict[str, Mapping[str, object]]:
        """The mappings, without any entry that has been added under a name that a checkpoint needs for itself."""
        state = self._mappings[STATE]
        if any(name in state for name in RESERVED):
            state = {name: value for name, value in state.items() if name not in RESERVED}
        return {STATE: state, PER_RANK: self._mappings[PER_RANK]}

    def has_optimizer(self) -> bool:
        """Whether the program has built an optimizer or a scheduler, and so means to train."""
        return bool(self._built)

    def _record_beginning(self) -> Walk:
        """Record what the program has built, before the run or a restore changes it."""
        walk = Walk(self.sections(), ask=lambda where, value: False)
        self._initial = {where: signature(value) for where, value in walk.objects.items()}
        self._initially_shared = {where: id(walk.objects[where]) for where in sharing.positions(walk.objects)}
        self._built = {where: settings.describe(value) for where, value in _with_settings(walk).items()}
        self._followed = dict(self._built)
        return walk

    def begin(self, keep_settings: list[str]) -> None:
        """Call at each ``resume``. What the program has built up to the first one counts as its own."""
        if not self._has_begun:
            self._record_beginning()
            self._has_begun = True
        names = sorted(name_of(where) for where in self._built)
        for name in keep_settings:
            if name not in names:
                raise ValueError(
                    f"keep_settings names {name!r}, which is not one of the optimizers and torch schedulers in the "
                    f"state: {truncated_list([repr(known) for known in names]) or 'there are none'}."
                )

    def collect(self) -> Collected:
        """Ask the objects for their state, and refuse what could not be loaded again."""
        self._has_begun = True
        walk = Walk(self.sections(), ask=lambda where, value: True)
        _check_saveable(walk)
        stateful = walk.stateful()
        tensors = {where: value for where, value in walk.objects.items() if isinstance(value, Tensor)}
        layout = Layout(
            kinds=walk.kinds,
            sharing={where: tuple(position) for where, position in sharing.positions(walk.objects).items()},
            devices={where: tensor.device.type for where, tensor in tensors.items() if not tensor.is_cpu},
            initial=self._initial,
            unmoved={where: id(walk.objects.get(where)) == first for where, first in self._initially_shared.items()},
        )
        fit.record(walk, layout)
        for where, followed in self._followed.items():
            if followed.get("class") in (None, layout.classes.get(where)):  # unless the run has put another there
                layout.settings[where] = followed
        for where, value in stateful.items():
            if isinstance(value, nn.Module):
                layout.modes[where] = modes_of(value)
            elif isinstance(value, torch.optim.Optimizer):
                layout.dtypes[where] = optimizers.parameter_dtypes(value)
        return Collected(
            sections=walk.stored,
            layout=layout,
            sharded=any(where[0] == STATE and is_sharded(tensor) for where, tensor in tensors.items()),
            parameters=[w for w, tensor in tensors.items() if isinstance(tensor, nn.Parameter) or tensor.requires_grad],
            partitioned=[where for where, value in stateful.items() if where[0] == STATE and optimizers.is_zero(value)],
            warnings=self._first_warnings(walk),
        )

    def _first_warnings(self, walk: Walk) -> list[Notice]:
        """About what a save leaves out, each once."""
        notices = []
        for name in RESERVED:
            if name in self._mappings[STATE]:
                text = f"state[{name!r}] is not saved, because a checkpoint uses that name itself. Give it another."
                notices.append(Notice(STATE, text))
        for where, value in walk.stateful().items():
            state = value_at(walk.stored, where)
            if isinstance(state, dict) and not state and _may_have_state(value):
                text = (
                    f"Nothing of {name_of(where)!r} is saved: the state_dict() of this {type(value).__name__} is "
                    "empty. For a torchmetrics metric, call its persistent(True)."
                )
                notices.append(Notice(where[0], text))
        new = [notice for notice in notices if notice not in self._said]
        self._said.update(new)
        return new

    def plan_restore(
        self, stored: dict[str, dict[str, Any]], saved: Layout | None, request: Request, unread: Unread
    ) -> Plan:
        """Check all that can be checked without changing anything. Sections that ``stored`` lacks stay as they are."""
        sections = {name: entries for name, entries in self.sections().items() if name in stored}
        fresh = Walk(sections, ask=functools.partial(_is_worth_asking, stored, request.changes), tolerant=True)
        reads = plan_reads(unread, stored, fresh, saved or Layout())
        context = Context(fresh, self._initial, stored, saved or Layout(), saved is not None, request.allow_missing)
        fit.check(context)
        keepers, followed = self._plan_settings(context, request.keep_settings)
        warn_of_overwritten_config(context, request.changes, followed)
        restore = Restore(context, not_loaded={where for keeper in keepers for where in keeper.replayed}, reads=reads)
        for name, entries in sections.items():
            restore.add_section(name, entries, stored[name])
        actions: list[Callable[[], object]] = [functools.partial(_give_own_memory, context)]
        actions += restore.actions
        actions += [keeper.apply for keeper in keepers]
        actions.append(functools.partial(setattr, self, "_followed", followed))
        owned = {where: left for where, left in context.parting.left.items() if where in fresh.owners}
        if owned:
            actions.append(functools.partial(_check_parted, sections, owned))
        return Plan(actions, context.warnings)

    def _plan_settings(
        self, context: Context, keep: list[str]
    ) -> tuple[list[settings.Keeper], dict[Where, settings.Settings]]:
        """The keepers for ``keep_settings``, and the settings that the run follows from here on."""
        objects = _with_settings(context.fresh)
        built = {where: self._built.get(where) or settings.describe(value) for where, value in objects.items()}
        followed = dict(self._followed)
        keepers = []
        for unit in settings.units(objects):
            states = {where: state for where in unit if (state := value_at(context.stored, where)) is not None}
            if any(name_of(where) in keep for where in unit):
                keepers.append(settings.Keeper(unit, built, context.saved.settings, states))
                followed.update({where: built[where] for where in unit})
                continue
            for where in states:
                followed.pop(where, None)
                if where in context.saved.settings:
                    followed[where] = context.saved.settings[where]
                    is_other_optimizer = fit.is_other_optimizer(context, where)  # which has a warning of its own
                    if not is_other_optimizer and (changes := settings.changes(followed[where], built[where])):
                        context.warn(where, settings_overwritten(where, truncated_list(changes, limit=3)))
        return keepers, followed


def _with_settings(walk: Walk) -> dict[Where, Any]:
    return {where: value for where, value in walk.stateful().items() if settings.has_settings(value)}


def _check_entries(argument: str, entries: Mapping[str, object]) -> None:
    """Refuse entries that a resume could not reach, since the caller may not have kept the mapping."""
    if not isinstance(entries, Mapping):
        raise TypeError(
            f"{argument} must map names to objects, like {{'model': model}}; got a {type(entries).__name__}."
        )
    reserved = RESERVED if argument == STATE else ()
    for name, value in entries.items():
        if not isinstance(name, str) or name in reserved:
            others = f" other than {truncated_list(reserved)}" if reserved else ""
            raise ValueError(f"{argument} cannot use the name {name!r}. Use a string{others}.")
        if isinstance(value, Generator):
            raise TypeError(
                f"{argument}[{name!r}] is a generator, which cannot be saved. For parameters(), pass the module itself "
                "or dict(module.named_parameters())."
            )
        if not _changes_in_place(value):
            raise TypeError(
                f"{argument}[{name!r}] is a {type(value).__name__}, which cannot be restored in place. Put it into a "
                f"dict that the loop reads it from, such as progress = {{{name!r}: ...}}, and pass that dict."
            )
        if isinstance(value, dict) and _is_state_dict(value):
            raise TypeError(f"{argument}[{name!r}] is the result of state_dict(). Pass the object itself.")


def _changes_in_place(value: Any) -> bool:
    if is_mutable(value):
        return True
    parts = children(records.fields_of(value) if records.is_record(value) else value)
    return bool(parts) and all(_changes_in_place(part) for _, part in parts or ())


def _is_state_dict(value: dict[str, object]) -> bool:
    return module_versions(value) is not None or any(keys <= value.keys() for keys in _TELLTALE_KEYS)


def _check_saveable(walk: Walk) -> None:
    check_saveable(walk.stored[STATE], sharded=True, advice=_ADVICE)
    check_saveable(walk.stored[PER_RANK], advice=_ADVICE)


def _may_have_state(value: object) -> bool:
    """torch's own objects, such as an activation or a GradScaler that is off, have none if they say so."""
    parts: Iterable[object] = value.modules() if isinstance(value, nn.Module) else [value]
    return any(not type(part).__module__.startswith("torch.") for part in parts)


def _is_worth_asking(stored: Mapping[str, Any], changes: list[Change], where: Where, value: object) -> bool:
    """Whether a restore needs the fresh object's state dict: for its tensors' memory and devices, or its settings."""
    state = value_at(stored, where)
    if holds_old_setting(state, changes):
        return True
    if isinstance(value, nn.Module | torch.optim.Optimizer):  # their tensors are found without asking
        return False
    tensors = [leaf for _, leaf in leaves(state, skip=SCALARS) if isinstance(leaf, Tensor)]
    return any(tensor.is_floating_point() for tensor in tensors)


def _give_own_memory(context: Context) -> None:
    """Tensors that leave their group together, and were saved as one view, go on sharing."""
    memory: dict[object, Tensor] = {}
    for where in context.parting.own_memory:
        tensor = context.fresh.objects[where]
        key = context.saved_positions.get(where, where)
        if key not in memory or signature(memory[key]) != signature(tensor):
            memory[key] = tensor.data.clone()
        tensor.data = memory[key]


def _check_parted(sections: Mapping[str, Mapping[str, object]], left: Mapping[Where, Where]) -> None:
    """An object that loads itself may have copied into memory that it shares with something else."""
    walk = Walk(sections, ask=lambda where, value: any(place[: len(where)] == where for place in left))
    for where, other in left.items():
        pair = {place: walk.objects[place] for place in (where, other) if place in walk.objects}
        if sharing.positions(pair):
            raise ValueError(
                f"{name_of(where)} and {name_of(other)} are one tensor here but were saved apart, so one has "
                "overwritten the other. Give each its own before resume(), as with .clone()."
            )

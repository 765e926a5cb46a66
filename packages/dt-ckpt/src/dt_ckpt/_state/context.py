"""What a restore knows: the fresh objects, what this program built, and what the checkpoint says about its own."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._common.errors import truncated_list
from .._files.inspection import differences
from .._files.trees import Where, is_sharded, map_leaves, value_at
from .._files.weights import bare_key
from . import generators, sharing
from .devices import choose_device
from .layout import OBJECT, PER_RANK, Layout, is_entry, name_of
from .sharing import Position
from .walk import Walk

_ABSENT = object()


class Notice(NamedTuple):
    """A warning. One about ``state`` is the same on all ranks, so only rank 0 gives it."""

    section: Hashable
    text: str


def signature(value: Any) -> str:
    """Enough of a description to tell whether two programs built the same thing."""
    if isinstance(value, Tensor):
        shape = "lazy" if nn.parameter.is_lazy(value) or value.is_nested else list(value.shape)
        return sys.intern(f"{value.dtype}{shape} on {value.device.type}")
    if isinstance(value, np.ndarray):
        return sys.intern(f"{value.dtype}{list(value.shape)}")
    if isinstance(value, collections.deque):
        return f"deque(maxlen={value.maxlen})"
    return generators.kind_of(value) or type(value).__name__


def modes_of(module: nn.Module) -> dict[str, Any]:
    """The frozen parameters, and the submodules in ``eval()``: None if all are, which says nothing about training."""
    frozen = [bare_key(module, name) for name, parameter in module.named_parameters() if not parameter.requires_grad]
    training = {bare_key(module, name): part.training for name, part in module.named_modules()}  # a wrapper's gives way
    in_eval = [name or "the module itself" for name, is_training in training.items() if not is_training]
    return {"frozen": frozen, "eval": in_eval if any(training.values()) else None}


@dataclasses.dataclass
class Context:
    """Answers a restore's questions about a place.

    Attributes:
        fresh: A walk over the live objects.
        initial: What this program built, as in ``Layout``.
        stored: The checkpoint's sections.
        saved: Its layout, which is empty unless ``has_layout``.
        has_layout: False for a checkpoint from before layouts were recorded.
        allow_missing: Dotted names.
        warnings: What the user should be told.
    """

    fresh: Walk
    initial: Mapping[Where, str]
    stored: Mapping[str, Mapping[str, object]]
    saved: Layout
    has_layout: bool
    allow_missing: list[str]
    warnings: list[Notice] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.saved_positions = {where: Position(*row) for where, row in self.saved.sharing.items()}
        self._above_kinds = _with_ancestors(self.saved.kinds)
        # Objects and generators that this program has put at a place, and the containers around them.
        self.new_objects = _with_ancestors(
            where
            for where, kind in self.fresh.kinds.items()
            if not is_entry(where) and (kind == OBJECT or generators.is_kind(kind)) and self._is_new(where)
        )
        self._moved_modules: dict[str, torch.device] = {}
        for where, device_type in self.saved.devices.items():
            if self._is_modules_tensor(where):
                self._moved_modules.setdefault(device_type, self.fresh.objects[where].device)
        self.parting = self._plan_parting()
        # For each saved position, a place whose fresh object can serve all the places that had that position.
        self.homes: dict[Position, Where] = {}
        never_let_go_first = sorted(self.saved_positions, key=lambda where: not self.saved.unmoved.get(where, False))
        for where in never_let_go_first:
            usable = where not in self.fresh.owners or self._is_modules_tensor(where)
            if where in self.fresh.objects and where not in self.parting.own_object and usable:
                self.homes.setdefault(self.saved_positions[where], where)

    # The program and the run

    def program_changed(self, where: Where) -> bool:
        """Whether this program built something else here than the checkpoint's did, or that cannot be told."""
        return not self.has_layout or (where in self.initial and self.saved.initial.get(where) != self.initial[where])

    def program_dropped(self, where: Where) -> bool:
        """Whether the checkpoint's program built something here, and this one has not."""
        return where in self.saved.initial and where not in self.initial

    def is_as_first_built(self, where: Where) -> bool:
        """Whether the live object is like the one that the checkpoint's program began with."""
        return self.saved.initial.get(where) == signature(self.fresh.objects.get(where))

    def _is_new(self, where: Where) -> bool:
        return where not in self.fresh.owners and not self.has_objects_for(where) and self.program_changed(where)

    def has_objects_for(self, where: Where) -> bool:
        """Whether the checkpoint holds the state of an object or a generator at this place."""
        kind = self.saved.kinds.get(where, "")
        return kind == OBJECT or generators.is_kind(kind)

    def needs_a_look_inside(self, where: Where) -> bool:
        """Whether a container that was saved with only scalars in it needs more than a refill."""
        return where in self._above_kinds or where in self.new_objects or bool(self.names_within(where))

    def names_within(self, where: Where) -> list[str]:
        """The names in ``allow_missing`` that are below this place, from there on."""
        if not self.allow_missing:
            return []
        prefix = f"{name_of(where)}."
        return [name.removeprefix(prefix) for name in self.allow_missing if name.startswith(prefix)]

    def may_be_missing(self, where: Where) -> bool:
        """Whether the user has named this place, or one within it. What the run has deleted is not missing."""
        if not self.allow_missing or (where in self.saved.initial and not self.program_changed(where)):
            return False
        return name_of(where) in self.allow_missing or (not is_entry(where) and bool(self.names_within(where)))

    # Sharing

    def _is_modules_tensor(self, where: Where) -> bool:
        return isinstance(self.fresh.objects.get(self.fresh.owners.get(where, ())), nn.Module)

    def _plan_parting(self) -> sharing.Parting:
        objects = self.fresh.objects
        written = [where for where in sharing.positions(objects) if self._will_be_written(where)]
        fresh_positions = sharing.positions({where: objects[where] for where in written})

        def claim(where: Where) -> sharing.Claim:
            value = objects[where]
            return sharing.Claim(
                is_in_a_module=self._is_modules_tensor(where),
                never_let_go=self.saved.unmoved.get(where, False),
                is_in_a_state_dict=where in self.fresh.owners,
                is_trained=isinstance(value, Tensor) and value.requires_grad,
                is_entry=is_entry(where),
            )

        def belong_together(a: Where, b: Where) -> bool:
            if a in self.fresh.owners and self.fresh.owners[a] == self.fresh.owners.get(b):
                return True  # both are in one state dict, whose object loads them
            if self.has_layout:
                return sharing.same_arrangement(a, b, fresh_positions, self.saved_positions)
            if a[0] != b[0] or fresh_positions[a] != fresh_positions[b]:
                return True  # an older checkpoint cannot tell
            return _equal(value_at(self.stored, a), value_at(self.stored, b))

        return sharing.plan_parting(objects, fresh_positions, claim, belong_together)

    def _will_be_written(self, where: Where) -> bool:
        return self._is_modules_tensor(where) or value_at(self.stored, where, _ABSENT) is not _ABSENT

    # Devices

    def was_on_cpu(self, where: Where) -> bool | None:
        """Whether this tensor was saved from the CPU. None if the checkpoint records no devices, as a CPU run's."""
        return where not in self.saved.devices if self.saved.devices else None

    def device_for(self, where: Where, live: object) -> torch.device:
        """Where the tensor of this place belongs."""
        saved = self.saved.devices.get(where, "cpu") if self.saved.devices else None
        return choose_device(saved, live.device if isinstance(live, Tensor) else None, self._moved_modules)

    def on_its_device(self, stored: Tensor, where: Where) -> Tensor:
        """A stored tensor on the device that ``device_for`` chooses."""
        if is_sharded(stored) or stored.is_meta:
            return stored
        moved = stored.detach().to(self.device_for(where, self.fresh.objects.get(where)))
        if moved.device == stored.device:
            return stored
        if isinstance(stored, nn.Parameter):
            return nn.Parameter(moved, stored.requires_grad)
        return moved.requires_grad_(stored.requires_grad)

    # Warnings

    def warn(self, where: Where, text: str) -> None:
        """Add a warning about a place."""
        self.warnings.append(Notice(where[0], text))

    def warn_unused(self, where: Where) -> None:
        """For saved state that nothing takes."""
        argument = "per_rank" if where[0] == PER_RANK else "state"
        self.warn(
            where,
            f"The checkpoint holds {name_of(where)!r}, which is not in {argument}. Later checkpoints will lack it, "
            f"and pruning may delete the last copy. To keep it, put it into {argument} before resume().",
        )

    def compare_modes(self, module: nn.Module, where: Where) -> None:
        """A state dict does not say what is frozen or in ``eval()``, so loading one does not bring that back."""
        if where not in self.saved.modes:
            return
        saved, live = self.saved.modes[where], modes_of(module)
        saved_keys = value_at(self.stored, where, {})
        findings = {
            "frozen then but not now": sorted(set(saved["frozen"]) - set(live["frozen"])),
            "frozen now but not then": sorted(set(live["frozen"]).intersection(saved_keys) - set(saved["frozen"])),
        }
        if saved["eval"] is not None and live["eval"] is not None:
            findings["in eval() then but not now"] = sorted(set(saved["eval"]) - set(live["eval"]))
            findings["in eval() now but not then"] = sorted(set(live["eval"]) - set(saved["eval"]))
        parts = [f"{truncated_list(names)} {finding}" for finding, names in findings.items() if names]
        if parts:
            self.warn(
                where,
                f"{name_of(where)!r} is not set up as it was when it was saved: {'; '.join(parts)}. That is not "
                "restored. If the run made the change, make it again before resume(); dt_ckpt.latest(folder) tells "
                "the checkpoint's step.",
            )


def _with_ancestors(places: Iterable[Where]) -> set[Where]:
    return {where[:length] for where in places for length in range(2, len(where) + 1)}


def _equal(a: object, b: object) -> bool:
    def local(where: Where, value: object) -> object:
        return value.to_local() if is_sharded(value) else value

    return differences(map_leaves(a, local), map_leaves(b, local))["differences"] == 0

"""Turns a checkpoint's content into a checked plan for one rank. Nothing here changes a live object."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from .._common.torch_internals import make_dtensor_rng
from .._files.format import VERSION, PrivatePart, private_part
from .._files.packing import unpacked
from .._files.unread import Unread
from .._state import legacy, ranks, resizing
from .._state.plan import Request, Step
from .._state.rng import Continuation, for_rank
from .._state.saved import Layout, SavedState
from .._state.tracked import RESERVED, TrackedState
from .._sync.sync import Sync
from . import surroundings
from .config import Config
from .finding import Loaded


class Restore(NamedTuple):
    """What a rank is to do and to say, once all ranks have found that the checkpoint fits."""

    step: int
    steps: list[Step]
    rng: Continuation | None  # None if the checkpoint is from before global RNG states were saved
    has_nan: bool
    warnings: list[str]
    notes: list[str]  # lines for the log


NEW_RUN = Restore(step=0, steps=[], rng=None, has_nan=False, warnings=[], notes=[])


class _OwnState(NamedTuple):
    saved: SavedState
    unread: Unread
    warnings: list[str]


def plan(loaded: Loaded, tracked: TrackedState, config: Config, request: Request, sync: Sync) -> Restore:
    """Raises ``ValueError`` if the checkpoint does not fit the objects or the config."""
    try:
        private = private_part(loaded.content, loaded.checkpoint.step)
        changes = config.changes_since(private, request.allow_changed, is_checked=sync.index == 0)
        is_resized = len(private["per_rank"]) != sync.size
        own = _own_state(loaded, private, 0 if is_resized else sync.index, tracked)
        resized = resizing.Resized([], [])
        if is_resized:
            patches = [unpacked(patch) for patch in private.get("differences", [None] * len(private["per_rank"]))]
            resized = resizing.resize(own.saved, patches, tracked.built, request.allow_missing)
        state_plan = tracked.plan_restore(own.saved, own.unread, request, changes, resized.kept_fresh)
    except ValueError as error:
        raise ValueError(f"Cannot resume from {loaded.checkpoint.path}: {error}") from None
    saved_in, saved_states = private.get("surroundings", {}), private.get("rng")
    if saved_states and is_resized and surroundings.allows_any_world_size(saved_in):
        saved_states = saved_states[:1] * sync.size
    states = for_rank(saved_states, sync.index, sync.size) if saved_states else None
    notes = []
    if not request.is_read_only and (line := surroundings.compare(saved_in, sync.size)):
        notes.append(line)
    if resized.dropped:
        notes.append(
            f"dt-ckpt: at this world size, {', '.join(resized.dropped)} start afresh, as allow_missing permits."
        )
    if (device_type := private.get("dtensor_rng")) and sync.group is not None and not request.is_read_only:
        state_plan.steps.append(Step(None, functools.partial(make_dtensor_rng, device_type)))
    warnings = state_plan.warnings + ([] if state_plan.is_evaluator else own.warnings)
    return Restore(loaded.checkpoint.step, state_plan.steps, states, private.get("has_nan", False), warnings, notes)


def _own_state(loaded: Loaded, private: PrivatePart, rank: int, tracked: TrackedState) -> _OwnState:
    """What that rank has saved, in today's format."""
    state: dict[str, Any] = {name: entry for name, entry in loaded.content.items() if name not in RESERVED}
    saved = SavedState(state, private["per_rank"][rank])
    if private["version"] < VERSION:
        converted = legacy.convert(saved, private, rank, loaded.unread, tracked.built)
        return _OwnState(saved, converted.unread, converted.warnings)
    saved.attributes = {path: unpacked(value) for path, value in private["attributes"].items()}
    saved.gradients, saved.layout = private["gradients"], Layout(**unpacked(private["layout"]))
    if patch := unpacked(private["differences"][rank]):
        saved = ranks.patched(saved, patch)
    return _OwnState(saved, loaded.unread, [])

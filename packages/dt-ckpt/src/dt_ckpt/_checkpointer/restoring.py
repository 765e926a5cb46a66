"""Turns a checkpoint's content into a checked plan for one rank. Nothing here changes a live object."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._core.optional import require
from .._torch_files.run_format.format import VERSION, PrivatePart, private_part
from .._torch_files.run_format.packing import unpacked
from .._torch_files.unread import Unread
from . import surroundings
from .config import Config
from .finding import Loaded
from .state import ranks, resizing
from .state.entries import RESERVED
from .state.nodes import Write
from .state.request import Request
from .state.rng import Continuation, for_rank
from .state.saved import Layout, SavedState
from .state.tracked import TrackedState
from .sync.sync import Sync
from .torch_internals import make_dtensor_rng


class Restore(NamedTuple):
    """What a rank is to do and to say, once all ranks have found that the checkpoint fits."""

    step: int
    writes: list[Write]
    rng: Continuation
    has_nan: bool
    warnings: list[str]
    notes: list[str]  # lines for the log


NEW_RUN = Restore(step=0, writes=[], rng={}, has_nan=False, warnings=[], notes=[])


class _OwnState(NamedTuple):
    saved: SavedState
    unread: Unread
    warnings: list[str]


def plan(loaded: Loaded, tracked: TrackedState, config: Config, request: Request, sync: Sync) -> Restore:
    """All ranks must call. Raises ``ValueError`` on all if the checkpoint does not fit the objects or the config."""
    with sync.all_or_none() as alike, sync.at_work(), _explaining(loaded):
        private = private_part(loaded.content, loaded.checkpoint.step)
        changed_config = config.changes_since(private, request.allow_changed, is_checked=sync.index == 0)
        request = request._replace(allow_changed=changed_config)  # only those that have changed
        is_resized = len(private["per_rank"]) != sync.size
        own = _own_state(loaded, private, 0 if is_resized else sync.index, tracked)
        if is_resized:  # all ranks need to know what rank 0 builds
            alike.sent = resizing.built_the_same(own.saved, tracked.program) if sync.index == 0 else []
        else:
            resized = resizing.Resized([], [])
            writes = tracked.plan_restore(own.saved, own.unread, request, fresh=[], is_a_new_rank=False)
    if is_resized:
        with sync.all_or_none(), sync.at_work(), _explaining(loaded):
            patches = [unpacked(patch) for patch in private.get("differences", [None] * len(private["per_rank"]))]
            resized = resizing.resize(own.saved, patches, tracked.program, alike.received[0], request.allow_missing)
            resizing.merge_states(own.saved, patches, private["per_rank"], tracked.program, sync.index)
            is_a_new_rank = sync.index >= len(private["per_rank"])
            writes = tracked.plan_restore(own.saved, own.unread, request, resized.kept_fresh, is_a_new_rank)

    saved_in, saved_states = private.get("surroundings", {}), private.get("rng")
    if saved_states and is_resized and surroundings.allows_any_world_size(saved_in):
        saved_states = saved_states[:1] * sync.size
    states = for_rank(saved_states, sync.index, sync.size) if saved_states else {}

    notes = [write.note for write in writes if write.note]
    line = surroundings.compare(saved_in, sync.size, tracked.program.replica_size(), tracked.program.devices())
    if line and not request.is_read_only:
        notes.append(line)
    if resized.dropped:
        notes.append(f"at this world size, {', '.join(resized.dropped)} start afresh, as allow_missing permits.")
    if (device_type := private.get("dtensor_rng")) and sync.group is not None and not request.is_read_only:
        writes.append(Write(functools.partial(make_dtensor_rng, device_type)))
    warnings = [write.warning for write in writes if write.warning]
    warnings += [] if tracked.is_evaluator(request) else own.warnings
    return Restore(loaded.checkpoint.step, writes, states, private.get("has_nan", False), warnings, notes)


@contextlib.contextmanager
def _explaining(loaded: Loaded) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot resume from {loaded.checkpoint.path}: {error}") from None
    except (TypeError, LookupError, AttributeError, OverflowError, RuntimeError) as error:
        raise ValueError(
            f"Cannot resume from {loaded.checkpoint.path}: its content could not be matched to the state ({error!r}), "
            "and nothing was changed. If the file was edited, resume from another step."
        ) from error


def _own_state(loaded: Loaded, private: PrivatePart, rank: int, tracked: TrackedState) -> _OwnState:
    """What that rank has saved, in today's format."""
    state: dict[str, Any] = {name: entry for name, entry in loaded.content.items() if name not in RESERVED}
    own = _OwnState(SavedState(state, private["per_rank"][rank]), loaded.unread, [])
    if private["version"] < VERSION:
        require("A checkpoint of an earlier release", "_upgrade")
    if private["version"] == 1:
        from .._upgrade import version1

        own = _OwnState(own.saved, *version1.convert(own.saved, private, rank, loaded.unread, tracked.program))
    else:
        own.saved.attributes = {path: unpacked(value) for path, value in private["attributes"].items()}
        own.saved.gradients, own.saved.layout = private["gradients"], Layout(**unpacked(private["layout"]))
        if patch := unpacked(private["differences"][rank]):
            own = own._replace(saved=ranks.patched(own.saved, patch))
    if private["version"] < VERSION:
        from .._upgrade import version2

        version2.convert(own.saved)
    return own

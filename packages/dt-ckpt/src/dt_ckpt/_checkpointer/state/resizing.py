"""What becomes of the state that differed between ranks when a run resumes at another world size.

Rank 0's value serves all ranks where it is only statistics: a module's buffers and attributes, and the objects that
other dt packages declare so. Their meters merge all ranks' states. Anything else is an error,
unless the user lets it start afresh.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.errors import truncated_list
from ..._torch_files.trees import KeyPath, holds_only, is_sharded, leaves
from . import ranks
from .built import Program
from .digests import digest_tree
from .handlers.generators import get_state
from .handlers.layers import layers_of, tensors_of
from .saved import (
    ABSENT,
    ATTRIBUTES,
    GENERATOR,
    OBJECT,
    PER_RANK,
    STATE,
    STATEFUL,
    TENSOR,
    SavedState,
    is_within,
    name_of,
)

_GRADIENTS = "grad"  # "model.grad" names the unused gradients of the entry "model"


class Resized(NamedTuple):
    """The outcome for a resume."""

    kept_fresh: list[KeyPath]
    dropped: list[str]  # the names for which the user has allowed that


def built_the_same(saved: SavedState, program: Program) -> list[int]:
    """On rank 0: which of the tensors that the run had not changed this program builds alike, by their position."""
    numbers = []
    for number, path in enumerate(_unchanged(saved)):
        built = program.at(origin := saved.layout.records[path]["origin"])
        if (
            built is not None
            and built.description == saved.layout.built.get(origin)
            and built.value is not ABSENT
            and not is_sharded(built.value)
            and _digest_of(built.value) == digest_tree(saved.value_at(path))
        ):
            numbers.append(number)
    return numbers


def _digest_of(live: Any) -> object:
    return digest_tree(live if isinstance(live, Tensor | np.ndarray) else get_state(live))


def _unchanged(saved: SavedState) -> list[KeyPath]:
    return [path for path, record in saved.layout.records.items() if "is_unchanged" in record]


def resize(
    saved: SavedState,
    patches: Sequence[ranks.Patch | None],
    program: Program,
    alike: list[int],
    allow_missing: list[str],
) -> Resized:
    """Decide about all that differed. What is within a module and starts afresh is taken out of ``saved``.

    ``alike`` is rank 0's ``built_the_same``. Those tensors are the program's, which may well build them by rank.
    """
    judge, differing = _Judge(saved, program), set(_differing_paths(saved, patches))
    layouts = [ranks.patched(saved, patch).layout for patch in patches if patch]
    around = {path[:end] for path in differing for end in range(len(path) + 1)}
    programs = {
        path
        for number, path in enumerate(_unchanged(saved))
        if (number in alike or path in around) and all("is_unchanged" in each.records.get(path, ()) for each in layouts)
    }
    differing = {path for path in differing if not any(path[:end] in programs for end in range(len(path) + 1))}
    units = {unit for path in differing if (unit := judge.unit_of(path))}
    units = {unit for unit in units if not any(unit[:length] in units for length in range(2, len(unit)))}
    by_policy = {unit for unit in units if _policy_of(program.value_at(unit)) == "keep fresh"}
    allowed = {unit: _allowed_part(unit, allow_missing) for unit in units - by_policy}
    if refused := sorted({name_of(unit) for unit, part in allowed.items() if part is None}):
        raise ValueError(
            f"it was saved on {len(patches)} rank(s), each with its own {truncated_list(refused)}, and that cannot be "
            f"restored at another world size. Resume on {len(patches)} rank(s), or pass "
            f"resume(allow_missing={refused}) to continue with these as the program builds them."
        )
    dropped = {part for part in allowed.values() if part is not None}
    for path in dropped:
        if path[2:] == (_GRADIENTS,):
            saved.gradients = {at: value for at, value in saved.gradients.items() if not is_within(at, path[:2])}
        elif isinstance(judge.live_at(path[:-1]), nn.Module):
            saved.value_at(path[:-1]).pop(path[-1], None)
    return Resized([*programs, *by_policy, *dropped], sorted(map(name_of, dropped)))


def merge_states(
    saved: SavedState, patches: Sequence[ranks.Patch | None], per_rank: list[Any], program: Program, rank: int
) -> None:
    """Have dt's own objects that can, such as meters, make this rank's state from those of all the ranks that saved."""
    records = saved.layout.records
    merges = {
        path: merge
        for path, record in records.items()
        if record.get("kind") == STATEFUL
        and (merge := getattr(type(program.value_at(record.get("origin", path))), "__dt_merged_state__", None))
    }
    if not merges:
        return
    by_rank = [
        dataclasses.replace(ranks.patched(saved, patch) if patch else saved, per_rank=own)
        for patch, own in zip(patches, per_rank, strict=True)
    ]
    for path, merge in merges.items():
        states = [each.value_at(path) for each in by_rank]
        saved.value_at(path).update(merge([state for state in states if state is not None], rank))


def _policy_of(value: object) -> object:
    """What the class of one of dt's own objects declares: "load rank 0's" or "keep fresh"."""
    return getattr(type(value), "__dt_resizing__", None)


def _allowed_part(unit: KeyPath, allow_missing: list[str]) -> KeyPath | None:
    return next((unit[:end] for end in range(len(unit), 1, -1) if name_of(unit[:end]) in allow_missing), None)


def _differing_paths(saved: SavedState, patches: Sequence[ranks.Patch | None]) -> Iterator[KeyPath]:
    for name, entry in saved.per_rank.items():
        yield from [(PER_RANK, name)] if holds_only(entry) else (path for path, _ in leaves(entry, (PER_RANK, name)))
    for patch in filter(None, patches):
        for (table, key, *rest), value in ranks.differing(ranks.tables_of(saved), patch):
            if table == "state":
                yield (STATE, key, *rest)
            elif table == "attributes":
                yield (*cast(KeyPath, key), *rest)
            elif table == "gradients" and isinstance(value, Tensor):
                yield (*cast(KeyPath, key)[:2], _GRADIENTS)


class _Judge:
    def __init__(self, saved: SavedState, program: Program) -> None:
        self._program = program
        self._records = saved.layout.records
        stateful = [path for path, record in self._records.items() if record.get("kind") == STATEFUL]
        self._holders = {path[:length] for path in stateful for length in range(2, len(path))}
        modules = [live for live in map(self.live_at, stateful) if isinstance(live, nn.Module)]
        tensors = [tensor for module in modules for tensor in tensors_of(layers_of(module)).values()]
        self._buffers = {id(tensor) for tensor in tensors if not isinstance(tensor, nn.Parameter)}

    def live_at(self, path: KeyPath) -> object:
        return self._program.value_at(self._records.get(path, {}).get("origin", path))

    def unit_of(self, path: KeyPath) -> KeyPath | None:
        """The smallest thing around a differing value that can start afresh. None if rank 0's value will do."""
        if self._program.at(path[:2]) is None and self.live_at(path[:2]) is ABSENT:
            return None  # this program does not have the entry
        if path[2:] == (_GRADIENTS,):
            return path
        module: KeyPath = ()
        for length in range(2, len(path) + 1):
            outer, live = path[:length], self.live_at(path[:length])
            kind = self._records.get(outer, {}).get("kind")
            if _policy_of(live) == "load rank 0's" or id(live) in self._buffers:
                return None
            if isinstance(live, nn.Module):
                module = outer
            elif isinstance(live, Optimizer) and path[length : length + 1] == ("state",):
                return (*outer, "state")
            elif isinstance(live, Optimizer) and path[length : length + 1] == (ATTRIBUTES,):
                return path[: length + 2]
            elif kind in (STATEFUL, GENERATOR) or (kind == OBJECT and outer not in self._holders):
                return outer
        if module:
            key = path[len(module)] if path != module else None
            is_replaced = self._records.get((*module, key), {}).get("kind") == TENSOR
            return None if key == ATTRIBUTES or is_replaced else path[: len(module) + 1]
        if path[0] == PER_RANK and path[:2] not in self._holders:
            return path[:2]
        return path[: next((length for length, key in enumerate(path) if isinstance(key, int)), len(path))]

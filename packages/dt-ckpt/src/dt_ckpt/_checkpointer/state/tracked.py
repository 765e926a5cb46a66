"""The user's ``state`` and ``per_rank``, from one save or resume to the next."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.errors import truncated_list
from ..._torch_files.save import check_saveable
from ..._torch_files.trees import SCALARS, KeyPath, is_sharded
from ..._torch_files.unread import Unread
from ..torch_internals import local_shard
from . import gradients, memory, restore, workers
from .built import Program
from .classes import Classes
from .collect import Collection
from .devices import Devices
from .direct_reads import plan_reads
from .entries import check_entries, check_names
from .handlers import optimizers
from .handlers.opaque import is_left_alone, refuse_what_cannot_be_stored
from .handlers.stateful import optimizers_in
from .match import Matcher
from .nodes import Match, Node, Resume, Role, Turn, Write
from .program_digests import Digests, digests_of
from .program_edits import Edits
from .request import Request
from .saved import ABSENT, ARRAY, GENERATOR, OPAQUE, PER_RANK, STATE, STATEFUL, TENSOR, SavedState, name_of
from .settings import FollowedSettings
from .steps import StepWatcher
from .walk import walk


class Collected(NamedTuple):
    """One rank's state at the moment of a save. It shares memory with the live objects."""

    saved: SavedState
    is_sharded: bool
    suits_any_world_size: bool  # whether dt_dist.accumulate trains it
    devices: list[torch.device]  # the accelerators that hold it
    replica_size: int
    parameters: list[KeyPath]  # the tensors to look for NaN in
    partitioned: list[KeyPath]  # the optimizers in ``state`` of which each rank has only its share


class TrackedState:
    """Holds the user's own mappings, so that an entry which is added later is saved too.

    Attributes:
        sections: Those mappings, by ``STATE`` and ``PER_RANK``.
        program: What they held when the run began: at the first resume, if there was one.
        is_rollback: Whether this process had resumed or saved before its latest resume.
    """

    def __init__(self, state: Mapping[str, object], per_rank: Mapping[str, object]) -> None:
        self.sections = {STATE: state, PER_RANK: per_rank}
        for argument, entries in self.sections.items():
            check_entries(argument, entries)
        self.watcher = StepWatcher()
        weakref.finalize(self, self.watcher.stop)
        self._has_begun = self.is_rollback = False
        self._keep_settings: list[str] = []
        self._digests: Digests = {}  # of the program, once the run has begun
        self._remember_the_program()

    def _remember_the_program(self) -> None:
        with walk(self.sections, state_of=lambda node: None) as nodes:
            _refuse_opaque_values({node.path: node for node in nodes if _is_opaque(node) and node.role is Role.LISTED})
            self.program = Program(nodes)
        self._settings = FollowedSettings(self.program)
        self._watch([built.value for built in self.program.stateful])

    def _watch(self, stateful: list[object]) -> None:
        wrapped = [optimizer for value in stateful for optimizer in optimizers_in(value)]
        self.watcher.watch(wrapped, [value for value in stateful if isinstance(value, nn.Module)])

    def entries(self) -> list[object]:
        """The objects in ``state`` and ``per_rank``."""
        return [entry for section in self.sections.values() for entry in section.values()]

    def begin_resume(self, request: Request) -> None:
        """Call at each ``resume``. What the program has built up to the first one counts as its own."""
        self.is_rollback, self._has_begun = self._has_begun, True
        if not self.is_rollback:
            self._remember_the_program()
            self._digests = digests_of(self.program, joins_the_run=False, is_read_only=request.is_read_only)
        entries = [name for entries in self.sections.values() for name in entries]
        for name in request.keep_settings:
            if not f"{name}.".startswith(tuple(f"{entry}." for entry in entries)):
                known = truncated_list([repr(entry) for entry in entries]) or "there are none"
                raise ValueError(f"keep_settings names {name!r}, which is in none of the state's entries: {known}.")
        _refuse_to_keep_a_weight(self.program, request.keep_settings)
        self._keep_settings += request.keep_settings
        if not request.is_read_only and not self.is_rollback:  # the first save would, but that may be hours away
            self._refuse_unreadable_values()

    def _refuse_unreadable_values(self) -> None:
        unreadable = [each for each in self.program.values if each.handler.kind == OPAQUE and each.content is None]
        values = {
            built.path: built.value
            for built in unreadable
            if built.value is not ABSENT and not is_left_alone(built.path, self._keep_settings)
        }
        refuse_what_cannot_be_stored(values, can_be_left_alone=True)

    def collect(self) -> Collected:
        """Ask the objects for their state, and refuse what could not be loaded again."""
        if not self._has_begun:
            self._has_begun, self._digests = True, digests_of(self.program, joins_the_run=True)
        for argument, entries in self.sections.items():
            check_names(argument, entries)
        with walk(self.sections, state_of=lambda node: node.handler.state_of(node.value)) as nodes:
            collection = Collection(nodes, self.program, self._keep_settings)
        saved, whole = collection.saved, collection.whole
        _refuse_opaque_values({path: node for path, node in whole.items() if _is_opaque(node)})
        _check_saveable(saved)
        saved.layout.digests = self._digests
        arrays = {path: node for path, node in whole.items() if isinstance(node.value, memory.Array)}
        tensors = self._describe_arrays(arrays, saved)
        stateful = {path: node for path, node in whole.items() if node.handler.kind == STATEFUL}
        self._describe_stateful(stateful, tensors, saved)
        return Collected(
            saved=saved,
            is_sharded=any(is_sharded(node.value) for path, node in arrays.items() if path[0] == STATE),
            suits_any_world_size=any(_is_trained_by_accumulate(node.value) for node in arrays.values()),
            devices=self.program.devices(),
            replica_size=self.program.replica_size(),
            parameters=[path for path, each in tensors.items() if type(each) is nn.Parameter or each.requires_grad],
            partitioned=[
                path for path, node in stateful.items() if path[0] == STATE and optimizers.is_zero(node.value)
            ],
        )

    def _describe_arrays(self, arrays: dict[KeyPath, Node], saved: SavedState) -> dict[KeyPath, Tensor]:
        """Record their gradients and their shared memory. Returns the tensors that can have a gradient."""
        own = {path: node for path, node in arrays.items() if node.role is not Role.STATE_DICT}
        leaves = {path: node for path, node in own.items() if gradients.is_leaf_tensor(node.value)}
        gradients.collect(leaves, self.watcher, saved)
        saved.layout.views = memory.record_views(
            {path: node.value for path, node in own.items()},
            {path: node.value for path, node in arrays.items() if path not in own},
            {path: node.origin.memory_owner or node.origin for path, node in own.items() if node.origin},
        )
        return {path: node.value for path, node in leaves.items()}

    def _describe_stateful(self, nodes: dict[KeyPath, Node], tensors: dict[KeyPath, Tensor], saved: SavedState) -> None:
        workers.refuse_idle_copies({path: node.value for path, node in nodes.items()})
        self._settings.record(nodes, saved)
        for path, node in nodes.items():
            record = saved.layout.records[path]
            if isinstance(node.value, Optimizer):
                record["parameters"] = optimizers.name_parameters(node.value, tensors)
            elif "changes" in record and self.watcher.is_validating(node.value):
                record["changes"].pop("training", None)
        self._watch([node.value for node in nodes.values()])

    def live_nodes(self) -> contextlib.AbstractContextManager[list[Node]]:
        """A walk before a restore. Some objects have no state to give before their first step."""

        def state_of(node: Node) -> object:
            with contextlib.suppress(Exception):
                return node.handler.state_of(node.value)
            return None

        return walk(self.sections, state_of)

    def plan_restore(
        self, saved: SavedState, unread: Unread, request: Request, fresh: list[KeyPath], is_a_new_rank: bool
    ) -> list[Write]:
        """Match and check, which changes nothing. Returns the writes. The paths in ``fresh`` are not restored."""
        program = self.program
        if saved.layout.digests is None:
            from ..._upgrade.edits import EditsWithoutDigests

            edits: Edits = EditsWithoutDigests(program, self._digests, {}, request)
        else:
            edits = Edits(program, self._digests, saved.layout.digests, request)
        resume = Resume(
            saved=saved,
            request=request,
            is_rollback=self.is_rollback,
            is_a_new_rank=is_a_new_rank,
            is_evaluator=self.is_evaluator(request),
            is_built_as_before=edits.is_built_as_before,
            kept_fresh=set(fresh),
            stateful=[built.value for built in program.stateful],
            reads=plan_reads(unread, saved, program),
            classes=Classes({built.cls for built in program.values}),
            devices=Devices(saved, program.value_at),
            watcher=self.watcher,
        )
        matches = Matcher(resume, program, edits, self.sections).matches
        writes = restore.check(matches, resume, program, self._settings)
        return [*writes, Write(functools.partial(self._finish_restore, matches, edits), Turn.LAST, note=edits.line())]

    def is_evaluator(self, request: Request) -> bool:
        """Whether the job only reads, and has no optimizer."""
        return request.is_read_only and not self._settings.has_any

    def _finish_restore(self, matches: list[Match], edits: Edits) -> None:
        self._digests = edits.carry_forward(matches)
        self._watch([match.target for match in matches if match.handler.kind == STATEFUL])
        if not self.is_rollback:
            self.watcher.note_modes()
        for match in matches:  # or their cycles would keep the checkpoint in memory until the garbage collector runs
            match.holder = None


def _refuse_to_keep_a_weight(program: Program, keep_settings: list[str]) -> None:
    if not keep_settings:
        return
    for built in program.values:
        has_no_digest = built.handler.kind in (TENSOR, ARRAY, GENERATOR) and built.content is None and not built.is_data
        if has_no_digest and name_of(built.path) in keep_settings:
            raise ValueError(
                f"keep_settings names {name_of(built.path)!r}, but a weight, and a tensor or generator that you list, "
                "is always restored. Take that name out, and set the value after resume()."
            )


def _is_trained_by_accumulate(array: object) -> bool:
    """That marks a weight's memory, so the mark shows through any object's state dict."""
    array = local_shard(array) if is_sharded(array) else array
    return (
        isinstance(array, Tensor)
        and memory.has_own_address(array)
        and hasattr(array.untyped_storage(), "dt_any_world_size")
    )


def _is_opaque(node: Node) -> bool:
    return node.handler.kind == OPAQUE


def _refuse_opaque_values(nodes: dict[KeyPath, Node]) -> None:
    are_attributes = not any(node.handler.is_stored_whole(node) for node in nodes.values())
    refuse_what_cannot_be_stored({path: node.value for path, node in nodes.items()}, can_be_left_alone=are_attributes)


def _check_saveable(saved: SavedState) -> None:
    check_saveable(saved.state, sharded=True)
    check_saveable(saved.per_rank)
    for path, value in saved.attributes.items():
        if type(value) not in SCALARS:
            check_saveable({name_of(path): value}, sharded=path[0] == STATE)

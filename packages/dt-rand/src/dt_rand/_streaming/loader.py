"""What ``step_loader`` returns for a ``Stream``: it joins the lanes' parts into batches, and keeps the position."""

from __future__ import annotations

import dataclasses
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from .._core import rank as _rank
from .._core.versions import check_version
from .._loaders.generators import Generators, reseed_for_collate
from .._loaders.last_batch import LastBatch
from .._loaders.plan import Lead, Plan, refuse_other_settings, refuse_other_start
from .._loaders.shares import check_batch_sizes
from .lane import Bookmark
from .reading import Part, Position, Reading
from .shards import Shards
from .torch_internals import pinned


class StreamLoader:
    """An endless loader. Each rank's state holds the bookmarks of its own lanes."""

    __dt_resizing__ = "load rank 0's"  # what a Checkpointer does at another world size, after __dt_merged_state__

    def __init__(self, shards: Shards, plan: Plan) -> None:
        _check(shards.lanes, plan)
        self._shards, self._plan = shards, plan
        width = shards.lanes // plan.shares[0].total
        self._lanes = [share.number * width + lane for share in plan.shares for lane in range(width)]
        self._start = self._position = Position(plan.start_step, 0, dict.fromkeys(self._lanes, Bookmark()), {})
        self._lead = Lead()
        is_seeded = plan.seeding is not None and plan.collate is not default_collate
        self._collate_generators = Generators({"collate_fn": plan.collate}) if is_seeded else None

    def __iter__(self) -> Iterator[Any]:
        if self._start.step and not self._start.taken and _rank.rank() == 0:
            print(
                f"step_loader: reading the Stream from its start up to step {self._start.step}. To resume at once, put "
                "the loader in the checkpoint's state.",
                file=sys.stderr,
            )
        return _Batches(self)

    def _read_from(self, position: Position) -> Iterator[list[Part]]:
        plan = self._plan
        start = dataclasses.replace(position, last_samples={**position.digests()} if plan.verify else {})
        return Reading(self._shards, plan.sizes, plan.seed, plan.seeding is not None, start).steps(plan.options)

    def _batch_of(self, parts: list[Part], step: int) -> tuple[object, Position]:
        """The step's batch, and the position after it."""
        plan, by_lane = self._plan, dict(zip(self._lanes, parts, strict=True))
        after = Position(
            step + 1,
            plan.sizes.used_before(step + 1) // self._shards.lanes,
            {lane: part.bookmark for lane, part in by_lane.items()},
            {lane: LastBatch(part.samples[-1]) for lane, part in by_lane.items()},
        )
        width, batches = len(parts) // len(plan.shares), []
        for index, share in enumerate(plan.shares):
            samples = [sample for part in parts[index * width : (index + 1) * width] for sample in part.samples]
            batches.append(self._collate(samples, share.number, step))
        batch = batches if plan.has_microbatches else batches[0]
        if plan.options.get("pin_memory") and (torch.cuda.is_available() or torch.xpu.is_available()):
            batch = pinned(batch)
        return batch, after

    def _collate(self, samples: list[Any], share: int, step: int) -> object:
        generators, seed = self._collate_generators, self._plan.seed
        if generators is None:
            return self._plan.collate(samples)

        def collate_seeded() -> object:
            reseed_for_collate(generators.held(), seed, share, step)
            return self._plan.collate(samples)

        return generators.load_seeded(collate_seeded)

    def state_dict(self) -> dict[str, Any]:
        """The step of the next batch, what has decided the batches before it, and where this rank's lanes are."""
        position, digests = self._position, self._position.digests()
        return {
            "version": 1,
            "step": position.step,
            "taken": position.taken,
            "settings": self._plan.settings_before(position.step),
            "lanes": self._shards.lanes,
            "shards": {"count": len(self._shards.items), "checksum": self._shards.checksum},
            "bookmarks": [
                {"lane": lane, **bookmark._asdict(), "last_sample": digests.get(lane)}
                for lane, bookmark in position.bookmarks.items()
            ],
        }

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Continue from this rank's state, or from a list of all ranks' states, which serves any world size."""
        if not isinstance(state, Mapping):
            state = self.__dt_merged_state__(state, _rank.rank())
        if "bookmarks" not in state:
            raise ValueError("step_loader: this state is not that of a Stream. Give the new loader a new name.")
        check_version("step_loader", state, version=1, package="dt-rand")
        refuse_other_start(self._plan.start_step, state["step"])
        self._refuse_other_shards(state)
        refuse_other_settings(state["step"], state["settings"], self._plan.settings_before(state["step"]))
        saved = {each["lane"]: each for each in state["bookmarks"]}
        if missing := [lane for lane in self._lanes if lane not in saved]:
            raise ValueError(
                f"step_loader cannot continue its Stream: this rank now reads lane {missing[0]}, and another rank has "
                "saved its position. Keep microbatches, rank and world_size as they were, or pass a list of all ranks' "
                "states to load_state_dict."
            )
        bookmarks = {lane: Bookmark(*(saved[lane][field] for field in Bookmark._fields)) for lane in self._lanes}
        digests = {lane: saved[lane]["last_sample"] for lane in self._lanes if saved[lane]["last_sample"] is not None}
        self._start = self._position = Position(state["step"], state["taken"], bookmarks, digests)

    def _refuse_other_shards(self, state: Mapping[str, Any]) -> None:
        shards, count = self._shards, state["shards"]["count"]
        start_again = "To start the data again, give the loader a new name in the state, and follow resume()'s advice."
        if state["lanes"] != shards.lanes:
            reason = (
                f"it had {state['lanes']} lanes, and now has {shards.lanes}. Pass lanes={state['lanes']}. {start_again}"
            )
        elif count != len(shards.items):
            reason = (
                f"it had {count} shards, and now has {len(shards.items)}. Pass the list that it had. New shards can be "
                f"a second Stream, and read can yield nothing for one that is gone. {start_again}"
            )
        elif self._plan.verify and state["shards"]["checksum"] != shards.checksum:
            reason = (
                "its shards have other names or another order. Pass the list that it had, and mind that glob does not "
                "sort. If the same shards have only moved, pass verify=False to step_loader."
            )
        else:
            return
        raise ValueError(f"step_loader cannot continue its Stream: {reason}")

    @staticmethod
    def __dt_merged_state__(states: Sequence[Mapping[str, Any]], rank: int) -> dict[str, Any]:
        """A state with all lanes. A rank that is behind has not been reading, as in a later stage of a pipeline."""
        newest = max(states, key=lambda state: state["step"])
        if any(state["shards"] != newest["shards"] for state in states):
            raise ValueError(
                "step_loader: the ranks have had different lists of shards. Give each the whole, sorted list."
            )
        bookmarks = [each for state in states if state["step"] == newest["step"] for each in state["bookmarks"]]
        return {**newest, "bookmarks": bookmarks}


class _Batches(Iterator[Any]):
    """Owns the workers. It starts them again at its position after an exception, and after a state has been loaded."""

    def __init__(self, loader: StreamLoader) -> None:
        self._loader = loader
        self._start = self._position = loader._start
        self._steps: Iterator[list[Part]] | None = loader._read_from(self._start)
        self._tell_the_loader()

    def _tell_the_loader(self) -> None:
        if self._loader._lead.is_held_by(self):
            self._loader._position = self._position

    def __next__(self) -> Any:
        loader = self._loader
        if self._start is not loader._start:
            self._start = self._position = loader._start
            self._steps = None
        steps, self._steps = self._steps or loader._read_from(self._position), None
        try:
            parts = next(steps)
        except BaseException as error:
            del steps  # the traceback would keep the workers alive
            traceback.clear_frames(error.__traceback__)
            raise
        try:
            batch, self._position = loader._batch_of(parts, self._position.step)
        except StopIteration as error:  # which would end the user's loop in silence
            raise RuntimeError("step_loader: collate_fn has raised StopIteration.") from error
        self._steps = steps
        self._tell_the_loader()
        return batch


def _check(lanes: int, plan: Plan) -> None:
    if plan.with_index:
        raise ValueError("step_loader: a Stream has no indices. Remove with_index, and have read yield an id.")
    if plan.seeding == "batch":
        raise ValueError("step_loader: a Stream is seeded for each sample, or not at all. Remove seeding='batch'.")
    _, total, among = plan.shares[0]
    if lanes % total:
        or_else = f", or pass microbatches={lanes} and use dt_dist.accumulate" if lanes > total else ""
        raise ValueError(
            f"step_loader: lanes={lanes} does not divide among {total} {among}, which each take whole lanes. Use a "
            f"number of {among} that divides {lanes}{or_else}. A new run can have a multiple of {total} lanes."
        )
    check_batch_sizes(plan.sizes, lanes, "lanes")

"""Finds where this program builds something else than the checkpoint's run did, and decides which of the two stands."""

from __future__ import annotations

import json
from collections.abc import Hashable
from typing import NamedTuple

from ..._core.errors import truncated_list
from ..._torch_files.trees import KeyPath
from .built import Program
from .constants import digest_of_constants, is_constant, is_same
from .nodes import Built, Match
from .program_digests import Digests, holders, is_one_value
from .request import Request
from .saved import ABSENT, OBJECT, is_within, name_of

_UNCERTAIN = "?"  # in place of a digest that a checkpoint of format version 2 could not give


class Conflict(NamedTuple):
    """A stored value that would take the place of an edit, or of several within one value."""

    path: KeyPath
    edits: list[KeyPath]
    is_kept: bool  # whether keep_settings decides for the program
    is_whole: bool = False  # whether the stored value covers all that is within it
    is_uncertain: bool = False  # whether the difference may be the run's doing, and no edit


class Edits:
    """The edits that one resume meets. All of them stand, unless the checkpoint holds a value in their place."""

    def __init__(self, program: Program, own: Digests, saved: Digests, request: Request) -> None:
        self._program, self._own, self._saved, self._request = program, own, saved, request
        self._edited: dict[KeyPath, None] = {}  # in order
        self._dropped: dict[KeyPath, set[str]] = {}  # for a holder, the digests of the keys that it no longer has
        self._restored: dict[KeyPath, Conflict] = {}  # those that the checkpoint has won
        self._uncertain: set[KeyPath] = set()  # edits or changes of the run's, from a checkpoint without digests
        if saved != own:
            for path, holder in holders(program.root):
                self._compare(path, holder)
        self._paths_to_edits = {path[:end] for path in self._edited for end in range(len(path) + 1)}

    def _compare(self, path: KeyPath, holder: Built) -> None:
        name = digest_of_constants(path)
        if name not in self._saved or self._saved[name] == self._own[name]:
            return
        before, now = json.loads(self._saved[name]), json.loads(self._own[name])
        for key in holder.children:
            stored_key = digest_of_constants(key)
            if before.get(stored_key) != now.get(stored_key):
                self._edited[(*path, key)] = None
            if before.get(stored_key) == _UNCERTAIN:
                self._uncertain.add((*path, key))
        if dropped := before.keys() - now.keys():
            self._dropped[path] = dropped

    def is_built_as_before(self, path: KeyPath) -> bool:
        """Whether both programs have a digest at this path, and it is the same."""
        name = digest_of_constants(path[:-1])
        return name in self._saved and name in self._own and path not in self._edited

    def is_edited(self, path: KeyPath) -> bool:
        """Whether the digests say that this program builds something else there."""
        return path in self._edited

    def may_be_within(self, holder: Built | None) -> bool:
        """Whether ``conflict_at`` could find anything among this holder's keys."""
        if holder is None or not (self._edited or self._dropped):
            return False
        return holder.path in self._paths_to_edits or holder.path in self._dropped

    def conflict_at(
        self, holder: Built, key: Hashable, stored: object, *, is_stored_whole: bool, is_replaced: bool
    ) -> Conflict | None:
        """Ask before a stored value takes the place of a built one.

        If the built one is filled in place, ask again for each value within it.
        """
        path, built = (*holder.path, key), holder.children.get(key)
        if path in self._uncertain:
            return self._uncertain_conflict(holder, key, stored)
        if is_stored_whole and is_replaced and path in self._paths_to_edits:
            edits = [edit for edit in self._edited if is_within(edit, path)]
        else:
            was_dropped = digest_of_constants(key) in self._dropped.get(holder.path, ())
            edits = [path] if path in self._edited or was_dropped else []
        is_whole = is_stored_whole or (isinstance(built, Built) and is_one_value(built))
        return Conflict(path, edits, self._request.keeps(path), is_whole) if edits else None

    def _uncertain_conflict(self, holder: Built, key: Hashable, stored: object) -> Conflict | None:
        path, built = (*holder.path, key), holder.children.get(key, ABSENT)
        is_kept = name_of(path) in self._request.keep_settings
        if is_kept or (holder.handler.kind == OBJECT and is_constant(built) and not is_same(built, stored)):
            return Conflict(path, [path], is_kept, is_uncertain=True)
        return None

    def record(self, conflict: Conflict) -> None:
        """Note how a conflict has ended, for ``line`` and ``carry_forward``."""
        path = conflict.path
        self._dropped.get(path[:-1], set()).discard(digest_of_constants(path[-1]))
        if conflict.is_uncertain:
            self._uncertain.add(path)
        if conflict.is_kept:
            self._edited[path] = None
        else:
            self._restored[path] = conflict

    def line(self) -> str:
        """What was kept and what was restored, by name."""
        undone = {edit for conflict in self._restored.values() for edit in conflict.edits} | self._uncertain
        shrunk = [path for path, keys in self._dropped.items() if keys and len(path) > 1]
        kept = list(dict.fromkeys(name_of(path) for path in (*self._edited, *shrunk) if path not in undone))
        restored = [name_of(path) for path in self._restored if path not in self._uncertain]
        line = "this program builds other values than the checkpoint's run did."
        if kept:
            line += f" Kept as it builds them: {truncated_list(kept)}."
        if restored:
            line += f" Restored from the checkpoint: {truncated_list(restored)}."
            line += " To keep one of those instead, name it in resume(keep_settings=[...])."
        return line if kept or restored else ""

    def carry_forward(self, matches: list[Match]) -> Digests:
        """Call after the restore. Returns the digests for later checkpoints.

        An edit that was undone stays an edit, so that it can still be kept. What was restored in its place stays
        stored, even if it equals what was built, as it does for objects that an earlier ``Checkpointer`` has trained.
        """
        digests, baselines = dict(self._own), {match.baseline for match in matches} - {None}
        for restored, conflict in self._restored.items():
            is_filled = conflict.is_whole and self._program.at(restored) in baselines
            for path in conflict.edits:
                if (is_filled or path == restored) and (holder := self._program.at(path[:-1])) is not None:
                    holder.mark_as_changed(path[-1], with_all_within=is_filled)
                name, key = digest_of_constants(path[:-1]), digest_of_constants(path[-1])
                if name not in digests:  # it is within a long container
                    continue
                before = _UNCERTAIN if path in self._uncertain else json.loads(self._saved[name]).get(key)
                table = json.loads(digests[name]) | {key: before}
                digests[name] = json.dumps({key: value for key, value in table.items() if value is not None})
        for match in matches:  # the same for what the run has deleted, and this program lacks
            if (holder := match.baseline) is None:
                continue
            if match.handler.is_keyed:
                holder.changed_keys |= set(match.record.get("removed", ())) - holder.children.keys()
            elif self._dropped and "changes_only" not in match.record and holder.path in self._dropped:
                name = digest_of_constants(holder.path)
                holder.has_changed, digests[name] = True, self._saved[name]
        return digests

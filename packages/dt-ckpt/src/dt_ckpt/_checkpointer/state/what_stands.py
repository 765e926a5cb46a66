"""Decides where the program's value stands although the checkpoint holds something else."""

from __future__ import annotations

from collections.abc import Set

from .nodes import Built, Match
from .program_edits import Edits
from .request import names_within
from .saved import FUNCTION, GENERATOR, OBJECT, RESOURCE, STATEFUL


class WhatStands:
    """Each method says whether what this program has built under a match's key is to stay.

    ``claimed`` are the built values for which the checkpoint has a content. ``may_be_edited`` is
    ``Edits.may_be_within`` for the holder, which is asked once for all its keys.
    """

    def __init__(self, edits: Edits, claimed: Set[Built | None]) -> None:
        self._edits, self._claimed = edits, claimed

    def against_a_stored_value(self, match: Match, may_be_edited: bool) -> bool:
        """The checkpoint holds any value there."""
        if match.path in match.resume.kept_fresh or _is_only_the_programs(match):
            return True
        if match.resume.is_a_new_rank and match.record.get("kind") == GENERATOR and self._edits.is_edited(match.anchor):
            return True  # the program seeds it by rank, so it must not draw what rank 0 does
        return may_be_edited and self._is_a_kept_edit(match)

    def against_a_constant(self, match: Match) -> bool:
        """The checkpoint holds a constant there, such as the ``None`` of an EMA or a logger that was turned off."""
        if self._is_new_state(match):
            return True
        is_a_resource = match.replaces is not None and match.replaces.handler.kind in (RESOURCE, FUNCTION)
        return match.stored is None and is_a_resource and match.is_edited

    def against_its_absence(self, match: Match, is_removed: bool, may_be_edited: bool) -> bool:
        """The checkpoint says that the run has removed the key, or it holds the whole container without it."""
        if match.path in match.resume.kept_fresh:
            return True
        if is_removed:
            stands = match.replaces is not None and match.replaces.handler.kind == RESOURCE
        else:
            was_deleted = match.place in match.resume.saved.layout.built and not match.is_edited
            stands = self._is_new_state(match) or (not was_deleted and match.resume.request.may_be_missing(match.path))
        return stands or (may_be_edited and self._is_a_kept_edit(match))

    def _is_a_kept_edit(self, match: Match) -> bool:
        """Whether ``keep_settings`` names an edit here. An edit that it does not name is noted as undone."""
        holder, record = match.holder, match.record
        if holder is None or holder.baseline is None or STATEFUL in (holder.handler.kind, record.get("kind")):
            return False
        if "changes_only" in record and not match.stored and match.anchor == match.place:
            return False
        is_whole = "changes_only" not in match.resume.saved.layout.records.get(record.get("alias_of", ()), record)
        is_replaced = match.replaces not in self._claimed
        conflict = self._edits.conflict_at(
            holder.baseline, match.place[-1], match.stored, is_stored_whole=is_whole, is_replaced=is_replaced
        )
        if conflict is None:
            return False
        self._edits.record(conflict)
        return conflict.is_kept

    def _is_new_state(self, match: Match) -> bool:
        """Whether the program has gained an object here. To drop it would leave it running and never saved."""
        if match.replaces is None or not match.is_edited:
            return False
        unclaimed = [built for built in match.replaces.all_within() if built not in self._claimed]
        if not any(built.handler.kind in (STATEFUL, GENERATOR, OBJECT) for built in unclaimed):
            return False
        request = match.resume.request
        if not names_within(match.path, request.allow_missing):
            problem = f"it has no state for {match.name!r}. Take that out of the state"
            request.refuse_unless_missing_is_allowed(match.path, problem, "to continue with a fresh one")
        return True


def _is_only_the_programs(match: Match) -> bool:
    """Whether the run had not changed a tensor, and this program builds another shape or maps it from a file."""
    is_as_built = "is_unchanged" in match.record and match.anchor == match.place
    return is_as_built and (match.is_edited or (match.replaces is not None and match.replaces.mapping is not None))

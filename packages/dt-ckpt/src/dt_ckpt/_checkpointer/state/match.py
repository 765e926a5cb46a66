"""The first pass of a resume: for each stored value, find the live object that is to take it. It changes nothing.

The stored values are visited from the entries down, beside the built ones. Each meets one of four cases:

- The program's value stands; see ``what_stands.py``.
- It is a constant, which its holder will take as it is.
- It has an origin at which this program has built something that fits. That object is its target.
- The run has made it, and its handler makes a new target.

Aliases come after all others, and so do the values that a rollback has to put back as they were built.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..._core.errors import truncated_list
from ..._torch_files.trees import KeyPath
from . import memory
from .built import Program
from .constants import are_constants, is_constant
from .handlers.listings import LISTINGS
from .handlers.resources import RESOURCES
from .handlers.table import Table
from .nodes import Built, Match, Resume
from .program_edits import Edits
from .saved import (
    ABSENT,
    ATTRIBUTES,
    DICT,
    FROZEN,
    FUNCTION,
    LIST,
    OBJECT,
    RESOURCE,
    SET,
    STATEFUL,
    TENSOR,
    TUPLE,
    Record,
    is_entry,
)
from .walk import Sections
from .what_stands import WhatStands

_HAVE_NAMED_KEYS = {DICT, OBJECT, FROZEN}  # an edited program may turn one of these into another


class Matcher:
    """Matches the values of one checkpoint.

    Attributes:
        matches: Those that have something to check, each after its children.
    """

    def __init__(self, resume: Resume, program: Program, edits: Edits, sections: Sections) -> None:
        self.matches: list[Match] = []
        self._resume, self._request, self._program, self._edits = resume, resume.request, program, edits
        self._table = Table()
        self._records = records = resume.saved.layout.records
        self._with_records_within = {path[:end] for path in records for end in range(len(path))}
        self._attributes: dict[KeyPath, dict[Hashable, object]] = collections.defaultdict(dict)
        for path, stored in resume.saved.attributes.items():
            self._attributes[path[:-1]][path[-1]] = stored
        # The built values that the checkpoint has a content for, wherever the run has moved them.
        self._claimed = {program.at(record["origin"]) for record in records.values() if "origin" in record}
        self._by_path: dict[KeyPath, Match] = {}
        self._by_baseline: dict[Built, Match] = {}  # those that are filled in place
        self._by_path_and_origin: dict[tuple[KeyPath, Built | None], Match] = {}
        self._aliases: list[Match] = []
        self._unchanged: dict[Match, Built] = {}  # in a rollback
        self._stands = WhatStands(edits, self._claimed)

        for section, entries in sections.items():
            self._match_entries(section, entries)
        while self._aliases or self._unchanged:  # they need to know which objects the others have taken
            if self._aliases:
                self._match_alias(self._aliases.pop())
            else:
                self._match_unchanged(*self._unchanged.popitem())
        self._rebuild_views()
        finished: set[Match] = set()
        for match in self.matches:
            _find_values(match, finished)

    def _match_entries(self, section: str, entries: Mapping[str, object]) -> None:
        """Unlike an attribute, an entry that only one side has is an error."""
        stored, built = self._resume.saved.entries(section), self._program.root.children[section]
        holder = Match(self._resume, None, (section,), (section,), stored, Record(), LISTINGS, baseline=built)
        holder.present_children, holder.target = entries, entries
        missing = []
        for name in dict.fromkeys([*entries, *stored]):
            match = self._new_match(holder, name, stored.get(name))
            if name not in stored:
                if match.replaces is not None and match.is_edited:  # or else the run has deleted it
                    holder.children[name] = ABSENT
                    missing += [] if self._request.may_be_missing(match.path) else [name]
            elif name not in entries and match.replaces is None and (match.is_edited or self._request.is_read_only):
                self._request.refuse_unless_unexpected_is_allowed(match.path)
            else:
                holder.children[name] = self._match_child(holder, name, stored[name], self._edits.may_be_within(built))
        if missing:
            present = truncated_list([repr(name) for name in stored]) or "none"
            raise ValueError(
                f"it has no entry {truncated_list([repr(name) for name in missing])}, only {present}. If this is "
                "a new run, use a new folder. To continue this run with a fresh entry, pass "
                f"resume(allow_missing={missing})."
            )
        self.matches.append(holder)

    def _new_match(self, holder: Match, key: Hashable, stored: object) -> Match:
        path, place = (*holder.path, key), (*holder.anchor, key)
        match = Match(self._resume, holder, path, place, stored, self._records.get(path) or Record(), RESOURCES)
        if holder.baseline is not None and isinstance(built := holder.baseline.children.get(key), Built):
            match.replaces = built
        match.is_in_state_dict = holder.is_in_state_dict or (holder.handler.kind == STATEFUL and key != ATTRIBUTES)
        if not match.record and match.replaces is not None and isinstance(holder.target, nn.Module):
            match.record = Record(kind=TENSOR, origin=place)  # a weight that was still as it was built
        return match

    def _match_child(self, holder: Match, key: Hashable, stored: object, may_be_edited: bool) -> object:
        """A match, or the finished value, or ABSENT to leave what is there."""
        match = self._new_match(holder, key, stored)
        if self._stands.against_a_stored_value(match, may_be_edited):
            return ABSENT
        if not match.record and is_constant(stored) and match.path not in self._with_records_within:
            return ABSENT if self._stands.against_a_constant(match) else stored
        if "alias_of" in match.record:
            self._aliases.append(match)
            return match
        return self._match(match, self._origin_of(match))

    def _origin_of(self, match: Match) -> Built | None:
        """What this program has built where the stored object was built."""
        if "origin" not in match.record:
            return None
        is_in_place = match.record["origin"] == match.place and match.replaces is not None
        return match.replaces if is_in_place else self._program.at(match.record["origin"])

    def _match(self, match: Match, origin: Built | None) -> object:
        """Find or make the target, and go on to its children."""
        self._by_path.setdefault(match.path, match)
        self._by_path_and_origin[match.path, origin] = match
        if "changes_only" in match.record:
            return self._match_changes(match, origin)
        if origin is None and match.is_edited and match.replaces not in self._claimed:
            origin = match.replaces  # the user has put it there for the resume
        is_never_built = match.replaces is None and origin is None and is_entry(match.path)
        live = match.present if is_never_built else self._unused_value(origin)
        kind = match.record.get("kind")
        match.handler = self._table.for_kind(kind) if kind else self._table.for_value(match.stored)
        handlers = [] if live is ABSENT else [self._table.for_value(live), match.handler]
        if fitting := next((handler for handler in handlers if handler.fits(live, match)), None):
            match.handler, match.baseline = fitting, origin
            self._fill_in_place(match, live)
        else:
            baseline = origin or match.replaces
            match.baseline = baseline if baseline and baseline.handler.kind == match.handler.kind else None
            self._make_target(match)
        return self._match_children(match)

    def _match_changes(self, match: Match, origin: Built | None) -> object:
        """For a value of which the checkpoint holds only the difference from its baseline."""
        baseline = origin if "origin" in match.record else match.replaces
        kinds = {match.record["kind"], baseline and baseline.handler.kind}
        has_changes = bool(match.stored or match.record.get("removed") or (*match.path, ATTRIBUTES) in self._attributes)
        is_reordered = "order" in match.record
        if baseline is None or not (len(kinds) == 1 or kinds <= _HAVE_NAMED_KEYS):
            if has_changes:
                self._request.refuse_unless_unexpected_is_allowed(match.path)
            return ABSENT if baseline is None else self._as_built(match, baseline)
        if not has_changes and not is_reordered and (origin is not None or not baseline.handler.has_identity):
            return self._as_built(match, baseline)
        match.handler, match.baseline = baseline.handler, baseline
        if match.handler.has_identity and (live := self._unused_value(origin)) is not ABSENT:
            self._fill_in_place(match, live)
        else:
            self._make_target(match)
        return self._match_children(match)

    def _unused_value(self, built: Built | None) -> Any:
        return ABSENT if built is None or built in self._by_baseline else built.value

    def _fill_in_place(self, match: Match, live: object) -> None:
        match.target, match.is_new = live, False
        if match.baseline is not None:
            self._by_baseline[match.baseline] = match

    def _make_target(self, match: Match) -> None:
        if not match.handler.has_identity:  # it is made once its children are known
            return
        match.replaces_a_used_object = match.replaces is not None and (
            match.replaces in self._claimed or match.replaces in self._by_baseline
        )
        match.target = match.handler.new(match)
        if match.baseline is not None and match.baseline.cls is not type(match.target):
            match.baseline = None
        if match.target is not ABSENT and match.handler.kind == STATEFUL:
            match.handler = self._table.for_stateful(match.target)
            if match.baseline is not None and match.target is match.baseline.value:
                self._fill_in_place(match, match.target)

    def _match_children(self, match: Match) -> Match:
        """Match the stored children, then those that only the baseline has, then the attributes."""
        if match.handler.has_identity and match.target is ABSENT:
            return match
        before = {} if match.baseline is None else match.baseline.children
        only_changes = "changes_only" in match.record
        if self._holds_plain_items(match):
            match.plain_items = match.baseline.content if only_changes and match.baseline else match.stored
        stored = {} if match.plain_items is not None else self._saved_children(match)
        removed = match.record.get("removed", ())
        may_be_edited = self._edits.may_be_within(match.baseline)
        if only_changes:
            order = [key for key in match.record.get("order", ()) if key in before or key in stored]
            match.children = dict.fromkeys(key for key in (*order, *before) if key not in removed)
        for key, value in stored.items():
            if only_changes and not match.handler.is_keyed and key not in before:  # the program's list is shorter
                self._request.refuse_unless_unexpected_is_allowed((*match.path, key))
            else:
                match.children[key] = self._match_child(match, key, value, may_be_edited)
        for key in before if match.handler.kind != STATEFUL else ():
            if key not in stored and key != ATTRIBUTES:
                self._match_unstored(match, key, key in removed, may_be_edited)
        match.children.pop(ATTRIBUTES, None)
        self._match_attributes(match)
        if self._resume.is_rollback and match.handler.is_keyed and not (match.is_new or match.is_in_state_dict):
            self._keep_resources(match, stored)
        self.matches.append(match)
        return match

    def _saved_children(self, match: Match) -> Mapping[Any, object]:
        return (match.stored or {}) if "changes_only" in match.record else match.handler.saved_children(match)

    def _holds_plain_items(self, match: Match) -> bool:
        """Whether it is a sequence or a set of constants, which is one value and is never looped over in Python."""
        was_built_with_nodes = match.baseline is not None and match.baseline.children.keys() - {ATTRIBUTES}
        if match.handler.kind not in (LIST, SET, TUPLE) or was_built_with_nodes:
            return False
        if "changes_only" in match.record:
            return not match.stored
        return match.path not in self._with_records_within and are_constants(match.stored)

    def _match_unstored(self, holder: Match, key: Hashable, is_removed: bool, may_be_edited: bool) -> None:
        """Decide about a child of the baseline that the checkpoint does not hold."""
        built = holder.baseline and holder.baseline.children[key]
        is_inherited = not is_removed and ("changes_only" in holder.record or holder.handler.inherits(holder, key))
        if is_inherited and not isinstance(built, Built):
            holder.children[key] = built
            return
        match = self._new_match(holder, key, None)
        if is_inherited or self._stands.against_its_absence(match, is_removed, may_be_edited):
            holder.children[key] = built if match.replaces is None else self._as_built(match, match.replaces)

    def _match_attributes(self, holder: Match) -> None:
        """Those of a module, an optimizer or a container's subclass are stored in a table of their own."""
        path = (*holder.path, ATTRIBUTES)
        is_saved = path in self._attributes or path in self._records
        is_built = holder.baseline is not None and ATTRIBUTES in holder.baseline.children
        if is_saved or (is_built and (holder.is_new or self._resume.is_rollback)):
            match = holder.attributes = self._new_match(holder, ATTRIBUTES, self._attributes.get(path, {}))
            match.record = Record(removed=match.record.get("removed", []))
            match.handler, match.baseline = LISTINGS, match.replaces
            match.is_new = False
            self._match_children(match)

    # What the checkpoint does not hold

    def _as_built(self, match: Match, built: Built) -> object:
        """A new process has the built value as it is. In a rollback, the run may have changed it since."""
        if not self._resume.is_rollback:
            match.target = built.value
            return built.value
        match.baseline, match.stored = built, None
        self._unchanged[match] = built
        return match

    def _match_unchanged(self, match: Match, built: Built) -> None:
        if built in self._by_baseline:
            match.same_as = self._by_baseline[built]
            return
        match.handler, match.record = built.handler, Record(kind=built.handler.kind, changes_only=True)
        if built.handler.kind in (STATEFUL, RESOURCE):
            match.target = built.value
            return
        if built.handler.has_identity and built.value is not ABSENT:
            self._fill_in_place(match, built.value)
        else:
            self._make_target(match)
        self._match_children(match)

    def _keep_resources(self, match: Match, stored: Mapping[Any, object]) -> None:
        """A rollback leaves a file that the run has opened, and a function that a module has added to itself."""
        for key, value in match.present_children.items():
            if key not in stored and not is_constant(value):
                kind = self._table.for_value(value).kind
                if kind == RESOURCE or (kind == FUNCTION and ATTRIBUTES in match.path and key not in match.children):
                    match.children[key] = value

    # Objects that stood at several paths

    def _match_alias(self, match: Match) -> None:
        """What was one object is one again, unless this program has built two."""
        path, origin = match.record["alias_of"], self._origin_of(match)
        first, record = self._by_path.get(path), self._records.get(path, Record())
        if "alias_of" in record:
            raise ValueError(f"its record of {match.name!r} is not one that a save writes.")
        if origin in self._by_baseline:
            match.same_as = self._by_baseline[origin]
        elif (path, origin) in self._by_path_and_origin:
            match.same_as = self._by_path_and_origin[path, origin]
        elif first is not None and (origin is None or first.target is origin.value):
            match.same_as = first
        elif (weight := self._weight_at(path)) is not None and (origin is None or weight is origin.value):
            match.target = weight
        else:  # This program has built an object of its own here, or lists only this name. It gets the content too.
            stored = self._resume.saved.value_at(path) if match.stored is None else match.stored
            match.same_as = Match(self._resume, match.holder, path, match.place, stored, record, RESOURCES)
            match.same_as.replaces = match.replaces
            self._match(match.same_as, origin)

    def _weight_at(self, path: KeyPath) -> Tensor | None:
        """A tensor that its module loads has no match."""
        module = self._by_path.get(path[:-1])
        is_a_weight = module is not None and isinstance(module.target, nn.Module) and path not in self._by_path
        return module.present_children.get(path[-1]) if module and is_a_weight else None

    def _rebuild_views(self) -> None:
        """An array cannot be given other memory later, so one that the run has made as a view is made as one."""
        for path, view in self._resume.saved.layout.views.items():
            match, owner = self._by_path.get(path), self._by_path.get(view["owner"])
            if view["is_new"] and match is not None and match.is_new and isinstance(match.target, np.ndarray):
                within = self._weight_at(view["owner"]) if owner is None else owner.target
                array = memory.view_into(within, view, like=match.target) if isinstance(within, memory.Array) else None
                match.target = match.target if array is None else array


def _find_values(match: Match, finished: set[Match]) -> None:
    """Work out what is to stand under each key, and make a tuple or another immutable target from that."""
    if match in finished:
        return
    finished.add(match)
    for key, value in match.children.items():
        if type(value) is Match:
            child = value.same_as or value
            if not child.handler.has_identity:
                _find_values(child, finished)
            value = child.target
        if value is ABSENT:
            value = match.present_children.get(key, ABSENT)
        if value is not ABSENT:
            match.values[key] = value
    if not match.handler.has_identity and match.target is ABSENT:
        match.target = match.handler.new(match)

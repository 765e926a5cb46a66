"""Turns a checkpoint of format version 2 into today's, as it is loaded. No other code knows that version.

It holds every attribute of a plain object, and no digests. So all of them are restored, as they were by dt 0.3.
"""

from __future__ import annotations

from typing import Any

from .._checkpointer.state.handlers.functions import without_values
from .._checkpointer.state.saved import (
    ATTRIBUTES,
    DICT,
    FUNCTION,
    PAIRS,
    RESOURCE,
    STATEFUL,
    TENSOR,
    Record,
    SavedState,
)
from .._torch_files.trees import KeyPath

_LOADER = "DataLoader"


def convert(saved: SavedState) -> None:
    """Rewrite the layout."""
    layout = saved.layout
    layout.built = {path: without_values(description) for path, description in layout.built.items()}
    for path, record in list(layout.records.items()):
        _convert_record(path, record, saved)


def _convert_record(path: KeyPath, record: Any, saved: SavedState) -> None:
    kind, records = record.get("kind"), saved.layout.records
    if kind == STATEFUL:
        changes = record.get("changes", {})
        if "description" in record:
            record["description"] = without_values(record["description"])
        if "removed" in record:  # a module's attributes
            records[(*path, ATTRIBUTES)] = Record(removed=record.pop("removed"))
        if "cleared" in changes:
            record["removed"] = changes["cleared"]
        for key in changes.get("tensors", ()):
            records.setdefault((*path, key), Record())["kind"] = TENSOR
    elif kind in (RESOURCE, _LOADER) and "origin" in record:
        record.update(kind=FUNCTION if kind == _LOADER else RESOURCE, changes_only=True)
    elif kind == _LOADER:
        record.update(kind=FUNCTION, class_name="a new DataLoader")
    elif kind == RESOURCE and record["is_callable"]:
        record.update(kind=FUNCTION, class_name=without_values(record["class_name"]))
    elif kind == DICT and type(saved.value_at(path)) is list:
        record["kind"] = PAIRS

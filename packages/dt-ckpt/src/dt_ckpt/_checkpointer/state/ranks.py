"""What differs between ranks. A checkpoint holds rank 0's state whole, and for each other rank a patch to that.

The ranks compare digests, so a patch holds only the values that differ: BatchNorm's statistics and not the weights.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, TypedDict

from ..._torch_files.trees import SEQUENCES, KeyPath, children, with_children
from .digests import Branch
from .saved import Layout, Record, SavedState, is_within


class Patch(TypedDict, total=False):
    """Either a ``value`` in place of rank 0's, or patches for some ``items`` of a container."""

    value: Any
    items: dict[Hashable, Patch]
    keys: list[Hashable]  # all of the container's, if they are not the same as on rank 0


def tables_of(saved: SavedState) -> dict[str, Any]:
    """All that is compared, as one tree."""
    layout = vars(saved.layout)
    return {"state": saved.state, "attributes": saved.attributes, "gradients": saved.gradients, "layout": layout}


def make_patch(value: object, own: int | Branch, first: int | Branch | None) -> Patch | None:
    """What turns rank 0's value into this one, given the digests of both. None if they are equal."""
    if not (isinstance(own, Branch) and isinstance(first, Branch) and own.type_name == first.type_name):
        return None if own == first else Patch(value=value)
    patch = Patch(items={})
    for key, item in children(value) or ():
        if inner := make_patch(item, own.items[key], first.items.get(key)):
            patch["items"][key] = inner
    if list(own.items) != list(first.items):
        patch["keys"] = list(own.items)
    return patch if patch["items"] or "keys" in patch else None


def patched(saved: SavedState, patch: Patch) -> SavedState:
    """Another rank's state. It shares what is equal with rank 0's."""
    tables = _apply(tables_of(saved), patch)
    return dataclasses.replace(saved, **tables | {"layout": Layout(**tables["layout"])})


def _apply(value: Any, patch: Patch) -> Any:
    if "value" in patch:
        return patch["value"]
    items = dict(children(value) or ())
    items.update({key: _apply(items.get(key), inner) for key, inner in patch["items"].items()})
    result = with_children(value, [(key, items[key]) for key in patch.get("keys", items)])
    if "keys" in patch and type(result) not in SEQUENCES:
        mapping = result if isinstance(result, dict) else vars(result)
        mapping.clear()
        for key in patch["keys"]:
            mapping[key] = items[key]
    return result


def differing(value: object, patch: Patch, keys: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    """The keys of each value that a patch changes, adds or removes, with the other rank's value or else rank 0's."""
    if "value" in patch:
        yield keys, value if patch["value"] is None else patch["value"]
        return
    items = dict(children(value) or ())
    for key, inner in patch["items"].items():
        yield from differing(items.get(key), inner, (*keys, key))
    for key in items.keys() - patch.get("keys", items):
        yield (*keys, key), items[key]


class Share(NamedTuple):
    """One rank's part of a ZeRO optimizer's state. The checkpoint holds all parts as one, for any world size."""

    path: KeyPath
    moments: dict[int, object]  # by the parameter's number
    records: dict[KeyPath, Record]


def take_share(saved: SavedState, path: KeyPath) -> Share:
    """Take this rank's share out of its state, so that it is not compared."""
    optimizer, records = saved.value_at(path), saved.layout.records
    own_records = {inner: records.pop(inner) for inner in list(records) if is_within(inner, (*path, "state"))}
    share = Share(path, optimizer["state"], own_records)
    optimizer["state"] = {}
    return share


def add_share(saved: SavedState, share: Share) -> None:
    """Put a rank's share into rank 0's state."""
    optimizer = saved.value_at(share.path)
    optimizer["state"] = dict(sorted((share.moments | optimizer["state"]).items()))
    saved.layout.records.update(share.records)

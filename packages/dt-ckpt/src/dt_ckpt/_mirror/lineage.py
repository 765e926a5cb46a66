"""Decides whether a run's folder or its mirror holds the history to continue."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .._checkpointer.folder import RunFolder
from .._checkpointer.versions import check_version
from .._core.atomic import atomic_file
from .._torch_files.run_format.history import History
from .protocol import Manifest, Mirror

_RECORD = ".dt-mirror"

Verdict = Literal["folder", "mirror", "different runs", "forked"]


class ClaimRecord(NamedTuple):
    """The folder's latest claim on a mirror."""

    claim: int
    owner: str
    mirror: str  # its address


def write_record(folder: RunFolder, record: ClaimRecord) -> None:
    """Replace the folder's record, durably."""
    with atomic_file(folder.path / _RECORD) as file:
        file.write(json.dumps({"version": 1, **record._asdict()}).encode())


def _read_record(folder: Path) -> dict[str, Any] | None:
    try:
        fields: dict[str, Any] = json.loads((folder / _RECORD).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return fields


def recorded_mirror(folder: Path) -> str | None:
    """The address of the mirror that the folder has last used."""
    fields = _read_record(folder) or {}
    return fields.get("mirror") or None


def last_claim(folder: RunFolder, mirror: Mirror, manifest: Manifest) -> int | None:
    """The number of the folder's latest claim on this mirror. None if it has made none."""
    if (fields := _read_record(folder.path)) is None:
        return None
    check_version(_RECORD, fields, version=1, package="dt-ckpt")
    if manifest.number == 0 and fields.get("mirror") == mirror.name:
        raise OSError(
            f"it is empty, although this folder has used it. Mount it, or if it is gone for good, delete {_RECORD} in "
            f"{folder.path}"
        )
    claim = mirror.claim_numbered(fields["claim"])
    return claim.number if claim is not None and claim.owner == fields["owner"] else None


def compare(folder: History, mirror: History, mirror_id: str) -> Verdict:
    """Compare the histories of the newest checkpoints in both places."""
    if folder.run_id != mirror.run_id:
        return "different runs"
    if folder.includes(mirror.last) or folder.has_abandoned(mirror.last):
        return "folder"
    if mirror.includes(folder.last) or mirror.has_abandoned(folder.last):
        return "mirror"
    # What jobs with this mirror have saved but never uploaded is outdated: a later job has repeated those steps.
    shared = {leg.id for leg in mirror.legs}
    own_legs = [leg for leg in folder.legs if not mirror.includes(leg)]
    is_outdated = all(leg.mirror == mirror_id and (leg.id in shared or not leg.is_rollback) for leg in own_legs)
    return "mirror" if is_outdated else "forked"


def compare_without_history(checksums: list[str | None], manifest: Manifest, claim: int | None) -> Verdict:
    """Compare checkpoints of format version 1. ``checksums`` are those of the folder's checkpoints, by rising step."""
    if claim is not None:
        return "folder" if all(entry.job <= claim for entry in manifest.checkpoints) else "mirror"
    if manifest.checkpoints[-1].checksum in checksums:
        return "folder"
    return "mirror" if checksums[-1] in [entry.checksum for entry in manifest.checkpoints] else "different runs"


def describe_fork(folder: History, mirror: History) -> str:
    """Say where the two histories fork, for an error."""
    steps = {leg.id: leg.last_step for leg in mirror.legs}
    last_shared = [min(leg.last_step, steps[leg.id]) for leg in folder.legs if leg.id in steps]
    return f"two histories that forked after step {max(last_shared, default=0)}"

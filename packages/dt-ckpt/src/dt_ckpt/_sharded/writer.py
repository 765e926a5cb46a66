"""Writes checkpoints of DTensors, with Distributed Checkpoint's planner and writer but none of its collectives.

Collectives in a background thread would need a gloo group of their own, and name no rank when they fail. Instead:

1. Each rank tells alone which shards are its to write. It writes them, and a *receipt* that lists them.
2. The ranks sync. The first reads the receipts, which must cover every tensor, and adds the index and the checksums.
3. It commits the folder, and the ranks sync again.
"""

from __future__ import annotations

import hashlib
import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from .._checkpointer.sync.sync import Sync
from .._core.atomic import sync_folder, synced_file
from .._torch_files.run_format.format import CHECKSUMS, DCP_INDEX, PRIVATE, SKELETON
from .._torch_files.save import dump, torchs_crcs
from .._torch_files.trees import KeyPath, dotted, is_sharded, map_leaves
from .checksums import file_crc

if TYPE_CHECKING:
    from torch.distributed.checkpoint.storage import WriteResult
    from torch.distributed.device_mesh import DeviceMesh
    from torch.futures import Future

Coordinates = dict[int, tuple[int, ...]]  # each rank's position in a mesh


class _Receipt(NamedTuple):
    """What one rank has written."""

    digests: dict[str, str]  # by file name
    listing_digest: bytes
    # In the file, the pickle of a _Listing follows.


class _Listing(NamedTuple):
    """Which shards one rank has written, and where in its files."""

    plan: dcp.SavePlan
    results: list[WriteResult]


def write_own_part(content: dict[str, Any], folder: Path, sync: Sync) -> dict[str, Any]:
    """Write this rank's shards into the temporary ``folder``. Returns the rest of the content, for ``seal``."""
    tensors: dict[str, torch.Tensor] = {}
    skeleton = _split(content, tensors)
    _write_shards(tensors, folder, sync)
    return skeleton


def _split(content: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Move the tensors to ``tensors``. Returns the *skeleton*: None in their places, and a record of their keys."""
    keys: dict[KeyPath, str] = {}

    def take_out(where: KeyPath, value: object) -> object:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return value
        if where[0] == PRIVATE and not is_sharded(value):  # such as a rank's own
            return value
        key = dotted(where)
        while key in tensors:  # {"a.b": x} and {"a": {"b": y}}
            key += "'"
        tensors[key] = value.detach()
        keys[where] = key
        return None

    skeleton: dict[str, Any] = map_leaves(content, take_out)
    skeleton[PRIVATE] = {**skeleton[PRIVATE], "tensors": keys}
    return skeleton


def _own_tensors(tensors: dict[str, torch.Tensor], sync: Sync) -> dict[str, torch.Tensor]:
    """The tensors that this rank writes. Of all copies of a shard, the one nearest to the first rank is stored."""
    if sync.index == 0:
        return tensors
    coordinates: dict[DeviceMesh, Coordinates] = {}
    own: dict[str, torch.Tensor] = {}
    for key, tensor in tensors.items():
        if not is_sharded(tensor):
            continue
        mesh = tensor.device_mesh
        if mesh not in coordinates:
            coordinates[mesh] = {int(rank): index for index, rank in np.ndenumerate(mesh.mesh.numpy())}
        first, here = coordinates[mesh].get(sync.ranks[0]), coordinates[mesh].get(sync.rank)
        if first is None or here is None:  # a mesh of replicas, as under tensor parallelism with DDP
            continue
        copies = [dim for dim, kind in enumerate(tensor.placements) if kind.is_replicate() or kind.is_partial()]
        if all(here[dim] == first[dim] for dim in copies):
            own[key] = tensor
    return own


def _write_shards(tensors: dict[str, torch.Tensor], folder: Path, sync: Sync) -> None:
    if not folder.is_dir():
        raise RuntimeError(f"This rank cannot see {folder.parent}. Sharded checkpoints need a shared filesystem.")
    own = _own_tensors(tensors, sync)
    # Copying ahead would use this thread's current GPU, which is GPU 0 on every rank.
    writer = _Writer(folder, per_thread_copy_ahead=0)
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner(own, is_coordinator=sync.index == 0)
    writer.set_up_storage_writer(sync.index == 0)
    plan = planner.create_local_plan()
    plans = writer.prepare_global_plan([dcp.SavePlan([])] * sync.index + [plan])  # files are named by position
    with torchs_crcs(on=False):  # the whole file gets one
        results = writer.write_data(plans[-1], planner).wait()
    digests = {path.name: file_crc(path) for path in folder.glob(f"__{sync.index}_*.distcp")}
    write_receipt(folder, sync.rank, digests, _Listing(plan, results))


def write_receipt(folder: Path, rank: int, digests: dict[str, str], listing: tuple[Any, ...]) -> None:
    """The listing comes last, so that ``seal`` need not read one that it knows."""
    pickled = pickle.dumps(tuple(listing))
    receipt = _Receipt(digests, hashlib.sha256(pickled).digest())
    _receipt_path(folder, rank).write_bytes(pickle.dumps(tuple(receipt)) + pickled)


def _receipt_path(folder: Path, rank: int) -> Path:
    return folder / f"receipt-{rank}"


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        """torch hides a failed write behind an error about file positions."""
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def seal(folder: Path, skeleton: dict[str, Any], ranks: list[int], known_index: dict[bytes, bytes]) -> None:
    """Add the index, the skeleton and the checksums, and make the folder durable.

    With hundreds of ranks an index takes long to make, and it is the same at each save unless a shape changes. So
    ``known_index`` keeps the last one, under the digests of its listings.
    """
    paths = [_receipt_path(folder, rank) for rank in ranks]
    receipts = list(map(_read_receipt, paths))
    key = b"".join(receipt.listing_digest for receipt in receipts)
    if key in known_index:
        with synced_file(folder / DCP_INDEX) as file:
            file.write(known_index[key])
    else:
        _write_index(folder, list(map(_read_listing, paths)))
        known_index.clear()
        known_index[key] = (folder / DCP_INDEX).read_bytes()
    for path in paths:
        path.unlink()
    with synced_file(folder / SKELETON) as file:
        dump(skeleton, file)
    digests = {name: file_crc(folder / name) for name in (SKELETON, DCP_INDEX)}
    for receipt in receipts:
        digests.update(receipt.digests)
    with synced_file(folder / CHECKSUMS) as file:
        for name, digest in sorted(digests.items()):
            file.write(f"{digest}  {name}\n".encode())
    sync_folder(folder)


def _read_receipt(path: Path) -> _Receipt:
    with open(path, "rb") as file:
        return _Receipt(*pickle.load(file))


def _read_listing(path: Path) -> _Listing:
    with open(path, "rb") as file:
        pickle.load(file)
        return _Listing(*pickle.load(file))


def _write_index(folder: Path, listings: list[_Listing]) -> None:
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)  # empty shards can have the same position
    planner.set_up_planner({}, is_coordinator=True)
    _, index = planner.create_global_plan([listing.plan for listing in listings])  # it checks the coverage
    writer = dcp.FileSystemWriter(folder)
    writer.set_up_storage_writer(True)
    writer.finish(index, [listing.results for listing in reversed(listings)])  # of equals, the last counts

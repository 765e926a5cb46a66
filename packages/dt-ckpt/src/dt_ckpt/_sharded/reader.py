"""Reads checkpoints of DTensors: the tensors in Distributed Checkpoint's format, and the rest in state.pt."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
import torch.distributed.checkpoint as dcp

from .._torch_files.run_format.format import PRIVATE, SKELETON, Outline
from .._torch_files.single_file import as_device, load_file
from .._torch_files.trees import SCALARS, KeyPath, is_sharded, map_leaves
from .._torch_files.unread import Unread, UnreadTensor, is_dense, is_plain, memory_at, module_keys, moment_keys
from .._torch_files.zip.reader import Archive
from .dcp_index import read_index

if TYPE_CHECKING:
    from torch.serialization import MAP_LOCATION


class StoredTensor(NamedTuple):
    """What the index says about one tensor."""

    where: KeyPath
    shape: torch.Size
    dtype: torch.dtype
    in_several_shards: bool


def read(folder: Path, template_for: Callable[[StoredTensor], torch.Tensor | None]) -> tuple[Any, Unread]:
    """The content, with each tensor laid out like its template: for a DTensor, only this rank's part is read.

    A tensor whose template is None is not read. Modules' and optimizers' tensors are left for the caller to read, and
    their templates stand in for them until then.
    """
    skeleton = load_file(folder / SKELETON, map_location="cpu")
    keys: dict[KeyPath, str] = skeleton[PRIVATE].pop("tensors")
    deferred = {*module_keys(skeleton), *moment_keys(skeleton)}
    reader = dcp.FileSystemReader(folder)
    index = read_index(folder)
    tensors: dict[str, torch.Tensor] = {}
    unread = []

    def put_back(where: KeyPath, value: object) -> object:
        if where not in keys:
            return value
        stored = cast(dcp.TensorStorageMetadata, index.state_dict_metadata[keys[where]])
        dtype = stored.properties.dtype
        template = template_for(StoredTensor(where, stored.size, dtype, len(stored.chunks) > 1))
        if template is None:
            return None
        allocate = functools.partial(_empty_like, template, dtype)
        if where in deferred and template.dtype == dtype and template.numel() > 1:
            unread.append(UnreadTensor(keys[where], [where], template, allocate))
            return template
        tensors[keys[where]] = allocate()
        return tensors[keys[where]]

    content = map_leaves(skeleton, put_back, skip=SCALARS - {type(None)})

    def read_into(targets: dict[str, torch.Tensor]) -> None:
        """dcp.load adds only collectives to these steps, and each rank can tell alone what it needs."""
        if targets:
            planner = dcp.DefaultLoadPlanner()
            planner.set_up_planner(targets, index, is_coordinator=True)
            reader.set_up_storage_reader(index, is_coordinator=True)
            items = planner.create_local_plan().items
            rest = [item for item in items if not _read_straight(folder, index, item, planner.resolve_tensor(item))]
            reader.read_data(dcp.LoadPlan(rest), planner).wait()

    read_into(tensors)
    return content, Unread(unread, lambda targets: read_into({tensor.key: target for tensor, target in targets}))


def _read_straight(folder: Path, index: dcp.Metadata, item: dcp.ReadItem, target: torch.Tensor) -> bool:
    """Read a shard with no copy between, if its bytes lie as the target's do. Each is a little torch file."""
    stored = cast(dcp.TensorStorageMetadata, index.state_dict_metadata[item.storage_index.fqn])
    if not (target.is_cpu and is_dense(target) and target.nbytes and target.dtype == stored.properties.dtype):
        return False
    place = index.storage_data[item.storage_index]
    path = folder / place.relative_path
    with open(path, "rb") as file:
        archive = Archive(file, str(path), range(place.offset, place.offset + place.length))
        outline = Outline(archive)
        entries = [entry for entry in archive.entries if entry.holds_a_tensor]
        match getattr(outline.content, "arguments", None):  # those that rebuild a plain tensor
            case (_storage, offset, shape, strides, _requires_grad, _hooks):
                has_same_layout = (offset, shape, strides) == (0, tuple(target.shape), target.stride())
            case _:
                has_same_layout = False
        if (
            not has_same_layout
            or not is_plain(archive, outline)
            or [entry.size for entry in entries] != [target.nbytes]
        ):
            return False
        archive.check(entries, into={entries[0]: memory_at(target.data_ptr(), target.nbytes)})
    return True


def whole(stored: StoredTensor) -> torch.Tensor:
    """The template for all of a tensor, on the CPU. It takes no memory."""
    return torch.empty(stored.shape, dtype=stored.dtype, device="meta")


def _empty_like(template: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_like(template, dtype=dtype, device=None if is_sharded(template) else "cpu")


def load_whole(folder: Path, map_location: MAP_LOCATION) -> Any:
    """The checkpoint as the single file would hold it."""
    device = as_device(map_location)

    def to_device(where: KeyPath, value: object) -> object:
        return value.to(device) if isinstance(value, torch.Tensor) else value

    content, unread = read(folder, whole)
    unread.read_all(content)
    return map_leaves(content, to_device)

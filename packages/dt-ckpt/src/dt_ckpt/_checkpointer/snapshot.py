"""Copies of the state that the loop cannot change."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .._torch_files.trees import KeyPath, is_sharded, map_leaves
from .pinned import host_buffer
from .state.digests import copy_with_checksum
from .torch_internals import set_local_shard

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

T = TypeVar("T")


class _Memory(NamedTuple):
    """Identifies a storage, so that tensors which share one can share its copy."""

    device: torch.device
    address: int
    size: int


class _Copy(NamedTuple):
    source: Tensor  # all bytes of a storage
    buffer: Tensor  # where they go, on the host


class Snapshots:
    """Copies state into host buffers that the next copy reuses. Fresh memory costs several times the copy itself."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._shards: dict[KeyPath, DTensor] = {}
        self._shard_buffers: dict[KeyPath, Tensor] = {}

    def take(self, state: T, checksums: dict[tuple[int, int], int] | None = None) -> T:
        """A copy of ``state``, valid until the next. Tensors that share memory still do, so they are stored once.

        If ``checksums`` is given, it gets the CRC of each storage on the host, by its address and size.
        """
        spare_by_size: dict[int, list[Tensor]] = {}
        while self._buffers:
            buffer = self._buffers.pop()
            spare_by_size.setdefault(len(buffer), []).append(buffer)
        copies: dict[_Memory, _Copy] = {}  # made after the walk, which each one would push out of the cache
        copied: dict[int, object] = {}  # so that an array in two places is copied, and stored, once

        def buffer_for(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            memory = _Memory(tensor.device, storage.data_ptr(), storage.nbytes())
            if memory not in copies:
                if spare_by_size.get(memory.size):
                    buffer = spare_by_size[memory.size].pop()
                else:
                    buffer = host_buffer(memory.size, pinned=tensor.is_cuda)
                self._buffers.append(buffer)
                source = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
                copies[memory] = _Copy(source, buffer)
            return copies[memory].buffer

        def snapshot(where: KeyPath, value: object) -> object:
            if not isinstance(value, Tensor):
                return copy.deepcopy(value, copied)
            if is_sharded(value):
                return self._copy_shard(where, value)
            if value.is_meta:
                return value
            if not _is_plain_memory(value):
                return value.detach().to("cpu", copy=True)
            return _view_like(value, buffer_for(value))

        with torch.inference_mode(False), torch.no_grad():  # buffers outlive the mode that they were made in
            result: T = map_leaves(state, snapshot)
            for memory, (source, buffer) in copies.items():
                if checksums is not None and source.is_cpu:
                    checksums[memory.address, memory.size] = copy_with_checksum(source, buffer)
                else:
                    buffer.copy_(source, non_blocking=source.is_cuda)
        for device in {memory.device for memory in copies if memory.device.type == "cuda"}:
            torch.cuda.current_stream(device).synchronize()
        return result

    def _copy_shard(self, where: KeyPath, value: DTensor) -> DTensor:
        previous = self._shards.get(where)
        if previous is not None and _same_layout(previous, value):
            previous.to_local().copy_(value.to_local())
            return previous
        self._shards[where] = cast("DTensor", value.detach().to("cpu", copy=True))
        local = self._shards[where].to_local()
        if value.is_cuda and local.numel():
            buffer = self._shard_buffers[where] = host_buffer(local.nbytes, pinned=True)
            set_local_shard(self._shards[where], buffer.view(local.dtype).view(local.shape).copy_(local))
        return self._shards[where]


def _same_layout(a: DTensor, b: DTensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.placements == b.placements and a.device_mesh == b.device_mesh


def _is_plain_memory(tensor: Tensor) -> bool:
    """Whether the storage's bytes, a dtype and strides say all that there is to say about the tensor."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and tensor.numel() > 0
    )


def _view_like(tensor: Tensor, buffer: Tensor) -> Tensor:
    """A tensor that sees ``buffer`` as ``tensor`` sees its own storage, with the same class and attributes."""
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    view.set_(buffer.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    if type(tensor) is torch.nn.Parameter:
        view = torch.nn.Parameter(view, requires_grad=False)
    if vars(tensor):
        vars(view).update(copy.deepcopy(vars(tensor)))
    return view.requires_grad_(tensor.requires_grad)

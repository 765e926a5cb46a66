"""One rank's copy of the model during a step of ``accumulate``: its parameters, gradients and buffers."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._collectives.agreement import Fact, check_usable, summary
from .._collectives.broadcast import send_unchecked
from .._common.torch_internals import concatenate, copy_each, own_buffers, own_parameters
from .._common.wire import as_bytes
from .._sync.sync import Sync
from .tree_sum import buckets, sum_dtype


class _Slot(NamedTuple):
    """Where a layer keeps a buffer, and the tensor that was there at the step's start."""

    table: dict[str, Tensor | None]
    name: str
    tensor: Tensor | None


class Replica:
    """It refuses models that synchronise themselves."""

    def __init__(self, models: list[nn.Module]) -> None:
        self._models = nn.ModuleList(models)
        layers = list(self._models.modules())
        for kind in set(map(type, layers)):
            if issubclass(kind, nn.parallel.DistributedDataParallel | nn.SyncBatchNorm) or any(
                base.__module__.startswith("torch.distributed.fsdp") for base in kind.__mro__
            ):
                raise TypeError(
                    f"accumulate averages the gradients itself, so the model cannot hold a {kind.__name__}. Use a "
                    "plain module, of which each rank has a whole copy."
                )
        by_id = {id(each): each for layer in layers for each in own_parameters(layer).values() if each is not None}
        self.parameters: list[Tensor] = list(by_id.values())
        self._slots = [_Slot(table, *item) for table in map(own_buffers, layers) for item in table.items()]
        self._buffers = [slot.tensor for slot in self._slots if slot.tensor is not None and _is_writable(slot.tensor)]
        tensors = [*self.parameters, *self._buffers]
        check_usable("accumulate", range(len(tensors)), tensors, written=False)
        self.buckets = list(buckets(self.parameters))
        kinds = [self.parameters[bucket[0]] for bucket in self.buckets]
        self.accelerators = {parameter.device.type for parameter in kinds} - {"cpu"}
        self._has_narrow_gradients = any(sum_dtype(parameter) != parameter.dtype for parameter in kinds)
        self._at_start = self._after_first = self._copy_buffers()

    def _copy_buffers(self) -> list[Tensor]:
        return [buffer.detach().clone() for buffer in self._buffers]

    def _set_buffers(self, values: list[Tensor]) -> None:
        if values:
            with torch.no_grad():
                copy_each(self._buffers, values)

    def _all_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in [*self._models.named_parameters(), *self._models.named_buffers()]:
            name = repr(name if len(self._models) > 1 else name.removeprefix("0."))
            yield name, tensor
            if tensor.grad is not None:
                yield f"the gradient of {name}", tensor.grad

    def checksum(self) -> int:
        """Of the weights, the buffers, and any gradients that are there already."""
        gradients = [gradient for parameter in self.parameters if (gradient := parameter.grad) is not None]
        return _checksum(self.parameters, self.buckets) ^ _checksum([*self._buffers, *gradients])

    def facts(self) -> list[Fact]:
        """The same for each tensor, to name one that differs between ranks."""
        return [
            Fact(name, f"{summary(each)} with checksum {_checksum([each]):x}") for name, each in self._all_tensors()
        ]

    def take_gradients(self) -> list[Tensor | None]:
        """Leave None in their place."""
        gradients = [parameter.grad for parameter in self.parameters]
        for number, (parameter, gradient) in enumerate(zip(self.parameters, gradients, strict=True)):
            if gradient is not None:
                if gradient.is_sparse:
                    raise TypeError(f"accumulate: a {summary(parameter)} has a sparse gradient. Remove sparse=True.")
                parameter.grad = None
                if self._has_narrow_gradients:
                    gradients[number] = gradient.to(sum_dtype(parameter))
        return gradients

    def rewind_buffers(self, *, keep: bool) -> None:
        """Undo what a microbatch has done to the buffers. With ``keep``, it is to be the step's result."""
        for table, name, tensor in self._slots:
            if (new := table[name]) is not tensor:
                if tensor is None or new is None or summary(new) != summary(tensor) or not _is_writable(tensor):
                    raise ValueError(
                        f"accumulate: the inner loop has given the buffer {name!r} another shape or dtype. Give it its "
                        "final ones before the first step."
                    )
                tensor.detach().copy_(new.detach())
                table[name] = tensor
        if keep:
            self._after_first = self._copy_buffers()
        self._set_buffers(self._at_start)

    def put_back(self, gradients: list[Tensor | None]) -> None:
        """Return to the step's start."""
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter.dtype)
        for table, name, tensor in self._slots:
            table[name] = tensor
        self._set_buffers(self._at_start)

    def share_first_buffers(self, sync: Sync) -> None:
        """Give all ranks the buffers as the first microbatch left them."""
        if not sync.is_alone:
            send_unchecked(self._after_first, sync.ranks[0], sync)
        self._set_buffers(self._after_first)


def _is_writable(tensor: Tensor) -> bool:
    """A buffer that is sparse or an expanded view is a constant."""
    return tensor.layout == torch.strided and (tensor.is_contiguous() or 0 not in tensor.stride())


@torch.no_grad()
def _checksum(tensors: list[Tensor], groups: list[list[int]] | None = None) -> int:
    """It is cheap enough for every step: the bits are summed as integers, on their own device."""
    sums = []
    for bucket in groups or buckets(tensors):
        data = as_bytes(concatenate([tensors[number] for number in bucket]))
        is_aligned = len(data) % 4 == 0 and data.storage_offset() % 4 == 0
        sums.append((data.view(torch.int32) if is_aligned else data).sum(dtype=torch.int32))
    return zlib.crc32(repr([total.item() for total in sums]).encode())

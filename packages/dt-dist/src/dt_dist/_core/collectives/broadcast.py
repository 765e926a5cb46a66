"""Broadcasts many tensors: small ones packed together, large ones from where they are."""

from __future__ import annotations

import collections
import operator
import zlib
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..sync.sync import Sync
from ..torch_internals import copy_each
from .agreement import Fact, Tensors, check_source, check_usable, label, mismatch_error, named, summary
from .wire import as_bytes, pieces, travels_as_it_is, wire_device

_SMALL_BYTES = 600 << 10  # below this, a message of its own costs more than two copies
_PACKET_BYTES = 2 << 20
_MOST_IN_FLIGHT = 16  # messages
_STAGING_BUFFERS = 2

Batch = list[Tensor]  # of one dtype and shape, so that they can be stacked in one operation


class _Slot(NamedTuple):
    """A batch's place in a packet."""

    batch: Batch
    stacked: Tensor  # a view of the staging buffer, with one row per tensor


class _Message(NamedTuple):
    work: dist.Work
    slots: list[_Slot]  # empty if a tensor travels from its own memory


def broadcast_tensors(tensors_or_module: Tensors, src: int = 0, *, group: dist.ProcessGroup | None = None) -> None:
    """Overwrite tensors, or a module's parameters and buffers, with rank ``src``'s. All ranks must call.

    Any dtype, strides and device will do. If count, names, shapes or dtypes differ between ranks, all of them raise
    ``TensorMismatchError`` and nothing is written.
    """
    sync = Sync("broadcast_tensors", group)
    with sync.all_or_none() as digests:
        src = check_source(sync, src)
        names, tensors = named(tensors_or_module, buffers=True)
        check_usable(sync.call, names, tensors, written=sync.rank != src)
        batches, batch_numbers = _in_batches(tensors)
        kinds = [(batch[0].dtype, batch[0].shape) for batch in batches]
        # hash() of a tuple of ints is the same in every process, and much faster than a checksum of its text.
        digests.sent = [src, zlib.crc32(repr((kinds, names)).encode()), hash(tuple(batch_numbers))]
    if any(other != digests.sent for other in digests.received):
        facts = [Fact("src", str(src)), Fact("the number of tensors", str(len(tensors)))]
        facts += [Fact(label(name), summary(tensor)) for name, tensor in zip(names, tensors, strict=True)]
        advice = "Pass the same tensors in the same order: build the model alike on every rank."
        raise mismatch_error(sync, facts, advice)
    if not sync.is_alone:
        with torch.inference_mode():  # may write to parameters and to inference tensors alike
            _Transfer(sync, src).run(batches)


def send_unchecked(tensors: list[Tensor], src: int, sync: Sync) -> None:
    """The transfer alone, for a caller that knows the ranks' tensors to be alike."""
    _Transfer(sync, src).run(_in_batches(tensors)[0])


def _in_batches(tensors: list[Tensor]) -> tuple[list[Batch], list[int]]:
    """The tensors grouped by dtype and shape, and for each tensor the number of its batch."""
    batches: list[Batch] = []
    batch_numbers = []
    number_by_kind: dict[tuple[torch.dtype, torch.Size], int] = {}
    for kind, tensor in zip(map(operator.attrgetter("dtype", "shape"), tensors), tensors, strict=True):
        number = number_by_kind.get(kind)
        if number is None:
            number = number_by_kind[kind] = len(batches)
            batches.append([])
        batches[number].append(tensor)
        batch_numbers.append(number)
    return batches, batch_numbers


class _Transfer:
    """Keeps a few messages under way, so that packing and unpacking overlap with the transfer.

    A *packet* is one message that holds several batches, copied into a staging buffer.
    """

    def __init__(self, sync: Sync, src: int) -> None:
        self._group = sync.group
        self._src = src
        self._is_sender = sync.rank == src
        self._device = wire_device(sync.group)
        self._in_flight: collections.deque[_Message] = collections.deque()
        self._buffers: collections.deque[Tensor] = collections.deque()

    def run(self, batches: list[Batch]) -> None:
        """Send or receive them all."""
        packet: list[Batch] = []
        packet_bytes = 0
        for batch in batches:
            tensor_bytes = batch[0].nbytes
            if tensor_bytes >= _SMALL_BYTES:
                self._start_large(batch)
            elif tensor_bytes > 0:
                per_packet = _PACKET_BYTES // tensor_bytes
                for first in range(0, len(batch), per_packet):
                    part = batch[first : first + per_packet]
                    packet.append(part)
                    packet_bytes += tensor_bytes * len(part)
                    if packet_bytes >= _PACKET_BYTES // 2:
                        self._start_packet(packet)
                        packet = []
                        packet_bytes = 0
        if packet:
            self._start_packet(packet)
        while self._in_flight:
            self._finish_oldest()

    def _start_large(self, batch: Batch) -> None:
        for tensor in batch:
            for piece in pieces(tensor):
                if travels_as_it_is(piece, self._device):
                    self._start(as_bytes(piece), slots=[])
                else:
                    self._start_packet([[piece]])

    def _start_packet(self, packet: list[Batch]) -> None:
        packet = sorted(packet, key=lambda batch: -batch[0].element_size())  # widest first keeps every slot aligned
        sizes = [batch[0].nbytes * len(batch) for batch in packet]
        data = self._staging_buffer(sum(sizes))
        slots = []
        for batch, part in zip(packet, data.split(sizes), strict=True):
            slots.append(_Slot(batch, part.view(batch[0].dtype).view(len(batch), *batch[0].shape)))
        if self._is_sender:
            for slot in slots:
                _pack(slot)
        self._start(data, slots)

    def _start(self, data: Tensor, slots: list[_Slot]) -> None:
        work = dist.broadcast(data, self._src, self._group, async_op=True)
        self._in_flight.append(_Message(work, slots))
        if len(self._in_flight) > _MOST_IN_FLIGHT:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        message = self._in_flight.popleft()
        message.work.wait()
        if not self._is_sender:
            for slot in message.slots:
                _unpack(slot)

    def _staging_buffer(self, size: int) -> Tensor:
        """The next of a few buffers, used in turn: allocating one per message lets the heap grow."""
        while sum(1 for message in self._in_flight if message.slots) >= _STAGING_BUFFERS:
            self._finish_oldest()
        buffer = self._buffers.popleft() if len(self._buffers) == _STAGING_BUFFERS else None
        if buffer is None or len(buffer) < size:
            power_of_two = 1 << (size - 1).bit_length()
            buffer = torch.empty(power_of_two, dtype=torch.uint8, device=self._device)
        self._buffers.append(buffer)
        return buffer[:size]


def _pack(slot: _Slot) -> None:
    try:
        torch.stack(slot.batch, out=slot.stacked)
    except RuntimeError:  # some are on another device
        for tensor, row in zip(slot.batch, slot.stacked, strict=True):
            row.copy_(tensor)


def _unpack(slot: _Slot) -> None:
    try:
        copy_each(slot.batch, slot.stacked.unbind())
    except RuntimeError:  # it refuses conjugate views, and some dtypes on some devices
        for tensor, row in zip(slot.batch, slot.stacked, strict=True):
            tensor.copy_(row)

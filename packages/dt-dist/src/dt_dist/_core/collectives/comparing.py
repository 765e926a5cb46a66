"""Tells whether the ranks' tensors hold the same bits."""

from __future__ import annotations

import torch.distributed as dist

from ..sync.sync import Sync
from ..tensor_checksum import checksum
from .agreement import Fact, Tensors, check_usable, label, named, same_on_all_ranks, summary
from .wire import pieces


def check_in_sync(tensors_or_module: Tensors, *, group: dist.ProcessGroup | None = None) -> None:
    """Raise ``TensorMismatchError`` on all ranks unless their tensors hold the same bits. All ranks must call.

    Of a module, the parameters are compared: buffers such as BatchNorm's differ under DDP by design. To include them,
    pass ``module.state_dict()``.
    """
    sync = Sync("check_in_sync", group)
    with same_on_all_ranks(sync, "Look for an update, or a random draw, that is not the same on every rank.") as facts:
        names, tensors = named(tensors_or_module, buffers=False)
        check_usable(sync.call, names, tensors, written=False)
        facts.append(Fact("the number of tensors", str(len(tensors))))
        for name, tensor in zip(names, tensors, strict=True):
            content = checksum(piece.cpu() for piece in pieces(tensor.detach()))  # the ranks' devices may differ
            facts.append(Fact(label(name), f"{summary(tensor)} with checksum {content:08x}"))

"""Llama-7B's shapes, and dt's parts run with them as one of many ranks would. The other ranks are simulated."""

import math
import threading
import types
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

import dt_dist
from dt_ckpt._checkpointer import transfer
from dt_ckpt._sharded import writer
from dt_dist._accumulate import buffers, loop, tree_sum

from ..dt_dist.collectives import simulation

LAYER = [(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008), (4096,), (4096,)]
SHAPES = [(32000, 4096), *LAYER * 32, (4096,), (32000, 4096)]


def exchange_of_gradients(ranks):
    """A function that does rank 0's work for one step's exchange. The tensors are tiny, and nothing is sent."""
    real = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in SHAPES]
    buckets = list(tree_sum.buckets(real))
    parameters = [torch.zeros(512, dtype=torch.bfloat16) for _ in SHAPES]
    sync = types.SimpleNamespace(size=ranks, is_alone=False, group=None)

    def step():
        with (
            mock.patch.object(tree_sum, "wire_device", lambda group: torch.device("cpu")),
            mock.patch.object(tree_sum, "_all_gather_single", lambda *args: None),
            mock.patch.object(dist, "all_to_all_single", lambda *args, group: None),
        ):
            own = tree_sum.Subtree(0, 1, list(parameters))
            tree_sum.totals([own], [1] * ranks, parameters, buckets, sync, as_means=True)

    return step


def store_bytes_of_a_step(ranks):
    """The mean over the ranks, for a model whose parameters are all frozen. A third have a microbatch more."""
    own = threading.local()

    def step(sync):
        own.sync = sync
        model = torch.nn.ParameterList(torch.nn.Parameter(torch.zeros(1), requires_grad=False) for _ in SHAPES)
        list(dt_dist.accumulate(model, [0] * (2 if sync.rank < ranks // 3 else 1), seed=0, step=0))

    with (
        mock.patch.object(loop, "Sync", lambda call, group: own.sync),
        mock.patch.object(loop, "collectives_started", lambda group: 0),
        mock.patch.object(loop, "step_guard", mock.Mock()),
        mock.patch.object(loop, "_past_their_first_step", mock.Mock(isdisjoint=lambda models: False)),
        mock.patch.object(tree_sum, "wire_device", lambda group: torch.device("cpu")),
        mock.patch.object(buffers, "send_unchecked", lambda *args: None),
    ):
        traffic, _ = simulation.meet(ranks, late_seconds=0, call=step)
    return sum(rank.bytes for rank in traffic) / ranks


def write_receipts(folder, ranks, shapes):
    """What the ranks leave for `seal`, under FSDP2 with AdamW."""
    for rank in range(ranks):
        items, results, offset = [], [], 0
        for number, shape in enumerate(shapes * 3):
            rows = math.ceil(shape[0] / ranks)
            first = min(rank * rows, shape[0])
            start = torch.Size([first, 0][: len(shape)])
            size = torch.Size([min(rows, shape[0] - first), *shape[1:]])
            data = planner.TensorWriteData(
                metadata.ChunkStorageMetadata(start, size), metadata.TensorProperties(), torch.Size(shape)
            )
            index = metadata.MetadataIndex(f"model.layers.{number}.weight", start)
            items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
            length = 4 * size.numel()
            results.append(WriteResult(index, length, _StorageInfo(f"__{rank}_0.distcp", offset, length)))
            offset += length
        listing = dcp.SavePlan(items, planner_data={}), results
        writer.write_receipt(folder, rank, {f"__{rank}_0.distcp": "00000000"}, listing)


def bytes_moved_by_a_zero_save(ranks):
    """All that the ranks receive, as a multiple of the moments' size. Everything is a thousandth of its real size."""
    sizes = [0] * ranks
    for shape in sorted(SHAPES, key=math.prod, reverse=True):  # ZeRO gives each tensor to the rank that has least
        sizes[sizes.index(min(sizes))] += 8 * math.prod(shape) // 1000
    sent = [0, *sizes[1:]]  # rank 0 has its own share already

    def received_by(rank):
        pieces = []
        sync = types.SimpleNamespace(index=rank, size=ranks, group=None)
        with (
            mock.patch.object(transfer, "PIECE_BYTES", transfer.PIECE_BYTES // 1000),
            mock.patch.object(transfer, "_device", lambda group: "cpu"),
            mock.patch.object(transfer, "_run_together", lambda collectives, sync: collectives()),
            mock.patch.object(dist, "all_to_all_single", lambda piece, *args: pieces.append(piece.nbytes)),
        ):
            transfer.gather(sync, bytes(sent[rank]), sent)
        return sum(pieces)

    return (received_by(0) + (ranks - 1) * received_by(1)) / sum(sizes)


def one_layer(device):
    model = torch.nn.ParameterList(torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in LAYER)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), foreach=False)}

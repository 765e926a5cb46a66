"""Merges a small value from each rank. It is the only way in which this package talks to other ranks."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .. import rank as _rank

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

NOTICE_SECONDS = 30.0  # after which a wait for other ranks is reported, once

# If gloo's thread were the last to hold it, it would free the tensors, which aborts a process that is exiting.
_latest_work: list[Any] = []


def check_group(call: str, group: ProcessGroup | None) -> None:
    """Raise unless this process runs alone, or is in the group."""
    dist = _rank.live_distributed()
    if dist is None and _rank.world_size() > 1:
        raise RuntimeError(
            f"{call}: {_rank.world_size()} ranks were launched but there is no process group. "
            "Call dt_dist.init() or torch.distributed.init_process_group() first."
        )
    if dist is not None and not isinstance(group or dist.group.WORLD, dist.ProcessGroup):
        raise ValueError(f"{call}: rank {_rank.rank()} is not in the given group. Call it on members only.")


def merge_over_ranks(call: str, own: object, merge: Callable[[list[Any]], Any], group: ProcessGroup | None) -> Any:
    """``merge`` of all ranks' values, in the order of the ranks. They, and the result, may travel as JSON."""
    check_group(call, group)
    dist = _rank.live_distributed()
    if dist is None or dist.get_world_size(group) == 1:
        return merge([own])
    # dt-dist and a Checkpointer offer their sync here once all ranks have it. It names a rank that is missing.
    syncs = vars(dist).get("dt_syncs", {})
    if sync_class := syncs.get(group or dist.group.WORLD) or syncs.get(dist.group.WORLD):
        with sync_class(call, group).reducing(merge) as exchange:
            exchange.sent = own
        return exchange.received
    with _explaining_a_wait(call):
        calls, values = zip(*_all_gather([call, own], group), strict=True)
    if other := next((other for other in calls if other != call), None):
        raise RuntimeError(f"{call}: another rank is in {other}. Make the same calls on all ranks.")
    return merge(list(values))


@contextlib.contextmanager
def _explaining_a_wait(call: str) -> Iterator[None]:
    """A collective cannot tell who is missing, and its own errors do not say what it was for."""
    advice = "All ranks must make this call, so check that it is not under `if rank == 0`."
    notice = f"dt: {call} has waited {NOTICE_SECONDS:.0f} s for the other ranks. {advice}"
    timer = threading.Timer(NOTICE_SECONDS, lambda: print(notice, file=sys.stderr, flush=True))
    timer.start()
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(f"{call}: another rank has died, or did not arrive. {advice} ({error})") from error
    finally:
        timer.cancel()


def _all_gather(own: object, group: ProcessGroup | None) -> list[Any]:
    """Like ``all_gather_object``, which would use GPU 0 on all ranks of a script that selects no device."""
    import torch

    def gathered(tensor: torch.Tensor) -> torch.Tensor:
        rows = tensor.new_empty(torch.distributed.get_world_size(group), len(tensor))
        _latest_work[:] = [torch.distributed.all_gather(list(rows), tensor, group, async_op=True)]
        _latest_work[0].wait()
        return rows.cpu()

    text, device = bytearray(json.dumps(own).encode()), _device_for(group or torch.distributed.group.WORLD)
    with torch.inference_mode(False):  # gloo's threads cannot write to an inference tensor
        longest = max(gathered(torch.tensor([len(text)], device=device)).flatten().tolist())
        rows = gathered(torch.frombuffer(text.ljust(longest), dtype=torch.uint8).to(device))
    return [json.loads(bytes(row)) for row in rows.tolist()]


def _device_for(group: Any) -> torch.device:
    """The CPU if the group can use it, and otherwise this rank's GPU."""
    import torch

    from ..own_gpu import own_gpu

    backends = torch.distributed.get_backend_config(group).split(",")  # such as "cpu:gloo,cuda:nccl"
    device_types = [backend.partition(":")[0] for backend in backends]
    return torch.device("cpu") if "cpu" in device_types else own_gpu(group, device_types[0])

"""Start PyTorch process groups under any launcher, and explain hangs and mismatches."""

from typing import TYPE_CHECKING

from ._core import optional as _optional
from ._core.collectives.barrier import barrier
from ._core.collectives.broadcast import broadcast_tensors
from ._core.errors import TensorMismatchError
from ._core.launch.world import World, cleanup, device, init
from ._core.rank import rank, world_size
from ._core.rank_helpers import is_distributed, is_local_main, is_main, local_rank, shard
from ._core.sync.rank_errors import RankError

if TYPE_CHECKING:
    from ._accumulate.loop import accumulate
    from ._core.collectives.comparing import check_in_sync
    from ._core.collectives.leader import main_first, run_on_main
    from ._core.collectives.objects import all_gather_object, broadcast_object
    from ._core.collectives.tensors import all_gather, all_reduce
    from ._core.ddp import ddp, ddp_sync, unwrap
    from ._core.launch.spawn import spawn
    from ._faults.interval import Interval
    from ._faults.preemption import Preemption
    from ._faults.shield import shield_worker
    from ._faults.watchdog import Watchdog

__version__ = "0.4.0"

__all__ = [
    "Interval",
    "Preemption",
    "RankError",
    "TensorMismatchError",
    "Watchdog",
    "World",
    "accumulate",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "barrier",
    "broadcast_object",
    "broadcast_tensors",
    "check_in_sync",
    "cleanup",
    "ddp",
    "ddp_sync",
    "device",
    "init",
    "is_distributed",
    "is_local_main",
    "is_main",
    "local_rank",
    "main_first",
    "rank",
    "run_on_main",
    "shard",
    "shield_worker",
    "spawn",
    "unwrap",
    "world_size",
]

_optional.load_on_first_use(
    globals(),
    {
        "Interval": "_faults.interval",
        "Preemption": "_faults.preemption",
        "Watchdog": "_faults.watchdog",
        "accumulate": "_accumulate.loop",
        "all_gather": "_core.collectives.tensors",
        "all_gather_object": "_core.collectives.objects",
        "all_reduce": "_core.collectives.tensors",
        "broadcast_object": "_core.collectives.objects",
        "check_in_sync": "_core.collectives.comparing",
        "ddp": "_core.ddp",
        "ddp_sync": "_core.ddp",
        "main_first": "_core.collectives.leader",
        "run_on_main": "_core.collectives.leader",
        "shield_worker": "_faults.shield",
        "spawn": "_core.launch.spawn",
        "unwrap": "_core.ddp",
    },
)
_optional.open_pickles_from(["_launch.world", "_world"])

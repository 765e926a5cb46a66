"""Start PyTorch process groups under any launcher, and explain hangs and mismatches."""

import sys

from ._accumulate.loop import accumulate
from ._collectives.broadcast import broadcast_tensors
from ._collectives.leader import main_first, run_on_main
from ._collectives.objects import all_gather_object, broadcast_object
from ._collectives.tensors import all_gather, all_reduce, barrier, check_in_sync
from ._common.errors import TensorMismatchError
from ._common.rank import local_rank, rank, world_size
from ._ddp import ddp, ddp_sync, unwrap
from ._faults.interval import Interval
from ._faults.preemption import Preemption
from ._faults.shield import shield_worker
from ._faults.watchdog import Watchdog
from ._launch.spawn import spawn
from ._launch.world import World, cleanup, device, init
from ._rank_helpers import is_distributed, is_local_main, is_main, shard
from ._sync.rank_errors import RankError

__version__ = "0.3.0"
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

# A pickle names a class by its module. Pickles from version 1 of the formats use this name.
sys.modules[f"{__name__}._world"] = sys.modules[World.__module__]

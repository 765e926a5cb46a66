"""Distributed helpers under the names and call shapes that copied ``utils.py`` files use."""

from torch.distributed import is_initialized as initialized

from .._core.collectives.tensors import all_reduce
from .._core.ddp import ddp_sync
from .._core.launch.world import cleanup
from .._core.rank import rank as get_rank
from .._core.rank import world_size
from .._core.rank_helpers import is_distributed
from .._core.rank_helpers import is_local_main as is_local_master
from .._core.rank_helpers import is_main as is_master
from .._core.rank_helpers import local_rank as get_local_rank
from ._arrays import freeze_joints, mean_flat, to_numpy, to_torch
from ._decorators import for_visualize, local_master_only, master_only
from ._devices import dev, set_gpu_id, setup_dist
from ._exchange import (
    all_gather,
    all_reduce_mean,
    allgather,
    allreduce,
    barrier,
    broadcast,
    broadcast_tensors,
    dist_fmt_vals,
    reduce_dict,
    sync_params,
)
from ._starting import (
    cleanexit,
    find_free_port,
    init_dist,
    init_distributed_mode,
    init_processes,
    initialize,
    is_dist_avail_and_initialized,
    new_group,
    setup,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "all_reduce_mean",
    "allgather",
    "allgather_diff_shape",
    "allreduce",
    "barrier",
    "broadcast",
    "broadcast_tensors",
    "cleanexit",
    "cleanup",
    "ddp_sync",
    "dev",
    "dist_fmt_vals",
    "finalize",
    "find_free_port",
    "for_visualize",
    "freeze_joints",
    "get_device",
    "get_local_rank",
    "get_rank",
    "get_world_size",
    "init_dist",
    "init_distributed_mode",
    "init_processes",
    "initialize",
    "initialized",
    "is_dist_avail_and_initialized",
    "is_distributed",
    "is_local_master",
    "is_main_process",
    "is_master",
    "local0",
    "local_master_only",
    "master_only",
    "mean_flat",
    "new_group",
    "rank0",
    "reduce_dict",
    "set_gpu_id",
    "setup",
    "setup_dist",
    "sync_params",
    "to_numpy",
    "to_torch",
    "world_size",
]

rank0 = is_master
is_main_process = is_master
local0 = is_local_master
get_world_size = world_size
get_device = dev
finalize = cleanup
allgather_diff_shape = allgather

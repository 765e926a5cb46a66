"""This folder's uses of private names of torch. Each is looked up when it is needed, and has a test."""

from __future__ import annotations

import gc
import importlib
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from .._torch_files.torch_internals import FSDP2

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def inner_schedulers(scheduler: object) -> list[torch.optim.lr_scheduler.LRScheduler]:
    """The parts of a SequentialLR or a ChainedScheduler."""
    return list(getattr(scheduler, "_schedulers", ()))


def has_function(scheduler: object) -> bool:
    """Whether a torch scheduler was given a function of the user's."""
    return hasattr(scheduler, "lr_lambdas") or getattr(scheduler, "_scale_fn_custom", None) is not None


def flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    """All their values in one vector, in one call."""
    vector: torch.Tensor = torch._utils._flatten_dense_tensors(tensors)
    return vector


def local_shard(tensor: DTensor) -> torch.Tensor:
    """This rank's part. ``to_local`` goes through autograd, which is slow."""
    return tensor._local_tensor


def set_local_shard(tensor: DTensor, shard: torch.Tensor) -> None:
    """Give a DTensor other memory for this rank's part."""
    tensor._local_tensor = shard


def dtensor_rng_device() -> str | None:
    """The device type of DTensor's RNG tracker, if this process has made it."""
    tracker = getattr(sys.modules.get("torch.distributed.tensor._random"), "_rng_tracker", None)
    return None if tracker is None else str(tracker._device.type)


def make_dtensor_rng(device_type: str) -> None:
    """Make the tracker now. At its first random operation DTensor would, and give all ranks rank 0's RNG state."""
    module: Any = importlib.import_module("torch.distributed.tensor._random")
    if module._rng_tracker is None and torch.__version__ >= "2.9":  # before, it had an RNG state of its own
        mesh = SimpleNamespace(device_type=device_type, get_rank=dist.get_rank)  # all that it reads of one
        module._rng_tracker = module.OffsetBasedRNGTracker(mesh, run_state_sync=False)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table of the module's own parameters. ``named_parameters`` may have been overridden."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The table of the module's own buffers."""
    return module._buffers


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    """The names of the module's own non-persistent buffers."""
    return module._non_persistent_buffers_set


_STANDARD_ATTRIBUTES = frozenset(vars(nn.Module()))


def own_attributes(module: nn.Module) -> dict[str, object]:
    """The attributes in a module's ``__dict__``, without those that every module has and FSDP2's records."""
    own = vars(module)
    names = own.keys() - _STANDARD_ATTRIBUTES
    return {name: own[name] for name in sorted(names) if not name.startswith("__composable_api")}


def is_modules_own(name: str) -> bool:
    """Whether every module has an attribute or a method of this name."""
    return name in _STANDARD_ATTRIBUTES or hasattr(nn.Module, name)


def is_optimizers_own(name: str) -> bool:
    """Whether an attribute of this name is one that every optimizer has: its state, its groups or its hooks."""
    return name in ("defaults", "state", "param_groups", "_zero_grad_profile_name") or (
        name.startswith("_optimizer_") and name.endswith("_hooks")
    )


def count_hooks(module: nn.Module) -> int:
    """How many hooks run around the module's forward and backward passes."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return sum(map(len, hooks))


def write_count(tensor: Any) -> int:
    """A number that grows whenever the tensor is changed in place. FSDP2 writes to a gradient's local shard."""
    count: int = tensor._version
    return count if type(tensor) is torch.Tensor else count + getattr(tensor, "_local_tensor", tensor)._version


def _fsdp_groups(modules: Iterable[Any]) -> list[Any]:
    """FSDP2's groups of parameters in these modules, without their children's."""
    fsdp: Any = sys.modules.get(FSDP2)
    states = [module._get_fsdp_state() for module in modules if isinstance(module, fsdp.FSDPModule)] if fsdp else []
    groups = [
        each._fsdp_param_groups if hasattr(each, "_fsdp_param_groups") else [each._fsdp_param_group] for each in states
    ]
    return [group for each in groups for group in each if group is not None]


def reshard(modules: Iterable[nn.Module]) -> None:
    """Have FSDP2 drop the gathered weights that it keeps after a forward pass. A module then holds its shards."""
    for group in _fsdp_groups(modules):
        group.reshard()


def reshard_owners_of(shards: Iterable[torch.Tensor]) -> None:
    """``reshard`` for the modules that have these parameters, which do not lead to them."""
    registry, ids = sys.modules.get("torch.distributed._composable_state"), set(map(id, shards))
    for group in _fsdp_groups(list(registry._module_state_mapping) if registry else []):
        if any(id(parameter.sharded_param) in ids for parameter in group.fsdp_params):
            group.reshard()


def datasets_in_workers() -> list[object]:
    """The datasets that the workers of some ``DataLoader`` are reading. It takes a walk over all objects."""
    kind = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    iterators = [each for each in gc.get_objects() if type(each) is kind]
    return [iterator._dataset for iterator in iterators if not getattr(iterator, "_shutdown", True)]


def holds_unreduced_gradients(modules: Iterable[Any]) -> bool:
    """Whether FSDP2 has kept gradients back from the parameters, after ``set_requires_gradient_sync(False)``."""
    for group in _fsdp_groups(modules):
        for parameter in group.fsdp_params:
            unsharded = getattr(parameter, "_unsharded_param", None)
            if parameter.unsharded_accumulated_grad is not None or getattr(unsharded, "grad", None) is not None:
                return True
        if getattr(group, "_partial_reduce_output", None) is not None:
            return True
    return False


def has_first_buckets(wrapped: nn.parallel.DistributedDataParallel) -> bool:
    """Whether the wrapper has a reducer that has not regrouped its buckets yet."""
    return hasattr(wrapped, "reducer") and not wrapped._has_rebuilt_buckets and not wrapped._delay_all_reduce_params

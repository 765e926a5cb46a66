"""Every use of a private name of torch. Each is looked up when it is needed, and a test checks that it exists."""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from types import CodeType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store
    from torch.distributed.tensor import DTensor

COMPILED_CHILD = "_orig_mod"  # the attribute under which torch.compile's wrapper keeps the module
# Likewise for checkpoint_wrapper and FSDP1. These two take their part out of the keys of a state dict themselves.
HIDDEN_CHILDREN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_FSDP2 = "torch.distributed.fsdp._fully_shard"  # whose loading hooks only see to it that the shards are in place


def group_store(group: ProcessGroup) -> Store:
    """The key-value store behind a group, whoever made it."""
    store: Store = sys.modules["torch.distributed"].distributed_c10d._get_process_group_store(group)
    return store


def group_timeout(group: Any) -> timedelta:
    """The timeout that the group was made with, or torch's default if its backend does not tell."""
    try:
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return timedelta(minutes=30)
    return timeout


def is_compiled(module: nn.Module | None) -> bool:
    """Whether this is torch.compile's wrapper. Importing its class is slow, and nothing is one before someone has."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    return eval_frame is not None and isinstance(module, eval_frame.OptimizedModule)


def child(module: nn.Module | None, name: str) -> nn.Module | None:
    """The module's own child of that name. ``getattr`` would also find what a wrapper hands on."""
    while module is not None and name not in module._modules:
        module = _hidden_child(module)
    return None if module is None else module._modules[name]


def _hidden_child(module: nn.Module) -> nn.Module | None:
    return next((module._modules[name] for name in HIDDEN_CHILDREN if name in module._modules), None)


def unhidden(module: nn.Module | None) -> nn.Module | None:
    """The module inside any wrappers that do not show in keys."""
    while module is not None and (inner := _hidden_child(module)) is not None:
        module = inner
    return module


def module_versions(state_dict: Mapping[str, object]) -> dict[str, object] | None:
    """The record of each submodule's version that ``Module.state_dict`` attaches to its result."""
    versions: dict[str, object] | None = getattr(state_dict, "__dict__", {}).get("_metadata")
    return versions


def set_module_versions(state_dict: Mapping[str, object], versions: dict[str, object]) -> None:
    """Attach such a record to an ``OrderedDict``."""
    vars(state_dict)["_metadata"] = versions


def has_load_hooks(module: nn.Module) -> bool:
    """Whether something runs around the module's loading, other than a wrapper's renaming or a lazy layer's sizing."""
    if _hidden_child(module) is not None or isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return False
    hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    return any(not str(getattr(hook, "__module__", "")).startswith(_FSDP2) for hook in hooks)


def has_custom_loading(module: nn.Module) -> bool:
    """Whether the module's class loads its own tensors in another way than torch.nn's layers do."""
    return not type(module)._load_from_state_dict.__module__.startswith("torch.nn.")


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


def is_compiled_call(code: CodeType) -> bool:
    """Whether this is the code through which a compiled function or module is entered."""
    if not code.co_filename.endswith("eval_frame.py"):
        return False
    if torch.__version__ >= "2.8":
        return code.co_name == "compile_wrapper"
    # torch.compiler.disable, which wraps an optimizer's methods, has a function of the same name.
    return code.co_name == "_fn" and "cleanups" in code.co_varnames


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


def has_compiled() -> bool:
    """Whether torch.compile has made a graph in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and utils.counters.get("stats", {}).get("unique_graphs", 0) > 0


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """``torch.compiler.disable``, which would import the compiler at once."""
    wrapped: Callable[..., Any] = torch._compile._disable_dynamo(lambda *args: function(*args))  # it marks it
    return wrapped


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table of the module's own parameters. ``named_parameters`` may have been overridden."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The table of the module's own buffers."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """The table of the module's own children."""
    return module._modules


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
    fsdp: Any = sys.modules.get(_FSDP2)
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


def can_rebuild_buckets() -> bool:
    """Whether this torch has what ``rebuild_buckets`` needs."""
    return hasattr(dist.Reducer, "_rebuild_buckets") and hasattr(dist.Reducer, "prepare_for_backward")


def rebuild_buckets(wrapped: nn.parallel.DistributedDataParallel) -> None:
    """Regroup the gradient buckets in the order of the last backward pass, and never again."""
    wrapped.reducer._rebuild_buckets()
    wrapped._has_rebuilt_buckets = True


def has_optimizer_in_backward(parameter: nn.Parameter) -> bool:
    """Whether a backward pass would update the parameter."""
    return hasattr(parameter, "_in_backward_optimizers")


def gradient_hooks(parameter: nn.Parameter) -> list[dict[int, Any]]:
    """The parameter's own tables of hooks, those that hold any."""
    return [hooks for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks) if hooks]


def has_first_buckets(wrapped: nn.parallel.DistributedDataParallel) -> bool:
    """Whether the wrapper has a reducer that has not regrouped its buckets yet."""
    return hasattr(wrapped, "reducer") and not wrapped._has_rebuilt_buckets and not wrapped._delay_all_reduce_params


class ModuleContents(NamedTuple):
    """What a module holds itself, by name."""

    saved: dict[str, object]  # parameters, persistent buffers and children
    unsaved_buffers: dict[str, object]
    attributes: dict[str, object]  # but for those that every module has


def module_contents(module: nn.Module) -> ModuleContents:
    """Read what a module holds, without calling any of its methods."""
    own = vars(module)
    unsaved = {name: buffer for name, buffer in own["_buffers"].items() if name in own["_non_persistent_buffers_set"]}
    buffers = {name: buffer for name, buffer in own["_buffers"].items() if name not in unsaved}
    return ModuleContents({**own["_parameters"], **buffers, **own["_modules"]}, unsaved, own_attributes(module))


def before_thread_pools_close(act: Callable[[], object]) -> None:
    """Like ``atexit.register``, whose functions run too late to use asyncio. This private name is Python's."""
    import concurrent.futures.thread  # noqa: F401  # it registers the closing, and later registrations run earlier

    with contextlib.suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(act)  # type: ignore[attr-defined]

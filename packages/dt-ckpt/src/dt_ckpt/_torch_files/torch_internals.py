"""This folder's uses of private names of torch. Each is looked up when it is needed, and has a test."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from torch import nn

COMPILED_CHILD = "_orig_mod"  # the attribute under which torch.compile's wrapper keeps the module
# Likewise for checkpoint_wrapper and FSDP1. These two take their part out of the keys of a state dict themselves.
HIDDEN_CHILDREN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
FSDP2 = "torch.distributed.fsdp._fully_shard"  # whose loading hooks only see to it that the shards are in place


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
    return any(not str(getattr(hook, "__module__", "")).startswith(FSDP2) for hook in hooks)


def has_custom_loading(module: nn.Module) -> bool:
    """Whether the module's class loads its own tensors in another way than torch.nn's layers do."""
    return not type(module)._load_from_state_dict.__module__.startswith("torch.nn.")


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """The table of the module's own children."""
    return module._modules

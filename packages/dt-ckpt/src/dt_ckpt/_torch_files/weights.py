"""Fits a state dict to a module, whatever wrappers either of them had."""

from __future__ import annotations

import collections
import fnmatch
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, cast

import torch
from torch import nn

from .._core.errors import truncated_list
from . import torch_internals
from .trees import is_sharded

_AVERAGED_COUNT = "n_averaged"  # which an AveragedModel has beside its "module"
_WRAPPER_PARTS = {"module", torch_internals.COMPILED_CHILD, *torch_internals.HIDDEN_CHILDREN}
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_PLAIN_TENSORS = (torch.Tensor, nn.Parameter)


def _wrapped_child(module: nn.Module | None) -> str | None:
    """If ``module`` is a wrapper, the name of the child that it wraps."""
    module = torch_internals.unhidden(module)
    if isinstance(module, _DATA_PARALLEL):
        return "module"
    if torch_internals.is_compiled(module):
        return torch_internals.COMPILED_CHILD
    return None


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """If ``module`` is a wrapper, the module inside it."""
    if not torch_internals.own_children(module):
        return None
    if (inner := torch_internals.unhidden(module)) is not module:
        return inner
    name = _wrapped_child(module)
    return None if name is None else torch_internals.child(module, name)


def bare_key(module: nn.Module, key: str) -> str:
    """``key`` without the parts that DDP, torch.compile and other wrappers add, going by the modules' types."""
    parts = key.split(".")
    if _WRAPPER_PARTS.isdisjoint(parts):
        return key
    kept = []
    current: nn.Module | None = module
    for part in parts:
        if part != _wrapped_child(current) and part not in torch_internals.HIDDEN_CHILDREN:
            kept.append(part)
        current = torch_internals.child(current, part)
    return ".".join(kept)


def renamed(state: Mapping[str, object], rename: Callable[[str], str]) -> dict[str, object]:
    """A state dict under other keys. The record of the modules' versions goes along."""
    result = collections.OrderedDict((rename(key), value) for key, value in state.items())
    versions = torch_internals.module_versions(state)
    if versions is not None:  # where a wrapper and its module get one name, the module comes last and wins
        torch_internals.set_module_versions(result, {rename(key): value for key, value in versions.items()})
    return result


def _without_wrapper_text(state: Mapping[str, object], wanted: set[str]) -> Mapping[str, object]:
    """A stored dict has only text to go by. Take off as many leading ``module.`` as makes the most keys fit."""

    def uncompiled(key: str) -> str:
        wrappers = (torch_internals.COMPILED_CHILD, *torch_internals.HIDDEN_CHILDREN)
        return ".".join(part for part in key.split(".") if part not in wrappers)

    best = candidate = renamed(state, uncompiled)
    while candidate and all(key.startswith("module.") or key == _AVERAGED_COUNT for key in candidate):
        candidate = renamed(candidate, lambda key: key.partition(".")[2])
        candidate.pop("", None)  # that count
        if len(wanted & candidate.keys()) > len(wanted & best.keys()):
            best = candidate
    return best


def _under_live_keys(
    module: nn.Module, live: Mapping[str, object], state: Mapping[str, object]
) -> Mapping[str, object]:
    """``state`` with the wrapper prefixes of ``live``, which is the module's own state dict, in place of its own."""
    if state.keys() == live.keys():
        return state
    live_keys = {bare_key(module, key): key for key in live}
    if not state.keys() <= live_keys.keys():
        state = _without_wrapper_text(state, set(live_keys))
    live_module_names = {bare_key(module, name): name for name in torch_internals.module_versions(live) or ()}
    new_names = live_module_names | live_keys
    return renamed(state, lambda key: new_names.get(key, key))


def _matches(key: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern is the key itself, a submodule that holds it, or a glob for it."""
    for pattern in patterns:
        if key == pattern or key.startswith(pattern.removesuffix(".") + ".") or fnmatch.fnmatchcase(key, pattern):
            return True
    return False


def tensor_misfit(live: object, stored: object) -> str | None:
    """Why ``stored`` cannot be copied into ``live``, if ``live`` is a tensor."""
    if not isinstance(live, torch.Tensor) or nn.parameter.is_lazy(live):
        return None
    if not isinstance(stored, torch.Tensor):
        return f"is a {type(stored).__name__} in the checkpoint but a tensor here"
    if live.shape != stored.shape:
        return f"is {list(stored.shape)} in the checkpoint but {list(live.shape)} here"
    if is_sharded(live) != is_sharded(stored):
        return "is sharded on one side only (load whole weights before sharding the model)"
    if live.is_meta and not stored.is_meta:
        return "is on the meta device here (call to_empty first)"
    return None


def _is_old_scalar(live: object, stored: object) -> bool:
    """Before torch had scalars, it saved them with one dimension. A module still takes those."""
    return (
        isinstance(live, torch.Tensor) and isinstance(stored, torch.Tensor) and live.ndim == 0 and stored.shape == (1,)
    )


def _may_resize(module: nn.Module, key: str) -> bool:
    """Quantization observers and the like resize their buffers as they load."""
    owner: nn.Module | None = module
    for part in key.split(".")[:-1]:
        owner = torch_internals.child(owner, part)
    return owner is not None and torch_internals.has_custom_loading(owner)


def _misfits(module: nn.Module, live: Mapping[str, object], state: Mapping[str, object]) -> list[str]:
    """What is wrong with each tensor that both sides have."""
    found = []
    for key in live:
        if key in state and not key.endswith("_extra_state"):
            why = tensor_misfit(live[key], state[key])
            if why and not _is_old_scalar(live[key], state[key]) and not _may_resize(module, key):
                found.append(f"{bare_key(module, key)} {why}")
    return found


def _loads_in_its_own_way(module: nn.Module, key: str) -> bool:
    """Whether a module on the way to the key may rename, supply or drop it, as weight_norm's hook does."""
    if type(module).load_state_dict is not nn.Module.load_state_dict:
        return True
    owner: nn.Module | None = module
    for part in key.split("."):
        if owner is None:
            return False
        for layer in (owner, torch_internals.unhidden(owner) or owner):
            if torch_internals.has_load_hooks(layer) or torch_internals.has_custom_loading(layer):
                return True
        owner = torch_internals.child(owner, part)
    return False


def _tied_keys(live: Mapping[str, object]) -> list[list[str]]:
    """The groups of keys that stand for one tensor."""
    keys_by_tensor: dict[int, list[str]] = {}
    for key, value in live.items():
        if isinstance(value, torch.Tensor):
            keys_by_tensor.setdefault(id(value), []).append(key)
    return [keys for keys in keys_by_tensor.values() if len(keys) > 1]


def _with_tied_weights(state: Mapping[str, object], groups: list[list[str]]) -> Mapping[str, object]:
    """safetensors files hold a tied weight under only one of its keys."""
    filled = renamed(state, str)
    for keys in groups:
        if present := [key for key in keys if key in state]:
            filled.update({key: state[present[0]] for key in keys if key not in state})
    return filled


def _tie_conflicts(module: nn.Module, state: Mapping[str, object], groups: list[list[str]]) -> list[str]:
    conflicts = []
    for first, *others in groups:
        for key in others:
            if _differ(state.get(first), state.get(key)):
                names = f"{bare_key(module, first)} and {bare_key(module, key)}"
                conflicts.append(f"{names} are one tensor here but differ in the checkpoint (untie them, or drop one)")
    return conflicts


def _differ(a: object, b: object) -> bool:
    """Shards are not compared, which would take a collective."""
    if a is b or type(a) not in _PLAIN_TENSORS or type(b) not in _PLAIN_TENSORS:
        return False
    first, second = cast(torch.Tensor, a), cast(torch.Tensor, b)
    if first.is_meta or second.is_meta or first.layout != torch.strided or first.shape != second.shape:
        return False
    if first.is_set_to(second):
        return False
    second = second.to(first)
    return bool(((first != second) & ~(first.isnan() & second.isnan())).any())


def _takes(method: Callable[..., object], keyword: str) -> bool:
    """A module may override a method with one that has fewer arguments."""
    parameters = inspect.signature(method).parameters.values()
    return any(parameter.name == keyword or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def plan_load(
    module: nn.Module,
    state: Mapping[str, object],
    allow_missing: Iterable[str] = (),
    allow_unexpected: Iterable[str] = (),
    unchecked: Collection[str] = (),
) -> Callable[[], None]:
    """Check that ``state`` fits ``module``, and return the function that loads it.

    ``unchecked`` are the keys, without wrapper prefixes, whose tensors the caller replaces before that is called.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"Expected a state dict, got a {type(state).__name__}.")
    if other_keys := [key for key in state if not isinstance(key, str)]:
        raise TypeError(f"Expected a state dict with string keys, got the key {other_keys[0]!r}.")
    own = module.state_dict(keep_vars=True) if _takes(module.state_dict, "keep_vars") else module.state_dict()
    live = renamed(own, str)
    for key in own if unchecked else ():
        if bare_key(module, key) in unchecked:
            live[key] = None  # so that it is neither tied nor of the wrong shape
    allow_missing, allow_unexpected = [*allow_missing, *unchecked], [*allow_unexpected, *unchecked]
    tied = _tied_keys(live)
    state = _with_tied_weights(_under_live_keys(module, live, state), tied)
    misfits = _misfits(module, live, state) + _tie_conflicts(module, state, tied)

    def raise_on_problems(missing: list[str], unexpected: list[str], outcome: str) -> None:
        bare_missing = [bare_key(module, key) for key in missing]
        problems = {
            "missing": [key for key in bare_missing if not _matches(key, allow_missing)],
            "unexpected": [key for key in unexpected if not _matches(key, allow_unexpected)],
            "different": misfits,
        }
        if not any(problems.values()):
            return
        lines = [f"The weights do not fit this {type(module).__name__}; {outcome}."]
        lines += [f"  {kind} ({len(keys)}): {truncated_list(keys)}" for kind, keys in problems.items() if keys]
        nested = [repr(key) for key in unexpected if isinstance(state.get(key), Mapping)]
        if nested:
            lines.append(f"This looks like a whole checkpoint: pass its entry {truncated_list(nested)}.")
        else:
            lines.append("Build the model with the arguments that it was saved with.")
        raise ValueError("\n".join(lines))

    missing = [key for key in live if key not in state and not key.endswith("num_batches_tracked")]  # as torch allows
    unexpected = [key for key in state if key not in live]
    undecided = {key for key in missing + unexpected if _loads_in_its_own_way(module, key)}  # only loading tells
    raise_on_problems(
        [key for key in missing if key not in undecided],
        [key for key in unexpected if key not in undecided],
        "nothing was changed",
    )

    def load() -> None:
        options = {"strict": False} if _takes(module.load_state_dict, "strict") else {}
        result = module.load_state_dict(state, **options)
        if undecided and result is not None:
            raise_on_problems(result.missing_keys, result.unexpected_keys, "what fits was loaded")

    return load


def as_names(names: str | Iterable[str]) -> list[str]:
    """Make a list of names. A string counts as one name, and not as a list of letters."""
    return [names] if isinstance(names, str) else list(names)


def load_weights(
    module: nn.Module,
    state: Mapping[str, Any],
    *,
    allow_missing: Iterable[str] = (),
    allow_unexpected: Iterable[str] = (),
) -> None:
    """``load_state_dict`` that ignores DDP and ``torch.compile`` wrappers on both sides, and checks first.

    ``allow_missing`` and ``allow_unexpected`` take keys, submodule names and globs, without wrapper prefixes.

    Raises:
        ValueError: One report of all that does not fit. The module is unchanged.

    >>> layer = nn.Linear(1, 1)
    >>> load_weights(layer, {"module._orig_mod.weight": torch.ones(1, 1)}, allow_missing=["bias"])
    >>> layer.weight.item()
    1.0
    """
    load = plan_load(module, state, as_names(allow_missing), as_names(allow_unexpected))
    load()

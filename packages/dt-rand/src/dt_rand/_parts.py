"""Finds what a user's sampler or dataset holds that must be told the epoch, or be seeded."""

from __future__ import annotations

import copy
import functools
import logging
import random
import re
import types
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ._common import rank as _rank
from ._derive import MASK32, derive_seed

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

_DEEPEST = 6  # as in subset.dataset.transform.transforms[0].rng
_MOST_PARTS = 10_000
_LONGEST_CONTAINER = 256  # a longer one holds data
_NOT_PARTS = (type, types.ModuleType, logging.Logger, torch.Tensor, np.ndarray, str, bytes, int, float, type(None))
_RANK_NAME = re.compile("(^|_)(rank|replicas|world_size|process_index|num_processes|shard_id|num_shards)($|_)")


def find_parts(root: object, name: str, *, leave_out: object = None) -> dict[str, object]:
    """``root`` and the objects in its attributes, by path, outermost first. No property is run."""
    parts = {name: root}
    seen = {id(root), id(leave_out)}
    level = dict(parts)
    for _ in range(_DEEPEST):
        inner = {}
        for path, part in level.items():
            for key, value in _contents(part).items():
                if not isinstance(value, _NOT_PARTS) and id(value) not in seen and len(seen) < _MOST_PARTS:
                    seen.add(id(value))
                    inner[f"{path}.{key}"] = value
        parts |= inner
        level = inner
    return parts


def _contents(part: object) -> Mapping[Any, object]:
    if isinstance(part, list | tuple):
        return dict(enumerate(part)) if len(part) <= _LONGEST_CONTAINER else {}
    if isinstance(part, dict):
        return part if len(part) <= _LONGEST_CONTAINER else {}
    if isinstance(part, functools.partial):
        return {"args": part.args, **part.keywords}
    return vars(part) if type(part).__dictoffset__ else {}


def attributes_of_owner(method: object, name: str, *, leave_out: object) -> dict[str, object]:
    """For a bound method, its object's attributes by path. It goes no deeper, since that may be a whole trainer."""
    if not isinstance(method, types.MethodType) or method.__self__ is leave_out:
        return {}
    return {f"{name}.{key}": value for key, value in _contents(method.__self__).items()}


def splits_the_data(parts: Mapping[str, object]) -> bool:
    """Whether a sampler has an attribute such as ``rank``, and so presumably gives each rank a share."""
    signs = {
        f"{path}.{key}": part for path, part in parts.items() for key in _contents(part) if _RANK_NAME.search(str(key))
    }
    is_certain = any(isinstance(part, Iterable) and not isinstance(part, Mapping) for part in signs.values())
    if signs and not is_certain and _rank.world_size() > 1:  # it is only in a config or the like, as lora_rank may be
        warnings.warn(
            f"ResumableLoader: the sampler is taken to split the data, because it holds {next(iter(signs))}, and so is "
            "seeded alike on all ranks. If it does split it, give it an attribute `rank`. If not, all ranks load the "
            "same batches: have it keep only the settings that it uses.",
            stacklevel=4,
        )
    return bool(signs)


def generators_among(parts: Mapping[str, object]) -> dict[str, Generator]:
    """Those on the CPU."""
    found: dict[str, Generator] = {}
    for path, part in parts.items():
        is_on_device = isinstance(part, torch.Generator) and part.device.type != "cpu"
        if isinstance(part, Generator) and not is_on_device:
            found[path] = part
    return found


def fingerprint(generator: Generator) -> int:
    """A number that tells how the user has seeded it."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed() & MASK32
    if isinstance(generator, random.SystemRandom):
        return 0
    return int(copy.deepcopy(generator).random() * MASK32)


def reseed_generator(generator: Generator, seed: int, *keys: int | str) -> None:
    """In place, as ``derive_seed`` says."""
    seed = derive_seed(seed, *keys)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed & MASK32)


def set_epoch(root: object, epoch: int, *, leave_out: object = None) -> None:
    """Call ``set_epoch`` on a sampler or dataset and on those that it wraps, innermost first."""
    parts = [root]
    seen = {id(None), id(root), id(leave_out)}
    for part in parts:  # it grows
        attributes = vars(part) if type(part).__dictoffset__ else {}
        wrapped = [attributes.get(name) for name in ("sampler", "batch_sampler", "dataset")]
        if isinstance(attributes.get("datasets"), list | tuple):
            wrapped += attributes["datasets"]
        parts += [inner for inner in wrapped if id(inner) not in seen]
        seen.update(map(id, wrapped))
    for part in reversed(parts):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)

"""Finds the weights in a model folder of the Hugging Face Hub, or of ``save_pretrained``. It does not import torch."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from .._core.errors import CorruptCheckpointError, truncated_list

_NAMES = (  # in the order of preference
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "open_clip_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")  # only if there is no whole model
_SHARD = re.compile(  # model-00001-of-00002.safetensors
    r"(?P<stem>.+)-[0-9]{5}-of-(?P<count>[0-9]{5})(?P<extension>\.safetensors|\.bin)"
)


class WeightFile(NamedTuple):
    """One part of a model."""

    path: Path
    keys: set[str]  # that the index promises are in it


def holds_a_model(folder: str | Path) -> bool:
    """Whether ``weight_files`` has something to say about it."""
    names = os.listdir(folder)
    return any(
        name.removesuffix(".index.json") in _NAMES or name in _ADAPTERS or _SHARD.fullmatch(name) for name in names
    )


def weight_files(folder: Path) -> list[WeightFile]:
    """All parts of the folder's model, which must be there."""
    files = _listed_files(folder)
    if missing := [file.path.name for file in files if not file.path.exists()]:
        raise CorruptCheckpointError(f"{folder} is incomplete: it lacks {truncated_list(missing)}. Download it again.")
    return files


def _listed_files(folder: Path) -> list[WeightFile]:
    names = sorted(os.listdir(folder))
    for name in _NAMES:
        if name in names:
            return [WeightFile(folder / name, set())]
        if f"{name}.index.json" in names:
            return _read_index(folder / f"{name}.index.json")
    shards = [match for name in names if (match := _SHARD.fullmatch(name))]
    if not shards:
        return [WeightFile(folder / next(name for name in _ADAPTERS if name in names), set())]
    shard = shards[0]  # with no index, the names tell how many there are
    if len({other.groups() for other in shards}) > 1:
        raise ValueError(f"{folder} holds the shards of several models, and no index. Give each a folder.")
    numbers = range(1, int(shard["count"]) + 1)
    names = [f"{shard['stem']}-{number:05}-of-{shard['count']}{shard['extension']}" for number in numbers]
    return [WeightFile(folder / name, set()) for name in names]


def _read_index(index: Path) -> list[WeightFile]:
    keys_by_name: dict[str, set[str]] = {}
    try:
        for key, name in json.loads(index.read_bytes())["weight_map"].items():
            if Path(name).name != name:
                raise ValueError(f"{name!r} is not a file in its folder")
            keys_by_name.setdefault(name, set()).add(key)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CorruptCheckpointError(f"{index} is damaged: {error!r}.") from None
    if not keys_by_name:
        raise CorruptCheckpointError(f"{index} is damaged: it lists no weights.")
    return [WeightFile(index.with_name(name), keys) for name, keys in sorted(keys_by_name.items())]

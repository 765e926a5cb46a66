"""Keeps what dt adds to a checkpoint from making it unreadable for stock ``torch.load(weights_only=True)``.

That refuses NumPy values, deques and the like. A value that holds one is stored as a torch file within the file.
"""

from __future__ import annotations

import collections
import io
from typing import Any

import torch

from ..safe_unpickle import load_harmless
from ..save import check_saveable
from ..trees import are_all, is_sharded

_PACKED = "__dt_packed__"
_STOCK_TYPES = {type(None), bool, int, float, str, torch.Tensor, torch.nn.Parameter, torch.dtype, torch.device}


def _is_stock(value: Any) -> bool:
    if type(value) in (dict, collections.OrderedDict):
        return all(map(_is_stock, value)) and all(map(_is_stock, value.values()))
    if type(value) in (list, tuple):
        return are_all(value, _STOCK_TYPES) or all(map(_is_stock, value))
    return type(value) in _STOCK_TYPES or is_sharded(value)


def packed(value: object) -> object:
    """The value itself if stock torch reads it, and else the bytes of a file that holds it."""
    if _is_stock(value):
        return value
    check_saveable(value)
    torch.save(value, buffer := io.BytesIO())
    return {_PACKED: torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)}


def unpacked(value: Any) -> Any:
    """The inverse of ``packed``."""
    if type(value) is not dict or _PACKED not in value:
        return value
    return load_harmless(io.BytesIO(value[_PACKED].cpu().numpy().data), map_location="cpu")

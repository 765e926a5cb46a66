"""Describes, compares and exports loaded checkpoints, for the command line."""

from __future__ import annotations

import enum
import functools
import math
import types
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from .._core.atomic import atomic_file
from .._core.errors import truncated_list
from .._torch_files.run_format.format import PRIVATE
from .._torch_files.run_format.packing import unpacked
from .._torch_files.run_format.secrets import without_secrets
from .._torch_files.trees import KeyPath, dotted, leaves, map_leaves, value_at


class Mention(TypedDict):
    """One value that differs."""

    key: str
    how: str


class EntrySummary(TypedDict):
    """The differences under one top-level key."""

    differences: int
    values: int
    largest: str | None  # as text, since strict JSON has no infinity


class _BetweenFormats(TypedDict, total=False):
    not_compared: int  # how many values only one of the two format versions holds


class Differences(_BetweenFormats):
    """What ``dt-ckpt diff --json`` prints."""

    differences: int
    entries: dict[str, EntrySummary]
    first: Mention | None
    largest: Mention | None
    config: list[Mention]  # these are not counted: two equal runs differ in their folders, if in nothing else


class _Difference(NamedTuple):
    how: str
    size: float | None = None  # the largest absolute difference, where there is one


def describe(value: object) -> str:
    """``float32[10, 512]`` for an array, and a short ``repr`` for anything else."""
    if isinstance(value, Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _values(content: object) -> dict[KeyPath, object]:
    """The values by their keys. Of a checkpoint's private part, only what the run has put there."""
    if isinstance(content, dict) and isinstance(content.get(PRIVATE), dict):
        content = {**content, PRIVATE: _users_part(content[PRIVATE])}
    return dict(leaves(map_leaves(content, _expanded)))


def _within(entries: Sequence[str], files: list[dict[KeyPath, object]]) -> list[dict[KeyPath, object]]:
    """Each file's values within these entries, or all if there are none. An entry that no file has is an error."""
    if not entries:
        return files
    names = {where: f"{_name_of(where)}." for values in files for where in values}
    for entry in entries:
        if not any(name.startswith(f"{entry}.") for name in names.values()):
            known = dict.fromkeys(name.partition(".")[0] for name in names.values() if not name.startswith(PRIVATE))
            raise ValueError(f"There is no entry {entry!r}. Choose --entry from: {truncated_list(list(known), 20)}.")
    prefixes = tuple(f"{entry}." for entry in entries)
    return [{where: value for where, value in values.items() if names[where].startswith(prefixes)} for values in files]


def _name_of(where: KeyPath) -> str:
    """The name in the user's state, also for the parts of an entry that the private part holds."""
    match where:
        case (private, "per_rank", _, *keys) if private == PRIVATE and keys:
            return dotted(tuple(keys))
        case (private, "attributes" | "gradients", *keys) if private == PRIVATE:
            return dotted(tuple(keys))
        case (private, str(rank), _, *keys) if private == PRIVATE and rank.startswith("rank "):
            return dotted(tuple(keys))
    return dotted(where)


def _users_part(private: dict[str, Any]) -> dict[str, object]:
    """It leaves out the RNG states too: an RNG that nothing draws from differs between equal runs."""
    part: dict[str, object] = {key: private[key] for key in ("metric", "config", "per_rank") if key in private}
    if not any(private.get("per_rank", ())):  # or it would differ between world sizes
        part.pop("per_rank", None)
    if "config" in part:  # an older checkpoint holds them as they were given
        part["config"] = without_secrets(part["config"])
    for table in ("attributes", "gradients"):
        rows = {dotted(path[1:]): unpacked(value) for path, value in private.get(table, {}).items()}
        if rows := {name: value for name, value in rows.items() if value is not None or table == "attributes"}:
            part[table] = rows
    for rank, patch in enumerate(map(unpacked, private.get("differences", ()))):
        tables = {} if patch is None else patch["items"]
        if values := {name: table for name, table in tables.items() if name != "layout"}:
            part[f"rank {rank}"] = _patched_values({"items": values})
    return part


def _patched_values(patch: dict[str, Any]) -> object:
    if "value" in patch:
        return patch["value"]
    return {
        dotted(key[1:]) if type(key) is tuple else key: _patched_values(each) for key, each in patch["items"].items()
    }


def _expanded(where: KeyPath, value: Any, ancestor_ids: tuple[int, ...] = ()) -> object:
    """An object as a dict of its parts, since its ``repr`` may hide them: a whole module, or a quantized tensor."""
    if id(value) in ancestor_ids:
        return f"a circular reference to a {type(value).__name__}"
    parts: dict[Any, object]
    if _is_wrapper_subclass(value):
        names, settings = value.__tensor_flatten__()
        parts = {"settings": repr(settings), **{name: getattr(value, name) for name in names}}
    elif isinstance(value, torch.nn.Module):
        parts = {"layers": repr(value), **value.state_dict()}
    elif isinstance(value, Tensor | np.ndarray | enum.Enum | PurePath | type | types.FunctionType):
        return value
    elif isinstance(value, Mapping):
        parts = {
            key if isinstance(key, str | int) else number: part for number, (key, part) in enumerate(value.items())
        }
    elif isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    elif getattr(value, "__dict__", None):
        parts = dict(vars(value))
    else:
        return value
    inner = functools.partial(_expanded, ancestor_ids=(*ancestor_ids, id(value)))
    return {"class": type(value).__name__, **map_leaves(parts, inner)}


def _is_wrapper_subclass(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__")


def contents(content: object, entries: Sequence[str] = ()) -> dict[str, str]:
    """Every value by its key, or only those within these entries."""
    [values] = _within(entries, [_values(content)])
    return {dotted(where): describe(value) for where, value in values.items()}


def _flat_copy(value: Tensor | np.ndarray) -> Tensor:
    """The values as an ordinary vector, whatever their layout, byte order or quantization."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="))).flatten()
    tensor = value.dequantize() if value.is_quantized else value.detach().to_dense()
    return tensor.resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)


def _compare(a: object, b: object) -> _Difference | None:
    """Say how two values differ, or return None if their bits are the same."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return _compare_arrays(a, b)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and type(a) is type(b):
        return _compare_arrays(a, b)
    if type(a) is type(b):
        if repr(a) == repr(b):  # for floats only this counts: NaN equals itself, and -0.0 is not 0.0
            return None
        if not isinstance(a, float) and a == b:
            return None
    how = f"{describe(a)} against {describe(b)}"
    if isinstance(a, int | float) and isinstance(b, int | float):
        size = abs(a - b)
        if size == size:  # not NaN
            return _Difference(how, size)
    return _Difference(how)


def _compare_arrays(a: Tensor | np.ndarray, b: Tensor | np.ndarray) -> _Difference | None:
    if describe(a) != describe(b):
        return _Difference(f"{describe(a)} against {describe(b)}")
    if isinstance(a, np.ndarray) and a.dtype.kind not in "biufc":  # text, dates, records
        return None if a.tolist() == b.tolist() else _Difference("other values")
    first, second = _flat_copy(a), _flat_copy(b)
    count = len(first)
    if count == 0:
        return None
    changed = (first.view(torch.uint8) != second.view(torch.uint8)).view(count, -1).any(dim=1)
    if not changed.any():
        return None
    wide = torch.complex128 if first.is_complex() else torch.float64
    gaps = (first.to(wide) - second.to(wide))[changed].abs()
    size = gaps.nan_to_num(nan=math.inf, posinf=math.inf).max().item()
    return _Difference(f"{int(changed.sum())} of {count} values differ, by at most {size:.3g}", size)


def _format_of(content: object) -> object:
    return value_at(content, (PRIVATE, "version"))


def _owed_to_the_format(a: dict[KeyPath, object], b: dict[KeyPath, object]) -> set[KeyPath]:
    """Releases differ in which attributes they store, and in how dt's own objects lay out their state dicts.

    All of them store each entry, its tensors and the config, so those must be in both files.
    """
    shared_entries = {where[:1] for where in a} & {where[:1] for where in b}
    in_one = {where: value for where, value in (a | b).items() if not (where in a and where in b)}
    left_out = {where for where in a.keys() & b.keys() if where[-1:] == ("version",) and _compare(a[where], b[where])}
    for where, value in in_one.items():
        is_an_entrys_tensor = isinstance(value, Tensor | np.ndarray) and where[0] != PRIVATE
        if where[:1] in shared_entries and not is_an_entrys_tensor and where[:2] != (PRIVATE, "config"):
            left_out.add(where)
    return left_out


def differences(first: object, second: object, only: Sequence[str] = ()) -> Differences:
    """How many values differ in their bits, the first of them, and the tensor (or else number) that differs most."""
    a, b = _within(only, [_values(first), _values(second)])
    left_out = _owed_to_the_format(a, b) if len({_format_of(first), _format_of(second)} - {None}) > 1 else set()
    found: dict[KeyPath, _Difference] = {}
    for where in a | b:
        if where in left_out:
            continue
        if where not in b:
            found[where] = _Difference("only in the first")
        elif where not in a:
            found[where] = _Difference("only in the second")
        elif difference := _compare(a[where], b[where]):
            found[where] = difference
    in_config = [where for where in found if where[:2] == (PRIVATE, "config")]
    config = [Mention(key=dotted(where[2:]), how=found.pop(where).how) for where in in_config]

    def mention(where: KeyPath | None) -> Mention | None:
        return None if where is None else Mention(key=dotted(where), how=found[where].how)

    sizes = {where: difference.size for where, difference in found.items() if difference.size is not None}
    largest = max(sizes, key=lambda where: (isinstance(a[where], Tensor), sizes[where]), default=None)
    entries = {}
    for entry in dict.fromkeys(where[:1] for where in found):
        gaps = [size for where, size in sizes.items() if where[:1] == entry]
        entries[dotted(entry)] = EntrySummary(
            differences=sum(where[:1] == entry for where in found),
            values=sum(where[:1] == entry for where in a.keys() | b.keys()),
            largest=f"{max(gaps):.3g}" if gaps else None,
        )
    earliest = mention(next(iter(found), None))
    result = Differences(
        differences=len(found), entries=entries, first=earliest, largest=mention(largest), config=config
    )
    if left_out:
        result["not_compared"] = len(left_out)
    return result


def _as_weights(node: object) -> Mapping[object, Tensor] | None:
    if isinstance(node, Mapping) and node and all(isinstance(value, Tensor) for value in node.values()):
        return node
    return None


def _choose_weights(content: object, entry: str | None) -> Mapping[object, Tensor]:
    if entry is None and (weights := _as_weights(content)):
        return weights
    entry = entry or "model"
    entries = content if isinstance(content, Mapping) else {}
    if weights := _as_weights(entries.get(entry)):
        return weights
    choices = truncated_list([key for key, value in entries.items() if _as_weights(value)])
    raise ValueError(f"{entry!r} is not a dict of tensors here. Choose --entry from: {choices or 'none'}.")


def export(content: object, entry: str | None, path: Path) -> int:
    """Write one state dict as safetensors, and return its number of tensors. Tied weights are stored under each key."""
    try:
        import safetensors.torch
    except ImportError as error:
        raise ImportError("export needs dt-ckpt's [safetensors] extra: pip install safetensors") from error
    weights = _choose_weights(content, entry)
    for key, value in weights.items():
        if _is_wrapper_subclass(value):
            raise ValueError(
                f"{key!r} is a {type(value).__name__}, which is made of several tensors, and safetensors holds only "
                "plain ones. Export the weights from before they were quantized, or use that library's own export."
            )
    tensors = {str(key): _flat_copy(value).view(value.shape) for key, value in weights.items()}
    with atomic_file(path) as file:
        file.write(safetensors.torch.save(tensors, {"format": "pt"}))
    return len(tensors)

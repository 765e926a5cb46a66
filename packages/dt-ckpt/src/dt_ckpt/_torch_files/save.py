"""Writes ordinary ``torch.save`` files that ``load`` is sure to read."""

from __future__ import annotations

import collections
import contextlib
import io
import os
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO, cast

import numpy as np
import torch
from isal import isal_zlib

from .._core.atomic import atomic_file, start_write_back
from .._core.paths import local_path
from .safe_unpickle import load_harmless, refusal_reason
from .trees import SCALARS, KeyPath, children, dotted, holds_only, is_sharded, items_of_tuples, values_of
from .zip import crcs

_WRITE_BACK_BYTES = 8 << 20
_LARGE_TENSOR_BYTES = 128 << 10
_FEW = 4  # values, for which a loop is quicker
_INT_BITS = 2000  # from 256 bytes up, an int takes an opcode that torch's unpickler lacks


def save(obj: object, path: str | os.PathLike[str]) -> None:
    """``torch.save``, atomically and durably: ``path`` holds the old file or the whole new one, whatever happens.

    The next call for the same folder clears the temporary file of one that was killed.

    Raises:
        TypeError: ``obj`` holds something that ``load`` would refuse. The message names its key.
    """
    path = local_path(path)
    if path.endswith(".safetensors"):
        raise ValueError(f"save writes torch files, so {path} would mislead. Name it .pt, and see dt-ckpt export.")
    check_saveable(obj)
    with atomic_file(path) as file:
        dump(obj, file)


def check_saveable(obj: object, *, sharded: bool = False) -> None:
    """Refuse what could not be read back. Whatever is not plainly safe is written and read, as a trial."""
    doubtful: list[tuple[KeyPath, object]] = []
    seen: dict[int, object] = {}  # holding the objects keeps their ids from being used again
    stack: list[tuple[KeyPath, Any]] = [((), obj)]
    while stack:
        where, node = stack.pop()
        if id(node) in seen or _is_plainly_safe(node):
            continue
        seen[id(node)] = node
        values = node if type(node) is set else values_of(node)
        if values is not None:
            stack += [(where, part) for part in _parts_beside_values(node)]
            if not _are_safe_scalars(values):
                items = children(node) or list(enumerate(values))
                stack += [((*where, key), value) for key, value in items if not _is_plainly_safe(value)]
        elif is_sharded(node):
            if not sharded:
                raise TypeError(
                    f"Cannot save {dotted(where)!r}: a DTensor is one rank's part. Put it in a Checkpointer's state."
                )
        elif type(node) in (torch.Tensor, torch.nn.Parameter):
            stack.append((where, vars(node)))
        else:
            doubtful.append((where, node))
    if doubtful and try_saving([value for _, value in doubtful]) is not None:  # one trial for all is much faster
        for where, value in doubtful:
            if error := try_saving(value):
                fix = "Save its state_dict() instead" if hasattr(value, "state_dict") else "Save plain values instead"
                raise TypeError(
                    f"Cannot save {dotted(where) or 'the object'!r}: this {type(value).__name__} could not be loaded "
                    f"safely ({refusal_reason(error)}). {fix}."
                )


def _parts_beside_values(container: Any) -> list[object]:
    """What else of a container is stored with it."""
    parts: list[object] = []
    if isinstance(container, dict) and not _are_safe_scalars(container.keys()):
        parts += container
    if type(container) is collections.defaultdict:
        parts.append(container.default_factory)
    if type(container) is collections.OrderedDict:
        parts.append(vars(container))
    return parts


def _is_plainly_safe(value: object) -> bool:
    if type(value) is int:
        return value.bit_length() < _INT_BITS
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufc"  # bool, int, unsigned, float, complex
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return not vars(value)
    return type(value) in SCALARS


def _are_safe_scalars(values: Collection[Any]) -> bool:
    """``_is_plainly_safe`` for the values of a long container, and for those in its tuples, without a Python loop."""
    if len(values) <= _FEW and all(map(_is_plainly_safe, values)):
        return True
    kinds = set(map(type, values))
    if not kinds - {tuple} <= SCALARS:
        return False
    if int in kinds and max(map(int.bit_length, filter(int.__instancecheck__, values))) >= _INT_BITS:
        return False
    return tuple not in kinds or all(map(_are_safe_scalars, items_of_tuples(values)))


def try_saving(value: object) -> Exception | None:
    """Write a value and read it back. Returns the error, if there is one."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        load_harmless(buffer, map_location="cpu")
    except Exception as error:
        return error
    return None


class _Output:
    """Keeps the disk busy, and remembers a failed write, which torch replaces with an error about file positions."""

    def __init__(self, file: BinaryIO, *, with_crcs: bool) -> None:
        self._file = file
        self._with_crcs = with_crcs
        self._written = 0
        self._sent = 0  # on its way to the disk
        self.crcs: dict[crcs.Written, int] = {}
        self.failure: BaseException | None = None

    def write(self, data: bytes | memoryview) -> int:
        try:
            if not self.failure:
                if self._with_crcs:
                    self.crcs[crcs.Written(self._written, len(data))] = isal_zlib.crc32(data)
                self._written += self._file.write(data)
                if self._written - self._sent >= _WRITE_BACK_BYTES:
                    start_write_back(self._file, self._sent, self._written)
                    self._sent = self._written
        except BaseException as error:
            self.failure = error
        return len(data)

    def flush(self) -> None:
        pass


@contextlib.contextmanager
def torchs_crcs(*, on: bool) -> Iterator[None]:
    """Turn them on or off for a block, whatever the program has chosen."""
    were_on = torch.serialization.get_crc32_options()
    if torch.__version__ < "2.13":  # where the setting may reach other threads' saves too
        on = on or were_on
    torch.serialization.set_crc32_options(on)
    try:
        yield
    finally:
        if were_on != on:
            torch.serialization.set_crc32_options(were_on)


def has_large_tensors(tree: object) -> bool:
    """Whether faster CRCs gain more than filling them in costs, which is a few seeks for each tensor."""
    sizes, nodes = [], [tree]
    for node in nodes:  # it grows
        if isinstance(node, torch.Tensor):
            sizes.append(node.numel() * node.itemsize)
        elif not holds_only(node):
            nodes += values_of(node) or ()
    return sum(sizes) > len(sizes) * _LARGE_TENSOR_BYTES


def dump(obj: object, file: BinaryIO, *, fast_crcs: bool = False, **options: Any) -> None:
    """``torch.save`` with CRCs, into a new file from ``synced_file``."""
    output = _Output(file, with_crcs=fast_crcs)
    with torchs_crcs(on=not fast_crcs):
        torch.save(obj, cast(BinaryIO, output), **options)  # torch needs only write and flush
    if output.failure:
        raise output.failure
    if fast_crcs:
        crcs.fill_in(file, output.crcs)

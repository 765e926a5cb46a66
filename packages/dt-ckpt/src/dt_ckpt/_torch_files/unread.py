"""Loads a checkpoint but for its modules' and optimizers' tensors, which can then be read straight into place.

A resume must know that a file is intact before it changes anything, and a second copy of the weights is what makes a
load slow. So those tensors are read twice, first only to check them. The second time, they are in the page cache. A
memory map would spare one copy, but a file that is cut under it kills the process.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from .run_format.format import PRIVATE, Outline
from .single_file import unpickle
from .torch_internals import module_versions
from .trees import SCALARS, KeyPath, children, holds_only, leaves, value_at
from .zip.reader import Archive, Entry

# What a pickle may need, if loading it is not to look at any tensor's values.
_PLAIN_NAME = re.compile(
    r"""
    (?: collections | numpy | builtins | __builtin__ | _codecs | argparse | types | pathlib | datetime ) \. .*
    | torch \. \w+                                              # FloatStorage, float32, Size, device
    | torch \. (?: storage \. UntypedStorage | torch_version \. TorchVersion )
    | torch \. _utils \. _rebuild_ (?: tensor_v2 | tensor_v3 | parameter )
    """,
    re.VERBOSE,
)


class UnreadTensor(NamedTuple):
    """A tensor that is still in the file."""

    key: str  # in the file
    paths: list[KeyPath]
    placeholder: Tensor  # stands at those paths. It has the right shape and dtype, but not the values.
    allocate: Callable[[], Tensor]  # gives memory to read it into


class Unread(NamedTuple):
    """The tensors that are still in the file, and the function that reads some of them into given targets."""

    tensors: list[UnreadTensor]
    read: Callable[[list[tuple[UnreadTensor, Tensor]]], None]

    def read_all(self, content: Any) -> None:
        """Put the real tensors in place of their placeholders."""
        targets = [(tensor, tensor.allocate()) for tensor in self.tensors]
        self.read(targets)
        for tensor, target in targets:
            for path in tensor.paths:
                if value_at(content, path) is tensor.placeholder:
                    value_at(content, path[:-1])[path[-1]] = target


NOTHING_UNREAD = Unread([], lambda targets: None)


def module_keys(content: Any, where: KeyPath = ()) -> Iterator[KeyPath]:
    """The key paths of all that is in modules' state dicts, apart from the per-rank ones."""
    if module_versions(content) is not None:
        yield from ((*where, key) for key in content)
    elif not holds_only(content):
        for key, value in children(content) or ():
            if key != PRIVATE:
                yield from module_keys(value, (*where, key))


def moment_keys(content: Any, where: KeyPath = ()) -> Iterator[KeyPath]:
    """The key paths of what optimizers' state dicts hold for each parameter, apart from the per-rank ones."""
    if isinstance(content, dict) and "param_groups" in content and isinstance(state := content.get("state"), dict):
        for index, moments in state.items():
            yield from ((*where, "state", index, key) for key in (moments if isinstance(moments, dict) else ()))
    elif module_versions(content) is None and not holds_only(content):
        for key, value in children(content) or ():
            if key != PRIVATE:
                yield from moment_keys(value, (*where, key))


def memory_at(address: int, size: int) -> memoryview:
    """``Tensor.numpy`` would keep the memory from ever being resized."""
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def load_deferring(file: BinaryIO, name: str, *, moments_too: bool) -> tuple[Any, Unread] | None:
    """The verified content, or None for a file that needs an ordinary load. It must stay open until all is read."""
    if torch.__version__ < "2.8":  # whose torch.load may not take skip_data
        return None
    archive = Archive(file, name)
    by_key = {entry.inner_name.removeprefix("data/"): entry for entry in archive.entries if entry.holds_a_tensor}
    archive.check([entry for entry in archive.entries if not entry.holds_a_tensor])
    outline = Outline(archive)
    if not is_plain(archive, outline):
        return None
    storages: list[torch.UntypedStorage] = []

    def keep(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        if storage.nbytes():
            storages.append(storage)
        return storage

    file.seek(0)
    with torch.serialization.skip_data():  # the storages get memory, and no content
        content = unpickle(file, name, False, {"map_location": keep})
    keys = [key for key in outline.uses if key in by_key and by_key[key].size]  # in the order in which torch meets them
    if [by_key[key].size for key in keys] != [storage.nbytes() for storage in storages]:
        return None
    key_by_address = {storage.data_ptr(): key for key, storage in zip(keys, storages, strict=True)}
    deferred = {*module_keys(content), *(moment_keys(content) if moments_too else ())}
    unread = _unread_tensors(content, deferred, key_by_address, outline)
    later = {tensor.key for tensor in unread}
    now = {by_key[key]: memory_at(at, by_key[key].size) for at, key in key_by_address.items() if key not in later}
    archive.check(list(by_key.values()), into=now)
    return content, Unread(unread, functools.partial(_read, archive, by_key))


def is_plain(archive: Archive, outline: Outline) -> bool:
    """Whether the tensors' bytes in the file are those in memory, and unpickling looks at none of them."""
    order = [archive.read(entry).decode() for entry in archive.entries if entry.inner_name == "byteorder"]
    is_stored_as_is = order == [sys.byteorder] and not any(entry.deflated for entry in archive.entries)
    return is_stored_as_is and outline.content is not None and all(map(_PLAIN_NAME.fullmatch, outline.names))


def _unread_tensors(
    content: object, deferred: set[KeyPath], key_by_address: dict[int, str], outline: Outline
) -> list[UnreadTensor]:
    """Find the tensors whose storage is used only at ``deferred`` paths, and only as a whole.

    A single number is left out: it may be a setting, which a resume looks at while it plans.
    """
    found: dict[int, dict[KeyPath, Tensor]] = collections.defaultdict(dict)
    for where, value in leaves(content, skip=SCALARS):
        if isinstance(value, Tensor):
            found[value.untyped_storage().data_ptr()][where] = value
    unread = []
    for address, tensors in found.items():
        first = next(iter(tensors.values()))
        key = key_by_address.get(address)
        are_all_uses = key is not None and len(set(map(id, tensors.values()))) == outline.uses[key]
        are_alike = all(tensor.is_set_to(first) and tensor.dtype == first.dtype for tensor in tensors.values())
        can_wait = tensors.keys() <= deferred and first.numel() > 1 and _fills_its_storage(first)
        if key and are_all_uses and are_alike and can_wait:
            unread.append(UnreadTensor(key, list(tensors), first, first.detach))
            for path in tensors:
                value_at(content, path[:-1])[path[-1]] = first
    return unread


def is_dense(tensor: Tensor) -> bool:
    """Whether its values lie side by side, as they are."""
    is_contiguous = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    return is_contiguous and not tensor.is_conj() and not tensor.is_neg()


def _fills_its_storage(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()


def _read(archive: Archive, by_key: dict[str, Entry], targets: list[tuple[UnreadTensor, Tensor]]) -> None:
    into = {}
    for (key, _, placeholder, _), target in targets:
        if target.stride() != placeholder.stride():
            target.copy_(_filled(torch.empty_like(placeholder, device=target.device), archive, by_key[key]))
        elif target.is_cpu:
            into[by_key[key]] = memory_at(target.data_ptr(), target.nbytes)
        else:
            _filled(target, archive, by_key[key])
    archive.check(list(into), into=into)


def _filled(tensor: Tensor, archive: Archive, entry: Entry) -> Tensor:
    """Read into a dense tensor chunk by chunk, so that one on a GPU is never on the host."""
    unfilled = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    for chunk in archive.chunks(entry):
        unfilled[: len(chunk)].copy_(torch.frombuffer(chunk, dtype=torch.uint8))
        unfilled = unfilled[len(chunk) :]
    return tensor

"""Reads a mirror, or one remote file, for ``load`` and the command line."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .._core.errors import truncated_list
from .._torch_files.run_format.format import NAME, is_url, may_be_in_a_mirror
from .protocol import Entry, Mirror
from .stores import open_store


def find(location: str | os.PathLike[str]) -> tuple[Mirror, list[Entry]] | None:
    """The checkpoints that a mirror's address, or ``<mirror>/step-00000500.pt``, stands for. None for all else."""
    if not may_be_in_a_mirror(location):
        return None
    root = os.fsdecode(location)
    name = ""
    if NAME.fullmatch(last := os.path.basename(root.rstrip("/"))) and not os.path.lexists(root):
        root, name = os.path.dirname(root.rstrip("/")), last
    mirror = Mirror(open_store(root))
    manifest = mirror.newest()
    if manifest.number == 0:
        return None
    entries = [entry for entry in manifest.checkpoints if name in ("", entry.name)]
    if name and not entries:
        steps = truncated_list([entry.step for entry in reversed(manifest.checkpoints)]) or "none"
        raise FileNotFoundError(f"{mirror.name} has no {name}. Its steps are: {steps}.")
    return mirror, entries


@contextlib.contextmanager
def local_copy(location: str | os.PathLike[str]) -> Iterator[str | os.PathLike[str]]:
    """A mirror's newest or named checkpoint, or any one remote file, on the disk. Another path is handed back."""
    if found := find(location):
        mirror, entries = found
        if not entries:
            raise FileNotFoundError(f"{mirror.name} holds no checkpoint yet.")
        with mirror.copy_of(entries[-1]) as path:
            yield path
    elif is_url(location):
        store = open_store(location)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, os.path.basename(store.name))
            try:
                store.download("", path)
            except FileNotFoundError:
                raise FileNotFoundError(f"{store.name} is neither a mirror nor a file.") from None
            yield path
    else:
        yield location

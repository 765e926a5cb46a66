"""Loads a checkpoint, be it a file or a sharded folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ._common.errors import CorruptCheckpointError, truncated_list
from ._common.paths import local_path
from ._files.format import may_be_in_a_mirror
from ._files.hub import weight_files
from ._files.single_file import load_file
from ._files.verify import is_model_folder, verify_folder


def load(path: str | os.PathLike[str], *, map_location: Any = "cpu", trust: bool = False) -> Any:
    """Verify and load a torch file, a safetensors file, a Hugging Face model folder or a sharded checkpoint.

    Besides what ``weights_only=True`` takes, the file may hold namespaces, NumPy values, paths, dates and standard
    containers. ``trust=True`` takes anything, and so lets the file run code. ``path`` may be a URL that fsspec
    knows: a file, a mirror, which stands for its newest checkpoint, or ``<mirror>/step-00000500.pt``.

    Raises:
        CorruptCheckpointError: The file is damaged.
        pickle.UnpicklingError: It holds another class, which the message names.
    """
    if not may_be_in_a_mirror(path):
        return _load_local(local_path(path), map_location, trust)
    from ._mirror.reading import local_copy

    with local_copy(path) as copy:
        return _load_local(local_path(copy), map_location, trust)


def _load_local(path: str, map_location: Any, trust: bool) -> Any:
    if not os.path.isdir(path):
        return load_file(path, map_location=map_location, trust=trust)
    if is_model_folder(path):
        return _load_model_folder(Path(path), map_location, trust)
    verify_folder(Path(path))
    from ._files.sharded import load_whole

    return load_whole(Path(path), map_location)


def _load_model_folder(folder: Path, map_location: Any, trust: bool) -> dict[str, Any]:
    weights: dict[str, Any] = {}
    for path, keys in weight_files(folder):
        part = load_file(path, map_location=map_location, trust=trust)
        if missing := sorted(keys - part.keys()):
            raise CorruptCheckpointError(f"{path} lacks {truncated_list(missing)}, which the folder's index promises.")
        weights.update(part)
    return weights

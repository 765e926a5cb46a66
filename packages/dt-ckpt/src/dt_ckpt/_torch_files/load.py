"""Loads a checkpoint, be it a file or a sharded folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from .._core.checkpoint import Checkpoint
from .._core.errors import CorruptCheckpointError, truncated_list
from .._core.lookup import latest
from .._core.optional import require
from .._core.paths import local_path
from .hub import weight_files
from .run_format.format import LOCK, checksum_file, may_be_in_a_mirror
from .single_file import load_file
from .verify import is_model_folder, verify


def load(path: str | os.PathLike[str], *, map_location: Any = "cpu", trust: bool = False) -> Any:
    """Verify and load a torch file, a safetensors file, a Hugging Face model folder or a sharded checkpoint.

    Besides what ``weights_only=True`` takes, the file may hold namespaces, NumPy values, paths, dates and standard
    containers. ``trust=True`` takes anything, and so lets the file run code. A run's folder, or its mirror,
    stands for the newest checkpoint. ``path`` may be a URL that fsspec knows: a file, a mirror, or
    ``<mirror>/step-00000500.pt``.

    Raises:
        CorruptCheckpointError: The file is damaged.
        pickle.UnpicklingError: It holds another class, which the message names.
    """
    if not may_be_in_a_mirror(path):
        return _load_local(local_path(path), map_location, trust)
    require("Loading from a mirror or a URL", "_mirror")
    from .._mirror.reading import local_copy

    with local_copy(path) as copy:
        return _load_local(local_path(copy), map_location, trust)


def _load_local(path: str, map_location: Any, trust: bool) -> Any:
    if not os.path.isdir(path):
        return load_file(path, map_location=map_location, trust=trust)
    if is_model_folder(path):
        return _load_model_folder(Path(path), map_location, trust)
    if not checksum_file(path):
        if newest := newest_in(path):
            return _load_local(str(newest.path), map_location, trust)
        if Path(path, LOCK).exists():
            raise FileNotFoundError(f"{path} is the folder of a run that has not saved a checkpoint yet.")
    verify(path)  # which also says so if this copy lacks _sharded/
    from .._sharded.reader import load_whole

    return load_whole(Path(path), map_location)


def newest_in(folder: str) -> Checkpoint | None:
    """``latest``, for a caller that takes no pattern."""
    try:
        return latest(folder)
    except ValueError as error:
        raise ValueError(
            f"{error} That is for dt_ckpt.latest or dt-ckpt ls. Here, pass the checkpoint's own path."
        ) from None


def _load_model_folder(folder: Path, map_location: Any, trust: bool) -> dict[str, Any]:
    weights: dict[str, Any] = {}
    for path, keys in weight_files(folder):
        part = load_file(path, map_location=map_location, trust=trust)
        if missing := sorted(keys - part.keys()):
            raise CorruptCheckpointError(f"{path} lacks {truncated_list(missing)}, which the folder's index promises.")
        weights.update(part)
    return weights

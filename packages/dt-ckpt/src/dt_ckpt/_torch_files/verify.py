"""Tells whether a checkpoint is intact. It does not import torch."""

from __future__ import annotations

import os
from pathlib import Path

from .._core.optional import require
from .._core.paths import local_path
from . import hub
from .file_kinds import checksums_of, file_kind
from .run_format.format import SKELETON
from .zip.reader import Archive


def is_model_folder(path: str | Path) -> bool:
    """Whether it is in the Hugging Face Hub's layout, and not in dt's."""
    return os.path.isdir(path) and not Path(path, SKELETON).exists() and hub.holds_a_model(path)


def verify(path: str | os.PathLike[str]) -> bool:
    """Raise ``CorruptCheckpointError`` if a checkpoint file, a sharded folder or a model folder is damaged.

    Returns True if the content was checked. False means that the format has no checksums (safetensors, legacy torch
    files, files saved with CRCs turned off) and that nothing else is visibly wrong.
    """
    path = local_path(path)
    if is_model_folder(path):
        have_checksums = [verify(file.path) for file in hub.weight_files(Path(path))]
        return all(have_checksums)
    if os.path.isdir(path):
        checksums_of(Path(path))
        require("A sharded checkpoint", "_sharded")
        from .._sharded.checksums import verify_folder

        verify_folder(Path(path))
        return True
    with open(path, "rb") as file:
        if file_kind(file, os.fspath(path)) != "zip":
            return False
        archive = Archive(file, os.fspath(path))
        with archive.checking():
            return archive.has_crcs

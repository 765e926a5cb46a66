"""Atomic, verified checkpoints and downloads. Finding, hashing, verifying and downloading do not import torch."""

import importlib
import sys
from typing import TYPE_CHECKING

from ._common.errors import CorruptCheckpointError, DownloadError
from ._common.hashing import file_hash
from ._common.version import __version__ as __version__
from ._files.lookup import Checkpoint, latest, list_checkpoints
from ._files.verify import verify

if TYPE_CHECKING:
    from ._download.download import download, load_url
    from ._files.images import pack_images
    from ._files.save import save
    from ._files.weights import load_weights
    from ._load import load
    from ._run.checkpointer import Checkpointer

__all__ = [
    "Checkpoint",
    "Checkpointer",
    "CorruptCheckpointError",
    "DownloadError",
    "download",
    "file_hash",
    "latest",
    "list_checkpoints",
    "load",
    "load_url",
    "load_weights",
    "pack_images",
    "save",
    "verify",
]

# A pickle names a class by its module. Pickles from version 1 of the formats use this name.
sys.modules[f"{__name__}._lookup"] = sys.modules[Checkpoint.__module__]

# These need slow imports, which are put off until the name is used.
_LAZY = {
    "Checkpointer": "_run.checkpointer",
    "download": "_download.download",
    "load": "_load",
    "load_url": "_download.download",
    "load_weights": "_files.weights",
    "pack_images": "_files.images",
    "save": "_files.save",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY} - {"TYPE_CHECKING", "importlib", "sys"})

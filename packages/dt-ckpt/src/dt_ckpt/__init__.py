"""Atomic, verified checkpoints and downloads. Finding, hashing, verifying and downloading do not import torch."""

from typing import TYPE_CHECKING

from ._core import optional as _optional
from ._core.checkpoint import Checkpoint
from ._core.errors import CorruptCheckpointError, DownloadError
from ._core.hashing import file_hash
from ._core.version import __version__ as __version__

if TYPE_CHECKING:
    from ._checkpointer.checkpointer import Checkpointer
    from ._core.lookup import latest, list_checkpoints
    from ._download.download import download, load_url
    from ._images.images import pack_images
    from ._torch_files.load import load
    from ._torch_files.save import save
    from ._torch_files.verify import verify
    from ._torch_files.weights import load_weights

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

_optional.load_on_first_use(
    globals(),
    {
        "Checkpointer": "_checkpointer.checkpointer",
        "download": "_download.download",
        "latest": "_core.lookup",
        "list_checkpoints": "_core.lookup",
        "load": "_torch_files.load",
        "load_url": "_download.download",
        "load_weights": "_torch_files.weights",
        "pack_images": "_images.images",
        "save": "_torch_files.save",
        "verify": "_torch_files.verify",
    },
)
_optional.open_pickles_from(["_common.errors", "_files.lookup", "_lookup"])

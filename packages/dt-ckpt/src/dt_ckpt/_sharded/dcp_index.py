"""Reads Distributed Checkpoint's index, which is a pickle, without letting it run code."""

from __future__ import annotations

import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from .._core.errors import CorruptCheckpointError
from .._torch_files.run_format.format import DCP_INDEX

# BytesStorageMetadata is left out: torch would unpickle the bytes that it describes, and dt stores none.
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # the folder that it was written to, which nothing reads
            return PurePosixPath
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no Checkpointer writes")
        return super().find_class(module, name)


def read_index(folder: Path) -> dcp.Metadata:
    """Like ``FileSystemReader.read_metadata``, but only for an index of tensors in this folder's own files."""
    path = folder / DCP_INDEX
    with open(path, "rb") as file:
        try:
            index: dcp.Metadata = _Unpickler(file).load()
        except pickle.UnpicklingError as error:
            raise pickle.UnpicklingError(f"{path} is not read, since it could run code: {error}.") from None
    holds_only_tensors = all(type(each) is dcp.TensorStorageMetadata for each in index.state_dict_metadata.values())
    if not holds_only_tensors or any(Path(each.relative_path).parent != Path() for each in index.storage_data.values()):
        raise CorruptCheckpointError(f"{path} lists something other than tensors in its own folder.")
    return index

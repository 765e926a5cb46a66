"""Names what a file or folder is, if it is not one that torch has saved."""

from __future__ import annotations

import re
from collections.abc import Collection

from .errors import CorruptCheckpointError

_WEB_PAGE = re.compile(
    rb"""
    (?: \xef\xbb\xbf )? \s*                     # a byte order mark
    (?: <!--.*?-->\s* | <\?xml.*?>\s* )?        # a comment or an XML declaration
    <(?: !doctype[ ]html | html | head )
    """,
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_MSGPACK_MAP = rb"(?:[\x81-\x8f]|\xde..)[\xa1-\xbf]\w"  # whose first key is a short string
_BY_START = {
    rb"\x89HDF": "an HDF5 file, as Keras writes them. Read it with h5py or Keras",
    rb"\x93NUMPY": "a NumPy array. Read it with numpy.load",
    rb"GGUF": "a GGUF file. Read it with the gguf package",
    rb"\x80[\x02-\x05]": "a plain pickle, which can run code. If you trust it, read it with pickle.load",
    _MSGPACK_MAP: "a msgpack file, as Flax writes them for JAX. Read it with flax.serialization",
}
_BY_MEMBER = {
    r".*\.npy": "a NumPy archive, as JAX programs often write them. Read it with numpy.load",
    r"model\.weights\.h5": "a Keras model. Read it with Keras",
    r"_CHECKPOINT_METADATA|manifest\.ocdbt": "an Orbax checkpoint for JAX. Read it with Orbax",
    r"flax_model\.msgpack|tf_model\.h5": "a model for JAX or TensorFlow. Read it with transformers",
}


class ForeignFormatError(CorruptCheckpointError):
    """The file is in another tool's format, and may well be intact."""


def placeholder_kind(head: bytes) -> str | None:
    """What a file is, if its first bytes show that it stands in for the one that was wanted."""
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer"
    if _WEB_PAGE.match(head):
        return "a web page"
    return None


def refuse_by_start(name: str, head: bytes) -> None:
    """Raise if these first bytes are those of a known format."""
    for start, what in _BY_START.items():
        if re.match(start, head, re.DOTALL):
            raise ForeignFormatError(f"{name} is not a torch or safetensors file, but {what}.")


def refuse_by_members(name: str, members: Collection[str]) -> None:
    """Raise if the names in a folder or a zip file are those of a known format."""
    for pattern, what in _BY_MEMBER.items():
        if any(re.fullmatch(pattern, member) for member in members):
            raise ForeignFormatError(f"{name} is not one that torch has saved, but {what}.")

"""What a Checkpointer puts on disk, and a look at it that needs no torch. Stored files must stay readable.

Version 2 holds every attribute of a plain object and no digests. Version 1 has only ``metric``, ``config`` and
``per_rank``, and from dt 0.2 on ``has_nan`` and a ``layout`` of other tables. ``_upgrade/`` converts both.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import io
import os
import pickle
import re
from pathlib import Path
from typing import Any, TypedDict, cast

from ..._core.errors import CorruptCheckpointError
from ..._core.hashing import file_hash
from ..._core.lock import read_holder, try_lock
from ..._core.paths import URL
from ..zip.reader import Archive

VERSION = 3
PRIVATE = "__dt__"
MANIFESTS = "manifests"  # the folder by which a mirror is known
LOCK = ".dt-lock"  # in a run's folder
# step-00000500.pt, or step-00000500 for a sharded folder. Only up to eight digits are padded with zeros.
NAME = re.compile(r"step-(?P<step>[0-9]{8}|[1-9][0-9]{8,})(?:\.pt)?")

# The files of a sharded checkpoint, beside its shards.
CHECKSUMS = "CRC32SUMS"
CHECKSUMS_OF_VERSION_1 = "SHA256SUMS"
SKELETON = "state.pt"
DCP_INDEX = ".metadata"


class PrivatePart(TypedDict, total=False):
    """What a checkpoint holds under ``PRIVATE``, beside the user's entries and ``"step"``."""

    version: int
    metric: float | None
    config: dict[str, object] | None  # under dotted keys; a secret is "<hidden …>", with a digest
    has_nan: bool  # in a parameter
    history: dict[str, Any]  # see history.py
    dtensor_rng: str | None  # the device type for which DTensor had made its RNG tracker
    surroundings: dict[str, str]  # versions, world size, threads and device
    # Rank 0's tables by key path; see state/saved.py. The layout and each attribute may be packed.
    attributes: dict[Any, object]
    gradients: dict[Any, Any]
    layout: Any
    # By rank.
    per_rank: list[dict[str, object]]
    differences: list[object]  # from rank 0's state, as a packed patch; see state/ranks.py
    rng: list[dict[str, str] | None]  # the global RNG states


def name_for(step: int, sharded: bool) -> str:
    """``step-00000500.pt``, or the folder ``step-00000500``."""
    return f"step-{step:08}{'' if sharded else '.pt'}"


def is_url(location: str | os.PathLike[str]) -> bool:
    """Whether it is for fsspec. Web addresses are for ``download``."""
    match = URL.match(os.fsdecode(location))
    return match is not None and match["scheme"] not in ("http", "https") and not os.path.lexists(location)


def may_be_in_a_mirror(location: str | os.PathLike[str]) -> bool:
    """Whether it is a URL, a mirror's folder, or ``<mirror>/step-00000500.pt``."""
    path = Path(os.path.expanduser(os.fsdecode(location)))
    root = path.parent if NAME.fullmatch(path.name) and not os.path.lexists(path) else path
    return is_url(location) or any((root / MANIFESTS).glob("[0-9]" * 8 + "*.json"))


def live_job_in(folder: Path) -> str | None:
    """Name the process that holds a run's lock, as in ``pid 123 on gpu-7``. A free lock is taken for an instant."""
    with contextlib.suppress(OSError), open(folder / LOCK, "rb") as file:
        if try_lock(file.fileno(), shared=True) is False:
            return read_holder(file.fileno())
    return None


def checksum_file(folder: str | Path) -> Path | None:
    """The list of checksums in a sharded checkpoint, if it has one. Its name tells the folder's version."""
    paths = (Path(folder, name) for name in (CHECKSUMS, CHECKSUMS_OF_VERSION_1))
    return next((path for path in paths if path.exists()), None)


def fingerprint(path: Path) -> str | None:
    """A digest of a checkpoint's own checksums, which tells it from any other. None if its structure is damaged."""
    if path.is_dir():
        return file_hash(checksum_file(path) or path / CHECKSUMS)
    with open(path, "rb") as file:
        try:
            crcs = [entry.crc for entry in Archive(file, str(path)).entries]
        except CorruptCheckpointError:
            return None
    return hashlib.sha256(repr(crcs).encode()).hexdigest()


def private_part(content: object, step: int) -> PrivatePart:
    """The private entry of the checkpoint for ``step``, if this version can read it."""
    if not isinstance(content, dict) or not isinstance(content.get(PRIVATE), dict):
        raise ValueError("no Checkpointer wrote it. Read it with dt_ckpt.load, and give this run another folder.")
    private = content[PRIVATE]
    if (version := private.get("version")) not in range(1, VERSION + 1):
        raise ValueError(f"it has format version {version!r}, and this dt-ckpt reads up to {VERSION}. Upgrade.")
    if content.get("step") != step:
        raise ValueError(f"it holds step {content.get('step')}, so it was renamed. Give it its name back.")
    return cast(PrivatePart, private)


class _Blank:
    """Stands for any class or function in a pickle, and only remembers what it was called with."""

    def __init__(self, *args: object) -> None:
        self.arguments = args

    def _ignore(self, *args: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = _ignore


class Outline(pickle.Unpickler):
    """A look at a torch file's pickle that reads no tensor and runs no code.

    Attributes:
        content: Its plain dicts, lists and numbers, with blanks for all else. None if not even that can be had.
        names: The classes and functions that it needs.
        uses: How often it refers to each storage, by key, in the order of their first use.
    """

    def __init__(self, archive: Archive) -> None:
        super().__init__(io.BytesIO(archive.read(archive.pickle)))
        self.names: set[str] = set()
        self.uses: collections.Counter[str] = collections.Counter()
        try:
            self.content: object = self.load()
        except Exception:  # a real load will tell why
            self.content = None

    def find_class(self, module: str, name: str) -> type[_Blank]:
        self.names.add(f"{module}.{name}")
        return _Blank

    def persistent_load(self, pid: Any) -> None:
        _, _, key, *_ = pid  # "storage", its type, its key, its device and its length
        self.uses[key] += 1


def outline(path: Path) -> object:
    """The ``Outline.content`` of a file or a sharded folder."""
    if path.is_dir():
        path = path / SKELETON
    with open(path, "rb") as file:
        return Outline(Archive(file, str(path))).content

"""A mirror's stored format, and the protocol by which jobs change it. It needs no rename, and no torch.

A checkpoint, or a piece of a small file, is first copied into ``data/``, under a name that is never used again. It
counts once a *manifest* lists it. Manifests are numbered, each lists all that the mirror holds, and the highest
number is the truth.

- A job *claims* the mirror by creating the next manifest, with itself as the owner.
- The owner *commits* by creating the one after its own last. If a newer job has claimed the mirror, that number is
  taken, so the older job can never commit again. For that reason the manifests of claims are never deleted.
- After a commit, the owner deletes the data that its manifest does not list. Names hold the number of their job's
  claim, so it can spare what a newer job is uploading.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._core.errors import CorruptCheckpointError, say, truncated_list, warn_user
from .._torch_files.run_format.format import MANIFESTS, NAME, fingerprint
from .._torch_files.run_format.history import UNKNOWN_LEG, History, Leg
from .stores import Store

VERSION = 3
_DATA = "data"
_MANIFEST_NAME = re.compile(r"(?P<number>[0-9]{8,})\.json")  # 00000017.json
_DATA_NAME = re.compile(  # job7-1f2e3d4c-step-00000500.pt
    r"job(?P<job>[0-9]+)-[0-9a-f]{8}-(?:step-[0-9]+(?:\.pt)?|piece-[0-9a-f]{8})"
)
_ATTEMPTS = 10  # against other jobs' changes


class FencedError(RuntimeError):
    """A newer job has claimed the mirror."""


class Entry(NamedTuple):
    """One checkpoint in a mirror."""

    step: int
    name: str  # as in a run's folder
    stored_as: str  # in data/
    checksum: str  # of the checksums that it holds
    size: int
    time: float
    metric: float | None
    has_nan: bool
    leg: str = UNKNOWN_LEG  # the id of the one that saved it

    @property
    def point(self) -> Leg:
        """The checkpoint's leg and step, as a ``History`` holds them."""
        return Leg(self.leg, self.step)

    @property
    def job(self) -> int:
        """The number of the claim under which it was uploaded."""
        return int(self.stored_as.removeprefix("job").partition("-")[0])


class Piece(NamedTuple):
    """A part of a small file."""

    stored_as: str  # in data/
    size: int
    crc: int


class StoredFile(NamedTuple):
    """One of the small files in the run's folder."""

    modified_ns: int
    pieces: list[Piece]
    mode: int | None = None  # its permissions, from version 3 on


class Manifest(NamedTuple):
    """All that a mirror holds."""

    number: int
    owner: str  # a random token
    claims: list[int]  # the numbers of all claims; the last is the owner's
    checkpoints: list[Entry]  # by rising step
    set_aside: list[Entry]  # those of an abandoned history, which are never deleted
    files: dict[str, StoredFile]  # by their path in the run's folder
    history: dict[str, Any] | None = None  # that of the newest checkpoint, which includes all the others
    last_writer: int = 0  # the claim under which the files were last committed

    @property
    def newest_history(self) -> History | None:
        """The history of the newest checkpoint, or None if there is no checkpoint."""
        return History.read(self.history, self.checkpoints[-1].step) if self.checkpoints else None

    def with_entry(self, new: Entry, history: History) -> Manifest:
        """Add a checkpoint. Unless it is an ancestor of the newest, those that are not its ancestors are set aside."""
        if (newest := self.newest_history) is not None and newest.includes(new.point):
            history = newest
        kept = {entry.step: entry for entry in [*self.checkpoints, new] if history.includes(entry.point)}
        set_aside = self.set_aside + [entry for entry in self.checkpoints if not history.includes(entry.point)]
        return self._replace(checkpoints=sorted(kept.values()), set_aside=set_aside, history=history.stored())


def _key(number: int) -> str:
    return f"{MANIFESTS}/{number:08}.json"


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _encode(manifest: Manifest) -> bytes:
    lists = {name: [entry._asdict() for entry in getattr(manifest, name)] for name in ("checkpoints", "set_aside")}
    content = {"version": VERSION, **manifest._asdict(), **lists}
    return json.dumps({**content, "sha256": _digest(content)}, indent=1).encode()


def _decode(data: bytes) -> Manifest | None:
    """Parse a manifest. Returns None if it is damaged."""
    try:
        content = json.loads(data)
        if content.pop("sha256") != _digest(content):
            return None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    if (version := content.pop("version")) not in range(1, VERSION + 1):
        raise ValueError(f"The mirror has format version {version}, and this dt-ckpt reads up to {VERSION}. Upgrade.")
    content["files"] = {
        name: StoredFile(modified_ns, [Piece(*fields) for fields in pieces], *mode)
        for name, (modified_ns, pieces, *mode) in content.get("files", {}).items()
    }
    lists = {name: [Entry(**fields) for fields in content[name]] for name in ("checkpoints", "set_aside")}
    return Manifest(**content | lists)


class Mirror:
    """The operations of the protocol."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.name = store.name
        self._undeletable: set[str] = set()

    def _numbers(self) -> list[int]:
        matches = map(_MANIFEST_NAME.fullmatch, self.store.names(MANIFESTS))
        return sorted(int(match["number"]) for match in matches if match)

    def newest(self) -> Manifest:
        """The valid manifest with the highest number. Number 0 stands for a mirror that has never been used."""
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError):  # the owner has moved on since the listing
                return self._newest_among(self._numbers())
        raise OSError("other jobs keep changing it")

    def _newest_among(self, numbers: list[int]) -> Manifest:
        manifest, damaged = None, []
        for number in reversed(numbers):
            data = self.store.read(_key(number))
            if manifest := _decode(data):
                break
            damaged.append(_key(number))
        manifest = manifest or Manifest(0, "", [], [], [], {})
        problem = (
            f"In {self.name}, {truncated_list(damaged)} is damaged." if damaged else f"{self.name} has no manifest."
        )
        is_unaccounted_for = not manifest.checkpoints and (damaged or manifest.number == 0)
        if is_unaccounted_for and any(map(_DATA_NAME.fullmatch, self.store.names(_DATA))):  # so it is no new run
            raise CorruptCheckpointError(f"{problem} Copy a checkpoint from its {_DATA}/, and use a new mirror.")
        if damaged:
            warn_user(f"{problem} The manifest before is used, although {_DATA}/ may hold a newer checkpoint.")
        return manifest

    def claim_numbered(self, number: int) -> Manifest | None:
        """The manifest of that claim, or None if the mirror has had no such claim."""
        try:
            return _decode(self.store.read(_key(number)))
        except FileNotFoundError:
            return None

    def _create(self, manifest: Manifest) -> bool:
        """Write a manifest, and return whether this job was first. Stores' errors differ, so the content decides."""
        key, data = _key(manifest.number), _encode(manifest)
        try:
            self.store.create(key, data)
        except OSError:
            if manifest.number not in self._numbers():
                raise
        try:
            return self.store.read(key) == data
        except FileNotFoundError:
            return False

    def claim(self) -> Manifest:
        """Fence off all earlier jobs."""
        owner = os.urandom(8).hex()
        if not self._numbers() and any(map(NAME.fullmatch, self.store.names(""))):
            raise ValueError(
                f"{self.name} is a run's folder and not a mirror. Copy it to the disk, and name a new mirror."
            )
        for _ in range(_ATTEMPTS):
            number = max(self._numbers(), default=0) + 1  # listed first, so that a commit after it takes this number
            before = self.newest()
            claim = before._replace(number=number, owner=owner, claims=[*before.claims, number])
            if self._create(claim) and self._numbers()[-1] == number:  # or the number had been used and deleted
                return claim
        raise OSError("other jobs keep changing it")

    def fenced(self) -> FencedError:
        """The error for the older job."""
        return FencedError(
            f"A newer job has taken over the mirror {self.name}, so this one may not write there. Let this one end, "
            "or give each run a mirror of its own."
        )

    def newest_of(self, owner: str) -> Manifest:
        """The newest manifest, which must be this owner's."""
        manifest = self.newest()
        if manifest.number == 0:
            raise OSError("its manifests are gone")
        if manifest.owner != owner:
            raise self.fenced()
        return manifest

    def upload(self, path: Path, manifest: Manifest) -> str:
        """Copy a checkpoint there, and return the name for ``Entry.stored_as``."""
        stored_as = f"job{manifest.claims[-1]}-{os.urandom(4).hex()}-{path.name}"
        if path.is_dir():
            for file in sorted(path.iterdir()):
                self.store.upload(file, f"{_DATA}/{stored_as}/{file.name}")
        else:
            self.store.upload(path, f"{_DATA}/{stored_as}")
        return stored_as

    def commit(self, manifest: Manifest) -> None:
        """Make a changed copy of the owner's newest manifest the truth, and then delete what it does not list."""
        manifest = manifest._replace(number=manifest.number + 1)
        if not self._create(manifest):
            self.newest_of(manifest.owner)
            raise OSError(f"{_key(manifest.number)} is in the way")
        with contextlib.suppress(OSError):  # the commit counts all the same, and the next upload deletes the rest
            self.delete_unlisted(manifest)
            for number in self._numbers():
                if number < manifest.number - 1 and number not in manifest.claims:
                    self._delete(_key(number))

    def delete_unlisted(self, manifest: Manifest) -> None:
        """Delete the data of this and earlier jobs that the owner's newest manifest does not list."""
        listed = {entry.stored_as for entry in manifest.checkpoints + manifest.set_aside}
        listed.update(piece.stored_as for file in manifest.files.values() for piece in file.pieces)
        for name in self.store.names(_DATA):
            match = _DATA_NAME.fullmatch(name)
            if match and name not in listed and int(match["job"]) <= manifest.claims[-1]:
                self._delete(f"{_DATA}/{name}")

    def _delete(self, key: str) -> None:
        """A bucket may forbid it. This job then does not ask again."""
        try:
            if key not in self._undeletable:
                self.store.delete(key)
        except PermissionError as error:
            if not self._undeletable:
                say(f"{self.name} does not allow deleting ({error}), so it keeps what has been pruned.")
            self._undeletable.add(key)

    def upload_piece(self, manifest: Manifest, data: bytes) -> str:
        """Copy a piece of a small file there, and return the name for ``Piece.stored_as``."""
        stored_as = f"job{manifest.claims[-1]}-{os.urandom(4).hex()}-piece-{os.urandom(4).hex()}"
        self.store.create(f"{_DATA}/{stored_as}", data)
        return stored_as

    def download_file(self, stored: StoredFile, path: Path) -> bool:
        """Join a small file's pieces. False if one of them is damaged."""
        with open(path, "wb") as file:
            for piece in stored.pieces:
                try:
                    data = self.store.read(f"{_DATA}/{piece.stored_as}")
                except FileNotFoundError:
                    return False
                if zlib.crc32(data) != piece.crc:
                    return False
                file.write(data)
        return True

    def download(self, entry: Entry, path: Path) -> None:
        """Check that it is the listed checkpoint. Its content is checked against its own checksums when it is read."""
        key = f"{_DATA}/{entry.stored_as}"
        try:
            if entry.name.endswith(".pt"):
                self.store.download(key, path)
            else:
                path.mkdir()
                for name in self.store.names(key):
                    self.store.download(f"{key}/{name}", path / name)
            is_whole = fingerprint(path) == entry.checksum
        except FileNotFoundError:
            is_whole = False
        if not is_whole:
            raise CorruptCheckpointError(f"{self.name}/{entry.name} is damaged: it is not what the manifest lists.")

    @contextlib.contextmanager
    def copy_of(self, entry: Entry) -> Iterator[Path]:
        """Download a checkpoint into a temporary folder. Errors name the original."""
        with tempfile.TemporaryDirectory() as folder:
            self.download(entry, Path(folder, entry.name))
            try:
                yield Path(folder, entry.name)
            except CorruptCheckpointError as error:
                raise CorruptCheckpointError(str(error).replace(folder, self.name)) from None

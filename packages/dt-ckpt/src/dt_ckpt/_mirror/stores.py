"""The few operations that a mirror needs of its storage: a folder, or whatever fsspec reaches."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from .._core.atomic import delete, make_folder, staging, sync_folder, synced_file, temporary_name
from .._core.errors import NO_RENAMES
from .._core.paths import URL

_PART_BYTES, _MOST_PARTS, _PARTS_AT_ONCE = 16 << 20, 9000, 4  # on S3, which allows 10,000 parts
_SECRETS = re.compile(
    r"""
    (?<=:/) /? (?P<login> [^/:@]* : .* @ )      # user:password@, where the password may hold a slash
    | (?P<query> \? .* )
    """,
    re.VERBOSE | re.DOTALL,
)


class Store(Protocol):
    """Keys are relative paths with slashes. Every failure is an ``OSError``, with no secret in it."""

    name: str  # for messages

    def names(self, folder: str) -> list[str]:
        """List what is directly in the folder. The list is empty if there is no such folder."""

    def read(self, key: str) -> bytes:
        """A small file's content."""

    def create(self, key: str, data: bytes) -> None:
        """Write a small file, or fail if it exists."""

    def upload(self, path: Path, key: str) -> None:
        """Copy a file there."""

    def download(self, key: str, path: Path) -> None:
        """Copy a file from there."""

    def delete(self, key: str) -> None:
        """Remove a file or a folder, if it is there."""


def open_store(location: str | os.PathLike[str]) -> Store:
    """Pick the store for a path or a URL. It does not connect yet."""
    text = os.fsdecode(location)
    if text.startswith("file://") or not URL.match(text):
        return FolderStore(Path(text.removeprefix("file://")).expanduser().absolute())
    if "://" not in text:
        raise ValueError("A URL loses a slash in a Path. Pass it as a string.")
    return FsspecStore(text)


class FolderStore:
    """On a mounted filesystem. Unlike fsspec's, its writes are durable, and ``create`` has only one winner."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.name = str(root)

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.root / folder)
        except FileNotFoundError:
            if self.root.parent.is_dir():
                return []
        raise OSError(f"{self.root.parent} does not exist. Mount it or create it.")

    def read(self, key: str) -> bytes:
        return (self.root / key).read_bytes()

    def create(self, key: str, data: bytes) -> None:
        path = self.root / key
        make_folder(path.parent)
        temporary = temporary_name(path)
        with staging(path, temporary):
            with synced_file(temporary) as file:
                file.write(data)
            try:
                os.link(temporary, path)  # unlike a rename, it fails if the name is taken
            except OSError as error:
                if isinstance(error, FileExistsError) or path.exists():
                    raise
                try:
                    os.rename(temporary, path)  # a filesystem without links, such as a mounted bucket
                except OSError:
                    raise OSError(f"it can neither link nor rename files. {NO_RENAMES}") from error
        sync_folder(path.parent)

    def upload(self, path: Path, key: str) -> None:
        target = self.root / key
        make_folder(target.parent)
        shutil.copyfile(path, target)
        with open(target, "r+b") as file:
            os.fsync(file.fileno())
        sync_folder(target.parent)

    def download(self, key: str, path: Path) -> None:
        shutil.copyfile(self.root / key, path)

    def delete(self, key: str) -> None:
        delete(self.root / key)


class FsspecStore:
    """Credentials and endpoints come from the environment and from fsspec's own configuration."""

    def __init__(self, url: str) -> None:
        import fsspec  # torch requires it

        self._url = url
        self.name = _SECRETS.sub(lambda match: "/" if match["login"] else "", url).rstrip("/")
        fsspec.get_filesystem_class(url.partition(":")[0])  # its error names the package to install
        self._url_to_fs = fsspec.core.url_to_fs
        self._fs: Any = None
        self._root = ""
        self._has_conditional_writes = True

    @contextlib.contextmanager
    def _connected(self, key: str) -> Iterator[str]:
        """Yields the key's full path. Each filesystem has exceptions of its own, which may repeat the URL."""
        try:
            if self._fs is None:
                self._fs, self._root = self._url_to_fs(self._url, skip_instance_cache=True)
            self._fs.invalidate_cache()  # other jobs write here too
            yield posixpath.join(self._root, key).rstrip("/")
        except Exception as error:
            text = f"{type(error).__name__}: {error}"
            for match in _SECRETS.finditer(self._url):
                for word in re.findall(r"[^/:@?&=]{4,}", match[0]):
                    text = text.replace(word, "***")
            for answer in (FileNotFoundError, PermissionError):
                if isinstance(error, answer):
                    raise answer(text) from None
            self._fs = None  # the connection may have dropped, and some filesystems never make a new one
            raise OSError(text) from None

    def _transfer_options(self, size: int) -> dict[str, int]:
        """Limit the memory of s3fs, which by default holds ten parts of 50 MiB at once, and copies of them."""
        if "s3" not in self._fs.protocol:
            return {}
        return {"chunksize": max(_PART_BYTES, size // _MOST_PARTS), "max_concurrency": _PARTS_AT_ONCE}

    def _write(self, remote: str, write: Callable[[], object]) -> None:
        """Some filesystems need their folders made. On S3, that would also create a mistyped bucket."""
        try:
            write()
        except FileNotFoundError:
            top_level = re.sub(r"(?<=.)/.*", "", remote)
            if not self._fs.exists(top_level):
                raise
            self._fs.makedirs(posixpath.dirname(remote), exist_ok=True)
            write()

    def names(self, folder: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError), self._connected(folder) as remote:
            return [posixpath.basename(name.rstrip("/")) for name in self._fs.ls(remote, detail=False)]
        return []

    def read(self, key: str) -> bytes:
        with self._connected(key) as remote:
            return bytes(self._fs.cat_file(remote))

    def create(self, key: str, data: bytes) -> None:
        with self._connected(key) as remote:
            if self._has_conditional_writes:
                try:
                    return self._write(remote, lambda: self._fs.pipe_file(remote, data, mode="create"))
                except OSError as error:
                    if error.errno != errno.ENOSYS:  # which is what s3fs makes of NotImplemented
                        raise
                    self._has_conditional_writes = False
            if self._fs.exists(remote):
                raise FileExistsError(key)
            return self._write(remote, lambda: self._fs.pipe_file(remote, data))

    def upload(self, path: Path, key: str) -> None:
        with self._connected(key) as remote:
            options = self._transfer_options(path.stat().st_size)
            self._write(remote, lambda: self._fs.put_file(str(path), remote, **options))

    def download(self, key: str, path: Path) -> None:
        with self._connected(key) as remote:
            self._fs.get_file(remote, str(path), **self._transfer_options(0))

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._connected(key) as remote:
            for name in self._fs.find(remote):  # rm would take a [ in the user's URL for a pattern
                self._fs.rm_file(name)
            if self._fs.isdir(remote):
                self._fs.rmdir(remote)

"""The two hidden files in which a run's folder says what its checkpoints cannot. Both are JSON, in version 1."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._core.atomic import atomic_file
from .._torch_files.run_format.history import History
from .versions import check_version

IDENTITY = ".dt-identity"
FOR_WRITERS = ".dt-run"


class Identity(NamedTuple):
    """Which run a folder holds. A checkpoint of any other run has been copied there."""

    run_id: str | None = None
    folder: str = ""  # where it lay when this was written
    history: History | None = None  # from a rollback or a fork, which do not rewrite their checkpoint
    to_set_aside: tuple[str, ...] = ()  # the names of checkpoints, while a rollback is unfinished


def read_identity(folder: Path) -> Identity | None:
    """None if no job of this release has used the folder."""
    try:
        fields = json.loads((folder / IDENTITY).read_bytes())
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except ValueError:
        raise ValueError(
            f"{folder / IDENTITY} is damaged. Delete it, and repeat any rollback since the last save."
        ) from None
    check_version(IDENTITY, fields, version=1, package="dt-ckpt")
    history = fields["history"] and History.read(fields["history"], 0)
    return Identity(fields["run_id"], fields["folder"], history, tuple(fields["to_set_aside"]))


def write_identity(folder: Path, identity: Identity) -> None:
    """Replace the folder's, durably."""
    _write(folder / IDENTITY, identity._asdict() | {"history": identity.history and identity.history.stored()})


def tell_the_writers(folder: Path, history: History, step: int, *, is_this_job: bool = False) -> None:
    """Say which rollbacks dt-log's writers within the folder are to follow, and where the run has resumed."""
    job = f"{os.getpid()} {socket.gethostname()}" if is_this_job else None
    _write(folder / FOR_WRITERS, {"branches": history.branches, "step": step, "job": job})


def _write(path: Path, fields: dict[str, Any]) -> None:
    with atomic_file(path) as file:
        file.write(json.dumps({"version": 1, **fields}).encode())


@contextlib.contextmanager
def unless_the_disk_is_full() -> Iterator[None]:
    """A run can resume on a full disk. Its first save reports that."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise

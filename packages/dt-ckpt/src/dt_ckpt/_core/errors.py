"""The errors and warnings, and the wording that they share."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from types import FrameType

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
NO_RENAMES = (
    "If it is a mounted bucket, keep the run on a local disk, and pass the bucket's URL, as in "
    "mirror='s3://bucket/run' or mirror='gs://bucket/run'"
)


class CorruptCheckpointError(RuntimeError):
    """A file is damaged, cut short, or not a checkpoint at all."""


class DownloadError(OSError):
    """No URL gave the right file."""


def warn_user(message: str) -> None:
    """Warn at the user's own line, however deep in this package the call is."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


def say(line: str) -> None:
    """Print a line for the job's log."""
    print(f"dt-ckpt: {line}", file=sys.stderr, flush=True)


def exit_with_failure(line: str, error: BaseException) -> None:
    """End the process with status 1. An exit handler has no other way to change the status."""
    with contextlib.suppress(Exception):
        say(line)
        traceback.print_exception(error)
        sys.stdout.flush()
    os._exit(1)


def truncated_list(items: Sequence[object], limit: int = 8) -> str:
    """The first few items, and how many more there are."""
    text = ", ".join(map(str, items[:limit]))
    if len(items) > limit:
        text += f" and {len(items) - limit} more"
    return text

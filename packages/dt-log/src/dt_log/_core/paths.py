"""Paths as users type them. Several dt packages hold an identical copy of this file.

``~`` is the home folder. If there is a folder that is really named ``~``, as in ``./~/runs/x``, that is used, with a
warning that says where to move it.
"""

from __future__ import annotations

import os
import re
import warnings

# s3://bucket/run, also after pathlib has made it s3:/bucket/run, and simplecache::s3://bucket/run. One letter would be
# a Windows drive.
URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.:_-]+):/")


def local_path(path: str | os.PathLike[str]) -> str:
    """``path`` with ``~`` expanded. A URL is refused, rather than taken for a folder named ``s3:``.

    If something is already stored under the literal name, that is used, with a warning: it may be a run to resume.
    """
    text = os.fsdecode(path)
    expanded = os.path.expanduser(text)
    if expanded == text and not URL.match(text):
        return text
    if os.path.lexists(text):
        literal = os.path.abspath(text)
        way_out = f"Move it to {expanded}" if expanded != text else "Move it to a folder with a plain name"
        warnings.warn(
            f"{text} is taken to mean {literal}, since that exists. {way_out}, or pass that full path.", stacklevel=3
        )
        return literal
    if expanded == text:
        raise ValueError(
            f"{text.partition(':')[0]}://... is a URL, and a local path is needed here. Use a folder on a disk or a "
            "mounted filesystem. A Checkpointer takes a URL as its mirror=, and dt_ckpt.download fetches from the web."
        )
    return expanded

"""Checkpoint helpers under the names and call shapes that copied ``utils.py`` files use."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from ._core import rank as _rank
from ._core.atomic import atomic_file
from ._core.errors import CorruptCheckpointError
from ._core.lookup import latest, list_checkpoints
from ._core.optional import require
from ._core.paths import local_path

for _folder in ("_download", "_images", "_torch_files"):
    require("compat", _folder)

from ._download import cache as _cache
from ._download.download import download, load_url
from ._images.images import pack_images
from ._torch_files.load import load
from ._torch_files.save import dump
from ._torch_files.single_file import load_file
from ._torch_files.weights import load_weights

__all__ = [
    "auto_resume",
    "create_npz_from_sample_folder",
    "get_ckpt_paths",
    "get_latest_ckpt",
    "glob_with_latest_modified_first",
    "load_ckpt",
    "load_model_wo_clip",
    "load_state_dict",
    "save_on_master",
]


def load_ckpt(
    load_from_location: str, expected_hash: str | None = None, *, base_url: str | None = None, trust: bool = False
) -> Any:
    """Download ``<base_url>/<name>.pt`` to ``ckpt/<name>.pt`` once, check its hash, and load it on the CPU.

    ``base_url`` defaults to ``$DT_CKPT_BASE_URL``. A full URL as the name needs none, and goes to the cache.
    """
    if load_from_location.lower().startswith(("http://", "https://")):
        return load_url(load_from_location, hash=expected_hash, trust=trust)
    name = Path(f"{load_from_location}.pt")
    if name.is_absolute() or ".." in name.parts:
        raise ValueError(
            f"load_ckpt takes a name under ckpt/ or a URL, got {load_from_location!r}. See load_state_dict."
        )
    path = "ckpt" / name
    if base_url := base_url or os.environ.get("DT_CKPT_BASE_URL"):
        download(f"{base_url.strip().rstrip('/')}/{quote(name.as_posix())}", path, hash=expected_hash)
    elif not _is_present(path, expected_hash):
        raise ValueError(
            f"{path} is missing or has another hash. Pass base_url= or set DT_CKPT_BASE_URL to download it."
        )
    return load(path, trust=trust)


def _is_present(path: Path, expected_hash: str | None) -> bool:
    if expected_hash is None:
        return path.exists()
    return _cache.is_ready(path, _cache.parse_digest(expected_hash), [])


def load_state_dict(path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """``load`` with ``torch.load``'s keywords. ``weights_only=False`` means ``trust=True``."""
    if kwargs.pop("weights_only", None) is False:
        kwargs["trust"] = True
    kwargs.setdefault("map_location", "cpu")
    return load_file(local_path(path), **kwargs)


def save_on_master(obj: object, path: str | os.PathLike[str], **options: Any) -> None:
    """``torch.save`` on rank 0, atomically and durably. The other ranks do not wait."""
    path = local_path(path)
    if _rank.rank() == 0:
        with atomic_file(path) as file:
            dump(obj, file, **options)


def get_latest_ckpt(dir: str | os.PathLike[str]) -> str | None:
    """The ``.pt`` file with the highest id."""
    found = latest(dir, "*.pt")
    return str(found.path) if found else None


def get_ckpt_paths(dir: str | os.PathLike[str], id_min: int, id_max: int) -> dict[int, str]:
    """The ``.pt`` files by id, within the inclusive bounds."""
    return {step: str(path) for step, path in list_checkpoints(dir, "*.pt", min_step=id_min, max_step=id_max)}


def glob_with_latest_modified_first(pattern: str, recursive: bool = False) -> list[str]:
    """The matching paths, newest first."""
    times = {}
    for path in glob.glob(pattern, recursive=recursive) or glob.glob(local_path(pattern), recursive=recursive):
        with contextlib.suppress(FileNotFoundError):
            times[path] = os.stat(path).st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def auto_resume(args: Any, pattern: str = "ckpt*.pth") -> tuple[list[str], int, int, dict[str, Any], dict[str, Any]]:
    """The valid file in ``args.local_out_dir_path`` that got furthest, as (messages, epoch, iter, trainer, args).

    If there are files and none is valid, it raises instead of starting again.
    """
    folder = glob.escape(local_path(args.local_out_dir_path))
    messages = []
    best, best_path = None, ""
    for path in glob_with_latest_modified_first(os.path.join(folder, pattern)):
        try:
            found = load(path)
        except CorruptCheckpointError as error:
            messages.append(f"[auto_resume] skipped: {error}")
            continue
        if not isinstance(found, Mapping) or not {"epoch", "iter", "trainer", "args"} <= found.keys():
            raise ValueError(f"{path} lacks one of epoch, iter, trainer and args. Use a pattern that leaves it out.")
        if best is None or (found["epoch"], found["iter"]) > (best["epoch"], best["iter"]):
            best, best_path = found, path
        del found  # before the next is loaded, so that at most two are in memory
    if best is None:
        if messages:
            raise CorruptCheckpointError(
                "\n".join([f"No checkpoint in {args.local_out_dir_path} is usable.", *messages])
            )
        return [f"[auto_resume] no {pattern} in {args.local_out_dir_path}"], 0, 0, {}, {}
    messages.append(f"[auto_resume] resuming from {best_path}: epoch {best['epoch']}, iter {best['iter']}")
    return messages, best["epoch"], best["iter"], best["trainer"], best["args"]


def load_model_wo_clip(model: torch.nn.Module, state_dict: Mapping[str, Any]) -> None:
    """``load_weights``, where only the keys under ``clip_model.`` may be missing."""
    load_weights(model, state_dict, allow_missing=["clip_model."])


def create_npz_from_sample_folder(sample_folder: str | os.PathLike[str], *, expected: int | None = 50_000) -> str:
    """``pack_images``, expecting 50,000. Returns the path ``<sample_folder>.npz``."""
    return str(pack_images(sample_folder, expected=expected))

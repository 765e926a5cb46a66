"""Loads one file, in any of the three formats: verified, and without running code from it."""

from __future__ import annotations

import os
import pickle
import re
from typing import TYPE_CHECKING, Any, BinaryIO

import torch

from .._core.errors import CorruptCheckpointError
from .file_kinds import file_kind
from .safe_unpickle import explain_refusal, load_harmless
from .zip.reader import Archive

if TYPE_CHECKING:
    from torch.serialization import MAP_LOCATION


def load_file(path: str | os.PathLike[str], *, trust: bool = False, mmap: bool = False, **options: Any) -> Any:
    """``load`` for a file. ``options`` go to ``torch.load``."""
    name = os.fspath(path)
    if isinstance(options.get("map_location"), int):  # a GPU's number, as Tensor.to takes it
        options["map_location"] = torch.device("cuda", options["map_location"])
    with open(path, "rb") as file:
        kind = file_kind(file, name)
        if kind == "safetensors":
            return _load_safetensors(file, name, options.get("map_location"))
        if kind == "legacy":
            return _load_legacy(file, name, trust, options)
        with open(path, "rb") as file_for_checks:  # with its own position, since the checks run beside the load
            if not os.path.sameopenfile(file.fileno(), file_for_checks.fileno()):  # replaced between the two opens
                return load_file(path, trust=trust, mmap=mmap, **options)
            archive = Archive(file_for_checks, name)
            if not trust and any(entry.inner_name == "constants.pkl" for entry in archive.entries):
                raise RuntimeError(f"{name} is a TorchScript program. If you trust it, read it with torch.jit.load.")
            with archive.checking():
                if mmap and not any(entry.deflated for entry in archive.entries):  # torch would map compressed bytes
                    return unpickle(name, name, trust, {**options, "mmap": True})
                return unpickle(file, name, trust, options)


def _load_legacy(file: BinaryIO, name: str, trust: bool, options: dict[str, Any]) -> object:
    try:
        return unpickle(file, name, trust, options)
    except RuntimeError as error:
        if not re.search("EOF|corrupt|wrong.*size", str(error)):  # torch's words for a file that ends too soon
            raise
        raise CorruptCheckpointError(f"{name} is damaged, probably cut short: {error}") from error


def unpickle(source: str | BinaryIO, name: str, trust: bool, options: dict[str, Any]) -> object:
    """``torch.load``, which checks no CRC."""
    if trust:
        return torch.load(source, weights_only=False, **options)
    try:
        return load_harmless(source, **options)
    except pickle.UnpicklingError as error:
        raise pickle.UnpicklingError(f"{name} is not loaded, because {explain_refusal(error)}") from None


def _load_safetensors(file: BinaryIO, name: str, map_location: MAP_LOCATION) -> dict[str, torch.Tensor]:
    try:
        import safetensors.torch
    except ImportError as error:
        raise ImportError(f"{name} needs dt-ckpt's [safetensors] extra: pip install safetensors") from error
    name_is_utf8 = name == name.encode(errors="replace").decode()  # the library opens no other path
    try:
        tensors = safetensors.torch.load_file(name) if name_is_utf8 else safetensors.torch.load(file.read())
    except safetensors.SafetensorError as error:
        raise CorruptCheckpointError(f"{name} is damaged: {error}") from error
    device = as_device(map_location)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"map_location is {device}, and torch sees no GPU here. Pass map_location='cpu'.")
    return {key: tensor.to(device) for key, tensor in tensors.items()}


def as_device(map_location: MAP_LOCATION) -> torch.device:
    """Where ``map_location`` sends tensors that were stored with no device."""
    if isinstance(map_location, dict):
        map_location = map_location.get("cpu")
    if map_location is None or callable(map_location):
        return torch.device("cpu")
    return torch.device("cuda", map_location) if isinstance(map_location, int) else torch.device(map_location)

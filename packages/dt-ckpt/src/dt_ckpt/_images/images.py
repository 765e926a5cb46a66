"""Packs generated samples for FID tools."""

from __future__ import annotations

import os
import re
import zipfile
from pathlib import Path

import numpy as np

from .._core.atomic import atomic_file
from .._core.paths import local_path


def _natural_order(name: str) -> tuple[str, str]:
    """A sort key under which 9.png comes before 10.png."""
    return re.sub("[0-9]+", lambda match: match[0].zfill(24), name), name


def pack_images(
    folder: str | os.PathLike[str], path: str | os.PathLike[str] | None = None, *, expected: int | None = None
) -> Path:
    """Write a folder's PNGs to an ``.npz`` whose ``arr_0`` is uint8 (N, H, W, 3), one image in memory at a time.

    That is the file which FID tools read. It is written atomically, and needs the ``[images]`` extra.

    Args:
        folder: Its images are taken in order of name, numbers by value.
        path: The default is ``<folder>.npz``.
        expected: Refuse any other number of images.
    """
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError("pack_images needs dt-ckpt's [images] extra: pip install pillow") from error
    folder = local_path(folder)
    names = [name for name in os.listdir(folder) if name.lower().endswith(".png") and not name.startswith(".")]
    names.sort(key=_natural_order)
    if not names or expected not in (None, len(names)):
        raise ValueError(f"{folder} holds {len(names):,} PNG files, and {expected or 'at least 1'} were expected.")
    if path is not None:
        target = Path(local_path(path))
    elif Path(folder).name in ("", ".."):  # "." and ".." have no name to put the extension on
        target = Path(f"{os.path.abspath(folder)}.npz")
    else:
        target = Path(f"{Path(folder)}.npz")

    def pixels(name: str) -> np.ndarray:
        try:
            with Image.open(Path(folder, name)) as image:
                if image.mode.startswith(("I", "F")):
                    raise ValueError("it has more than 8 bits per value")
                mode = "RGBA" if "transparency" in image.info else "RGB"  # Pillow warns if such a palette goes to RGB
                return np.asarray(image.convert(mode))[..., :3]
        except (OSError, ValueError, SyntaxError) as error:
            raise ValueError(f"Cannot pack {Path(folder, name)}: {error}.") from error

    shape = pixels(names[0]).shape
    with (
        atomic_file(target) as file,
        zipfile.ZipFile(file, "w") as archive,
        archive.open("arr_0.npy", "w", force_zip64=True) as array,
    ):
        np.lib.format.write_array_header_1_0(
            array, {"descr": "|u1", "fortran_order": False, "shape": (len(names), *shape)}
        )
        for name in names:
            image = pixels(name)
            if image.shape != shape:
                raise ValueError(f"{name} has the shape {image.shape} but {names[0]} {shape}. All must be alike.")
            array.write(image.tobytes())
    return target

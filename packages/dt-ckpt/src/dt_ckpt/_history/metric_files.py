"""Copies a run's metrics up to a step: files of JSON lines that have a step, and TensorBoard's events."""

from __future__ import annotations

import codecs
import itertools
import json
import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .._checkpointer.folder import SET_ASIDE
from .._checkpointer.records import FOR_WRITERS
from .._torch_files.run_format.format import NAME

_RECORD_HEADER = struct.Struct("<Q4x")  # a record of an event file: its length and a CRC, then its data and a CRC
_CRC_BYTES = 4
_TIME_BYTES = 9  # an event begins with its time. Its step follows, unless that is 0.
_STEP_TAG = b"\x10"
_NOTES = {"version", "start"}  # the keys of the rows of a tracker's journal that have no step


def copy_metrics(source: Path, target: Path, step: int) -> list[str]:
    """Returns the paths of the copies within ``target``. A live job may be writing the originals."""
    copied = []
    for path in _files(source):
        branches = path.with_name(f".{path.name}.dt-branch")  # the rollbacks that dt-log has had this file follow
        is_events = path.name.startswith("events.out.tfevents.")
        if not (is_events or path.suffix in (".jsonl", ".dropped") or branches.exists()):
            continue
        with open(path, "rb") as file:
            parts = (_events if is_events else _lines)(file, step)
            if first := next(parts, None):
                copy = target / path.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                with open(copy, "wb") as output:
                    shutil.copymode(path, copy)
                    output.writelines(itertools.chain([first], parts))
                if branches.exists():
                    shutil.copy(branches, copy.parent)
                copied.append(str(path.relative_to(source)))
    return sorted(copied)


def _files(source: Path) -> Iterator[Path]:
    def is_part_of_the_run(folder: Path) -> bool:
        is_checkpoints = folder.name == SET_ASIDE or NAME.fullmatch(folder.name)
        return not (is_checkpoints or folder.name.startswith(".") or (folder / FOR_WRITERS).exists())

    for parent, folders, names in os.walk(source):
        folders[:] = [name for name in folders if is_part_of_the_run(Path(parent, name))]
        yield from (Path(parent, name) for name in names if not name.startswith(".") and Path(parent, name).is_file())


def _lines(file: BinaryIO, last_step: int) -> Iterator[bytes]:
    """A file whose first line is no point or note holds no metrics. A later one is torn, or was added by hand."""
    for number, line in enumerate(filter(bytes.strip, file)):
        try:
            row = json.loads(line.removeprefix(codecs.BOM_UTF8))
            if ("step" not in row and row.keys() & _NOTES) or row["step"] <= last_step:
                yield line
        except (ValueError, TypeError, KeyError, AttributeError):
            if number == 0:
                return


def _events(file: BinaryIO, last_step: int) -> Iterator[bytes]:
    size = os.fstat(file.fileno()).st_size
    while len(header := file.read(_RECORD_HEADER.size)) == _RECORD_HEADER.size:
        length = _RECORD_HEADER.unpack(header)[0] + _CRC_BYTES
        if file.tell() + length > size:
            return
        if _step_of(record := file.read(length)) <= last_step:
            yield header + record


def _step_of(event: bytes) -> int:
    """It is a protobuf varint: seven bits to a byte, lowest first, and the eighth says that more follow."""
    step = 0
    if event[_TIME_BYTES : _TIME_BYTES + 1] == _STEP_TAG:
        for place, byte in enumerate(event[_TIME_BYTES + 1 : _TIME_BYTES + 11]):
            step |= (byte & 0x7F) << (7 * place)
            if byte < 0x80:
                break
    return step

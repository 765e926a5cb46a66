"""Metrics, images, histograms and text for TensorBoard."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import re
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import lines, writer
from .event_files import not_shown, shown_points
from .point_log import PointLog, as_line
from .replay import MEDIA, Replay
from .writer import FileWriter

if TYPE_CHECKING:
    from torch import Tensor
    from torch.utils.tensorboard import SummaryWriter

_FILE_NAME = re.compile(r"events\.out\.tfevents\.(?P<second>[0-9]+)")  # events.out.tfevents.1700000000.host.1234.0


def summary_writer_class() -> type[SummaryWriter]:
    """torch's ``SummaryWriter``, or an error that says how to get it."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ImportError(
            "TensorBoard logging needs dt-log's [tensorboard] extra: pip install tensorboard torch pillow"
        ) from error
    return SummaryWriter


def as_picture(images: object) -> Tensor:
    """A uint8 (C, H, W) tensor from one image, or from a batch laid out as a grid."""
    import torch

    batch = torch.as_tensor(images).detach().cpu()
    shape = tuple(batch.shape)
    while batch.ndim < 4:
        batch = batch.unsqueeze(0)
    if len(shape) not in (2, 3, 4) or batch.shape[1] not in (1, 3, 4) or not batch.numel():
        raise ValueError(f"An image is (H, W), (C, H, W) or (N, C, H, W) with 1, 3 or 4 channels, got {shape}.")
    if batch.is_floating_point() or batch.dtype == torch.bool:
        batch = (batch.float().nan_to_num() * 255).round()
    batch = batch.clamp(0, 255).to(torch.uint8)
    return batch[0] if len(batch) == 1 else _grid(batch)


def _grid(batch: Tensor) -> Tensor:
    """The images in a roughly square grid, with a black line between them."""
    count, channels, height, width = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    grid = batch.new_zeros(channels, rows * (height + 1) - 1, columns * (width + 1) - 1)
    for index, image in enumerate(batch):
        row, column = divmod(index, columns)
        top, left = row * (height + 1), column * (width + 1)
        grid[:, top : top + height, left : left + width] = image
    return grid


def finite_values(values: object) -> Tensor:
    """A flat float64 tensor without NaN and infinities. ``SummaryWriter`` would turn bfloat16 into float16."""
    import torch

    flat = torch.as_tensor(values).detach().cpu().double().flatten()
    return flat[flat.isfinite()]


class TensorBoardWriter(FileWriter):
    """Writes TensorBoard events into ``directory`` on the main rank, and flushes each one."""

    def __init__(self, directory: str | os.PathLike[str], *, start_step: int | None = None) -> None:
        summary_writer_class()  # a missing extra is an error on all ranks
        self._failed_at: float | None = None
        self._writer: Any = None  # a SummaryWriter, once the log has been read
        super().__init__(directory, start_step=start_step)

    def open(self) -> dict[str, int]:
        """Lock the folder."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock(self.path / ".dt-log.lock")
        self._undo.callback(self._attempt, lambda: self._writer and self._writer.close())
        return {}

    def _new_log(self) -> PointLog:
        return PointLog(self.path / "tensorboard-points.jsonl")

    def _read_log(self, step: int) -> Replay:
        """Start a new event file, which tells TensorBoard to hide all steps after the log's."""
        earlier_files = sorted(self.path.glob("events.out.tfevents.*"))
        if not earlier_files or not self._log.path.exists():
            lines.replace(self._log.path, (as_line(point._asdict()) for point in shown_points(earlier_files)))
        replay = super()._read_log(step)
        self._wait_for_a_later_name(earlier_files)
        if self._writer is not None:
            self._writer.close()
        # On a new run too, since TensorBoard's Python reader ignores the first purge that it sees.
        first_hidden = self._log.highest_step + 1 if earlier_files else self.first_replayed
        self._writer = summary_writer_class()(self._utf8_path(), purge_step=first_hidden)
        if self._first_restored is not None:
            self._hide(self._first_restored, [])
        self._write_again(not_shown(self._log.points(), earlier_files))
        self._writer.flush()
        return replay

    def _write_again(self, lost: set[tuple[int, str]]) -> None:
        """Make TensorBoard show the log's points at these steps and names.

        A kill may have come between the log and the event, or a mirror may have brought the event file of a job whose
        history was abandoned.
        """
        if steps := [step for step, name in lost if not name.startswith(MEDIA)]:
            self._hide(min(steps), [])
        if lost:  # the log holds only checksums of media, so the run has to write those again
            first_hidden = min(steps, default=math.inf)
            self._log.remove(
                min(lost)[0],
                lambda step, name: name.startswith(MEDIA) and (step >= first_hidden or (step, name) in lost),
            )

    def _utf8_path(self) -> str:
        """TensorBoard writes only to paths in UTF-8, so it gets a link to any other folder."""
        if str(self.path).encode(errors="replace") == os.fsencode(self.path):
            return str(self.path)
        link = Path(self._undo.enter_context(tempfile.TemporaryDirectory())) / "events"
        link.symlink_to(self.path)
        return str(link)

    def _wait_for_a_later_name(self, earlier_files: list[Path]) -> None:
        """Readers take files in the order of their names, which start with the second of their creation."""
        seconds = [int(match["second"]) for path in earlier_files if (match := _FILE_NAME.match(path.name))]
        wait = max(seconds, default=0) + 1 - time.time()
        if wait > 10:
            warnings.warn(f"{self.path} holds events from {wait:.0f} s in the future. Check the clocks.", stacklevel=5)
        elif wait > 0:
            time.sleep(wait)

    def _hide(self, step: int, names: list[str]) -> None:
        """TensorBoard can only hide all names from a step on, so the other names' scalars are then written again."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        self._writer.file_writer.add_event(Event(step=step, session_log=SessionLog(status=SessionLog.START)))
        for point in self._log.points(step):
            for name, number in point.values.items():
                if name not in names and not name.startswith(MEDIA):
                    self._writer.add_scalar(name, number, point.step, point.time)

    def drop(self, step: int, names: list[str]) -> bool:
        """An image, a histogram or a text needs no more than to be written again."""
        if not names[0].startswith(MEDIA):
            self._add(lambda: self._hide(step, names))
            self._log.remove(step, lambda _, name: name.startswith(MEDIA))
            for name, last_step in self._earlier_steps().items():
                if name.startswith(MEDIA):
                    self._earlier_steps()[name] = min(last_step, step - 1)
        return True

    def _add(self, add: Callable[[], object]) -> None:
        """Run ``add`` and flush. After a failure, events are dropped until it is time to try a new file."""

        def write() -> None:
            try:
                if self._failed_at is not None:  # a SummaryWriter never recovers from an error
                    with contextlib.suppress(OSError):
                        self._writer.close()
                    self._writer = summary_writer_class()(self._utf8_path())
                add()
                self._writer.flush()
                self._failed_at = None
            except OSError:
                self._failed_at = time.monotonic()
                raise

        if self._failed_at is None or time.monotonic() - self._failed_at >= writer.RETRY_SECONDS:
            self._attempt(write)

    def record(self, step: int, values: dict[str, float]) -> None:
        """Add scalars."""

        def add_scalars() -> None:
            for name, number in values.items():
                self._writer.add_scalar(name, number, step)

        self._add(add_scalars)

    def _add_media(self, step: int, name: str, content: bytes, add: Callable[[], object]) -> None:
        checksum = {MEDIA + name: float(zlib.crc32(content))}
        self._attempt(lambda: self._store(operator.index(step), checksum, lambda _: self._add(add)))

    def image(self, step: int, name: str, images: object) -> None:
        """Log an (H, W) or (C, H, W) image, or an (N, C, H, W) batch as a grid. Floats run from 0 to 1, ints to 255."""
        if self._can_write():
            picture = as_picture(images)
            self._add_media(step, name, picture.numpy().tobytes(), lambda: self._writer.add_image(name, picture, step))

    def histogram(self, step: int, name: str, values: object) -> None:
        """Log the distribution of the finite ones among ``values``."""
        if self._can_write() and len(finite := finite_values(values)):
            self._add_media(
                step, name, finite.numpy().tobytes(), lambda: self._writer.add_histogram(name, finite, step)
            )

    def text(self, step: int, name: str, text: str) -> None:
        """Log text, which TensorBoard shows as Markdown."""
        if self._can_write():
            self._add_media(step, name, text.encode(errors="replace"), lambda: self._writer.add_text(name, text, step))

"""Metrics, images, histograms and text for TensorBoard."""

from __future__ import annotations

import array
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
from .branches import Run
from .event_files import MEDIA, first_difference, shown_points
from .media import as_picture, finite_values
from .point_log import PointLog, as_line
from .points import Point

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_FILE_NAME = re.compile(r"events\.out\.tfevents\.(?P<second>[0-9]+)")  # events.out.tfevents.1700000000.host.1234.0
_SIZES = ".dt-log.sizes"


def summary_writer_class() -> type[SummaryWriter]:
    """torch's ``SummaryWriter``, or an error that says how to get it."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ImportError(
            "TensorBoard logging needs dt-log's [tensorboard] extra: pip install tensorboard torch pillow"
        ) from error
    return SummaryWriter


class TensorBoardWriter(writer.Writer):
    """Writes TensorBoard events into ``directory`` on the main rank, and flushes each write."""

    _needs_rising_steps = True  # TensorBoard hides a name's later points when it reads an earlier one

    def __init__(self, directory: str | os.PathLike[str], *, start_step: int | None = None) -> None:
        summary_writer_class()  # a missing extra is an error on all ranks
        self._failed_at: float | None = None
        self._writer: Any = None  # a SummaryWriter, from the first event on
        self._files: list[Path] = []
        self._shows_the_log = False  # whether the events are known to, apart from what is owed
        super().__init__(directory, start_step=start_step)

    def open(self) -> dict[str, int]:
        """Lock the folder."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock(self.path / ".dt-log.lock")
        self._undo.callback(self._note_the_sizes)
        self._undo.callback(self._close_file)
        return {}

    def _close_file(self) -> None:
        with contextlib.suppress(OSError):
            if file := self._writer:
                self._writer = None
                file.close()

    def _new_log(self) -> PointLog:
        return PointLog(self.path / "tensorboard-points.jsonl")

    def _sizes(self) -> bytes:
        return b"%20d %20d" % (os.path.getsize(self._log.path), sum(map(os.path.getsize, self._files)))

    def _note_the_sizes(self) -> None:
        """A start that finds the same sizes need not read the events, which is slow."""
        with contextlib.suppress(OSError):
            sizes = self._sizes() if self._shows_the_log and not self._view.owed and self._log.is_current() else b"-"
            descriptor = os.open(f"{self.path}/{_SIZES}", os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                os.write(descriptor, sizes)
            finally:
                os.close(descriptor)

    def _load(self, run: Run | None, step: int | None) -> None:
        if not self._log.is_current():
            self._files, self._view.owed = sorted(self.path.glob("events.out.tfevents.*")), {}
            if not self._log.path.exists():
                lines.replace(self._log.path, (as_line(point._asdict()) for point in shown_points(self._files)))
            self._shows_the_log = (self.path / _SIZES).exists() and (self.path / _SIZES).read_bytes() == self._sizes()
        super()._load(run, step)

    def _serve_again(self, first_changed: float) -> None:
        """Make TensorBoard show the log.

        A kill may have come between the log and an event, or a mirror may have brought the file of an abandoned job.
        """
        self._close_file()
        if self._view.owed or not self._shows_the_log:
            first_changed = min(first_changed, first_difference(self._log.points, self._files))
        last_steps = self._log.points.last_steps()
        self._view.last_steps = {name: last for name, last in last_steps.items() if not name.startswith(MEDIA)}
        if first_changed < math.inf and (self._files or self._view.last_steps):
            self._view.drop(int(first_changed), [])
        self._view.record_owed(math.inf)
        self._shows_the_log = self._failed_at is None
        self._flush()

    def _start_file(self) -> None:
        self._wait_for_a_later_name()
        # TensorBoard's Python reader ignores the first purge that it sees, so each file begins with one.
        self._writer = summary_writer_class()(self._utf8_path(), purge_step=self._log.highest_step + 1)
        self._files, self._failed_at = sorted(self.path.glob("events.out.tfevents.*")), None

    def _utf8_path(self) -> str:
        """TensorBoard writes only to paths in UTF-8, so it gets a link to any other folder."""
        if str(self.path).encode(errors="replace") == os.fsencode(self.path):
            return str(self.path)
        link = Path(self._undo.enter_context(tempfile.TemporaryDirectory())) / "events"
        link.symlink_to(self.path)
        return str(link)

    def _wait_for_a_later_name(self) -> None:
        """Readers take files in the order of their names, which start with the second of their creation."""
        seconds = [int(match["second"]) for path in self._files if (match := _FILE_NAME.match(path.name))]
        wait = max(seconds, default=0) + 1 - time.time()
        if wait > 10:
            warnings.warn(f"{self.path} holds events from {wait:.0f} s in the future. Check the clocks.", stacklevel=5)
        elif wait > 0:
            time.sleep(wait)

    def _earlier(self, step: int, values: dict[str, float]) -> dict[str, float]:
        """A point that has been read back from an event is known only in float32."""
        earlier = super()._earlier(step, values)
        return earlier | {
            name: values[name] for name in earlier if array.array("f", [values[name]])[0] == earlier[name]
        }

    def _drop(self, step: int, names: list[str]) -> list[str]:
        """TensorBoard can only hide all names from a step on. Of media, the log has checksums, which go too."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        purge = Event(step=step, session_log=SessionLog(status=SessionLog.START))
        self._add(lambda: self._writer.file_writer.add_event(purge))
        self._log.drop(step, MEDIA)
        return self._view.names_from(step)

    def _forget_from(self, step: float) -> bool:
        """``_serve_again`` does it."""
        return True

    def _store(self, step: int, values: dict[str, float]) -> None:
        super()._store(step, values)
        self._flush()

    def _record(self, point: Point) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary(value=[Summary.Value(tag=name, simple_value=x) for name, x in point.values.items()])
        self._add(lambda: self._writer.file_writer.add_summary(summary, point.step, point.time))

    def _flush(self) -> None:
        if self._writer is not None:
            self._add(self._writer.flush)
        self._note_the_sizes()

    def _add(self, add: Callable[[], object]) -> None:
        """After a failure, events are left out until it is time to try a new file. The next start adds the scalars."""
        if self._failed_at is not None and time.monotonic() - self._failed_at < writer.RETRY_SECONDS:
            return
        try:
            if self._writer is None:
                self._start_file()
            add()
        except OSError as error:
            self._failed_at, self._shows_the_log = time.monotonic(), False
            self._close_file()  # a SummaryWriter never recovers from an error
            self._warn_of_gaps(error)

    def _add_media(self, step: int, name: str, content: bytes, add: Callable[[], object]) -> None:
        step, checksum = operator.index(step), {MEDIA + name: float(zlib.crc32(content))}
        with self._sparing_the_run():
            self._catch_up(step)
            earlier = self._log.points.at(step, checksum)
            if not earlier or (earlier != checksum and not self._is_settled(step)):
                self._log.put(step, checksum)
                self._add(add)
                self._flush()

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

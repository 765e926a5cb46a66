"""A TensorBoard logger that keeps its own step."""

from __future__ import annotations

import os
from typing import Any, SupportsFloat

from .._core.metrics.scalars import read_by_name, snapshot_scalars
from .._core.paths import local_path
from .._core.writers.media import as_picture, finite_values
from .._core.writers.tensorboard import summary_writer_class


class _Nothing:
    """Takes any call or attribute, and gives itself back."""

    def __call__(self, *args: object, **kwargs: object) -> _Nothing:
        return self

    def __getattr__(self, name: str) -> _Nothing:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __bool__(self) -> bool:
        return False


class DistLogger:
    """Forwards to ``lg`` if ``verbose``. Otherwise it swallows every call."""

    def __init__(self, lg: object, verbose: bool) -> None:
        self._target = lg if verbose and lg is not None else _Nothing()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_target"), name)


class TensorboardLogger:
    """Without a ``step``, its methods write only at step 0 and at every 500th."""

    def __init__(self, log_dir: str | os.PathLike[str], filename_suffix: str = "") -> None:
        log_dir = os.fspath(log_dir)
        if "://" not in log_dir:  # SummaryWriter itself writes to s3:// and gs://
            log_dir = local_path(log_dir)
        self.writer = summary_writer_class()(log_dir, filename_suffix=filename_suffix)
        self.step = 0

    def set_step(self, step: int | None = None) -> None:
        """Set the step, or add 1 to it."""
        self.step = self.step + 1 if step is None else step

    def _step_if_due(self, step: int | None) -> int | None:
        """The step to write at, or None to write nothing."""
        if step is not None:
            return step
        if self.step == 0 or (self.step + 1) % 500 == 0:
            return self.step
        return None

    def update(self, head: str = "scalar", step: int | None = None, **values: SupportsFloat | None) -> None:
        """Log scalars as ``head/name``. None is skipped."""
        step = self._step_if_due(step)
        if step is not None:
            for name, number in read_by_name(snapshot_scalars(values)).items():
                self.writer.add_scalar(f"{head}/{name}", number, step)

    def log_tensor_as_distri(self, tag: str, tensor1d: object, step: int | None = None) -> None:
        """Log a histogram."""
        step = self._step_if_due(step)
        if step is not None:
            finite = finite_values(tensor1d)
            if len(finite):
                self.writer.add_histogram(tag, finite, step)

    def log_image(self, tag: str, img_chw: object, step: int | None = None) -> None:
        """Log an image."""
        step = self._step_if_due(step)
        if step is not None:
            self.writer.add_image(tag, as_picture(img_chw), step)

    def flush(self) -> None:
        """Write out what is buffered."""
        self.writer.flush()

    def close(self) -> None:
        """Flush and close."""
        self.writer.close()

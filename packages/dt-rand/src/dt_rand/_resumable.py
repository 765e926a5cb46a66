"""Exact resume for an epoch loop over the user's own ``DataLoader``."""

from __future__ import annotations

import numbers
import sys
import warnings
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ._common import rank as _rank
from ._common.checks import check_version, whole_number
from ._common.conventions import when_resized
from ._derive import derive_words
from ._passes import MapPasses, ReplayError, StreamPasses
from ._streams import cpu_streams_kept, reseed_cpu


@when_resized("load rank 0's")
class ResumableLoader:
    """Makes each pass over ``loader`` a function of the seed and the epoch, and resumes in the middle of one.

    Put it in a checkpoint's state. Each pass is the next epoch, also after a ``break``. It calls ``set_epoch`` on the
    sampler and the dataset, and seeds them and the collation without changing the global streams.

    Args:
        loader: A ``DataLoader`` with any sampler or batch sampler, or with an iterable dataset.
        seed: The same on all ranks.
        rank: The data-parallel rank, where it is not the job's.
        skip_rest_of_epoch: If the run resumes within this epoch, leave out what remains of it. That is the way on
            when the world size, the batch size or the data has to change.

    >>> from torch.utils.data import DataLoader
    >>> first, second = (ResumableLoader(DataLoader(range(6), batch_size=2), seed=0) for _ in range(2))
    >>> for batch in first:
    ...     state = first.state_dict()
    ...     break
    >>> second.load_state_dict(state)
    >>> [batch.tolist() for batch in second], second.epoch
    ([[2, 3], [4, 5]], 1)
    """

    def __init__(
        self, loader: DataLoader[Any], *, seed: int, rank: int | None = None, skip_rest_of_epoch: int | None = None
    ) -> None:
        if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
            raise TypeError(
                f"ResumableLoader needs a DataLoader that iterates as torch's does, got a {type(loader).__name__}. "
                "Wrap the plain DataLoader, and move its batches to the device in the loop."
            )
        if loader.num_workers > 0 and not getattr(loader, "in_order", True):
            raise ValueError("ResumableLoader: with in_order=False the order depends on timing. Remove it.")
        self._loader = loader
        self._seed = whole_number("seed", seed)
        data_rank = _rank.rank() if rank is None else whole_number("rank", rank, 0)
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._passes: MapPasses | StreamPasses
        if self._is_stream:
            self._passes = StreamPasses(loader, self._seed, data_rank)
        else:
            self._passes = MapPasses(loader, self._seed, data_rank)
        if skip_rest_of_epoch is not None:
            skip_rest_of_epoch = whole_number("skip_rest_of_epoch", skip_rest_of_epoch, 0)
        self._skip_rest_of_epoch = skip_rest_of_epoch
        self._epoch = 0
        self._position = 0  # the batches of that epoch that have been handed out
        self._checksum: int | None = None  # of the last of them, if it was this rank's
        self._left_after = 0  # the position at which the pass before was given up, if it was
        self._settings: dict[str, int | None] = {}  # that the epoch has begun with
        self._is_skipping = False
        self._open_pass: object = None  # stands for the pass that is under way

    @property
    def epoch(self) -> int:
        """That of the pass that is under way, and else that of the next."""
        return self._epoch

    @property
    def position(self) -> int:
        """How many of this epoch's batches have been handed out. Count with ``enumerate(loader, loader.position)``."""
        return self._position

    @property
    def dataset(self) -> Any:
        """The wrapped loader's."""
        return self._loader.dataset

    @property
    def sampler(self) -> Any:
        """The wrapped loader's."""
        return self._loader.sampler

    @property
    def batch_size(self) -> int | None:
        """The wrapped loader's."""
        return self._loader.batch_size

    def __len__(self) -> int:
        """The batches in the whole of this epoch."""
        if self._open_pass is None:
            self._passes.set_epoch(self._epoch)
        with cpu_streams_kept():
            reseed_cpu(derive_words(self._seed, "length", self._epoch), 0)
            return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self._open_pass is not None:
            self._end_pass(is_complete=False)
        if self._left_after == 1:
            warnings.warn(
                f"ResumableLoader: a pass that took one batch has counted as epoch {self._epoch - 1}. To look at a "
                "batch, take it from the DataLoader inside.",
                stacklevel=2,
            )
        this_pass = self._open_pass = object()
        self._left_after = 0
        try:
            if not self._is_skipping:
                yield from self._hand_out(this_pass)
        except GeneratorExit:
            if self._open_pass is this_pass:
                self._end_pass(is_complete=False)
            raise
        except BaseException:  # a batch has failed to load, and the next pass tries it again
            if self._open_pass is this_pass:
                self._open_pass = None
            raise
        self._end_pass(is_complete=True)

    def _hand_out(self, this_pass: object) -> Iterator[Any]:
        self._passes.set_epoch(self._epoch)
        self._settings = self._shared_settings() | self._settings_of_this_rank()
        try:
            for content, checksum in self._passes.batches(self._epoch, self._position, self._checksum):
                self._position += 1
                self._checksum = checksum
                yield content
                if self._open_pass is not this_pass:
                    raise RuntimeError(
                        "ResumableLoader: another pass or a resume has begun during this pass. Resume before the loop, "
                        "and give any inner loop a loader of its own."
                    )
        except ReplayError as error:
            raise self._cannot_resume(
                f"{error}. It must depend only on its settings, the epoch and seeded draws"
            ) from None

    def _end_pass(self, *, is_complete: bool) -> None:
        self._left_after = 0 if is_complete else self._position
        self._epoch += 1
        self._position, self._checksum = 0, None
        self._is_skipping = False
        self._open_pass = None

    def _shared_settings(self) -> dict[str, int | None]:
        batch_size = getattr(self._loader.batch_sampler, "batch_size", None)
        return {
            "seed": self._seed,
            "world_size": _rank.world_size(),
            "batch_size": int(batch_size) if isinstance(batch_size, numbers.Integral) else None,
            "num_workers": self._loader.num_workers if self._is_stream else None,
        }

    def _settings_of_this_rank(self) -> dict[str, int | None]:
        dataset = self._loader.dataset
        settings: dict[str, int | None] = {
            f"generator {path}": seed for path, seed in self._passes.generator_seeds.items()
        }
        if isinstance(dataset, Sized) and not self._is_stream:
            settings["len(dataset)"] = len(dataset)
        return settings

    def _refuse_changes(self, settings: Mapping[str, int | None]) -> None:
        for name, value in settings.items():
            if self._settings.get(name, value) != value:
                if name.startswith("generator"):
                    raise self._cannot_resume(f"the {name} began in another state. It needs a fixed seed")
                raise self._cannot_resume(f"{name} was {self._settings[name]} and is now {value}")

    def _cannot_resume(self, reason: str) -> ValueError:
        return ValueError(
            f"ResumableLoader cannot go on after batch {self._position} of epoch {self._epoch}: {reason}. Finish the "
            f"epoch as it began, or pass skip_rest_of_epoch={self._epoch} to ResumableLoader to go on with the next."
        )

    def state_dict(self) -> dict[str, Any]:
        """The epoch, the position, and what the rest of the epoch depends on, as plain values."""
        return {
            "version": 1,
            "epoch": self._epoch,
            "position": self._position,
            "left_after": self._left_after,
            "settings": dict(self._settings) if self._position else {},
            "rank": _rank.rank(),
            "checksum": self._checksum,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from there. Rank 0's state serves all ranks."""
        check_version("ResumableLoader", state, version=1, package="dt-rand")
        self._open_pass = None
        self._epoch, self._position, self._left_after = state["epoch"], state["position"], state["left_after"]
        self._settings, self._checksum = dict(state["settings"]), state["checksum"]
        if state["rank"] != _rank.rank():
            self._settings = {name: value for name, value in self._settings.items() if name in self._shared_settings()}
            self._checksum = None
        self._is_skipping = self._position > 0 and self._epoch == self._skip_rest_of_epoch
        if self._position > 0 and not self._is_skipping:
            self._passes.set_epoch(self._epoch)
            self._refuse_changes(self._shared_settings() | self._settings_of_this_rank())
        if self._is_skipping:
            self._print_on_rank_0(
                f"skipping epoch {self._epoch} after batch {self._position}, as skip_rest_of_epoch asks."
            )
        elif self._left_after:
            self._print_on_rank_0(
                f"the loop had left epoch {self._epoch - 1} after batch {self._left_after}, so epoch {self._epoch} is "
                "next. To go on within an epoch, save before leaving the loop."
            )

    def _print_on_rank_0(self, text: str) -> None:
        if _rank.rank() == 0:
            print(f"ResumableLoader: {text}", file=sys.stderr)

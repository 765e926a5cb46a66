"""Exact resume for an epoch loop over the user's own loader."""

from __future__ import annotations

import gc
import itertools
import numbers
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from .._core import rank as _rank
from .._core.checks import whole_number
from .._core.derive import derive_words
from .._core.global_rng import reseed_cpu, rngs_kept
from .._core.versions import check_version
from .epochs.attributes import OrderAttributes, Values
from .epochs.base import Batch, ReplayError, Start
from .epochs.choice import can_skip, choose_source, is_stock, refuse_if_accelerate_should_split
from .last_batch import Digest, LastBatch, are_alike

_VERSION = 3
_SHARED_SETTINGS = ("seed", "world_size", "batch_size", "num_workers")  # the same on all ranks


class ResumableLoader:
    """Yields what ``loader`` yields, and resumes in the middle of an epoch. Put it in a checkpoint's state.

    Each iteration over it is the next epoch, also after a ``break``. It calls ``set_epoch`` on the sampler and the
    dataset. A resume makes the last batch before the save again, and raises if that is not what it was.

    Args:
        loader: A ``DataLoader``, or any iterable that starts anew each time, such as a prefetcher.
        seed: Make each epoch a function of this seed and its number, instead of what ``loader`` alone would give. The
            number of workers may then change. It is the same on all ranks.
        rank: The data-parallel rank, where it is not the job's.
        shared_shuffle: With ``seed``: whether the sampler or stream shuffles and then takes this rank's share, so that
            all ranks must draw alike. It is needed only where an error asks for it.
        skip_rest_of_epoch: If the run resumes within this epoch, leave out what remains of it. That is how to continue
            when the world size, the batch size or the data has to change.
        verify: Compare the content of that last batch. Its indices are compared in any case.

    >>> from torch.utils.data import DataLoader
    >>> first, second = (ResumableLoader(DataLoader(range(6), batch_size=2)) for _ in range(2))
    >>> for batch in first:
    ...     state = first.state_dict()
    ...     break
    >>> second.load_state_dict(state)
    >>> [batch.tolist() for batch in second], second.epoch
    ([[2, 3], [4, 5]], 1)
    """

    __dt_resizing__ = "load rank 0's"  # what a Checkpointer does at another world size

    def __init__(
        self,
        loader: Iterable[Any],
        *,
        seed: int | None = None,
        rank: int | None = None,
        shared_shuffle: bool | None = None,
        skip_rest_of_epoch: int | None = None,
        verify: bool = True,
    ) -> None:
        self._loader: Any = loader
        self._seed = None if seed is None else whole_number("seed", seed)
        self._has_own_rank = rank is not None
        data_rank = _rank.rank() if rank is None else whole_number("rank", rank, 0)
        self._source = choose_source(loader, self._seed, data_rank, shared_shuffle)
        leave_out = loader.dataset if can_skip(loader) else None
        self._attributes = OrderAttributes(loader, leave_out, ints_in_dicts=seed is None)
        if skip_rest_of_epoch is not None:
            skip_rest_of_epoch = whole_number("skip_rest_of_epoch", skip_rest_of_epoch, 0)
        self._skip_rest_of_epoch, self._verify = skip_rest_of_epoch, verify
        self._iterator: Callable[[], _Iterator | None] = _no_iterator  # that of the epoch that is under way
        self._has_looked_for_cycle = False
        self._epoch = 0
        self._left_after = 0  # the position at which the epoch before was left, if that was early
        self._forget_the_epoch()

    def _forget_the_epoch(self) -> None:
        self._iterator = _no_iterator
        self._next_batch: Callable[[], Batch] | None = None
        self._has_begun = False  # in this run or in the saved one
        self._position = 0  # the batches of the epoch that have been handed out, or have raised
        self._failed: list[int] = []
        self._checksum: int | None = None  # of the last batch's indices, if it was this rank's and did not raise
        self._last_batch: LastBatch | Digest | None = None
        self._settings: dict[str, int | None] = {}  # that the epoch has begun with
        self._attributes_at_start: Values = {}
        self._is_skipping = False

    @property
    def epoch(self) -> int:
        """The current epoch, or the next one between epochs."""
        return self._epoch

    @property
    def position(self) -> int:
        """How many of this epoch's batches have been handed out. Count with ``enumerate(loader, loader.position)``."""
        return self._position

    @property
    def dataset(self) -> Any:
        """The wrapped loader's dataset."""
        return self._loader.dataset

    @property
    def sampler(self) -> Any:
        """The wrapped loader's sampler."""
        return self._loader.sampler

    @property
    def batch_size(self) -> Any:
        """The wrapped loader's batch size."""
        return self._loader.batch_size

    def __len__(self) -> int:
        """The batches in the whole of this epoch."""
        if self._seed is None:
            return len(self._loader)
        if self._next_batch is None:
            self._source.set_epoch(self._epoch)
        with rngs_kept():
            reseed_cpu(derive_words(self._seed, "length", self._epoch), 0)
            return len(self._loader)

    # Iterating

    def __iter__(self) -> Iterator[Any]:
        if not self._has_own_rank:
            refuse_if_accelerate_should_split(self._loader)
        if (earlier := self._iterator()) is not None:
            self._leave(earlier)
        if self._left_after == 1:
            warnings.warn(
                f"ResumableLoader: an iteration that took one batch has counted as epoch {self._epoch - 1}. To look at "
                "a batch, take it from the loader inside.",
                stacklevel=2,
            )
        self._left_after = 0
        try:
            self._next_batch = iter(()).__next__ if self._is_skipping else self._begin()
        except ReplayError as error:
            raise self._cannot_resume(str(error)) from None
        iterator = _Iterator(self)
        self._iterator = weakref.ref(iterator)
        return iterator

    def _begin(self) -> Callable[[], Batch]:
        """Start the epoch, and if it was under way, bring it to its position."""
        attributes = self._attributes.changes()
        if not self._has_begun:
            self._attributes_at_start = attributes
        else:
            self._source.set_epoch(self._epoch)  # which may set the dataset's length
            self._attributes.reset(attributes)
            self._refuse_changes(self._settings)
        self._source.prepare()
        self._attributes.reset(self._attributes_at_start)
        start = Start(self._epoch, self._has_begun, self._position, self._failed, self._checksum is not None)
        epoch = self._source.begin(start)
        if self._has_begun and self._seed is None:
            self._attributes.reset(attributes)  # the loop may have changed some of it within the epoch
        self._has_begun, self._settings = True, self._current_settings()
        if self._checksum is not None and epoch.previous is not None:
            self._compare(epoch.previous)
        return epoch.next_batch

    def _compare(self, again: Batch) -> None:
        if again.checksum != self._checksum:
            raise ReplayError(
                f"the sampler now gives other indices for batch {self._position - 1}. It must depend only on its "
                "settings, on set_epoch and on generators that it holds"
            )
        digest = self._digest()
        if self._verify and digest is not None and not are_alike(digest, LastBatch(again.content).digest()):
            raise ReplayError(
                f"batch {self._position - 1} is not what it was. Either the data or its code has changed, or it "
                "depends on the time, on a shuffle or a generator that has no seed, or on earlier epochs other than "
                "through set_epoch. To continue regardless, pass verify=False to ResumableLoader"
            )

    def _take_batch(self, iterator: _Iterator) -> object:
        if self._iterator() is not iterator or self._next_batch is None:
            raise RuntimeError(
                "ResumableLoader: iter() was called again, or a state was loaded, during this loop. Resume before "
                "the loop, and give any inner loop a loader of its own."
            )
        try:
            batch = self._next_batch()
        except StopIteration:
            self._finish(iterator)
            raise
        except Exception:
            self._failed.append(self._position)
            self._position, self._checksum, self._last_batch = self._position + 1, None, None
            raise
        self._position, self._checksum, self._last_batch = self._position + 1, batch.checksum, LastBatch(batch.content)
        return batch.content

    def _finish(self, iterator: _Iterator) -> None:
        self._refuse_cycle()
        if 0 < self._position == iterator.first_position and not self._is_skipping:
            _say(
                f"the save was on the last batch of epoch {self._epoch}, so only the code after its inner loop runs "
                "now. If that needs a variable from the inner loop, such as the last loss, keep it in the state."
            )
        iterator.is_exhausted = True
        self._epoch += 1
        self._forget_the_epoch()

    def _leave(self, iterator: _Iterator) -> None:
        """The loop has dropped the iterator, or has asked for another. One that gave nothing is not an epoch."""
        if 0 < self._position == iterator.first_position:
            _say(f"the loop took no more batches from epoch {self._epoch}, so epoch {self._epoch + 1} is next.")
        if self._position:
            self._epoch, self._left_after = self._epoch + 1, self._position
        iterator.is_current = False
        self._forget_the_epoch()

    def _refuse_cycle(self) -> None:
        iterator = self._iterator()
        if iterator is None or self._has_looked_for_cycle:  # it takes a walk over all objects
            return
        if any(isinstance(holder, itertools.cycle) for holder in gc.get_referrers(iterator)):
            raise RuntimeError(
                "ResumableLoader: itertools.cycle repeats the batches that it has seen, which after a resume are only "
                "the rest of one epoch. Use itertools.chain.from_iterable(itertools.repeat(loader)) instead."
            )
        self._has_looked_for_cycle = True

    # Saving and loading

    def _digest(self) -> Digest | None:
        return self._last_batch.digest() if isinstance(self._last_batch, LastBatch) else self._last_batch

    def _current_settings(self) -> dict[str, int | None]:
        loader = self._loader
        batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        has_free_workers = self._seed is not None and can_skip(loader)
        settings = {
            "seed": self._seed,
            "world_size": _rank.world_size(),
            "batch_size": int(batch_size) if isinstance(batch_size, numbers.Integral) else None,
            "num_workers": loader.num_workers if is_stock(loader) and not has_free_workers else None,
        }
        if can_skip(loader) and isinstance(loader.dataset, Sized):
            settings["len(dataset)"] = len(loader.dataset)
        return settings

    def _cannot_resume(self, reason: str) -> ValueError:
        return ValueError(
            f"ResumableLoader cannot continue after batch {self._position} of epoch {self._epoch}: {reason}. Finish "
            f"the epoch as it began, or pass skip_rest_of_epoch={self._epoch} to ResumableLoader to continue with the "
            "next."
        )

    def state_dict(self) -> dict[str, Any]:
        """The epoch, the position, and what the next batches depend on, as plain values. Each rank has its own."""
        self._refuse_cycle()
        try:
            source = self._source.state(is_within_epoch=self._has_begun and not self._is_skipping)
        except ReplayError as error:
            raise ValueError(f"ResumableLoader cannot be saved within an epoch: {error}.") from None
        return {
            "version": _VERSION,
            "epoch": self._epoch,
            "has_begun": self._has_begun,
            "position": self._position,
            "left_after": self._left_after,
            "settings": dict(self._settings),
            "rank": _rank.rank(),
            "world_size": _rank.world_size(),
            "is_seeded": self._seed is not None,
            "failed": list(self._failed),
            "checksum": self._checksum,
            "digest": self._digest(),
            "attributes": self._attributes.changes(),
            "attributes_at_start": dict(self._attributes_at_start),
            "source": source,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next iteration continue from there. With ``seed``, rank 0's state can serve all ranks."""
        if state.get("version") == 1:
            state = _from_version_1(state)
        if state.get("version") == 2:
            lists = [name for name in ("attributes", "attributes_at_start") if name in state]
            state = {**state, "version": 3, **{name: self._attributes.from_version_2(state[name]) for name in lists}}
        check_version("ResumableLoader", state, version=_VERSION, package="dt-rand")
        is_resized = state["world_size"] != _rank.world_size()
        is_own = state["rank"] == _rank.rank() and not is_resized
        if self._seed is None and not is_own and not is_resized:
            raise ValueError(
                f"ResumableLoader: rank {_rank.rank()} was given rank {state['rank']}'s state. Each rank must save and "
                "load its own, as a Checkpointer does."
            )
        if (earlier := self._iterator()) is not None:
            earlier.is_current = False
        self._forget_the_epoch()
        self._epoch, self._position, self._left_after = state["epoch"], state["position"], state["left_after"]
        self._settings = {
            name: value for name, value in state["settings"].items() if is_own or name in _SHARED_SETTINGS
        }
        self._has_begun = self._position > 0 or (state["has_begun"] and is_own)
        self._is_skipping = self._position > 0 and self._epoch == self._skip_rest_of_epoch
        source = dict(state["source"]) if is_own and state["is_seeded"] == (self._seed is not None) else {}
        if self._is_skipping:
            source.pop("epoch", None)
            _say(f"skipping epoch {self._epoch} after batch {self._position}, as skip_rest_of_epoch asks.")
        elif self._left_after:
            _say(
                f"the loop had left epoch {self._epoch - 1} after batch {self._left_after}, so epoch {self._epoch} is "
                "next. To continue within an epoch, save before leaving the loop."
            )
        self._source.load(source)
        if is_own:
            self._failed, self._checksum, self._last_batch = list(state["failed"]), state["checksum"], state["digest"]
        if is_own and "attributes" in state:
            self._attributes.reset(state["attributes"])
            self._attributes_at_start = dict(state["attributes_at_start"])
        elif self._has_begun:
            self._attributes_at_start = self._attributes.changes()
        if self._has_begun and not self._is_skipping:
            self._refuse_changes(_SHARED_SETTINGS)  # the dataset may be in the checkpoint too, and be restored later

    def _refuse_changes(self, names: Iterable[str]) -> None:
        settings = self._current_settings()
        for name in filter(settings.__contains__, names):
            if self._settings.get(name, settings[name]) != settings[name]:
                raise self._cannot_resume(f"{name} was {self._settings[name]} and is now {settings[name]}")


class _Iterator(Iterator[Any]):
    """One epoch. It ends when it is exhausted or dropped."""

    def __init__(self, loader: ResumableLoader) -> None:
        self._loader = loader
        self.first_position = loader.position
        self.is_current, self.is_exhausted = True, False

    def __next__(self) -> Any:
        if self.is_exhausted:
            raise StopIteration
        return self._loader._take_batch(self)

    def __len__(self) -> int:
        return len(self._loader)

    def __del__(self) -> None:
        if self.is_current and not self.is_exhausted:
            self._loader._leave(self)


def _no_iterator() -> None:
    return None


def _say(text: str) -> None:
    if _rank.rank() == 0:
        print(f"ResumableLoader: {text}", file=sys.stderr)


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a state of version 1, which was always seeded and kept the generators' seeds among the settings."""
    settings = state["settings"]
    seeds = {name.removeprefix("generator "): seed for name, seed in settings.items() if name.startswith("generator ")}
    return {
        **state,
        "version": 2,
        "world_size": settings.get("world_size", _rank.world_size()),
        "is_seeded": True,
        "failed": [],
        "digest": None,
        "has_begun": state["position"] > 0,
        "source": {"seeds": seeds},
    }

"""Epochs that are those of the bare loader, bit for bit. Nothing is reseeded: what is drawn is recorded instead."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, get_worker_info

from ..._core.rng_states import get_state, set_state
from .. import parts as _parts
from .. import torch_internals
from ..batches import BatchDataset, BatchRequest, MapDataset, fetch_samples, unchanged
from ..generators import Generators, States
from .base import Batch, Epoch, EpochSource, ReplayError, Start, index_checksum, own_copy, replay, worker_settings
from .recorder import Recorder

_END = object()  # of a sampler


class _RecordedSource(EpochSource):
    """Keeps the generators that the loader holds in this process."""

    def __init__(self, loader: Iterable[object], generators: Generators) -> None:
        self._loader, self._generators = loader, generators
        self._recorder = Recorder(generators)
        self._held_at_start: list[str] = []  # as the epoch began
        self._waiting: States = {}  # loaded states, whose generators the user's code has yet to make
        self._saved_epoch: Mapping[str, Any] | None = None

    def set_epoch(self, epoch: int) -> None:
        with self._generators.forked():
            _parts.set_epoch(self._loader, epoch)

    def _load_a_batch(self) -> None:
        raise NotImplementedError

    def prepare(self) -> None:
        """A generator that is made at its first use has to exist before it can be given its state."""
        self._generators.include_device()
        needed = self._waiting.keys() if self._saved_epoch is None else self._saved_epoch["held_at_start"]
        if self._generators.missing(dict.fromkeys(needed)):
            with self._generators.forked():
                self._load_a_batch()
            self._restore_waiting()

    def _restore_waiting(self) -> None:
        waiting, self._waiting = self._waiting, self._generators.missing(self._waiting)
        self._generators.write(waiting)

    def _start_recording(self, epoch: int) -> None:
        saved, self._saved_epoch = self._saved_epoch, None
        self._held_at_start = list(self._generators.held()) if saved is None else saved["held_at_start"]
        self._recorder = Recorder(self._generators, saved)
        self._recorder.call(_parts.set_epoch, self._loader, epoch)

    def state(self, *, is_within_epoch: bool) -> dict[str, Any]:
        self._generators.search()
        state: dict[str, Any] = {"generators": json.dumps(self._generators.read(only_held=True) | self._waiting)}
        if is_within_epoch:
            state["epoch"] = self._saved_epoch or {**self._recorder.state(), "held_at_start": self._held_at_start}
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        self._waiting, self._saved_epoch = json.loads(state.get("generators", "{}")), state.get("epoch")
        self._restore_waiting()


class ReplayedSource(_RecordedSource):
    """Epochs of a stream, or of any other iterable. A resume reads it again from the start of the epoch."""

    def __init__(self, loader: Iterable[object]) -> None:
        super().__init__(loader, Generators({"loader": loader}))

    def _load_a_batch(self) -> None:
        next(iter(self._loader), None)

    def begin(self, start: Start) -> Epoch:
        if not start.is_resumed:
            return Epoch(self._open(start.epoch))
        with self._generators.forked():
            next_batch = self._open(start.epoch)
            previous = replay(next_batch, start)
        self._restore_waiting()
        return Epoch(next_batch, previous)

    def _open(self, epoch: int) -> Callable[[], Batch]:
        self._start_recording(epoch)
        recorder = self._recorder
        contents = recorder.call(iter, self._loader)

        def next_batch() -> Batch:
            content = recorder.call(next, contents)
            self._generators.search_if_due()
            return Batch(content)

        return next_batch


@dataclasses.dataclass(frozen=True)
class _Request(BatchRequest):
    indices: Any = None  # one index, if the loader has no batches; None loads nothing
    states: States | None = None  # to be set first


class _Reply(NamedTuple):
    content: object
    checksum: int
    states: bytes = b""  # a worker's after the batch. They are pickled, so that they are unpacked only for a save.
    failure: Any = None


@dataclasses.dataclass
class _BatchMaker:
    collate: Callable[[Any], object]
    is_batched: bool
    generators: Generators | None  # a worker looks for its own, after a worker_init_fn has run

    def make(self, dataset: MapDataset, request: _Request) -> _Reply:
        if self.generators is None:
            self.generators = Generators({"dataset": dataset, "collate_fn": self.collate})
        generators, worker = self.generators, get_worker_info()
        content = failure = None
        try:
            if request.indices is not None:
                content = self._load(dataset, request, generators)
        except Exception:
            if worker is None:
                raise
            failure = torch_internals.wrap_exception(f"in DataLoader worker process {worker.id}")
        if request.indices is not None:
            generators.search_if_due()
        states = b"" if worker is None else pickle.dumps(generators.read())
        return _Reply(content, index_checksum(request.indices), states, failure)

    def _load(self, dataset: MapDataset, request: _Request, generators: Generators) -> object:
        if request.states is None:
            samples = fetch_samples(dataset, request.indices) if self.is_batched else dataset[request.indices]
            return self.collate(samples)
        states, plain = request.states, _Request(request.indices)
        generators.write(states)
        known = generators.held()
        try:
            content = self._load(dataset, plain, generators)
        except Exception:
            if not _has_made_generators(generators, known, states):
                raise
        else:
            if not _has_made_generators(generators, known, states):
                return content
        generators.write(states)
        return self._load(dataset, plain, generators)


def _has_made_generators(generators: Generators, known: Mapping[str, object], wanted: States) -> bool:
    """The user's code may make a generator at its first use in a process. It has then missed its state."""
    generators.search()
    return any(known.get(path) is not now for path, now in generators.held().items() if path in wanted)


class _Sampler:
    """The inner loader's sampler. ``iter`` is called on it just when the user's loader would call it on its own."""

    def __init__(self) -> None:
        self.requests: Callable[[], Iterator[_Request]] = functools.partial(iter, ())

    def __iter__(self) -> Iterator[_Request]:
        return self.requests()


class SkippingSource(_RecordedSource):
    """Epochs of a ``DataLoader`` over a map-style dataset. A resume replays the sampler, and loads no skipped batch.

    The batches come from an inner loader with the same settings, whose workers send their RNG states with each.
    Batch ``n`` goes to worker ``n % num_workers``, so a resumed epoch begins with empty requests that keep that turn.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        is_batched = loader.batch_sampler is not None
        self._indices: Any = loader.batch_sampler if is_batched else loader.sampler
        roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn, "sampler": self._indices}
        super().__init__(loader, Generators({**roots, "generator": loader.generator}, leave_out=loader.dataset))
        self._users_loader, self._workers = loader, loader.num_workers
        self._maker = _BatchMaker(loader.collate_fn, is_batched, None if self._workers else self._generators)
        self._sampler = _Sampler()
        self.load({})

    def load(self, state: Mapping[str, Any]) -> None:
        super().load(state)
        loader = self._users_loader
        self._inner: DataLoader[Any] = DataLoader(
            BatchDataset(loader.dataset, self._maker.make),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._sampler,
            collate_fn=unchanged,
            generator=loader.generator,
            persistent_workers=loader.persistent_workers,
            **worker_settings(loader),
        )
        self._has_workers = False  # persistent ones that are running
        self._is_drained = True  # whether they have no batches left that were never handed out
        self._iter_calls: int = state.get("iter_calls", 0)  # on the sampler, in this epoch
        self._states_before: States | bytes | None = json.loads(state.get("states_before", "null"))  # the last batch
        workers = state.get("workers", {})
        if workers.get("count") != self._workers or not (loader.persistent_workers or "epoch" in state):
            workers = {}
        self._workers_seed: str | None = workers.get("seed")  # the state from which their base seed is drawn
        self._workers_epoch: int = workers.get("epoch", 0)  # in which they got their copies of the dataset
        self._unsent: dict[int, States] = dict(json.loads(workers.get("states", "[]")))
        self._worker_states: dict[int, States | bytes] = dict(self._unsent)

    def state(self, *, is_within_epoch: bool) -> dict[str, Any]:
        state = super().state(is_within_epoch=is_within_epoch)
        if is_within_epoch:
            before = _unpacked(self._states_before)
            if before and not self._workers:  # one that nothing has drawn from may well have no seed
                now = self._generators.read()
                before = {name: each for name, each in before.items() if each != now.get(name)}
            state |= {"iter_calls": self._iter_calls, "states_before": json.dumps(before)}
        else:
            self._ask_the_workers()
        if self._workers_seed is not None and (is_within_epoch or self._users_loader.persistent_workers):
            states = [(worker, _unpacked(states)) for worker, states in sorted(self._worker_states.items())]
            state["workers"] = {
                "count": self._workers,
                "seed": self._workers_seed,
                "epoch": self._workers_epoch,
                "states": json.dumps(states),
            }
        return state

    def _ask_the_workers(self) -> None:
        """After an epoch that was left early, persistent workers have drawn for batches that nobody has seen."""
        if self._has_workers and not self._is_drained:
            self._sampler.requests = functools.partial(iter, [_Request()] * self._workers)
            self._worker_states |= {worker: reply.states for worker, reply in enumerate(self._inner)} | self._unsent
            self._is_drained = True

    def _load_a_batch(self) -> None:
        for indices in itertools.islice(self._indices, 1):
            if not self._workers:
                self._maker.make(self._users_loader.dataset, _Request(indices))  # type: ignore[arg-type]

    def prepare(self) -> None:
        super().prepare()
        self._ask_the_workers()
        if self._users_loader.persistent_workers and self._workers_seed is not None and not self._has_workers:
            self.set_epoch(self._workers_epoch)
            self._open_again([])

    def begin(self, start: Start) -> Epoch:
        self._is_drained = False
        if start.is_resumed:
            return self._resume(start)
        self._start_recording(start.epoch)
        if not self._has_workers:
            self._workers_seed, self._workers_epoch, self._worker_states, self._unsent = None, start.epoch, {}, {}
        self._iter_calls, self._sampler.requests = 0, self._start_the_sampler
        return Epoch(self._reader(self._open(), 0))

    def _open(self) -> Iterator[_Reply]:
        self._has_workers = self._users_loader.persistent_workers
        try:
            return iter(self._inner)
        finally:  # a cycle of references would keep persistent workers alive
            self._sampler.requests = functools.partial(iter, ())

    def _open_again(self, requests: Iterable[_Request]) -> Iterator[_Reply]:
        """Start the inner loader with the base seed that its workers had, and without drawing one."""
        self._sampler.requests = functools.partial(iter, requests)
        self._inner.generator = torch.Generator()
        if self._workers_seed is not None:
            set_state(self._inner.generator, self._workers_seed)
        try:
            return self._open()
        finally:
            self._inner.generator = self._users_loader.generator

    def _start_the_sampler(self) -> Iterator[_Request]:
        self._iter_calls += 1
        indices = self._recorder.call(iter, self._indices)
        if self._workers and self._workers_seed is None:  # torch draws the base seed next
            self._workers_seed = get_state(self._users_loader.generator or torch.default_generator)
        return _requests(_recorded(self._recorder, indices), 0, self._workers, self._unsent)

    def _resume(self, start: Start) -> Epoch:
        with self._generators.forked():
            last_indices, rest = self._replay_the_sampler(start)
            first = []
            if start.position > 0:
                is_made_again = start.wants_previous or bool(self._waiting)
                first = [_Request()] * ((start.position - 1) % max(self._workers, 1))
                first.append(_Request(last_indices if is_made_again else None, _unpacked(self._states_before)))
            replies = self._open_again(
                itertools.chain(first, _requests(rest, start.position, self._workers, self._unsent))
            )
            with contextlib.suppress(*() if start.wants_previous else (Exception,)):  # it had raised before too
                first_replies = list(itertools.islice(replies, len(first)))
        self._restore_waiting()
        previous = _as_batch(first_replies[-1]) if start.wants_previous else None
        return Epoch(self._reader(replies, start.position), previous)

    def _replay_the_sampler(self, start: Start) -> tuple[object, Iterator[object]]:
        """The last batch's indices, and those from the position on. The workers had been given some of them already."""
        self._start_recording(start.epoch)
        recorder, last = self._recorder, None
        samplers = [recorder.call(iter, self._indices) for _ in range(self._iter_calls)]
        all_indices = _recorded(recorder, samplers[-1])
        for position in range(start.position):
            if (last := next(all_indices, _END)) is _END:
                raise ReplayError(f"the sampler now ends after {position} batches")
        last, prefetched = own_copy(last), []
        while recorder.is_replaying and (indices := next(all_indices, _END)) is not _END:
            prefetched.append(own_copy(indices))
        return last, itertools.chain(prefetched, all_indices)

    def _reader(self, replies: Iterator[_Reply], first_position: int) -> Callable[[], Batch]:
        positions = itertools.count(first_position)

        def next_batch() -> Batch:
            try:
                reply = next(replies)
            except StopIteration:
                self._is_drained = True
                raise
            if self._workers:
                worker = next(positions) % self._workers
                self._states_before, self._worker_states[worker] = self._worker_states.get(worker), reply.states
            else:
                self._states_before = self._recorder.latest
            return _as_batch(reply)

        return next_batch


def _requests(all_indices: Iterable[object], first: int, workers: int, unsent: dict[int, States]) -> Iterator[_Request]:
    """A worker's first request after a resume brings it its states."""
    for position, indices in enumerate(all_indices, first):
        yield _Request(indices, unsent.pop(position % workers, None) if unsent else None)


def _recorded(recorder: Recorder, sampler: Iterator[object]) -> Iterator[object]:
    while (indices := recorder.call(next, sampler, _END)) is not _END:
        yield indices


def _as_batch(reply: _Reply) -> Batch:
    if reply.failure is not None:
        reply.failure.reraise()
    return Batch(reply.content, reply.checksum)


def _unpacked(states: States | bytes | None) -> States | None:
    """The bytes come from this job's workers, so they are trusted."""
    unpacked: States | None = pickle.loads(states) if isinstance(states, bytes) else states
    return unpacked

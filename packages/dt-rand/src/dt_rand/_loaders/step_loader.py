"""A DataLoader whose batches, augmentation included, are a function of the seed and the step."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypedDict

import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from .._core.checks import whole_number
from .._core.derive import derive_seed, derive_words
from .._core.global_rng import reseed_cpu
from .._core.versions import check_version
from .batches import BatchDataset, BatchRequest, CpuLoader, MapDataset, fetch_samples, unchanged
from .generators import Generators, reseed_each, reseed_for_collate
from .last_batch import Digest, LastBatch, are_alike
from .mixture import MixedIndices, Mixture, describe_sources
from .order import DataOrder, Indices, PermutedIndices
from .plan import Lead, Plan, SequentialSource, refuse_other_settings, refuse_other_start
from .shares import microbatch_shares, share_of_rank
from .stages import BatchSizes

_ORDER_OPTIONS = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "generator")


@dataclasses.dataclass(frozen=True)
class _Step(BatchRequest):
    number: int


class _EarlierBatch(TypedDict):
    """What some rank got at the step before a save. With microbatches, it is its first, and they count as ranks."""

    rank: int
    world_size: int
    digest: Digest


@dataclasses.dataclass(frozen=True)
class _Again(_Step):
    rank: int
    world_size: int


@dataclasses.dataclass
class _Cursor:
    batches: Iterator[object]
    step: int  # of the next


class _StepCounter:
    """The loader's sampler. It is endless, so it has no length."""

    def __init__(self, start: int) -> None:
        self.start = start
        self.before_start: list[_Again] = []

    def __iter__(self) -> Iterator[_Step]:
        return itertools.chain(self.before_start, map(_Step, itertools.count(self.start)))


@dataclasses.dataclass
class _BatchMaker:
    """Loads, seeds and collates one step's batch, in a worker if there are any."""

    orders: list[DataOrder]  # one for the rank's batch, or one for each of its microbatches
    has_microbatches: bool
    seeding: Literal["sample", "batch"] | None
    collate: Callable[[Any], object]
    with_index: bool
    generators: Generators | None = None  # looked for after a worker_init_fn has run

    def make(self, dataset: MapDataset, request: _Step) -> object:
        orders = (
            [self.orders[0].of_rank(request.rank, request.world_size)] if isinstance(request, _Again) else self.orders
        )
        batches = [self._make_one(dataset, request.number, order) for order in orders]
        return batches if self.has_microbatches else batches[0]

    def content_of(self, made: Any) -> object:
        """The first microbatch of what ``make`` has returned, without its indices."""
        first = made[0] if self.has_microbatches else made
        return first[1] if self.with_index else first

    def _make_one(self, dataset: MapDataset, step: int, order: DataOrder) -> object:
        indices = order.indices(step)
        draws_nothing = self.collate is default_collate and _only_tensors(dataset)
        if self.seeding is None or draws_nothing:
            batch = self.collate(fetch_samples(dataset, indices))
        else:
            generators = self.generators = self.generators or Generators(
                {"dataset": dataset, "collate_fn": self.collate}
            )
            batch = generators.load_seeded(lambda: self._load_seeded(dataset, step, order, indices, generators))
        if self.with_index:
            return torch.tensor(indices, device="cpu"), batch
        return batch

    def _load_seeded(
        self, dataset: MapDataset, step: int, order: DataOrder, indices: list[int], generators: Generators
    ) -> object:
        seed, rank, held = order.seed, order.rank, generators.held()
        if self.seeding == "sample":
            samples = []
            for position, index in zip(order.positions(step), indices, strict=True):
                reseed_cpu(_sample_words(seed, position >> 32), position)
                reseed_each(held, seed, "sample", position)
                samples.append(dataset[index])
        else:
            reseed_cpu(derive_words(seed, "batch", rank, step >> 32), step)
            reseed_each(held, seed, "batch", rank, step)
            samples = fetch_samples(dataset, indices)
        reseed_for_collate(held, seed, rank, step)
        return self.collate(samples)


@functools.lru_cache(maxsize=8)
def _sample_words(seed: int, position_high_bits: int) -> tuple[int, ...]:
    return derive_words(seed, "sample", position_high_bits)


def _only_tensors(dataset: object) -> bool:
    """Whether fetching runs none of the user's code. It then draws nothing, and seeding would be most of its cost."""
    if type(dataset) is Subset:
        return _only_tensors(dataset.dataset)
    if type(dataset) is TensorDataset:
        return all(type(tensor) is torch.Tensor for tensor in dataset.tensors)
    return type(dataset) is torch.Tensor


class StepLoader(CpuLoader):
    """What ``step_loader`` returns. Any rank's state serves all ranks."""

    __dt_resizing__ = "load rank 0's"  # what a Checkpointer does at another world size

    sampler: _StepCounter

    def __init__(
        self, dataset: Any, maker: _BatchMaker, describe: Callable[[int], dict[str, int]], verify: bool, **options: Any
    ) -> None:
        super().__init__(
            BatchDataset(dataset, maker.make),  # type: ignore[arg-type]
            batch_size=None,
            collate_fn=unchanged,
            # Without a generator of its own, iter(loader) draws the workers' base seed from the global one.
            generator=torch.Generator(),
            **options,
        )
        self._maker, self._order, self._describe = maker, maker.orders[0], describe
        self._verify = verify and maker.seeding is not None  # or else a batch cannot be made again
        self._given_start = self.sampler.start
        self._start_at(self.sampler.start, None)

    def _start_at(self, step: int, earlier: _EarlierBatch | None) -> None:
        self.sampler.start = self._next_step = step
        self.sampler.before_start = [_Again(step - 1, earlier["rank"], earlier["world_size"])] if earlier else []
        self._earlier, self._lead = earlier, Lead()
        self._last_batch: LastBatch | None = None
        self.generator.manual_seed(derive_seed(self._order.seed, "workers", self._order.rank, step))

    def __iter__(self) -> Any:
        batches = super().__iter__()
        cursor = _Cursor(batches, self.sampler.start)
        if self._lead.is_held_by(cursor):
            self._next_step, self._last_batch = cursor.step, None
        if self._earlier is not None:
            again = LastBatch(self._maker.content_of(next(batches)))
            if not are_alike(self._earlier["digest"], again.digest()):
                raise ValueError(
                    f"step_loader cannot continue at step {cursor.step}: the batch of the step before is not what "
                    "it was, so the data or its code has changed. Change it back, or pass verify=False to step_loader "
                    "to continue at this step of the new data."
                )
        return map(self._take, itertools.repeat(cursor))  # unlike a generator, it survives an exception

    def _take(self, cursor: _Cursor) -> object:
        cursor.step += 1
        if not self._lead.is_held_by(cursor):
            return next(cursor.batches)
        self._next_step, self._last_batch = cursor.step, None
        batch = next(cursor.batches)
        if self._verify:
            self._last_batch = LastBatch(self._maker.content_of(batch))
        return batch

    def state_dict(self) -> dict[str, Any]:
        """The step of the next batch, what has decided the batches before it, and a digest of the last one."""
        step, order = self._next_step, self._order
        earlier = self._earlier if step == self.sampler.start else None
        if self._last_batch is not None:
            earlier = _EarlierBatch(rank=order.rank, world_size=order.world_size, digest=self._last_batch.digest())
        return {"version": 2, "step": step, "settings": self._describe(step), "last_batch": earlier}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Start at that step. Call it before ``iter``."""
        if "bookmarks" in state:
            raise ValueError("step_loader: this state is that of a Stream. Give the new loader a new name.")
        if state.get("version") == 1:
            state = {**state, "version": 2, "last_batch": None}
        check_version("step_loader", state, version=2, package="dt-rand")
        step = state["step"]
        refuse_other_start(self._given_start, step)
        refuse_other_settings(step, state["settings"], self._describe(step))
        self._start_at(step, state["last_batch"] if self._verify else None)


def _describe(dataset: Any, plan: Plan, step: int) -> dict[str, int]:
    """All that the batches before a step depend on."""
    if isinstance(dataset, Mixture):
        return plan.settings_before(step) | describe_sources(dataset, step, plan.sizes)
    return plan.settings_before(step) | {"len(dataset)": len(dataset)}


def _indexed_loader(dataset: Any, plan: Plan) -> StepLoader:
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            f"step_loader needs a dataset with __len__ and __getitem__, and {type(dataset).__name__} is not one. "
            "For an iterable dataset, use dt_rand.Stream(shards, read), or wrap your own DataLoader in ResumableLoader."
        )
    describe = functools.partial(_describe, dataset, plan)
    indices: Indices
    if isinstance(dataset, Mixture):
        indices = MixedIndices(dataset, plan.sizes, plan.seed)
        dataset = indices.dataset
    elif len(dataset) == 0:
        raise ValueError("step_loader: the dataset is empty. Check its path and its filters.")
    else:
        indices = PermutedIndices(len(dataset), plan.seed)
    orders = [DataOrder(indices, plan.sizes, plan.seed, share) for share in plan.shares]
    maker = _BatchMaker(orders, plan.has_microbatches, plan.seeding, plan.collate, plan.with_index)
    return StepLoader(dataset, maker, describe, plan.verify, sampler=_StepCounter(plan.start_step), **plan.options)


def step_loader(
    dataset: Any,
    global_batch_size: int | Mapping[int, int],
    *,
    seed: int,
    start_step: int = 0,
    skip: Mapping[int, int] | None = None,
    microbatches: int | None = None,
    seeding: Literal["sample", "batch"] | None = "sample",
    with_index: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    replica_rank: int = 0,
    replica_size: int = 1,
    verify: bool = True,
    **loader_kwargs: Any,
) -> StepLoader:
    """An endless ``DataLoader`` whose batches are a function of the seed and the step, so nothing is replayed.

    Put it in a checkpoint's state, or pass ``start_step``. In the state, it refuses another dataset length, seed or
    batch size, and other data.

    Args:
        dataset: Has ``len`` and takes an index, or is a ``Mixture`` or a ``Stream``.
        global_batch_size: Samples per step over all ranks, or such numbers by their first step.
        seed: With the step, it decides the batch.
        start_step: The step of the first batch. A ``Stream`` has to read all the data before it.
        skip: Numbers of batches to leave out, by step: with ``{4000: 200}``, step 4000 gets the data of step 4200.
        microbatches: Split each global batch into so many, and yield a list of this rank's, for
            ``dt_dist.accumulate``. Each is the same at any world size up to their number.
        seeding: ``"sample"`` seeds the global CPU generators and the dataset's own for each sample, so augmentation is
            the same at any world size.
            ``"batch"`` seeds once per step and rank and uses ``__getitems__``. None seeds nothing.
        with_index: Yield ``(indices, batch)``.
        rank: The data-parallel rank, where it is not the job's. Goes with ``world_size``.
        world_size: The number of data-parallel ranks.
        replica_rank: With ``replica_size``, this rank's position within its replica.
        replica_size: For ``dt_dist.accumulate`` under FSDP2: the ranks in a replica, which each get their own part of
            every microbatch. ``rank`` and ``world_size`` then count the replicas.
        verify: After a resume, make the last batch before the save again, and raise if it is not what it was. It needs
            ``seeding``.
        **loader_kwargs: For ``DataLoader``: ``num_workers``, ``collate_fn``, ``worker_init_fn`` and so on.

    >>> next(iter(step_loader(range(100), 8, seed=0, start_step=10**9))).shape
    torch.Size([8])
    """
    if seeding not in ("sample", "batch", None):
        raise ValueError(f"step_loader: seeding must be 'sample', 'batch' or None, got {seeding!r}.")
    refused = [name for name in _ORDER_OPTIONS if name in loader_kwargs]
    if not loader_kwargs.get("in_order", True):
        refused.append("in_order")
    if refused:
        raise ValueError(
            f"step_loader decides the batches and their order. Remove {refused[0]}=. For an order of your own, wrap a "
            "DataLoader in ResumableLoader."
        )
    if (replica_rank, replica_size) != (0, 1) and None in (microbatches, rank):
        raise ValueError("step_loader: replica_size needs microbatches, and a rank and world_size that count replicas.")
    share = share_of_rank(rank, world_size)
    plan = Plan(
        sizes=BatchSizes(global_batch_size, skip),
        seed=whole_number("seed", seed),
        start_step=whole_number("start_step", start_step, 0),
        shares=[share] if microbatches is None else microbatch_shares(share, microbatches, replica_rank, replica_size),
        has_microbatches=microbatches is not None,
        seeding=seeding,
        collate=loader_kwargs.pop("collate_fn", None) or default_collate,
        with_index=with_index,
        verify=verify,
        options=loader_kwargs,
    )
    loader: StepLoader = (
        dataset._loader(plan) if isinstance(dataset, SequentialSource) else _indexed_loader(dataset, plan)
    )
    return loader

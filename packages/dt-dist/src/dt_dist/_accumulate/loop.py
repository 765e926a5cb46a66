"""Gradient accumulation whose result does not depend on the number of ranks."""

from __future__ import annotations

import contextlib
import hashlib
import random
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from .._core.checks import whole_number
from .._core.collectives.agreement import Fact, mismatch_error
from .._core.collectives.leader import working_apart
from .._core.sync.rank_errors import RankError
from .._core.sync.sync import Sync
from .._core.torch_internals import collectives_started
from . import constants, opening, tree_sum
from .buffers import Assignment, Firsts, Sums
from .guard import LEFT_EARLY, step_guard
from .replica import Replica
from .tables import Rule, Rules, Table, tables_of, touched_among

T = TypeVar("T")

_past_their_first_step: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _LeftEarlyError(RankError):
    pass


def accumulate(
    model: nn.Module | Sequence[nn.Module],
    microbatches: Sequence[T],
    *,
    seed: int,
    step: int,
    group: dist.ProcessGroup | None = None,
    weights: Sequence[SupportsFloat] | None = None,
    merge: Mapping[str, Rule] | None = None,
) -> Iterator[T]:
    """Iterate over this rank's microbatches, with the same result on any number of ranks. All ranks must call.

    Call ``backward`` for each, on its own mean loss. Each starts from the step's buffers, and from global RNG states
    that follow from ``seed``, ``step`` and its index among all ranks' microbatches. After the loop, the mean gradient
    over all of them has been added to ``.grad``, the buffers are merged, and the global RNG states are the same on
    all ranks.

    Args:
        model: A module with no DDP around it, or a list of all those that the inner loop runs.
        microbatches: This rank's, in order. Rank 0 has the step's first ones. ``shard`` makes such a list.
        seed: The run's seed.
        step: The optimizer step.
        group: The default is all ranks. For a sharded model, it joins those that hold the same shard.
        weights: A number for each of this rank's microbatches, such as its tokens, to make the mean a weighted one.
            A microbatch of weight 0 adds nothing to the gradient, even if its loss is NaN.
        merge: For the buffers and attributes that the inner loop changes, maps patterns of names to ``"sum"`` or
            ``"mean"`` of the microbatches' changes, or to ``"first"`` for those of the first microbatch alone. That
            is the rule for torch's own layers. Any other change is an error.

    >>> model = torch.nn.Linear(1, 1)
    >>> for x in accumulate(model, [torch.tensor([1.0]), torch.tensor([2.0])], seed=0, step=0, weights=[1, 3]):
    ...     model(x).backward()
    >>> model.weight.grad
    tensor([[1.7500]])
    """
    sync = Sync("accumulate", group)
    with contextlib.ExitStack() as within_the_replica:
        with sync.reducing(opening.merge_openings) as openings:
            if not isinstance(microbatches, list | tuple):
                raise TypeError(
                    f"accumulate needs a list of microbatches, and got a {type(microbatches).__name__}. Pass "
                    "microbatches= to step_loader, or split the batch."
                )
            if not isinstance(model, nn.Module) and not (isinstance(model, list | tuple) and model):
                raise TypeError(f"accumulate needs a module or a list of them, and got {model!r}.")
            models = [model] if isinstance(model, nn.Module) else list(model)
            work = _Step(models, whole_number("seed", seed), whole_number("step", step, 0), Rules(merge), sync)
            of_each_shard = within_the_replica.enter_context(work.shards.all_or_none())
            own_weights = opening.exact_weights(weights, len(microbatches))
            settings = [*work.settings, Fact("weights", "left out" if weights is None else "given")]
            openings.sent = opening.Opening(len(microbatches), str(sum(own_weights or ())), [settings, work.checksum()])
        agreed = opening.Agreed(*openings.received)
        counts = agreed.counts()
        opening.refuse_idle_ranks(counts, sync)
        if not agreed.are_alike:
            advice = (
                "Seed all ranks alike before the model is built. List every model that the inner loop runs, and call "
                "zero_grad() after each step. What a forward pass changes has to be a buffer, and not a parameter."
            )
            raise mismatch_error(sync, [*settings, *work.facts()], advice)
        of_each_shard.sent = agreed.runs, agreed.weight
    mean_weight = opening.weight_of_the_step(of_each_shard.received) / (sum(counts) * work.shards.size)
    factors = None if own_weights is None else [float(each / mean_weight) if each else 0.0 for each in own_weights]
    yield from work.run(microbatches, counts, factors)


class _Report(NamedTuple):
    """What a rank tells after its last microbatch, and what all hear of that."""

    unused: list[int]  # the numbers of the parameters with no gradient
    assignments: list[Assignment]


def _merge_reports(sent: list[Any]) -> _Report:
    reports = [_Report(*fields) for fields in sent]
    return _Report(sorted(set.intersection(*(set(each.unused) for each in reports))), reports[0].assignments)


class _Step:
    """One rank's work for one step.

    Attributes:
        shards: The ranks of this replica, if each has microbatches of its own.
        settings: The arguments that all ranks must agree on.
    """

    def __init__(self, models: list[nn.Module], seed: int, step: int, rules: Rules, replicas: Sync) -> None:
        self._models, self._seed, self._step, self._rules, self._replicas = models, seed, step, rules, replicas
        self._is_the_first = _past_their_first_step.isdisjoint(models)
        self._replica = Replica(models, replicas)
        self.shards = self._replica.fsdp.sync
        self.settings = [Fact("seed", str(seed)), Fact("step", str(step)), Fact("merge", str(rules.by_pattern))]
        self._tables = tables_of(self._replica.layers.items())
        self._firsts, self._sums = Firsts(self._tables, rules), Sums(self._tables, rules)
        self._constants = constants.Constants(self._tables, rules.of)
        self._unlisted = constants.of_unlisted_modules(self._replica.layers.values()) if self._is_the_first else None
        self._gradients: list[tree_sum.Subtree] = []

    def checksum(self) -> int | None:
        """Of what the replicas must agree on."""
        if self._replicas.is_alone:
            return None
        buffers = [
            tensor
            for table in self._tables
            if table.at_start and table.holds_buffers()
            for _, tensor in table.tensors()
        ]
        return self._replica.checksum([*buffers, *self._sums.at_start], None if self._is_the_first else self._step)

    def facts(self) -> list[Fact]:
        """The same in parts, to name what differs."""
        return [*self._replica.facts(), *self._sums.facts()]

    def run(self, microbatches: Sequence[T], counts: list[int], factors: list[float] | None) -> Iterator[T]:
        """Yield the microbatches, and finish the step. ``counts`` has each replica's number of them."""
        replica = self._replica
        earlier_gradients = replica.take_gradients()
        step_guard().begin(replica.parameters)
        remaining = self._each(microbatches, counts, factors)
        try:
            if replica.is_sharded:  # a rank that fails must not wait for its peers, which wait for it in a collective
                yield from remaining
            with self.shards.all_or_none() as of_each_shard:
                with self._replicas.reducing(_merge_reports) as reports:
                    yield from remaining  # nothing is left for a sharded replica
                    reports.sent = self._report()
                report = _Report(*reports.received)
                of_each_shard.sent = report.assignments
        except BaseException as error:  # the step is dropped on all ranks, so a loop that catches this can continue
            replica.put_gradients(earlier_gradients)
            self._rewind(touched_among(self._tables))
            if isinstance(error, _LeftEarlyError) and isinstance(error.__cause__, GeneratorExit):
                return  # nobody could catch it on this rank, where the optimizer's step raises instead
            raise

        unused = set(report.unused)
        buckets = [[number for number in bucket if number not in unused] for bucket in replica.buckets]
        means = tree_sum.totals(self._gradients, counts, replica.shards, buckets, self._replicas, as_means=True)
        replica.put_gradients(list(map(tree_sum.sum_of, means, earlier_gradients)))
        assignments = [Assignment(*fields) for fields in of_each_shard.received[0]]
        self._firsts.finish(assignments, replica.accelerators, [self._replicas, self.shards])
        self._sums.finish(counts, self._replicas, self.shards)
        self._reseed(sum(counts) * self.shards.size, counts)
        step_guard().finish(replica.parameters)
        replica.mark_the_weights()
        _past_their_first_step.update(self._models)

    def _each(self, microbatches: Sequence[T], counts: list[int], factors: list[float] | None) -> Iterator[T]:
        first = sum(counts[: self._replicas.index])
        for index, microbatch in enumerate(microbatches, first):
            factor = None if factors is None else factors[index - first]
            self._reseed(index * self.shards.size + self.shards.index, counts)
            with _apart_from_other_ranks(self._replicas), self._replica.weighing(factor):
                yield microbatch
            tree_sum.push(self._gradients, tree_sum.Subtree(index, 1, self._replica.take_gradients(factor)))
            touched = touched_among(self._tables)
            self._firsts.check(touched)
            if index == 0:
                self._firsts.keep(touched)
            self._sums.add(index, touched)
            self._constants.note_assignments(touched)
            self._rewind(touched)

    def _rewind(self, touched: dict[int, Table]) -> None:
        for table in touched.values():
            table.rewind()
        self._firsts.rewind()
        self._sums.rewind()

    def _report(self) -> _Report:
        constants.refuse_changes_without_a_rule(self._constants, self._rules)
        if self._unlisted is not None:
            constants.refuse_changes_in_unlisted_modules(self._unlisted)
        used = {number for each in self._gradients for number, total in enumerate(each.sums) if total is not None}
        unused = [number for number in range(len(self._replica.parameters)) if number not in used]
        return _Report(unused, self._firsts.assignments)

    def _reseed(self, position: int, counts: list[int]) -> None:
        """``position`` counts the microbatches of all ranks, and one more for what follows the loop."""
        positions = sum(counts) * self.shards.size + 1
        _seed_globally(self._seed, self._step * positions + position, self._replica.accelerators)


@contextlib.contextmanager
def _apart_from_other_ranks(sync: Sync) -> Iterator[None]:
    """Ranks have different numbers of microbatches, so a collective would hang. The first one shows it."""
    started = collectives_started(sync.group)
    try:
        with working_apart(sync, "the inner loop of accumulate"):
            yield
    except GeneratorExit as error:
        raise _LeftEarlyError(LEFT_EARLY) from error
    if collectives_started(sync.group) != started:
        raise RuntimeError(
            "accumulate: the inner loop has communicated with other ranks. Remove DDP and SyncBatchNorm, and move "
            "collectives out of that loop."
        )


def _seed_globally(seed: int, counter: int, accelerators: Iterable[str]) -> None:
    """NumPy and torch's CPU generator keep 32 bits of a seed. Those are counted on, since hashes would soon repeat."""
    key = int.from_bytes(hashlib.sha256(f"accumulate 1 {seed}".encode()).digest(), "little")
    random.seed(key + counter)
    np.random.seed((key + counter) % 2**32)
    torch.default_generator.manual_seed(((key >> 32) + counter) % 2**32)
    for name in accelerators:
        module = torch.get_device_module(name)
        getattr(module, "manual_seed_all", module.manual_seed)(((key >> 64) + counter) % 2**63)

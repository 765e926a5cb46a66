"""Gradient accumulation whose result does not depend on the number of ranks."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import random
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._core.checks import whole_number
from .._core.collectives.agreement import Fact, mismatch_error, summary
from .._core.collectives.leader import working_apart
from .._core.sync.rank_errors import RankError, name_ranks
from .._core.sync.sync import Sync
from .._core.torch_internals import collectives_started
from . import tree_sum
from .buffers import Assignment
from .replica import Replica

T = TypeVar("T")

_LEFT_EARLY = "the inner loop was left early, by an exception, break or return. Each microbatch must run."


class _LeftEarlyError(RankError):
    pass


class _Report(NamedTuple):
    """What a rank tells after its last microbatch, and what all hear of that."""

    unused: list[int]  # the numbers of the parameters with no gradient
    assignments: list[Assignment]


def _merge_reports(sent: list[Any]) -> _Report:
    reports = [_Report(*fields) for fields in sent]
    return _Report(sorted(set.intersection(*(set(each.unused) for each in reports))), reports[0].assignments)


def accumulate(
    model: nn.Module | Sequence[nn.Module],
    microbatches: Sequence[T],
    *,
    seed: int,
    step: int,
    group: dist.ProcessGroup | None = None,
) -> Iterator[T]:
    """Iterate over this rank's microbatches, with the same result on any number of ranks. All ranks must call.

    Call ``backward`` for each, on its own mean loss. Each starts from the step's buffers, and from global RNG states
    that follow from ``seed``, ``step`` and its index among all ranks' microbatches. After the loop, the mean gradient
    over all of them has been added to ``.grad``, the buffers are as the first one left them, and the global RNG
    states are the same on all ranks.

    Args:
        model: A module with no DDP or FSDP around it, or a list of all those that the backward pass reaches.
        microbatches: This rank's, in order. Rank 0 has the step's first ones. ``shard`` makes such a list.
        seed: The run's seed.
        step: The optimizer step.
        group: The default is all ranks.

    >>> model = torch.nn.Linear(1, 1)
    >>> for x in accumulate(model, [torch.tensor([1.0]), torch.tensor([2.0])], seed=0, step=0):
    ...     model(x).backward()
    >>> model.weight.grad
    tensor([[1.5000]])
    """
    sync = Sync("accumulate", group)
    with sync.all_or_none() as openings:
        if not isinstance(microbatches, list | tuple):
            raise TypeError(
                f"accumulate needs a list of microbatches, and got a {type(microbatches).__name__}. Pass "
                "microbatches= to step_loader, or split the batch."
            )
        if not isinstance(model, nn.Module) and not (isinstance(model, list | tuple) and model):
            raise TypeError(f"accumulate needs a module or a list of them, and got {model!r}.")
        seed, step = whole_number("seed", seed), whole_number("step", step, 0)
        replica = Replica([model] if isinstance(model, nn.Module) else list(model))
        digest = [seed, step, None if sync.is_alone else replica.checksum()]
        openings.sent = len(microbatches), digest
    counts = [count for count, _ in openings.received]
    if idle := [rank for rank, count in zip(sync.ranks, counts, strict=True) if count == 0]:
        raise ValueError(
            f"accumulate: there is no microbatch for {name_ranks(idle)}. A step needs at least as many microbatches as "
            f"there are ranks, which is {sync.size}."
        )
    if any(other != digest for _, other in openings.received):
        advice = (
            "Seed all ranks alike before the model is built. List every model that the inner loop runs, and call "
            "zero_grad() after each step."
        )
        facts = [Fact("seed", str(seed)), Fact("step", str(step)), *replica.facts()]
        raise mismatch_error(sync, facts, advice)

    def reseed(index: int) -> None:
        _seed_globally(seed, step * (sum(counts) + 1) + index, replica.accelerators)

    subtrees: list[tree_sum.Subtree] = []
    earlier_gradients = replica.take_gradients()
    _guard().begin(replica.parameters)
    try:
        with sync.reducing(_merge_reports) as closings:
            for index, microbatch in enumerate(microbatches, sum(counts[: sync.index])):
                reseed(index)
                with _apart_from_other_ranks(sync):
                    yield microbatch
                tree_sum.push(subtrees, tree_sum.Subtree(index, 1, replica.take_gradients()))
                replica.buffers.check()
                if index == 0:
                    replica.buffers.keep()
                replica.buffers.rewind()
            used = {number for each in subtrees for number, total in enumerate(each.sums) if total is not None}
            unused = [number for number in range(len(replica.parameters)) if number not in used]
            closings.sent = _Report(unused, replica.buffers.assignments)
    except BaseException as error:  # the step is dropped on all ranks, so that a loop which catches this can continue
        replica.put_back(earlier_gradients)
        if isinstance(error, _LeftEarlyError) and isinstance(error.__cause__, GeneratorExit):
            return  # nobody could catch it on this rank, where the optimizer's step raises instead
        raise

    report = _Report(*closings.received)
    unused_by_all = set(report.unused)
    buckets = [[number for number in bucket if number not in unused_by_all] for bucket in replica.buckets]
    replica.put_back(earlier_gradients)
    for parameter, mean in tree_sum.means(subtrees, counts, replica.parameters, buckets, sync):
        parameter.grad = mean if parameter.grad is None else mean.add_(parameter.grad)
    replica.buffers.finish([Assignment(*fields) for fields in report.assignments], replica.accelerators, sync)
    reseed(sum(counts))
    _guard().finish(replica.parameters)
    replica.mark_the_weights()


@contextlib.contextmanager
def _apart_from_other_ranks(sync: Sync) -> Iterator[None]:
    """Ranks have different numbers of microbatches, so a collective would hang. The first one shows it."""
    started = collectives_started(sync.group)
    try:
        with working_apart(sync, "the inner loop of accumulate"):
            yield
    except GeneratorExit as error:
        raise _LeftEarlyError(_LEFT_EARLY) from error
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


class _StepGuard:
    """An optimizer hook that refuses a step with gradients that are not the mean over all microbatches."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by id
        self._unfinished: set[int] = set()

    def begin(self, parameters: list[Tensor]) -> None:
        self._unfinished.update(map(id, parameters))
        if not self._unfinished.issubset(self._known):
            self._known.update({id(parameter): parameter for parameter in parameters})

    def finish(self, parameters: list[Tensor]) -> None:
        self._unfinished.difference_update(map(id, parameters))

    def __call__(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        own = {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}
        if not (known := own.keys() & self._known):
            return
        if not known.isdisjoint(self._unfinished):
            raise RuntimeError(f"accumulate: the optimizer steps within the inner loop, or {_LEFT_EARLY}")
        for parameter in (own[key] for key in own.keys() - known):
            if parameter.grad is not None:
                raise RuntimeError(
                    f"accumulate: the optimizer has a {summary(parameter)} whose gradient has not been averaged. Pass "
                    "its module too, as in accumulate([model, head], ...). Put a lone tensor in an nn.ParameterList."
                )


@functools.cache
def _guard() -> _StepGuard:
    guard = _StepGuard()
    register_optimizer_step_pre_hook(torch.compiler.disable(guard.__call__))
    return guard

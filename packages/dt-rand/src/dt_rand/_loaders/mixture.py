"""Several datasets in given shares, as a function of the position. It is a stored format: golden tests pin it.

The sources are the leaves of a binary tree, and each position of the stream is passed from the root down to one. A
node that is to send the fraction ``f`` of what it gets to the right has sent ``round(n * f)`` there after ``n``. So
the ``n``-th goes right if that number rises with it, and is then that child's ``round(n * f)``-th. What arrives at a
leaf is thus numbered 0, 1, 2, ..., which are the positions in the source's own stream of permuted epochs. Each level
rounds by half a sample at most.

A new stage changes the fractions, and each node carries its remainder over. The sources are numbered in the order of
their first use, and the number's bits, lowest first, lead to the leaf. So a source that joins later only splits a leaf,
and until it joins, that node sends everything left.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, NoReturn

from torch.utils.data import ConcatDataset, IterableDataset

from .._core.checks import whole_number
from .._core.derive import derive_seed
from .batches import MapDataset
from .order import PermutedIndices
from .stages import BatchSizes, by_first_step

_BITS = 96  # of a fraction in fixed point
_ONE = 1 << _BITS
_NOT_A_DATASET = "A Mixture is endless, and has no length and no items. Pass it to step_loader."

Weights = Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class _Leaf:
    source: int
    earlier: int  # what it got in earlier stages


@dataclasses.dataclass(frozen=True)
class _Node:
    fraction: int  # that goes right
    remainder: int  # from earlier stages
    left: _Node | _Leaf
    right: _Node | _Leaf

    def sent_right(self, count: int) -> int:
        return (self.remainder + count * self.fraction) >> _BITS


class _Stage(NamedTuple):
    first_position: int
    root: _Node | _Leaf


def _new_tree(sources: range) -> _Node | _Leaf:
    if len(sources) == 1:
        return _Leaf(sources[0], 0)
    return _Node(0, _ONE // 2, _new_tree(sources[::2]), _new_tree(sources[1::2]))


def _next_tree(tree: _Node | _Leaf, count: int, weights: Sequence[Fraction]) -> _Node | _Leaf:
    """The tree for a stage with these weights, after ``count`` positions have gone through ``tree``."""
    if isinstance(tree, _Leaf):
        return _Leaf(tree.source, tree.earlier + count)
    sent_right, remainder = divmod(tree.remainder + count * tree.fraction, _ONE)
    fraction = round(_ONE * sum(weights[1::2]) / sum(weights)) if any(weights[1::2]) else 0
    left = _next_tree(tree.left, count - sent_right, weights[::2])
    return _Node(fraction, remainder, left, _next_tree(tree.right, sent_right, weights[1::2]))


def _counts(tree: _Node | _Leaf, count: int) -> dict[int, int]:
    if isinstance(tree, _Leaf):
        return {tree.source: tree.earlier + count}
    sent_right = tree.sent_right(count)
    return _counts(tree.left, count - sent_right) | _counts(tree.right, sent_right)


def _checked_weights(weights: Mapping[str, Any], names: Sequence[str], where: str) -> dict[str, Fraction]:
    checked = {}
    for name, weight in weights.items():
        if name not in names:
            raise ValueError(f"Mixture: {where} name {name!r}, which is not among the sources: {', '.join(names)}.")
        try:
            number = float(weight)
        except (TypeError, ValueError):
            number = math.nan
        if not 0 <= number < math.inf:
            raise ValueError(f"Mixture: {where} give {name!r} {weight!r}. Use a finite number of 0 or more.")
        checked[name] = Fraction(number)
    if not any(checked.values()):
        raise ValueError(f"Mixture: {where} are all 0. Give some source more.")
    return checked


class Mixture:
    """Datasets that ``step_loader`` draws from in given shares. Each goes through permuted epochs of its own.

    With ``k`` sources, a source's count is within ``ceil(log2(k)) / 2`` samples of its share at every step of the
    first stage. Within any later stage it is within twice that. Changing a stage changes no earlier batch.

    Args:
        sources: Datasets by name. Each has ``len`` and takes an index.
        weights: Numbers by name, or such maps by their first step. A stage may leave sources out.

    >>> mixture = Mixture({"web": range(50), "code": range(9)}, {0: {"web": 3, "code": 1}, 10: {"code": 1}})
    >>> mixture.counts(12, global_batch_size=8)
    {'web': 60, 'code': 36}
    """

    def __init__(self, sources: Mapping[str, Any], weights: Weights | Mapping[int, Weights]) -> None:
        for argument, value in (("sources", sources), ("weights", weights)):
            if not isinstance(value, Mapping):
                raise TypeError(f"Mixture: {argument} must be a dict by name, got a {type(value).__name__}.")
        for name, source in sources.items():
            if not isinstance(name, str):
                raise TypeError(f"Mixture: a source's name must be a string, got {name!r}.")
            if isinstance(source, IterableDataset) or not (
                hasattr(source, "__len__") and hasattr(source, "__getitem__")
            ):
                raise TypeError(
                    f"Mixture: source {name!r} needs __len__ and __getitem__. To mix Streams, give each a step_loader "
                    "with its share of the batch size, and zip the loaders."
                )
            if len(source) == 0:
                raise ValueError(f"Mixture: source {name!r} is empty. Check its path and its filters.")
        self._sources = dict(sources)
        self._weights = _checked_stages(weights, list(sources))
        first_used = [name for stage in self._weights.values() for name in sorted(stage) if stage[name]]
        self._names = list(dict.fromkeys(first_used))

    def __len__(self) -> int:
        raise TypeError(_NOT_A_DATASET)

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(_NOT_A_DATASET)

    def counts(self, step: int, global_batch_size: int | Mapping[int, int]) -> dict[str, int]:
        """How many samples each source has given in the first ``step`` steps, over all ranks."""
        return self._counts(whole_number("step", step, 0), BatchSizes(global_batch_size))

    def _counts(self, step: int, sizes: BatchSizes) -> dict[str, int]:
        stages, position = self._stages(sizes), sizes.used_before(step)
        stage = _stage_at(stages, position)
        counts = _counts(stage.root, position - stage.first_position)
        return dict.fromkeys(self._sources, 0) | {self._names[source]: count for source, count in counts.items()}

    def _stages(self, sizes: BatchSizes) -> list[_Stage]:
        stages = [_Stage(0, _new_tree(range(len(self._names))))]
        for step, weights in self._weights.items():
            position = sizes.used_before(step)
            by_source = [weights.get(name, Fraction(0)) for name in self._names]
            stages.append(
                _Stage(position, _next_tree(stages[-1].root, position - stages[-1].first_position, by_source))
            )
        return stages[1:]


def _checked_stages(weights: Mapping[Any, Any], names: Sequence[str]) -> dict[int, dict[str, Fraction]]:
    if any(isinstance(value, Mapping) for value in weights.values()):
        stages = {}
        for step, stage in by_first_step("Mixture's weights", weights).items():
            if not isinstance(stage, Mapping):
                raise ValueError(f"Mixture: the weights at step {step} must be a dict by name, got {stage!r}.")
            stages[step] = _checked_weights(stage, names, f"the weights at step {step}")
    else:
        stages = {0: _checked_weights(weights, names, "the weights")}
    for name in names:
        if not any(name in stage for stage in stages.values()):
            raise ValueError(f"Mixture: source {name!r} has no weight. Give it one, or 0 to leave it out.")
    return stages


def _stage_at(stages: list[_Stage], position: int) -> _Stage:
    return stages[bisect.bisect(stages, position, key=lambda stage: stage.first_position) - 1]


def describe_sources(mixture: Mixture, step: int, sizes: BatchSizes) -> dict[str, int]:
    """The count and the length of each source that has been used before a step."""
    settings: dict[str, int] = {}
    for name, count in mixture._counts(step, sizes).items():
        if count:
            settings |= {f"the count of {name!r}": count, f"the length of {name!r}": len(mixture._sources[name])}
    return settings


class MixedIndices:
    """A mixture's stream, as indices into ``dataset``, which is its sources joined."""

    def __init__(self, mixture: Mixture, sizes: BatchSizes, seed: int) -> None:
        joined: ConcatDataset[object] = ConcatDataset([mixture._sources[name] for name in mixture._names])
        self.dataset: MapDataset = joined
        self.length = len(joined)
        self._offsets = [0, *joined.cumulative_sizes]
        self._streams = [
            PermutedIndices(len(mixture._sources[name]), derive_seed(seed, "source", name)) for name in mixture._names
        ]
        self._stages = mixture._stages(sizes)

    def indices(self, positions: list[int]) -> list[int]:
        """The indices at these positions, which must rise."""
        sources = []
        own_positions: dict[int, list[int]] = {}
        for position in positions:
            source, own_position = self._locate(position)
            sources.append(source)
            own_positions.setdefault(source, []).append(own_position)
        own_indices = {source: iter(self._streams[source].indices(own)) for source, own in own_positions.items()}
        return [self._offsets[source] + next(own_indices[source]) for source in sources]

    def _locate(self, position: int) -> tuple[int, int]:
        """The source, and the position in its own stream."""
        stage = _stage_at(self._stages, position)
        tree, number = stage.root, position - stage.first_position
        while isinstance(tree, _Node):
            sent_right = tree.sent_right(number)
            if tree.sent_right(number + 1) > sent_right:
                tree, number = tree.right, sent_right
            else:
                tree, number = tree.left, number - sent_right
        return tree.source, tree.earlier + number

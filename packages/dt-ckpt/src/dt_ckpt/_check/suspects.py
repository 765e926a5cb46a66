"""Finds the variables that a resume has lost.

The unbroken run and the resumed one are compared at the first moment after the save that both reach, when their
weights are still the same. A value that differs there is lost, unless the script sets it afresh before it is used.
"""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple

from .advice import Cause
from .graphs import Graph, Labels, Pair, digest_at, node_at, pairs
from .records import INPUT, Loop

_INPUT = ("the process", INPUT)


class Views(NamedTuple):
    """The variables at one moment."""

    name: str
    unbroken: Graph
    resumed: Graph
    repeated: Graph  # in a second resume from the same save; empty if there was none


class Evidence(NamedTuple):
    """All that is known about one rank's resume."""

    moments: list[Views]  # until the end of the first update
    at_end: Views | None  # a later moment, if the weights still agree there
    at_start: Graph  # at the unbroken run's first forward pass
    at_restart: Graph  # at the resumed run's first moment, which may come before the save's place in the loop
    loops: list[Loop]
    has_gradients: bool  # that no update had used at the save
    is_repeatable: bool  # whether the two resumes had the same weights throughout

    @property
    def all_views(self) -> list[Views]:
        """The variables at all compared moments, earliest first."""
        return [*self.moments, self.at_end] if self.at_end else self.moments

    @property
    def at_forward(self) -> Views | None:
        """The moment at which the model is given its input."""
        return next((views for views in self.moments if node_at(views.unbroken, (*_INPUT, "[0]"))), None)


class Kind(enum.IntEnum):
    """Kinds of lost value, in the order in which they are listed."""

    GENERATOR = enum.auto()
    OBJECT = enum.auto()
    GLOBAL_RNG = enum.auto()
    GRADIENT = enum.auto()
    VALUE = enum.auto()
    BATCH = enum.auto()
    CONSTANT = enum.auto()  # such as the steps that remain


@dataclasses.dataclass
class Suspect:
    """A value that differs."""

    name: str
    where: str
    line: tuple[str, int] | None
    unbroken: str
    resumed: str
    cause: Cause
    owner: str  # what would have to be saved
    kind: Kind
    labels: Labels
    is_in_a_module: bool = False
    step: int = 0  # of the save
    ranks: list[int] = dataclasses.field(default_factory=list)

    @property
    def is_lost(self) -> bool:
        """Whether it counts while the weights agree. A global RNG that differs may never be used."""
        return self.kind in (Kind.GENERATOR, Kind.OBJECT, Kind.VALUE)

    @property
    def explains_a_divergence(self) -> bool:
        """Whether it counts in a script that is not deterministic."""
        return self.kind <= Kind.BATCH


def find(evidence: Evidence) -> list[Suspect]:
    """One rank's suspects, with one for each object."""
    found: dict[tuple[str, str], Suspect] = {}
    first, loaders = evidence.moments[0], []
    for views in filter(None, [first, evidence.at_end]):
        for pair in pairs(views.unbroken, views.resumed):
            if pair.first.kind == "loader" and views is first:
                loaders.append(pair.name)
            if pair.first.digest == pair.second.digest or not (suspect := _judge(pair, views, evidence)):
                continue
            is_a_field = not pair.owner and pair.labels != pair.variable and suspect.kind is Kind.VALUE
            key = pair.scope, pair.name.removesuffix(pair.labels[-1]) if is_a_field else pair.owner or pair.name
            if key not in found or (views is first and suspect.kind < found[key].kind):
                found[key] = suspect
    suspects = list(found.values())
    if (batch := _next_batch(evidence, loaders)) and batch.labels not in [suspect.labels for suspect in suspects]:
        suspects.append(batch)
    return sorted(suspects, key=lambda suspect: suspect.kind)


def _judge(pair: Pair, views: Views, evidence: Evidence) -> Suspect | None:
    """Turn a difference into a suspect, or into None if it does no harm."""
    first = evidence.moments[0]
    if "clock" in (pair.first.kind, pair.second.kind) or pair.variable == _INPUT or _is_a_timer(pair, evidence):
        return None
    if _is_only_for_the_save(pair, views):
        return None
    if views is first and _is_set_afresh(pair.labels, evidence):
        return None
    if views is not first and digest_at(first.resumed, pair.labels) not in (
        None,
        digest_at(first.unbroken, pair.labels),
    ):
        return None  # it has been judged there
    if (found := _classify(pair, views, evidence)) is None:
        return None
    kind, cause = found
    return Suspect(
        name=pair.name,
        where=pair.scope,
        line=pair.line,
        unbroken=pair.first.brief,
        resumed=pair.second.brief,
        cause=cause,
        owner=pair.owner or pair.name,
        kind=kind,
        labels=pair.labels,
        is_in_a_module=pair.owner_kind == "module",
    )


def _classify(pair: Pair, views: Views, evidence: Evidence) -> tuple[Kind, Cause] | None:
    node, labels, is_first = pair.first, pair.labels, views is evidence.moments[0]
    unbroken = [evidence.at_start, *(each.unbroken for each in evidence.all_views)]
    is_constant = len({digest_at(graph, labels) for graph in unbroken}) == 1
    if (
        node.kind == "global RNG"
    ):  # nothing draws from a constant one, and a later difference follows from something else
        return (Kind.GLOBAL_RNG, "global RNG") if is_first and not is_constant else None
    if node.kind == "gradient":  # those of the last step are often still there, and harmless
        return (Kind.GRADIENT, "gradient") if evidence.has_gradients else None
    if _is_temporary(pair, evidence):
        return None
    if is_constant and (is_first or not node.is_saved):
        is_random = views.repeated and digest_at(views.repeated, labels) != pair.second.digest
        cause: Cause = "no seed" if is_random else "constant"
        if pair.owner_kind == "module" and node.kind == "tensor":
            return Kind.OBJECT, cause
        return Kind.CONSTANT, cause
    if node.is_saved:
        return Kind.OBJECT, "changed outside" if is_first else "differs later"
    if (at_start := node_at(evidence.at_start, labels)) and at_start.is_saved:
        return Kind.OBJECT, "reassigned"
    if node.kind == "generator":
        return Kind.GENERATOR, "not saved"
    if pair.owner_kind in ("module", "stateful"):
        return Kind.OBJECT, "not saved"
    if is_first and digest_at(evidence.at_restart, labels) == node.digest:
        return Kind.VALUE, "differs later"
    return Kind.VALUE, "container" if pair.owner else "plain value"


def _is_only_for_the_save(pair: Pair, views: Views) -> bool:
    """Whether it is in the dict that ``torch.save`` was given, which the resumed run has dropped or has made again."""
    unbroken, resumed = node_at(views.unbroken, pair.variable), node_at(views.resumed, pair.variable)
    return bool(unbroken and resumed and unbroken.is_written and (resumed.is_written or resumed.kind == "scalar"))


def _is_set_afresh(labels: Labels, evidence: Evidence) -> bool:
    """Whether the runs agree on a value by the end of the first update, or by the forward pass if that is given it."""
    later, forward = evidence.moments[1:], evidence.at_forward
    if forward and id(node_at(forward.unbroken, labels)) in _inputs(forward.unbroken):
        later = [forward]
    return any(_agree(views, labels) for views in later)


def _agree(views: Views, labels: Labels) -> bool:
    """Whether a value, and all within it, is the same in both runs."""
    first, second = node_at(views.unbroken, labels), node_at(views.resumed, labels)
    if first is None or second is None:
        return False
    within = pairs(views.unbroken, views.resumed, Pair(labels, first, second))
    return all(pair.first.digest == pair.second.digest for pair in within)


def _is_a_timer(pair: Pair, evidence: Evidence) -> bool:
    """A number on which two resumes from one save disagree, while their weights agree."""
    views = evidence.all_views if evidence.is_repeatable else evidence.moments[:1]
    is_of_numbers = pair.first.kind == "scalar" or pair.first.kind == "collection"
    labels = [pair.labels]
    for each in views if pair.first.kind == "collection" else ():
        node = node_at(each.resumed, pair.labels)
        labels += [(*pair.labels, label) for label in list(node.children)[-1:]] if node else []
    return is_of_numbers and any(
        each.repeated and digest_at(each.repeated, path) != digest_at(each.resumed, path)
        for each in views
        for path in labels
    )


def _is_temporary(pair: Pair, evidence: Evidence) -> bool:
    """Whether it is plain data in a variable that each step assigns before it reads it, or that lasts only a step."""
    variable = node_at(evidence.moments[0].unbroken, pair.variable) or pair.first
    if variable.kind not in ("tensor", "scalar", "collection") and not variable.digest.startswith("dict "):
        return False
    if len(pair.variable) != 2:  # it is in a closure or a generator
        return False
    scope, name = pair.variable
    if node_at(evidence.moments[-1].unbroken, (scope,)) is None:
        return True
    for loop in reversed(evidence.loops):
        if (
            scope.endswith("global" if loop.function == "<module>" else f" {loop.function}()")
            and name in loop.assigns_first
        ):
            return loop.assigns_first[name]
    return False


def _next_batch(evidence: Evidence, loaders: list[str]) -> Suspect | None:
    """The first tensor that this step has loaded or computed, if the model's input differs."""
    if (views := evidence.at_forward) is None:
        return None
    given = _inputs(views.unbroken)
    differing = [pair for pair in pairs(views.unbroken, views.resumed) if pair.first.digest != pair.second.digest]
    tensors = [pair for pair in differing if pair.first.kind == "tensor"]
    if not (inputs := [pair for pair in tensors if id(pair.first) in given]):
        return None
    variables = [pair for pair in [*inputs, *tensors] if pair.labels[0] != "the process"]
    pair = next((pair for pair in variables if pair in inputs or _is_temporary(pair, evidence)), inputs[0])
    if views.repeated and digest_at(views.repeated, pair.labels) != pair.second.digest:
        return None  # it is random, and a global RNG or a generator tells why
    name = pair.name + (f", from {' or '.join(loaders[:3])}" if loaders else "")
    return Suspect(
        name, pair.scope, pair.line, pair.first.brief, pair.second.brief, "batch", name, Kind.BATCH, pair.labels
    )


def _inputs(graph: Graph) -> set[int]:
    """The ids of the nodes that the model is given."""
    nodes = list(filter(None, [node_at(graph, _INPUT)]))
    for node in nodes:  # it grows
        if node.kind != "tensor" and len(nodes) < 1000:
            nodes += [graph[number] for number in node.children.values()]
    return set(map(id, nodes))

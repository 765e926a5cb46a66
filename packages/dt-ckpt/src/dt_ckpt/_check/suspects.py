"""Compares the variables of an unbroken and a resumed run as a step begins, and ranks those that differ.

A value is a suspect if both runs have it, the two unbroken runs agree on it, and the resumed run does not. Last step's
temporaries do not exist yet in the resumed run, and timers differ between the unbroken ones.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
from typing import Generic, NamedTuple, TypeVar

from .records import Node

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Moments(Generic[T]):
    """One thing at each moment that is compared. The last three may be missing."""

    unbroken: T
    repeated: T  # the second unbroken run
    resumed: T
    at_save: T  # the unbroken run, a little earlier
    at_start: T  # the unbroken run, as its first step began
    on_rank0: T  # the unbroken run's first rank


class Likelihood(enum.IntEnum):
    """Of being the cause, most likely first. From ``DOUBTFUL`` on, such values may differ in a correct script."""

    GENERATOR = enum.auto()
    OBJECT = enum.auto()
    STREAM = enum.auto()
    DATA_STARTS_OVER = enum.auto()
    VALUE = enum.auto()
    DOUBTFUL = enum.auto()  # such as a copy of the model that is made after the resume
    GRADIENT = enum.auto()
    CONSTANT = enum.auto()  # such as the steps that remain
    COMPUTED = enum.auto()  # in this very step, so probably from the cause


@dataclasses.dataclass
class Suspect:
    """What the check reports."""

    name: str
    where: str
    unbroken: str
    resumed: str
    fix: str
    step: int  # that was beginning
    likelihood: Likelihood
    ranks: list[int] = dataclasses.field(default_factory=list)

    @property
    def needs_a_divergence(self) -> bool:
        """Whether it means nothing while the checkpoints agree."""
        return self.likelihood >= Likelihood.DOUBTFUL or self.likelihood in _DRAWS


_DRAWS = (Likelihood.STREAM, Likelihood.DATA_STARTS_OVER)
_UNITS = ("module", "stateful", "collection", "tensor")  # what differs inside one is reported once
_MISSING = Node("object", digest="missing")
_PLAIN_FIX = "keep it in a dict in state"
_LOADER_FIX = "give step_loader start_step=, or put a ResumableLoader in state"


class _Visit(NamedTuple):
    nodes: Moments[Node]
    where: str
    path: str
    owner: str = ""  # the path of the outermost unit around it
    owner_kind: str = ""


def find(graphs: Moments[list[Node]], step: int) -> list[Suspect]:
    """One rank's suspects, most likely first. All graphs are walked at once, since a value can have several names."""
    suspects: dict[tuple[str, str], Suspect] = {}
    loaders = []
    seen = set()
    roots = [graph[0] if graph else _MISSING for graph in vars(graphs).values()]
    pending = collections.deque([_Visit(Moments(*roots), "", "")])
    while pending:
        visit = pending.popleft()
        nodes = visit.nodes
        if (id(nodes.unbroken), id(nodes.resumed)) in seen:
            continue
        seen.add((id(nodes.unbroken), id(nodes.resumed)))
        if nodes.unbroken.kind == "loader":
            loaders.append(visit)
        if not visit.owner and nodes.unbroken.kind in _UNITS:
            visit = visit._replace(owner=visit.path, owner_kind=nodes.unbroken.kind)
        if nodes.repeated.digest == nodes.unbroken.digest != nodes.resumed.digest and (suspect := _judge(visit, step)):
            key = visit.where, visit.owner or visit.path
            if key not in suspects or suspect.likelihood < suspects[key].likelihood:
                suspects[key] = suspect
        for label in nodes.unbroken.children:
            if label in nodes.resumed.children and label in nodes.repeated.children:
                pending.append(_enter(graphs, visit, label))
    if any(node.brief == "ResumableLoader" and node.is_saved for node in graphs.unbroken):
        for suspect in suspects.values():
            if suspect.fix == _PLAIN_FIX and suspect.unbroken.isdecimal():
                suspect.fix = f"take it from loader.epoch or loader.position, or {_PLAIN_FIX}"
    return _ranked(list(suspects.values()), loaders)


def _enter(graphs: Moments[list[Node]], visit: _Visit, label: str) -> _Visit:
    pairs = zip(vars(graphs).values(), vars(visit.nodes).values(), strict=True)
    nodes = Moments(*(graph[node.children[label]] if label in node.children else _MISSING for graph, node in pairs))
    if nodes.unbroken.kind == "scope":
        return _Visit(nodes, where=label, path="")
    return visit._replace(nodes=nodes, path=visit.path + label)


def _judge(visit: _Visit, step: int) -> Suspect | None:
    """None for what a resume is meant to change."""
    nodes = visit.nodes
    unbroken, resumed = nodes.unbroken, nodes.resumed
    is_constant = nodes.at_start.digest == nodes.at_save.digest == unbroken.digest
    changed_since_save = nodes.at_save.digest != unbroken.digest
    if is_constant and (unbroken.brief, resumed.brief) == ("0", str(step)):  # what resume() has returned
        return None
    if unbroken.kind == "stream":
        if is_constant:  # nothing draws from it
            return None
        likelihood, fix = Likelihood.STREAM, "make sure that each step begins with dt_rand.seed_step(seed, step)"
    elif unbroken.kind == "gradient":  # those of the last step are often still there, and harmless
        likelihood, fix = Likelihood.GRADIENT, "gradients are not saved: save only after optimizer.step()"
    elif unbroken.kind == "mode":
        likelihood, fix = Likelihood.OBJECT, "it is not saved: set it from the step, in every step"
    elif unbroken.is_saved and changed_since_save and resumed.digest == nodes.at_save.digest:
        likelihood, fix = Likelihood.OBJECT, "it changes after save(): save last in the step"
    elif unbroken.is_saved and not is_constant and resumed.digest == nodes.on_rank0.digest:
        likelihood, fix = Likelihood.DOUBTFUL, "rank 0's was restored: put it in per_rank"
    elif is_constant:
        likelihood = Likelihood.DOUBTFUL if visit.owner_kind == "module" else Likelihood.CONSTANT
        fix = "it depends on what resume() has done: set it before that"
    elif (
        unbroken.kind == "tensor"
        and changed_since_save
        and not unbroken.is_saved
        and visit.owner_kind not in ("module", "stateful")
    ):
        starts_over = resumed.digest == nodes.at_start.digest
        likelihood = Likelihood.DATA_STARTS_OVER if starts_over else Likelihood.COMPUTED
        fix = _LOADER_FIX
    else:
        likelihood, fix = _as_forgotten(visit)
        if likelihood == Likelihood.VALUE and resumed.brief == "None":  # a working variable that is still to be set
            likelihood = Likelihood.CONSTANT
        elif likelihood == Likelihood.VALUE and changed_since_save and not visit.owner:
            likelihood = Likelihood.DOUBTFUL
    return Suspect(visit.path, visit.where, unbroken.brief, resumed.brief, fix, step, likelihood)


def _as_forgotten(visit: _Visit) -> tuple[Likelihood, str]:
    node = visit.nodes.unbroken
    if node.kind == "generator":
        return Likelihood.GENERATOR, f'add "{visit.path}" to state, or to per_rank if it differs by rank'
    if node.kind == "buffer":
        return Likelihood.OBJECT, "register it with persistent=True"
    if node.is_saved and visit.owner_kind == "module":
        return Likelihood.OBJECT, "make it a buffer, or return it from get_extra_state()"
    if node.is_saved:
        return Likelihood.OBJECT, "have state_dict() return it, and do not set it again after resume()"
    if visit.owner_kind in ("module", "stateful"):
        return Likelihood.OBJECT, f'add "{visit.owner}" to state'
    if visit.owner:
        return Likelihood.VALUE, f'add "{visit.owner}" to state, and change it in place'
    return Likelihood.VALUE, _PLAIN_FIX


def _ranked(suspects: list[Suspect], loaders: list[_Visit]) -> list[Suspect]:
    """Of the tensors that this step has loaded or computed, only one is kept, under the name of a loader."""
    suspects.sort(key=lambda suspect: suspect.likelihood)
    computed = [suspect for suspect in suspects if suspect.fix == _LOADER_FIX]
    others = [suspect for suspect in suspects if suspect.fix != _LOADER_FIX]
    draws_differ = any(suspect.likelihood in (Likelihood.GENERATOR, Likelihood.STREAM) for suspect in others)
    if not computed or (draws_differ and not loaders):
        return others
    batch = computed[0]
    if not loaders:  # then it need not be a batch at all
        batch.likelihood = Likelihood.COMPUTED
    if others and batch.likelihood == Likelihood.COMPUTED:
        batch.fix = f"it may follow from the above; if not, {batch.fix}"
    if loaders:
        batch.name += f", from {' or '.join(loader.path for loader in loaders[:3])}"
    return sorted([*others, batch], key=lambda suspect: suspect.likelihood)

"""Finds the first operation that differs between two traces of one step, and its cause. No I/O.

Two programs do much that has no effect on the weights, such as loading, logging and saving, so their operations cannot
be compared one by one. Each trace is followed back from the updated weights instead, as long as the values are ones
that the other step never has. The earliest operation on that way is the first that differs.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from .records import Draw, Operation, Trace, Value

Cause = Literal[
    "weights", "rounding", "moment", "batch", "number", "rng", "draw", "mode", "operation", "kernel", "collective"
]


class RunNames(NamedTuple):
    """What a sentence calls the two runs."""

    first: str
    second: str


class FirstDifference(NamedTuple):
    """The first operation that differs."""

    operation: str
    file: str
    line: int
    cause: Cause
    detail: str  # the cause as a clause
    rank: int = 0

    def in_words(self, step: int, *, has_ranks: bool) -> str:
        """A sentence."""
        rank = f" on rank {self.rank}" if has_ranks else ""
        return f"Step {step} first differs{rank} at {_place(self)}, in {self.operation}: {self.detail}."


def _place(at: Operation | FirstDifference) -> str:
    return f"{os.path.basename(at.file)}, line {at.line}"


def _shapes(operation: Operation) -> list[str]:
    return [value.digest.rpartition(" ")[0] for value in operation.outputs]


def _form(operation: Operation) -> object:
    return operation.name, [(value.argument, value.memory is None) for value in operation.inputs]


class _Side:
    """One trace, with the operations that lead to its weights."""

    def __init__(self, trace: Trace, label: str) -> None:
        self.trace, self.label = trace, label
        self.leading = self.ancestors(trace.last_writers, lambda operation: True)
        operations = [trace.operations[number] for number in self.leading]
        self.values = {value.digest for each in operations for value in (*each.inputs, *each.outputs)}
        self.differing: list[int] = []

    def ancestors(self, numbers: Iterable[int], is_followed: Callable[[Operation], bool]) -> list[int]:
        found, pending = set(), list(numbers)
        while pending:
            if (number := pending.pop()) not in found and is_followed(operation := self.trace.operations[number]):
                found.add(number)
                pending += [value.writer for value in operation.inputs if value.writer is not None]
        return sorted(found)

    def differing_before(self, numbers: Iterable[int], other: _Side) -> list[int]:
        """These operations and those before them, as far as the other step lacks their results."""

        def differs(operation: Operation) -> bool:
            # A forward kernel's further outputs are for its backward pass, and may hold uninitialised memory.
            has_several = "backward" in operation.name or operation.name.startswith(("_foreach", "_fused"))
            outputs = operation.outputs if has_several else operation.outputs[:1]
            return operation.is_collective or any(
                value.digest not in other.values for value in outputs if value.memory is not None
            )

        return [
            number for number in self.ancestors(numbers, differs) if not self.trace.operations[number].is_collective
        ]

    def counterpart_of(self, operation: Operation) -> Operation | None:
        """The operation here that has the same kernel, and an equal tensor, the same line of code or the same draw."""

        def fit(number: int) -> tuple[int, bool, bool]:
            own = self.trace.operations[number]
            if _form(own) != _form(operation):
                return 0, False, False
            pairs = zip(own.inputs, operation.inputs, strict=True)
            equal = sum(a.memory is not None and a.digest == b.digest for a, b in pairs)
            is_same_line = own.code == operation.code
            is_same_draw = bool(own.rng) and _shapes(own) == _shapes(operation)
            return bool(equal or is_same_line or is_same_draw) + equal, is_same_line, number in differing

        differing = set(self.differing)
        best = max(self.leading, key=fit, default=None)
        return self.trace.operations[best] if best is not None and fit(best)[0] else None


def explain(first: Mapping[int, Trace], second: Mapping[int, Trace], labels: RunNames) -> FirstDifference | None:
    """From the traces by rank. The rank that differs earliest counts, since the others may only receive that."""
    found: dict[int, FirstDifference] = {}  # by its place among the operations, for the lowest rank
    for rank in sorted(first.keys() & second.keys()):
        ours, theirs = _Side(first[rank], labels.first), _Side(second[rank], labels.second)
        if difference := _on_one_rank(ours, theirs):
            side = ours if ours.differing else theirs
            found.setdefault(side.leading.index(side.differing[0]), difference._replace(rank=rank))
    return found[min(found)] if found else None


def _on_one_rank(first: _Side, second: _Side) -> FirstDifference | None:
    first.differing = first.differing_before(first.trace.last_writers, second)
    second.differing = second.differing_before(second.trace.last_writers, first)
    own, other = (first, second) if first.differing else (second, first)
    if not own.differing:
        return None
    operation = own.trace.operations[own.differing[0]]
    if named := _named_input(operation, own, other):
        return FirstDifference(operation.name, operation.file, operation.line, *named)
    if detour := _detour(operation, own, other):
        own, other, operation = other, own, detour
    counterpart = other.counterpart_of(operation)
    a, b = (operation, counterpart) if own is first else (counterpart, operation)
    cause, detail = _cause(a, b, first, second)
    shown = b or operation
    if cause == "operation" and b is None and second.differing:
        shown = second.trace.operations[second.differing[0]]
    return FirstDifference(shown.name, shown.file, shown.line, cause, detail)


def _detour(operation: Operation, own: _Side, other: _Side) -> Operation | None:
    """If the other step has this one's input too, and yet passes on another, it has done something more before."""
    for ours, theirs in _differing_inputs(operation, other.counterpart_of(operation)):
        is_shared = ours.writer is not None or (ours.memory is not None and ours.digest in other.values)
        if is_shared and theirs.writer is not None and (before := other.differing_before([theirs.writer], own)):
            return other.trace.operations[before[0]]
    return None


def _differing_inputs(a: Operation | None, b: Operation | None) -> list[tuple[Value, Value]]:
    return [(x, y) for x, y in zip(a.inputs, b.inputs, strict=True) if x.digest != y.digest] if a and b else []


def _cause(a: Operation | None, b: Operation | None, first: _Side, second: _Side) -> tuple[Cause, str]:
    """``a`` is the first run's operation and ``b`` the second's. One of them may be missing."""
    present = [(each, side, other) for each, side, other in ((a, first, second), (b, second, first)) if each]
    for operation, side, other in present:
        if named := _named_input(operation, side, other):
            return named
    (operation, side, other), differing = present[0], _differing_inputs(a, b)
    is_its_copy = operation.name == "copy_" and _is_from_a_collective(operation.inputs[0], side)  # gloo ends so
    if is_its_copy or any(_is_from_a_collective(x, first) for x, _ in differing):
        return "collective", "a collective has given other values, as when it adds in another order"
    setting = _first_unequal(first.trace.settings, second.trace.settings, first, second)
    if setting and operation.is_in_the_step:
        return "number", f"the optimizer's {setting}"
    mode = _first_unequal(first.trace.modes, second.trace.modes, first, second)
    if mode and (not (a and b) or any(x.digest in ("True", "False") for x, _ in differing)):
        return "mode", mode
    if not (a and b):
        return "operation", f"{side.label} runs {operation.name} at {_place(operation)}, and {other.label} does not"
    if differing:
        return _from_outside(a, b, *differing[0], first, second)
    if a.rng and b.rng and a.rng != b.rng:
        return _rng(a.rng, b.rng, first, second)
    kernels = _first_unequal(first.trace.surroundings, second.trace.surroundings, first, second)
    return "kernel", "the inputs are equal, and the kernel's result is not" + (f", and {kernels}" if kernels else "")


def _first_unequal(a: Mapping[str, str], b: Mapping[str, str], first: _Side, second: _Side) -> str | None:
    name = next((name for name in a if b.get(name, a[name]) != a[name]), None)
    return name and f"{name} is {a[name]} in {first.label}, and {b[name]} in {second.label}"


def _is_from_a_collective(value: Value, side: _Side) -> bool:
    return value.writer is not None and side.trace.operations[value.writer].is_collective


def _named_input(operation: Operation, side: _Side, other: _Side) -> tuple[Cause, str] | None:
    """A parameter, a buffer or a moment that the operation reads or loads, and that the other run does not have."""
    by_name = {named.name: named.digest for named in other.trace.named.values()}
    alike = [each for each in other.trace.operations if each.name == operation.name]
    seen = {value.digest for each in alike for value in (*each.inputs, *each.outputs)}
    for value in operation.outputs if operation.name == "copy_" else operation.inputs:
        named = side.trace.named.get(-1 if value.memory is None else value.memory)
        if named is None or value.digest in seen:
            continue
        theirs = {by_name[named.name]} if named.name in by_name else set(by_name.values())  # it may have been renamed
        if named.digest in theirs:
            continue
        for dtype, digest in named.rounded.items():
            if digest in theirs:
                return "rounding", f"{named.name} in {other.label} is that of {side.label}, rounded to {dtype}"
        if named.kind == "weights":
            return "weights", f"the input {named.name} differs"
        is_there = named.name in by_name
        return "moment", f"the optimizer's {named.name} {'differs' if is_there else f'is missing in {other.label}'}"
    return None


def _from_outside(a: Operation, b: Operation, x: Value, y: Value, first: _Side, second: _Side) -> tuple[Cause, str]:
    """An input differs that no differing operation has computed."""
    for name, state in a.other_rngs.items():
        has_drawn = state != first.trace.operations[0].other_rngs[name]
        if has_drawn and b.other_rngs.get(name, state) != state:
            return "rng", f"an input differs, and so does {name}'s global RNG state, which the step has drawn from"
    if x.memory is None:
        return "number", f"its argument {x.argument} is {x.digest} in {first.label}, and {y.digest} in {second.label}"
    if named := first.trace.named.get(x.memory):
        return "operation", f"it is given another view of {named.name}, or another tensor in its place"
    if "[]" in x.digest or "[1]" in x.digest:
        return "number", f"its argument {x.argument} is a tensor that holds another number"
    return "batch", "the batch differs, or another tensor that the step has not computed"


def _rng(a: Draw, b: Draw, first: _Side, second: _Side) -> tuple[Cause, str]:
    """If one run has had the other's state, the two only draw in another order."""
    for side, wanted, other in ((second, a, first), (first, b, second)):
        for operation in side.trace.operations:
            if operation.rng == wanted:
                text = f"{side.label} has had the same RNG state, and has then drawn from it at {_place(operation)}"
                if operation.called_from:
                    text += f", called from {operation.called_from}"
                return "draw", f"{text}, which {other.label} has not"
    return "rng", f"the inputs are equal, and {a.generator} RNG state is not"

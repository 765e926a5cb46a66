"""Compares two graphs of variables."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

from .records import Node

Labels = tuple[str, ...]  # that lead from a graph's first node to another
Graph = list[Node]

_UNITS = ("module", "stateful", "collection", "tensor")  # what differs inside one is reported once


class Pair(NamedTuple):
    """One value in both graphs."""

    labels: Labels
    first: Node
    second: Node
    scope: str = ""  # such as "train.py, main()"
    name: str = ""  # within that scope, such as "trainer.ema.decay"
    variable: Labels = ()  # the labels of the variable that the name begins with
    owner: str = ""  # the name of the outermost unit around it
    owner_kind: str = ""
    line: tuple[str, int] | None = None  # where its owner, or else the value itself, is first assigned


def pairs(first: Graph, second: Graph, root: Pair | None = None) -> Iterator[Pair]:
    """Each value that both have, under its shortest name. The graphs are walked together, since names can differ."""
    seen = set()
    pending = collections.deque([root or Pair((), first[0], second[0])])
    while pending:
        pair = pending.popleft()
        if (id(pair.first), id(pair.second)) in seen:
            continue
        seen.add((id(pair.first), id(pair.second)))
        if not pair.owner and pair.first.kind in _UNITS:
            pair = pair._replace(owner=pair.name, owner_kind=pair.first.kind)
        yield pair
        for label, number in pair.first.children.items():
            if label in pair.second.children:
                pending.append(_enter(pair, label, first[number], second[pair.second.children[label]]))


def _enter(outer: Pair, label: str, first: Node, second: Node) -> Pair:
    labels = (*outer.labels, label)
    if first.kind == "scope":
        return Pair(labels, first, second, scope=label)
    inner = outer._replace(labels=labels, first=first, second=second, name=outer.name + label)
    if outer.first.kind == "scope":
        inner = inner._replace(variable=labels)
    if label in outer.first.lines and not (outer.owner and outer.owner_kind != "module" and outer.line):
        file, line = outer.first.lines[label]
        is_a_part_of_a_module = outer.owner_kind == "module" and first.kind in ("module", "tensor") and outer.line
        inner = inner if is_a_part_of_a_module else inner._replace(line=(file, line))
    return inner


def node_at(graph: Graph, labels: Labels) -> Node | None:
    """The node that the labels lead to. None if there is none, or if the graph is empty."""
    node = graph[0] if graph else None
    for label in labels:
        node = graph[node.children[label]] if node is not None and label in node.children else None
    return node


def digest_at(graph: Graph, labels: Labels) -> str | None:
    """The digest of the node that the labels lead to, or None."""
    node = node_at(graph, labels)
    return None if node is None else node.digest

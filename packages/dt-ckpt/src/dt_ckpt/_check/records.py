"""What the resume check tells the script that it runs, and what the script's ranks write back. Needs no torch."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple

ENVIRONMENT_VARIABLE = "DT_CKPT_CHECK"  # holds the RunSettings, as JSON


class RunSettings(NamedTuple):
    """For one start of the script."""

    out: str  # the run's folder
    records: str  # the folder to write to
    saves: int  # after which to stop


class Fingerprint(NamedTuple):
    """Stands for a value."""

    digest: str  # equal if the values are
    brief: str  # for people


Kind = Literal[
    "scope",  # a function's or a module's variables
    "object",  # whose attributes or items have little to do with each other
    "module",
    "stateful",  # has a state dict, like an optimizer
    "loader",
    "collection",
    "generator",
    "stream",  # a global generator
    "tensor",
    "buffer",  # that its module does not save
    "gradient",
    "mode",  # training or requires_grad
    "scalar",
]


@dataclasses.dataclass
class Node:
    """One value among a program's variables. A *graph* is a list of them, whose first leads to all scopes."""

    kind: Kind
    digest: str = ""
    brief: str = ""
    children: dict[str, int] = dataclasses.field(default_factory=dict)  # by what leads there, such as ".lr" or "[0]"
    is_saved: bool = False  # whether the Checkpointer holds it, or something that leads to it


class Variables(NamedTuple):
    """A program's variables at one moment."""

    graph: list[Node]
    left_out: list[str]


class Records:
    """The files of one start. Each appears whole.

    - ``save-<step>.<rank>``: the fingerprints of what the rank has saved.
    - ``at-save-<step>.<rank>``: its variables then.
    - ``begun-<step>.<rank>``: its variables when the next step began, also after a resume, whose step may be 0.
    - ``resumed.<rank>``, ``stopped.<rank>`` and ``refused.<rank>``: the step, nothing, and a message.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def write(self, name: str, rank: int, content: object) -> None:
        """As JSON."""
        temporary = self.folder / f".{name}.{rank}"
        temporary.write_text(json.dumps(content, default=vars))
        os.replace(temporary, self.folder / f"{name}.{rank}")

    def read(self, name: str) -> dict[int, Any]:
        """By rank."""
        return dict(
            sorted((int(path.suffix[1:]), json.loads(path.read_text())) for path in self.folder.glob(f"{name}.*"))
        )

    def steps(self) -> list[int]:
        """Those that have been saved."""
        return sorted({int(path.stem.removeprefix("save-")) for path in self.folder.glob("save-*")})

    def saved(self, step: int) -> dict[int, dict[str, Fingerprint]]:
        """By rank and key."""
        by_rank = self.read(f"save-{step}")
        return {rank: {key: Fingerprint(*fields) for key, fields in saved.items()} for rank, saved in by_rank.items()}

    def variables(self, name: str, rank: int) -> Variables | None:
        """None if the moment never came."""
        path = self.folder / f"{name}.{rank}"
        if not path.exists():
            return None
        graph, left_out = json.loads(path.read_text())
        return Variables([Node(**fields) for fields in graph], left_out)

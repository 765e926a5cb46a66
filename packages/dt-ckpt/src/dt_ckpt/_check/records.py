"""What the commands tell the script that they run, and what the script's ranks write back. Needs no torch.

An *update* is one call of an optimizer's ``step``. They are counted from the start of the unbroken run, also in a
resumed one. A *moment* is a point between two updates that both runs can reach: the start of a loop's body, the exit
from a loop, the first forward pass, or the end of an update.
"""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple

ENVIRONMENT_VARIABLE = "DT_CKPT_CHECK"  # holds the Settings, as JSON. While it is set, dt-log reaches no tracker.
FORWARD, UPDATED = "the forward pass", "the end of an update"  # the moments that are not at a loop
INPUT = "the model's input"  # among the variables at the forward pass

Framework = Literal["dt", "transformers", "lightning", "accelerate", "torch"]


class Settings(NamedTuple):
    """What the check tells the probe for one start of the script."""

    package: str  # the folder of the check's own dt_ckpt
    out: str  # the run's folder
    records: str  # the folder to write to
    # For the unbroken run.
    saves: int | None = None  # after which to end
    resume_at: list[int] | Literal["all"] | None = None
    # For a resumed one.
    unbroken: str | None = None  # that run's records
    saved_after: int = 0  # the update that the save followed
    # For any.
    is_compared: bool = False  # whether only its weights are of interest, and not its saves
    last_update: int | None = None  # after which to end
    traced_after: int | None = None  # the update after which to trace until the next; 0 means from the start


class Loop(NamedTuple):
    """One of the user's loops around the optimizer step, by its lines."""

    file: str
    function: str
    header: int
    first: int  # of its body
    last: int
    assigns_first: dict[str, bool]  # for each name in it, whether a round always assigns it before it is read


class Update(NamedTuple):
    """Checksums of an optimizer's parameters."""

    number: int
    before: str
    after: str


class Save(NamedTuple):
    """A save of the unbroken run."""

    number: int  # which names its copy
    step: int  # as the user counts
    update: int  # the last before it
    pause: int  # see Moment
    moments_before: list[str]  # those of that pause which came before it
    is_chosen: bool
    ends_an_epoch: bool
    has_gradients: bool  # whether a forward pass lies between that update and it
    size: int  # of the folder, in bytes
    path: str  # of its file or folder


class Moment(NamedTuple):
    """A point between two updates that a rank has reached."""

    update: int  # the last before it; in a resumed run -1 until its first
    pause: int  # counts the updates and a Checkpointer's saves in this run, each of which makes all moments new
    name: str
    is_recorded: bool  # whether the variables were


class Script(NamedTuple):
    """What a rank has found out about the program."""

    world_size: int
    framework: Framework
    is_compiled: bool
    has_persistent_workers: bool
    loops: list[Loop]


class Fingerprint(NamedTuple):
    """What is recorded of a value, in place of the value itself."""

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
    "global RNG",  # a global generator
    "tensor",
    "clock",  # a float that is a reading of one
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
    lines: dict[str, tuple[str, int]] = dataclasses.field(default_factory=dict)  # where children are first assigned
    is_saved: bool = False  # whether the Checkpointer holds it, or something that leads to it
    is_written: bool = False  # whether it has been given to torch.save

    @property
    def is_plain(self) -> bool:
        """Whether it is data, and not an object with attributes."""
        return self.kind in ("tensor", "collection") or self.digest.startswith("dict ") or not self.children


class Variables(NamedTuple):
    """A program's variables at one moment."""

    graph: list[Node]
    left_out: list[str]


class Value(NamedTuple):
    """One argument of an operation: a tensor, or a number or another setting."""

    argument: str  # its name in the operation's schema
    digest: str  # of a tensor's type, shape and bits; any other value as text
    memory: int | None = None  # the number of a tensor's storage
    writer: int | None = None  # the last traced operation that has written there


class Draw(NamedTuple):
    """The generator from which an operation has drawn."""

    generator: str  # as a sentence names it
    state: str  # a digest, from before


class Operation(NamedTuple):
    """One call of a torch kernel."""

    name: str
    file: str  # of the innermost frame in the user's code
    line: int
    code: str  # that line's text
    called_from: str  # the place of the user's frame before that, if there is one
    inputs: list[Value]
    outputs: list[Value]
    rng: Draw | None
    other_rngs: dict[str, str]  # the states of NumPy's and Python's
    is_collective: bool  # whose outputs are unknown, since it ends later
    is_in_the_step: bool  # of the optimizer


class Named(NamedTuple):
    """A parameter, a buffer, or an optimizer's moment, as it was before the optimizer's step."""

    name: str
    kind: Literal["weights", "moment"]
    digest: str
    rounded: dict[str, str]  # its digests after a trip through each shorter type


class Trace(NamedTuple):
    """The operations from one update, or from the start, to the end of the next."""

    operations: list[Operation]
    last_writers: list[int]  # of the updated parameters
    named: dict[int, Named]  # by storage
    modes: dict[str, str]  # of each module: "in train()" or "in eval()"
    settings: dict[str, str]  # the optimizer's
    surroundings: dict[str, str]  # by which kernels are chosen


class Records:
    """The files of one start: each rank's log of events and its variables at some moments, and the folder's copies.

    An event is an ``Update``, a ``Save``, a ``Moment`` or a ``Script``, or one of the words "halted" and "refused",
    "read" once the rank has opened a file in the run's folder, or "done" once all about an update is recorded.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._events: dict[int, dict[str, list[Any]]] = {}
        self._offsets: dict[int, int] = {}

    def log(self, rank: int, kind: str, content: object = None) -> None:
        """Add an event."""
        with open(self.folder / f"events.{rank}", "a") as file:
            file.write(json.dumps([kind, content]) + "\n")

    def refresh(self) -> None:
        """Read what the ranks have logged since the last call."""
        for path in self.folder.glob("events.*"):
            rank = int(path.suffix[1:])
            with open(path, "rb") as file:
                file.seek(self._offsets.get(rank, 0))
                for line in file:
                    if line.endswith(b"\n"):
                        kind, content = json.loads(line)
                        self._events.setdefault(rank, {}).setdefault(kind, []).append(content)
                        self._offsets[rank] = self._offsets.get(rank, 0) + len(line)

    def events(self, kind: str, rank: int = 0) -> list[Any]:
        """One rank's events of a kind."""
        return self._events.get(rank, {}).get(kind, [])

    def ranks_with(self, kind: str) -> list[int]:
        """The ranks that have logged such an event."""
        return sorted(rank for rank, events in self._events.items() if kind in events)

    def updates(self, rank: int = 0) -> list[Update]:
        return [Update(*fields) for fields in self.events("update", rank)]

    def saves(self) -> list[Save]:
        return [Save(*fields) for fields in self.events("save")]

    def moments(self, rank: int) -> list[Moment]:
        """The moments at which the rank's variables were recorded."""
        return [moment for fields in self.events("moment", rank) if (moment := Moment(*fields)).is_recorded]

    def script(self) -> Script | None:
        """Rank 0's latest findings. None if it has seen no optimizer step."""
        if not (found := self.events("script")):
            return None
        script = Script(*found[-1])
        return script._replace(loops=[Loop(*fields) for fields in script.loops])

    def copy_of(self, save_number: int) -> Path:
        """Where the run's folder is copied to after a save."""
        return self.folder / f"copy-{save_number}"

    def _variables_path(self, rank: int, moment: Moment) -> Path:
        return self.folder / f"variables-{moment.pause}-{moment.name.replace(os.sep, '_')[-150:]}.{rank}"

    def write_variables(self, rank: int, moment: Moment, variables: Variables) -> None:
        """Store the variables of a moment. Call it before the moment is logged."""
        self._variables_path(rank, moment).write_text(json.dumps(variables, default=vars))

    def variables(self, rank: int, moment: Moment) -> Variables:
        """Read the variables of a moment that ``moments`` lists."""
        graph, left_out = json.loads(self._variables_path(rank, moment).read_text())
        return Variables([Node(**fields) for fields in graph], left_out)

    def write_trace(self, rank: int, trace: Trace) -> None:
        """Store a rank's trace."""
        (self.folder / f"trace.{rank}").write_text(json.dumps(trace))

    def traces(self) -> dict[int, Trace]:
        """The traces by rank."""
        return {int(path.suffix[1:]): _as_trace(*json.loads(path.read_text())) for path in self.folder.glob("trace.*")}


def _as_trace(operations: list[Any], last_writers: list[int], named: dict[str, Any], *rest: Any) -> Trace:
    def as_operation(fields: list[Any]) -> Operation:
        raw = Operation(*fields)
        return raw._replace(
            rng=Draw(*raw.rng) if raw.rng else None,
            inputs=[Value(*each) for each in raw.inputs],
            outputs=[Value(*each) for each in raw.outputs],
        )

    by_memory = {int(memory): Named(*fields) for memory, fields in named.items()}
    return Trace(list(map(as_operation, operations)), last_writers, by_memory, *rest)

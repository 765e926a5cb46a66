"""Records what a sampler or a stream draws, so that an epoch can be run through again without the loop."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ..generators import Generators, States
from .base import ReplayError

T = TypeVar("T")

_MOST_STATES = 256  # of up to 10 kB each


class Recorder:
    """Counts the calls to a source in one epoch.

    If a call draws from a generator that is not as the source left it, because this is its first draw or the loop has
    drawn meanwhile, the state that the call found is logged. Setting those states is all that a replay needs. Most
    sources draw only as an epoch begins, or from generators of their own, so the log stays short.

    Attributes:
        latest: All states as the last call left them.
    """

    def __init__(self, generators: Generators, saved: Mapping[str, Any] | None = None) -> None:
        self._generators = generators
        self._log: dict[int, States] = {} if saved is None else dict(json.loads(saved["log"]))
        self._calls_to_replay: int = 0 if saved is None else saved["calls"]
        self._calls = 0
        self._left: States = {}
        self._shared_with_the_loop: str | None = None  # the generator that has filled the log
        self.latest: States = {}

    @property
    def is_replaying(self) -> bool:
        """Whether the next call is one that the saved run has made."""
        return self._calls < self._calls_to_replay

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """``function(*arguments)``, recorded or replayed."""
        if self.is_replaying:
            return self._replay(function, *arguments)
        before = self._generators.read()
        try:
            return function(*arguments)
        finally:
            self.latest = self._generators.read()
            if self.latest != before:
                self._note_draws(before)
            self._calls += 1

    def _note_draws(self, before: States) -> None:
        for name, state in before.items():
            if self.latest.get(name, state) == state:
                continue
            if state != self._left.get(name):
                if len(self._log) < _MOST_STATES:
                    self._log.setdefault(self._calls, {})[name] = state
                else:
                    self._shared_with_the_loop = name
            self._left[name] = self.latest[name]

    def _replay(self, function: Callable[..., T], *arguments: object) -> T:
        if states := self._log.get(self._calls):
            self._generators.missing(states)  # which looks for those that an earlier call has made
            self._generators.write(states)
        self._calls += 1
        try:
            return function(*arguments)
        finally:
            if not self.is_replaying:
                drawn = {name for states in self._log.values() for name in states}
                self._left = {name: state for name, state in self._generators.read().items() if name in drawn}

    def state(self) -> dict[str, Any]:
        """The log as plain values, from which another ``Recorder`` can replay the epoch."""
        if name := self._shared_with_the_loop:
            which = f"the generator {name}" if "." in name else f"{name} global generator"
            raise ReplayError(
                f"the sampler or the stream draws from {which} in turns with other code, so its order could not be "
                "replayed. Give it a generator of its own, or pass seed= to ResumableLoader, or for a stream use "
                "num_workers=1 or more"
            )
        return {"calls": self._calls, "log": json.dumps(list(self._log.items()))}

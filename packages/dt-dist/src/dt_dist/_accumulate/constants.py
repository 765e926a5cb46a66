"""Refuses a change that has no rule. It would see only this rank's microbatches, and so depend on the world size."""

from __future__ import annotations

import gc
import json
import pickle
import random
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._core.tensor_checksum import checksum, weighted_sums
from .tables import Rules, Table, tables_of, touched_among

_GENERATORS = {torch.Generator, np.random.Generator, np.random.RandomState, random.Random}

Key = tuple[int, str]  # a table's number, and a name in it


class Change(NamedTuple):
    """A value that the inner loop has changed, and what it has become."""

    table: Table
    name: str
    value: object

    def likely_rule(self) -> str:
        """For an error's advice. A running average and a sum of floats look alike, so there the user has to choose."""
        before, value = self.table.at_start.get(self.name), self.value
        if isinstance(before, bool) or not (
            isinstance(before, Tensor | int | float) and isinstance(value, Tensor | int | float)
        ):
            return "first"
        if np.shape(before) != np.shape(value):
            return "first"
        return "sum" if bool((torch.as_tensor(value).real.float() % 1 == 0).all()) else "sum or mean"


class Constants:
    """The values in some tables that have no rule, from the start of a step on."""

    def __init__(self, tables: list[Table], has_a_rule: Callable[[Table, str], object]) -> None:
        self._tables, self._has_a_rule = tables, has_a_rule
        self._tensors: dict[Key, Tensor] = {}
        self._generators: dict[Key, object] = {}
        for number, table in enumerate(tables):
            self._tensors |= {(number, name): each for name, each in table.tensors() if not has_a_rule(table, name)}
            if not _GENERATORS.isdisjoint(map(type, table.live.values())):
                generators = (name for name, each in table.live.items() if type(each) in _GENERATORS)
                self._generators |= {(number, name): table.live[name] for name in generators}
        self._at_start = self._digests()
        self._assigned: dict[Key, object] = {}

    def _digests(self) -> dict[Key, object]:
        return _checksums(self._tensors) | {key: _state_of(each) for key, each in self._generators.items()}

    def note_assignments(self, touched: dict[int, Table]) -> None:
        """Call before they are undone."""
        for number, table in touched.items():
            for name, value in table.assigned():
                if not self._has_a_rule(table, name):
                    self._assigned[number, name] = value

    def changed(self) -> list[Change]:
        """The values that have changed. It raises for a generator, for which there can be no rule."""
        self.note_assignments(touched_among(self._tables))
        written = {key for key, digest in self._digests().items() if digest != self._at_start[key]}
        keys = self._assigned.keys() | written
        if drawn_from := keys & self._generators.keys():
            number, name = min(drawn_from)
            raise ValueError(
                f"accumulate: the inner loop draws from {self._tables[number].full_name(name)}, whose position would "
                "depend on the number of ranks. Pass no generator: the global ones are seeded for each microbatch."
            )
        values = self._tensors | self._assigned
        return [Change(self._tables[number], name, values[number, name]) for number, name in sorted(keys)]


def _state_of(generator: object) -> bytes:
    return (
        generator.get_state().numpy().tobytes() if isinstance(generator, torch.Generator) else pickle.dumps(generator)
    )


def _checksums(tensors: dict[Key, Tensor]) -> dict[Key, object]:
    """One for each tensor, with one read from each device."""
    result: dict[Key, object] = {}
    on_devices: dict[torch.device, dict[Key, Tensor]] = {}
    for key, tensor in tensors.items():
        if tensor.is_cpu or not tensor.numel():
            result[key] = checksum([tensor.cpu()])
        else:
            sums = weighted_sums(tensor.resolve_conj().resolve_neg().contiguous())
            on_devices.setdefault(tensor.device, {})[key] = torch.stack(sums).sum()
    for sums_by_key in on_devices.values():
        result.update(zip(sums_by_key, torch.stack(list(sums_by_key.values())).tolist(), strict=True))
    return result


def refuse_changes_without_a_rule(constants: Constants, rules: Rules) -> None:
    """For the listed models."""
    if changed := constants.changed():
        patterns: dict[str, str] = {}
        for change in changed:
            name = change.table.full_name(change.name)
            patterns[re.sub(r"(?<![^.])\d+(?=\.)", "*", name)] = change.likely_rule()  # one for all layers of a stack
        raise ValueError(
            f"accumulate: the inner loop changes {', '.join(patterns)}, and each rank sees only its own microbatches. "
            'Say how the changes are merged: "sum" for a count, "mean" for a running average, or "first" for a cache. '
            f"For example, pass\n    merge={json.dumps(rules.by_pattern | patterns)}"
        )


def of_unlisted_modules(listed: Iterable[nn.Module]) -> Constants:
    """Those of all other modules in the process. A hook could tell which ones run, but would change compiled code."""
    known = set(map(id, listed))
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and id(each) not in known]
    built = (module for module in modules if "training" in vars(module))  # its constructor may have failed
    return Constants(tables_of((type(each).__name__, each) for each in built), lambda table, name: name == "training")


def refuse_changes_in_unlisted_modules(constants: Constants) -> None:
    """For the result of ``of_unlisted_modules``."""
    if changes := constants.changed():
        name = changes[0].table.full_name(changes[0].name)
        raise ValueError(
            f"accumulate: the inner loop changes {name} in a module that is not listed, where each "
            "rank would see only its own microbatches. Pass its model too, as in accumulate([model, teacher], ...)."
        )

"""A ``DataLoader`` inside an object. Its data stays as it was built, and the generators that it holds are restored."""

from __future__ import annotations

import types
from typing import Any

from torch.utils.data import DataLoader

from ..._files.trees import KeyPath, children
from ..collect import Collector
from ..plan import Item, Plan
from ..saved import ABSENT, ATTRIBUTES, FROZEN, LOADER, OBJECT, STATEFUL, Record, name_of
from .base import Handler
from .generators import GeneratorHandler
from .objects import attributes_of

_MOST_PARTS = 1000
_LONGEST_CONTAINER = 256  # a longer one holds data


def _generators_in(loader: object) -> dict[str, object]:
    parts, seen = [("", loader)], {id(loader)}
    for path, part in parts:  # it grows
        if hasattr(part, "__len__") and type(part) in (list, tuple, dict) and len(part) > _LONGEST_CONTAINER:
            continue
        for key, value in children(part) or attributes_of(part).items():
            if id(value) not in seen and len(seen) < _MOST_PARTS and not isinstance(value, type | types.ModuleType):
                seen.add(id(value))
                parts.append((f"{path}.{key}", value))
    return {path[1:]: part for path, part in parts if GeneratorHandler().matches(part)}


class LoaderHandler(Handler):
    """Restoring its generators is enough between epochs. Within one, only a ``ResumableLoader`` knows the position."""

    kind = LOADER

    def matches(self, value: object) -> bool:
        # Accelerate's wrapper passes for the loader inside it, and has a state_dict() that works only if that has one.
        return isinstance(value, DataLoader) and not hasattr(value.__class__, "state_dict")

    def collect(self, value: Any, path: KeyPath, record: Record, collector: Collector) -> object:
        if ATTRIBUTES not in path and {OBJECT, FROZEN, STATEFUL}.isdisjoint(collector.parents):
            raise TypeError(
                f"Cannot save {name_of(path)!r}: a DataLoader does not know its position. Wrap it in "
                "dt_rand.ResumableLoader. Or save only between epochs, and put its generator in the state instead."
            )
        record["kind"] = LOADER
        return dict(collector.visit_all(_generators_in(value).items(), path))

    def fits(self, live: object, item: Item, plan: Plan) -> bool:
        return self.matches(live) and item.record.get("kind") == LOADER

    def build(self, item: Item, plan: Plan) -> object:
        name = name_of(item.path)
        if not plan.may_be_missing(item.path) and not plan.program_changed(item.path):
            raise ValueError(
                f"the run has made a new DataLoader for {name!r}, which a checkpoint cannot hold. Make it again after "
                f"resume(allow_missing=[{name!r}])."
            )
        return ABSENT

    def check(self, live: object, item: Item, plan: Plan) -> object:
        for key, stored in item.stored.items():
            plan.visit(stored, (*item.path, key))
        return ABSENT

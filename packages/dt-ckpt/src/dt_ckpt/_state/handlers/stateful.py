"""Objects that have ``state_dict()`` and ``load_state_dict()``. dt cannot build them, so the program has to."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..._files.trees import NAMESPACES, SCALARS, KeyPath, children, holds_only, leaves, values_of, with_children
from ..classes import class_name, short_name
from ..collect import Collector
from ..plan import Item, Plan
from ..saved import ABSENT, RESOURCE, STATEFUL, Record, is_entry, name_of
from .base import Handler
from .resources import describe_function

LATEST_HINT = "dt_ckpt.latest(folder) tells the checkpoint's step."


def is_stateful(value: object) -> bool:
    """Whether a value saves and loads itself. A class has the two methods too, but no state."""
    if issubclass(type(value), (type, *NAMESPACES)):
        return False
    holder = type(value) if issubclass(type(value), dict) else value  # a dict's __getattr__ may look up, or add, a key
    try:
        return callable(getattr(holder, "state_dict", None)) and callable(getattr(holder, "load_state_dict", None))
    except Exception:  # from a __getattr__
        return False


def optimizers_in(value: object) -> list[Optimizer]:
    """The value if it is an optimizer, and the optimizers that it wraps."""
    found: dict[int, Optimizer] = {id(value): value} if isinstance(value, Optimizer) else {}
    holders = [] if isinstance(value, nn.Module | LRScheduler) else [value]
    for holder in holders:  # it grows
        for inner in getattr(holder, "__dict__", {}).values():
            if issubclass(type(inner), Optimizer) and id(inner) not in found:
                found[id(inner)] = inner
                holders.append(inner)
    return list(found.values())


@contextlib.contextmanager
def groups_kept(value: object) -> Iterator[None]:
    """Loading gives an optimizer new groups and a new state. Put their content back into the old objects, which the
    loop or a wrapping optimizer may hold too."""
    owners = [vars(optimizer) for optimizer in optimizers_in(value) if "param_groups" in vars(optimizer)]
    before = [(own["param_groups"], list(own["param_groups"]), own.get("state")) for own in owners]
    yield
    for own, (group_list, groups, state) in zip(owners, before, strict=True):
        if len(own["param_groups"]) == len(groups):
            for group, loaded in zip(groups, own["param_groups"], strict=True):
                _refill(group, loaded)
            group_list[:] = groups
            own["param_groups"] = group_list
        if state is not None:
            _refill(state, own["state"])
            own["state"] = state


def _refill(old: dict[Any, object], new: dict[Any, object]) -> None:
    if old is not new:
        old.clear()
        old.update(new)


def collect_state_dict(state: object, path: KeyPath, collector: Collector) -> object:
    """The stored form of a state dict, which shares its path with its object."""
    if values_of(state) is None and isinstance(state, dict):
        state = dict(state)
    if holds_only(state) or (items := children(state)) is None:
        return state
    return with_children(state, collector.visit_all(items, path))


def rebuild_state_dict(stored: Any, path: KeyPath, plan: Plan) -> Any:
    """The inverse of ``collect_state_dict``. Its containers are filled once the steps before its object's have run."""
    if isinstance(stored, Tensor):
        return plan.devices.place(stored, path, plan.inner.get(path))
    items = children(stored)
    if items is None or (holds_only(stored) and plan.is_plain_data(path)):
        return stored
    content = plan.children(path, dict(items), {})
    rebuilt = with_children(stored, list(content.items()))
    if isinstance(rebuilt, dict):
        for key in stored.keys() - content.keys():
            del rebuilt[key]
    return rebuilt


class StatefulHandler(Handler):
    """The object's ``state_dict()`` decides what of it is saved."""

    kind = STATEFUL

    def matches(self, value: object) -> bool:
        return is_stateful(value)

    def describe(self, value: object) -> str:
        """A scheduler's functions are not in its state dict."""
        functions = getattr(value, "lr_lambdas", ()) if isinstance(value, LRScheduler) else ()
        return " of ".join([type(value).__name__, *dict.fromkeys(map(describe_function, functions))])

    def state_of(self, value: Any) -> object:
        """What is saved of the object."""
        return value.state_dict()

    def collect(self, value: Any, path: KeyPath, record: Record, collector: Collector) -> object:
        record["kind"], record["class_name"] = STATEFUL, class_name(type(value))
        collector.stateful[path] = value
        if "origin" not in record:
            record["description"] = self.describe(value)
        if collector.is_survey:  # to ask can have effects, such as starting a loader's workers
            return None
        state = None
        with contextlib.suppress(*collector.tolerated):
            state = self.state_of(value)
        return collect_state_dict(state, path, collector)

    def fits(self, live: object, item: Item, plan: Plan) -> bool:
        # One program may keep a state dict where the next has the object that it came from.
        was_a_state_dict = is_entry(item.path) or (isinstance(item.stored, dict) and plan.program_changed(item.path))
        return is_stateful(live) and (item.record.get("kind") == STATEFUL or was_a_state_dict)

    def build(self, item: Item, plan: Plan) -> object:
        path, first, name = item.path, item.template, name_of(item.path)
        saved = short_name(item.record.get("class_name", "")) or "object"
        if first is ABSENT or not is_stateful(first):
            was_dropped = path in plan.saved.layout.built and plan.program_changed(path)
            if was_dropped or plan.request.is_read_only or name in plan.request.allow_unexpected:
                plan.leave_out(path)
                return ABSENT
            raise ValueError(
                f"{name!r} was saved from an object that the run has made ({saved}), and there is none at that key "
                f"to load it into. Put one there before resume(); {LATEST_HINT} To drop it, pass "
                f"resume(allow_unexpected=[{name!r}])."
            )
        was, now = item.record.get("description", saved), self.describe(first)
        if "class_name" in item.record and was != now and not plan.program_changed(path):
            raise ValueError(
                f"the run has replaced the {now} at {name!r} with a {was}. Do the same before resume(); {LATEST_HINT}"
            )
        if first is not plan.built_before(path):  # it was made for this restore
            return first
        # The run has put another object here. Where possible, a copy takes its content and the first is not touched.
        if not isinstance(first, Optimizer | LRScheduler) and (plan.is_claimed(first) or not _is_trained(first, plan)):
            return _copy_of(first, item, plan)
        if plan.is_claimed(first):
            raise ValueError(f"{name!r} and another entry are one object here but were two. Build both.")
        return first

    def check(self, live: Any, item: Item, plan: Plan) -> object:
        stored, name = item.stored, name_of(item.path)
        plan.restored[item.path] = live
        is_empty = isinstance(stored, dict) and not stored
        fresh = None
        if is_empty or self._needs_the_fresh_state(item, plan):
            with contextlib.suppress(Exception):  # some objects have no state to give before their first step
                fresh = live.state_dict()
        if is_empty and fresh:
            if plan.may_be_missing(item.path):
                return ABSENT
            raise ValueError(
                f"it has no state for {name!r}, which was turned off or empty when it was saved. To continue with a "
                f"fresh one, pass resume(allow_missing=[{name!r}])."
            )
        plan.inner.update(leaves(fresh, item.path, skip=SCALARS))
        return rebuild_state_dict(stored, item.path, plan)

    def _needs_the_fresh_state(self, item: Item, plan: Plan) -> bool:
        """It does for the memory and the devices of its tensors, and for what a checkpoint cannot hold."""
        if plan.has_within(item.path, STATEFUL, RESOURCE):
            return True
        values = (value for _, value in leaves(item.stored, skip=SCALARS))
        return any(isinstance(value, Tensor) and value.is_floating_point() for value in values)

    def restore(self, live: Any, content: object) -> None:
        with groups_kept(live):
            live.load_state_dict(content)


def _is_trained(value: object, plan: Plan) -> bool:
    """Whether it is a module whose parameters an optimizer of the program holds."""
    if not isinstance(value, nn.Module):
        return False
    optimizers = [optimizer for path in plan.built.stateful for optimizer in optimizers_in(plan.built.at(path))]
    trained = {id(tensor) for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]}
    return any(id(parameter) in trained for _, parameter in nn.Module.named_parameters(value))


def _copy_of(first: object, item: Item, plan: Plan) -> object:
    """A deep copy that still refers to the other objects of the state."""
    others = {id(other): other for other in map(plan.built.at, plan.built.stateful) if other is not first}
    try:
        return copy.deepcopy(first, others)
    except Exception as error:
        raise ValueError(
            f"the run has replaced {name_of(item.path)!r}, and the object that stands there now cannot be copied "
            f"({error}). Give the run's object a name of its own in the state, and build it before resume()."
        ) from error

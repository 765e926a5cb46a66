"""Objects that have ``state_dict()`` and ``load_state_dict()``. dt cannot build them, so the program has to."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ...._torch_files.trees import children, values_of, with_children
from ..classes import class_name, display_name
from ..nodes import Built, Handler, Match, Node, Role, Write
from ..saved import ABSENT, STATEFUL, Record, is_entry
from .functions import describe_function, without_values
from .objects import attributes_of, has_state_dict, is_plain_class

LATEST_HINT = "dt_ckpt.latest(folder) tells the checkpoint's step."


def is_stateful(value: object) -> bool:
    """Whether a value saves and loads itself.

    A wrapper whose ``__getattr__`` only hands the two methods on is a plain object, which holds the other.
    """
    if not has_state_dict(value):
        return False
    own: Any = value
    if hasattr(type(value), "state_dict") or hasattr(type(value), "load_state_dict") or not is_plain_class(type(value)):
        return True
    wrapped: list[Any] = list(filter(has_state_dict, attributes_of(value).values()))
    return not any(inner.state_dict == own.state_dict for inner in wrapped)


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


def state_dict_for(match: Match) -> Any:
    """What the object is to load. Its containers are filled by the writes before its object's."""
    stored = match.stored
    if isinstance(stored, Tensor):
        return match.resume.devices.place(stored, match.path, None)
    if values_of(stored) is None:
        return stored
    rebuilt = with_children(stored, list(match.values.items()))
    if isinstance(rebuilt, dict):
        for key in stored.keys() - match.values.keys():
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
        return without_values(" of ".join([type(value).__name__, *dict.fromkeys(map(describe_function, functions))]))

    def state_of(self, value: Any) -> object:
        state = value.state_dict()
        return dict(state) if values_of(state) is None and isinstance(state, dict) else state

    def parts(self, node: Node) -> Iterable[tuple[Role, Mapping[Any, object]]]:
        return [(Role.STATE_DICT, dict(children(node.state) or ())), (Role.ATTRIBUTE, self.children(node.value))]

    def summary(self, built: Built) -> object:
        return STATEFUL  # an edit of such an object is an error, or is for settings.py

    def is_stored_whole(self, node: Node) -> bool:
        return True

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        record["kind"], record["class_name"] = STATEFUL, class_name(type(node.value))
        if "origin" not in record:
            record["description"] = self.describe(node.value)
        return with_children(node.state, list(children.items())) if children else node.state

    def fits(self, live: object, match: Match) -> bool:
        # One program may keep a state dict where the next has the object that it came from.
        was_a_state_dict = is_entry(match.path) or (isinstance(match.stored, dict) and match.is_edited)
        is_for_it = match.record.get("kind") == STATEFUL or (was_a_state_dict and "class_name" not in match.record)
        return has_state_dict(live) and is_for_it

    def new(self, match: Match) -> object:
        present, name, request = match.present, match.name, match.resume.request
        saved = display_name(match.record.get("class_name", "")) or "object"
        if present is ABSENT or not has_state_dict(present):
            was_dropped = match.place in match.resume.saved.layout.built and match.is_edited
            if was_dropped or request.is_read_only or name in request.allow_unexpected:
                request.refuse_unless_unexpected_is_allowed(match.path)
                return ABSENT
            raise ValueError(
                f"{name!r} was saved from an object that the run has made ({saved}), and there is none at that key "
                f"to load it into. Put one there before resume(); {LATEST_HINT} To drop it, pass "
                f"resume(allow_unexpected=[{name!r}])."
            )
        was, now = match.record.get("description", saved.rpartition(".")[2]), self.describe(present)
        if "class_name" in match.record and was != now and not match.is_edited:
            raise ValueError(
                f"the run has replaced the {now} at {name!r} with a {was}. Do the same before resume(); {LATEST_HINT}"
            )
        if not any(present is built for built in match.resume.stateful):  # it is the run's own, or a factory's
            return present
        # The run has put another object here. Where possible, a copy takes its content and the first is not touched.
        is_used = match.replaces_a_used_object
        if not isinstance(present, Optimizer | LRScheduler) and (is_used or not _is_trained(present, match)):
            return _copy_of(present, match)
        if is_used:
            raise ValueError(f"{name!r} and another entry are one object here but were two. Build both.")
        return present

    def saved_children(self, match: Match) -> Mapping[Any, object]:
        return dict(children(match.stored) or ())

    def present_children(self, match: Match) -> Mapping[Any, object]:
        fresh = None
        with contextlib.suppress(Exception):  # some objects have no state to give before their first step
            fresh = match.target.state_dict()
        return {**dict(children(fresh) or ()), **self.children(match.target)}

    def check(self, match: Match) -> Iterator[Write]:
        if (
            isinstance(match.stored, dict)
            and not match.stored
            and match.present_children.keys() - self.children(match.target)
        ):
            problem = (
                f"it has no state for {match.name!r}, which was turned off or empty when it was saved. Turn it off"
            )
            match.resume.request.refuse_unless_missing_is_allowed(match.path, problem, "to continue with a fresh one")
            return
        # Many classes load by updating their __dict__, and keep_settings then calls a scheduler's methods.
        for key, value in match.values.items():
            is_a_method = callable(getattr(type(match.target), str(key), None))
            if is_a_method and callable(value) and key not in match.present_children:
                raise ValueError(f"its state for {match.name!r} would replace the method {key!r}, which no save does.")
        yield Write(functools.partial(_load, match.target, match))


def _load(live: Any, match: Match) -> None:
    with groups_kept(live):
        live.load_state_dict(state_dict_for(match))


def _is_trained(value: object, match: Match) -> bool:
    """Whether it is a module whose parameters an optimizer of the program holds."""
    if not isinstance(value, nn.Module):
        return False
    optimizers = [optimizer for built in match.resume.stateful for optimizer in optimizers_in(built)]
    trained = {id(tensor) for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]}
    return any(id(parameter) in trained for _, parameter in nn.Module.named_parameters(value))


def _copy_of(built: object, match: Match) -> object:
    """A deep copy that still refers to the other objects of the state."""
    try:
        return copy.deepcopy(built, {id(other): other for other in match.resume.stateful if other is not built})
    except Exception as error:
        raise ValueError(
            f"the run has replaced {match.name!r}, and the object that stands there now cannot be copied "
            f"({error}). Give the run's object a name of its own in the state, and build it before resume()."
        ) from error

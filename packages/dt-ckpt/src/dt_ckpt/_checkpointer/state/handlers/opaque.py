"""Objects whose state is not in Python attributes, such as a C array. Only their pickle tells whether they change."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ...._core.errors import truncated_list
from ...._torch_files.save import try_saving
from ...._torch_files.trees import KeyPath
from ..digests import digest
from ..nodes import Built, Handler, Match, Node, Role, Write, refuse_to_roll_back
from ..saved import OPAQUE, Record, name_of
from .objects import OTHER_PROCESSES

_IMMUTABLE = ("pyarrow.",)  # they are compared by identity, since a table may be larger than the memory
_BY_IDENTITY = ""  # stands for the digest of such a value


def _is_in_other_processes(value: object) -> bool:
    return f"{type(value).__module__}.".startswith(OTHER_PROCESSES)


def _digest_of(value: object) -> str | None:
    """None if there is no way to read it."""
    if f"{type(value).__module__}.".startswith(_IMMUTABLE):
        return _BY_IDENTITY
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a later Python will not pickle it
        return None if _is_in_other_processes(value) else digest(value, keeps_sharing=True)
    return None


class _OpaqueHandler(Handler):
    """It is left alone while it is unchanged. Then it is stored as it is, if that can be loaded safely."""

    kind = OPAQUE
    has_identity = False

    def matches(self, value: object) -> bool:
        return True

    def remember(self, node: Node, built: Built) -> None:
        built.content = _digest_of(node.value)

    def has_changed(self, node: Node, baseline: Built) -> bool:
        if baseline.content == _BY_IDENTITY:
            return node.origin is None
        return baseline.content is None or _digest_of(node.value) != baseline.content

    def is_stored_whole(self, node: Node) -> bool:
        return node.role in (Role.LISTED, Role.STATE_DICT)

    def store(self, node: Node, children: dict[Any, Any], record: Record) -> object:
        record["kind"] = OPAQUE
        return node.value

    def new(self, match: Match) -> object:
        return match.baseline.value if match.baseline and "changes_only" in match.record else match.stored

    def check_changes(self, match: Match, baseline: Built) -> list[Write]:
        if not match.resume.request.keeps(match.path) and _digest_of(match.target) != baseline.content:
            refuse_to_roll_back(match)
        return []


OPAQUE_VALUES = _OpaqueHandler()


def is_left_alone(path: KeyPath, keep_settings: list[str]) -> bool:
    """Whether the user has said that the run does not depend on such an object. To name a whole entry does not."""
    return any(f"{name_of(path)}.".startswith(f"{name}.") and name != path[1] for name in keep_settings)


def refuse_what_cannot_be_stored(values: Mapping[KeyPath, object], *, can_be_left_alone: bool) -> None:
    """Raise one ``TypeError`` for all of them, so that following its advice does not lead to the next."""
    if not values or (not any(map(_is_in_other_processes, values.values())) and not try_saving(list(values.values()))):
        return
    refused = {name_of(path): each for path, each in values.items() if _is_in_other_processes(each) or try_saving(each)}
    names, kinds = list(refused), list(dict.fromkeys(map(type, refused.values())))
    name, value = next(iter(refused.items()))
    others = f" The same goes for {truncated_list([repr(other) for other in names[1:]])}." if names[1:] else ""
    if isinstance(value, DataLoader):
        raise TypeError(
            f"Cannot save {name!r}: a DataLoader does not know its position. Wrap it in dt_rand.ResumableLoader. Or "
            "save only between epochs, and put its generator in the state instead."
        )
    advice = "Give it state_dict() and load_state_dict(), or give them to the object that holds it, or keep it outside"
    advice += " the state."
    if isinstance(value, io.TextIOBase):
        problem, advice = "this file does not tell its position", "Read it with readline(), and not in a for loop."
    elif isinstance(value, Iterator):
        problem = f"the position of this {type(value).__name__} cannot be read"
        advice = "Keep a count in its place, or keep it outside the state."
    elif any(map(_is_in_other_processes, refused.values())):
        problem = "it talks to subprocesses or to another program, whose state dt cannot reach"
        advice = "Run that work in this process, as gymnasium's SyncVectorEnv does, or keep it outside the state."
    else:
        problem = f"the state of this {type(value).__name__} is not in Python attributes"
        with torch.serialization.safe_globals(list(kinds)):
            if not try_saving(list(refused.values())):
                classes = ", ".join(f"{kind.__module__}.{kind.__qualname__}" for kind in kinds)
                advice = f"To have it stored, call torch.serialization.add_safe_globals([{classes}]) before resume()."
    if can_be_left_alone:
        advice += f" If the run does not depend on it, pass resume(keep_settings={names}) to leave it as it is built."
    raise TypeError(f"Cannot save {name!r}: {problem}.{others} {advice}")

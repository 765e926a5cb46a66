"""The settings that a run must keep from one start to the next."""

from __future__ import annotations

import dataclasses
import enum
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from .._torch_files.run_format.format import PrivatePart
from .._torch_files.run_format.secrets import without_secrets
from .._torch_files.trees import NAMESPACES


class Config:
    """The user's config, as it was when the Checkpointer was made.

    Attributes:
        values: Plain values under dotted keys, or None if there is no config.
    """

    def __init__(self, config: object) -> None:
        self.values = None if config is None else without_secrets(flatten(config))
        self._as_first_stored = None if config is None else without_secrets(flatten(config, models_as_text=True))

    def changes_since(self, private: PrivatePart, allowed: Iterable[str], *, is_checked: bool) -> list[str]:
        """The changed keys that are allowed. Others raise if ``is_checked``; a rank but 0 may have its own values."""
        given = self.values if "layout" in private else self._as_first_stored
        return _compare(without_secrets(private["config"]), given, allowed, is_checked)


def _as_mapping(value: Any) -> Mapping[Any, object] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, NAMESPACES):
        return vars(value)
    if isinstance(value, Mapping):
        return {key: _look_up(value, key) for key in value}
    if _is_pydantic_model(value):
        return dict(value)
    return None


def _is_pydantic_model(value: object) -> bool:
    return any(base.__name__ == "BaseModel" and base.__module__.startswith("pydantic") for base in type(value).__mro__)


def _look_up(container: Any, key: object) -> object:
    """``container[key]``. OmegaConf raises for a value that is missing or cannot be resolved, which may be unused."""
    try:
        return container[key]
    except Exception as error:
        if type(error).__module__.startswith("omegaconf"):
            return "???"
        raise


def flatten(config: object, prefix: str = "", *, models_as_text: bool = False) -> dict[str, object]:
    """The config as plain values under dotted keys, which stock ``torch.load`` reads.

    ``models_as_text`` gives the form of older checkpoints, which hold a pydantic model within the config as its text.
    """
    mapping = _as_mapping(config)
    if mapping is None:
        raise TypeError(
            "config must be a dict, a namespace, a dataclass, an OmegaConf config or a pydantic model, "
            f"got a {type(config).__name__}."
        )
    flat: dict[str, object] = {}
    for key, value in mapping.items():
        name = f"{prefix}{key}"
        if _as_mapping(value) and not (models_as_text and _is_pydantic_model(value)):
            flat.update(flatten(value, f"{name}.", models_as_text=models_as_text))
        else:
            flat[name] = _plain(name, value, models_as_text)
    return flat


def _plain(name: str, value: object, models_as_text: bool) -> object:
    """A value that stands for the setting and is the same in every process: numbers, text, lists and dicts."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "tolist"):
        return _plain(name, value.tolist(), models_as_text)
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    if models_as_text and _is_pydantic_model(value):
        return str(value)
    if _as_mapping(value) is not None:
        return flatten(value, models_as_text=models_as_text)
    if isinstance(value, Set):
        return sorted((_plain(name, item, models_as_text) for item in value), key=repr)
    if isinstance(value, Sequence) and not isinstance(value, str | range):
        return [_plain(name, _look_up(value, index), models_as_text) for index in range(len(value))]
    if hasattr(value, "__qualname__"):  # a class or a function
        return f"{value.__module__}.{value.__qualname__}"
    text = "".join(str(value))  # str() alone may return a subclass, which would be pickled as one
    if " at 0x" in text:
        raise TypeError(f"config[{name!r}] is a {type(value).__name__}, which has no value to compare. Leave it out.")
    return text


def _compare(
    stored: Mapping[str, object] | None, given: Mapping[str, object] | None, allowed: Iterable[str], is_checked: bool
) -> list[str]:
    """An allowed key covers those nested under it."""
    if stored is None or given is None:
        return []
    allowed_prefixes = tuple(f"{key}." for key in allowed)
    changes = {}
    allowed_changes = []
    for key in sorted({*stored, *given}):
        was = repr(stored[key]) if key in stored else "absent"
        now = repr(given[key]) if key in given else "absent"
        if was == now:  # NaN too
            continue
        if key in stored and key in given and stored[key] == given[key]:  # 1 and 1.0
            continue
        if f"{key}.".startswith(allowed_prefixes):
            allowed_changes.append(key)
        else:
            changes[key] = f"  {key}: was {was[:200]}, is {now[:200]}"
    if changes and is_checked:
        advice = f"Change it back, use a new folder, or pass resume(allow_changed={list(changes)})."
        raise ValueError("\n".join(["the config has changed.", *changes.values(), advice]))
    return allowed_changes

"""What the caller of ``resume`` has allowed."""

from __future__ import annotations

from typing import NamedTuple

from ..._torch_files.trees import KeyPath
from .saved import PER_RANK, name_of


class Request(NamedTuple):
    """The arguments of ``resume``, and whether the job only reads."""

    allow_changed: list[str]
    allow_missing: list[str]
    allow_unexpected: list[str]
    keep_settings: list[str]
    is_read_only: bool

    def may_be_missing(self, path: KeyPath) -> bool:
        """Whether ``allow_missing`` names this path."""
        return bool(self.allow_missing) and name_of(path) in self.allow_missing

    def keeps(self, path: KeyPath) -> bool:
        """Whether ``keep_settings`` names this path, or one that leads to it."""
        return any(f"{name_of(path)}.".startswith(f"{name}.") for name in self.keep_settings)

    def refuse_unless_missing_is_allowed(self, path: KeyPath, problem: str, outcome: str) -> None:
        """Raise with a ``problem`` that ends in advice, unless the user has chosen the other way on."""
        if not self.may_be_missing(path):
            raise ValueError(f"{problem}, or pass resume(allow_missing=[{name_of(path)!r}]) {outcome}.")

    def refuse_unless_unexpected_is_allowed(self, path: KeyPath) -> None:
        """Raise for saved state that this program has no place for, unless the user lets it be dropped."""
        name, argument = name_of(path), "per_rank" if path[0] == PER_RANK else "state"
        if not self.is_read_only and name not in self.allow_unexpected:
            raise ValueError(
                f"it holds {name!r}, which is not in {argument}. Later checkpoints would lack it, and pruning may "
                f"delete the last copy. Put it into {argument} before resume(), or pass "
                f"resume(allow_unexpected=[{name!r}]) to drop it."
            )


def names_within(path: KeyPath, names: list[str]) -> list[str]:
    """Those of the names that are within this path, without its own name."""
    prefix = f"{name_of(path)}." if names else ""
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

"""The base of whatever is active from its creation until it is closed."""

from __future__ import annotations

import contextlib
from typing import TypeVar

S = TypeVar("S", bound="Switch")


class Switch:
    """Undone by ``close()``, which is safe to repeat, or at the end of a ``with`` block."""

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    def close(self) -> None:
        """Undo what its creation has set up."""
        self._undo.close()

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

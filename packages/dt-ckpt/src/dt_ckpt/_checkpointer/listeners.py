"""What a ``Checkpointer`` tells ``dt-ckpt check``."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Protocol


class Probe(Protocol):
    """The part of ``dt-ckpt check`` that runs within the script."""

    def created(self, folder: Path) -> None: ...

    def resumed(self, step: int, entries: list[object]) -> None: ...

    def saved(self, step: int, entries: list[object]) -> None: ...


def probe_of_the_check() -> Probe | None:
    """None unless the script runs under the check, which has then imported its own copy of this package."""
    return getattr(sys.modules.get("dt_ckpt_check"), "probe", None)

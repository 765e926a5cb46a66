"""Progress bars from one rank."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from .printing import is_main_rank

_SECONDS_OFF_TERMINAL = 30


class tqdm0(tqdm):  # type: ignore[type-arg]
    """``tqdm`` on the main rank, or with ``local`` on each host's. Off a terminal it redraws every 30 s."""

    def __init__(self, *args: Any, local: bool = False, **kwargs: Any) -> None:
        positional = list(inspect.signature(tqdm.__init__).parameters)[1:]
        options = dict(zip(positional, args, strict=False), **kwargs)
        if not is_main_rank(local):
            options["disable"] = True
        stream = options.get("file") or sys.stderr
        self._off_terminal = not (hasattr(stream, "isatty") and stream.isatty())
        if self._off_terminal:
            options.setdefault("mininterval", _SECONDS_OFF_TERMINAL)
            options.setdefault("maxinterval", 2 * _SECONDS_OFF_TERMINAL)
        super().__init__(**options)

    # These four redraw at once by default, which would put a line per step into a log file.

    def set_description(self, desc: str | None = None, refresh: bool | None = True) -> None:
        super().set_description(desc, refresh and not self._off_terminal)

    def set_description_str(self, desc: str | None = None, refresh: bool | None = True) -> None:
        super().set_description_str(desc, refresh and not self._off_terminal)

    def set_postfix(
        self, ordered_dict: Mapping[str, object] | None = None, refresh: bool | None = True, **kwargs: Any
    ) -> None:
        super().set_postfix(ordered_dict, refresh and not self._off_terminal, **kwargs)

    def set_postfix_str(self, s: str = "", refresh: bool = True) -> None:
        super().set_postfix_str(s, refresh and not self._off_terminal)

"""Format versions 1 and 2 hold no digests of the program, so a value that differs may or may not be an edit."""

from __future__ import annotations

from collections.abc import Hashable

from .._checkpointer.state.nodes import Built
from .._checkpointer.state.program_edits import Conflict, Edits
from .._checkpointer.state.saved import OBJECT, name_of
from .._core.errors import truncated_list


class EditsWithoutDigests(Edits):
    """The checkpoint's values stand, unless ``keep_settings`` names them."""

    def may_be_within(self, holder: Built | None) -> bool:
        return holder is not None and (holder.handler.kind == OBJECT or bool(self._request.keep_settings))

    def conflict_at(
        self, holder: Built, key: Hashable, stored: object, *, is_stored_whole: bool, is_replaced: bool
    ) -> Conflict | None:
        return self._uncertain_conflict(holder, key, stored)

    def line(self) -> str:
        restored = [name_of(path) for path in self._restored]
        restored += [f"whatever comes from the config's {key}" for key in self._request.allow_changed]
        if not restored:
            return ""
        return (
            "this checkpoint is too old to tell an edit of yours from a change that the run has made. Restored from "
            f"the checkpoint: {truncated_list(restored)}. To keep one of those instead, name it in "
            "resume(keep_settings=[...])."
        )

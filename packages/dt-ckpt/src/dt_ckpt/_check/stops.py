"""Chooses the saves to resume from, as the unbroken run makes them, and says when that run has shown enough."""

from __future__ import annotations

import time

from .records import Settings

END_OF_EPOCH = "the end of an epoch"
_LEAST_SAVES, _MOST_SAVES, _MOST_SECONDS = 3, 100, 60  # for a run that is still to reach one of the default stops


class StopChooser:
    """The default stops are the first save, those at the end of an epoch, the next, and one in a later epoch."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._began = time.monotonic()
        self._saves = self._last_step = 0
        self._chosen: dict[str, int] = {}  # the epoch of each kind of stop that has been found
        self._was_last_chosen = False

    def choose(self, step: int, epoch: int, *, ends_an_epoch: bool) -> bool:
        """Whether to resume from this save. ``epoch`` counts those that have ended, this one included."""
        self._saves, self._last_step = self._saves + 1, step
        if (wanted := self._settings.resume_at) is not None:
            self._was_last_chosen = wanted == "all" or step in wanted
            return self._was_last_chosen
        kinds = ["first"]
        if ends_an_epoch:
            kinds.append(END_OF_EPOCH)
        elif epoch > 0:
            kinds.append("after an epoch")
        if epoch > 1:
            kinds.append("a later epoch")
        is_in_that_pause = ends_an_epoch and self._chosen.get(END_OF_EPOCH) == epoch
        self._was_last_chosen = is_in_that_pause or any(kind not in self._chosen for kind in kinds)
        self._chosen = dict.fromkeys(kinds, epoch) | self._chosen
        return self._was_last_chosen

    def has_enough(self) -> bool:
        """Whether the unbroken run can end after this step."""
        wanted = self._settings.resume_at
        if self._settings.saves is not None:
            return self._saves >= self._settings.saves
        if isinstance(wanted, list):
            return self._last_step > max(wanted)
        if len(self._chosen) == 4 and not self._was_last_chosen:
            return True
        is_late = time.monotonic() > self._began + _MOST_SECONDS
        return self._saves >= (_LEAST_SAVES if is_late else _MOST_SAVES)

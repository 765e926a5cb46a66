"""Which run a checkpoint belongs to, and what it has continued from. Step numbers alone tell neither. No I/O.

A *leg* is the stretch of a run from one ``resume`` to the next, and has a random id. A checkpoint holds all the legs
that led to it, so it can name its ancestors long after they have been pruned. The first leg's id is the run's.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

UNKNOWN_LEG = ""  # stands for all that a checkpoint of format version 1 has behind it


class Leg(NamedTuple):
    """A leg, as far as it lies in one checkpoint's past."""

    id: str
    last_step: int
    mirror: str = ""  # a checksum of the address of the mirror that it had
    is_rollback: bool = False  # whether it began a branch: by a fork, or at a checkpoint that was not the newest


def _new_id() -> str:
    return os.urandom(6).hex()


@dataclasses.dataclass(frozen=True)
class History:
    """The legs that led to one checkpoint. A run that has yet to begin has none."""

    legs: tuple[Leg, ...] = ()
    abandoned: Mapping[str, int] = dataclasses.field(default_factory=dict)  # the last step of legs it rolled back from

    @classmethod
    def read(cls, stored: Mapping[str, Any] | None, step: int) -> History:
        """The inverse of ``stored``. ``step`` is that of a checkpoint which has no history."""
        if stored is None:
            return cls((Leg(UNKNOWN_LEG, step),))
        return cls(tuple(Leg(*fields) for fields in stored["legs"]), stored["abandoned"])

    def stored(self) -> dict[str, Any]:
        """The history as plain values, for a checkpoint."""
        return {"legs": [list(leg) for leg in self.legs], "abandoned": dict(self.abandoned)}

    @property
    def last(self) -> Leg:
        """The leg that saved the checkpoint, with the checkpoint's step."""
        return self.legs[-1]

    @property
    def run_id(self) -> str:
        """The id of the first leg."""
        return self.legs[0].id

    @property
    def branches(self) -> list[tuple[str, int]]:
        """The id of each rollback or fork, with the step from which it continued."""
        return [(leg.id, before.last_step) for before, leg in itertools.pairwise(self.legs) if leg.is_rollback]

    def includes(self, point: Leg) -> bool:
        """Whether that leg's last step is this checkpoint or one of its ancestors."""
        return any(leg.id == point.id and leg.last_step >= point.last_step for leg in self.legs)

    def has_abandoned(self, point: Leg) -> bool:
        """Whether a rollback has knowingly left it behind."""
        return not self.includes(point) and self.abandoned.get(point.id, -1) >= point.last_step

    def with_new_leg(self, mirror: str, newest: Iterable[History]) -> History:
        """Add a leg for a job that continues from here. Any of ``newest`` that is no ancestor is abandoned."""
        left = [other for other in newest if not self.includes(other.last) and not self.has_abandoned(other.last)]
        abandoned = dict(self.abandoned)
        for other in left:
            for leg_id, step in [*other.abandoned.items(), *(leg[:2] for leg in other.legs if not self.includes(leg))]:
                abandoned[leg_id] = max(step, abandoned.get(leg_id, step))
        return History((*self.legs, Leg(_new_id(), -1, mirror, bool(left))), abandoned)

    def at(self, step: int) -> History:
        """The history of the checkpoint that the last leg saves at this step."""
        return History((*self.legs[:-1], self.last._replace(last_step=step)), self.abandoned)

    def rolled_back(self, mirror: str, newest: Iterable[History]) -> History:
        """The history that ``dt-ckpt rollback`` gives this checkpoint: as if a new branch had saved it again."""
        new = self.with_new_leg(mirror, newest).at(self.last.last_step)
        return History((*self.legs, new.last._replace(is_rollback=True)), new.abandoned)

    def forked(self) -> History:
        """The history of this checkpoint as the start of another run."""
        return History((Leg(_new_id(), 0), *self.legs), self.abandoned).rolled_back("", [])

    def applied_to(self, stored: History) -> History:
        """The history of a checkpoint that holds ``stored``, given that the run has this one now."""
        if not self.includes(stored.last):
            return stored
        ids = [leg.id for leg in self.legs]
        later = self.legs[ids.index(stored.last.id) + 1 :]
        at_its_step = tuple(itertools.takewhile(lambda leg: leg.last_step == stored.last.last_step, later))
        legs = (*self.legs[: ids.index(stored.run_id)], *stored.legs, *at_its_step)
        return History(legs, self.abandoned if at_its_step else stored.abandoned)

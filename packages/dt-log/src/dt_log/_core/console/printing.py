"""Printing from one rank."""

from __future__ import annotations

import builtins
import collections
import threading
from collections.abc import Hashable
from typing import Any

from .. import rank as _rank

_REMEMBERED = 10_000
_seen: collections.OrderedDict[Hashable, None] = collections.OrderedDict()
_seen_lock = threading.Lock()


def is_main_rank(local: bool = False) -> bool:
    """Whether this is the main rank of the job or, with ``local``, of its host."""
    local_rank = _rank.current().local_rank if local else None
    return (_rank.rank() if local_rank is None else local_rank) == 0


def print_is_routed() -> bool:
    """Whether ``route_print``, of this package or of a copy of it, has replaced ``print``."""
    return hasattr(builtins.print, "_dt_routes_print")


def print0(*args: object, local: bool = False, force: bool = False, **print_kwargs: Any) -> None:
    """``print`` on the main rank; with ``local`` on each host's; with ``force`` on all.

    >>> print0("step", 1)
    step 1
    """
    if force or is_main_rank(local):
        if print_is_routed():  # it has been decided here that this rank prints
            print_kwargs["force"] = True
        print(*args, **print_kwargs)


def _is_new(key: Hashable) -> bool:
    """Whether ``key`` is not among the most recently used ones."""
    with _seen_lock:
        new = key not in _seen
        _seen[key] = None
        _seen.move_to_end(key)
        if len(_seen) > _REMEMBERED:
            _seen.popitem(last=False)
    return new


def print_once(*args: object, key: Hashable | None = None, **print0_kwargs: Any) -> None:
    """``print0``, unless the same text, or the same ``key``, is among the last 10,000."""
    identity: Hashable = ("key", key)
    if key is None:
        identity = ("text", hash(tuple(map(str, args))))  # the hash, so that long texts are not kept
    if _is_new(identity):
        print0(*args, **print0_kwargs)

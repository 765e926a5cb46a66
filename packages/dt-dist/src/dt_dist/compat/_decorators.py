"""Functions that only the leader runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from .._core.collectives.leader import run_on_main
from .._core.rank_helpers import is_local_main, is_main
from .._core.sync.sync import Sync
from ._exchange import barrier

T = TypeVar("T")


def _on_leader(function: Callable[..., T], local: bool) -> Callable[..., T | None]:
    @functools.wraps(function)
    def wrapper(*args: Any, force: bool = False, **kwargs: Any) -> T | None:
        is_leader = is_local_main() if local else is_main()
        no_one_to_wait_for = not dist.is_initialized() or Sync("master_only", None).state.working_apart_in
        if no_one_to_wait_for:
            return function(*args, **kwargs) if force or is_leader else None
        if force:
            result = function(*args, **kwargs)
            barrier()
            return result
        results: list[T] = []  # stays on the leader, so it need not be picklable
        run_on_main(lambda: results.append(function(*args, **kwargs)), local=local)
        return results[0] if results else None

    return wrapper


def master_only(func: Callable[..., T]) -> Callable[..., T | None]:
    """Decorator: run on rank 0 while the others wait. ``force=True`` in the call runs it on all."""
    return _on_leader(func, local=False)


def local_master_only(func: Callable[..., T]) -> Callable[..., T | None]:
    """``master_only`` for each host's first rank."""
    return _on_leader(func, local=True)


def for_visualize(func: Callable[..., T]) -> Callable[..., T | None]:
    """Decorator: run on rank 0. The others do not wait."""

    @functools.wraps(func)
    def wrapper(*args: Any, **kwargs: Any) -> T | None:
        return func(*args, **kwargs) if is_main() else None

    return wrapper

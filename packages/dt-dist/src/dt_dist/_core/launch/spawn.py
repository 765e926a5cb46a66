"""Starts local ranks from Python."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

import torch

from ..checks import whole_number
from ..collectives.objects import dumps
from ..durations import Duration, seconds
from ..signals import DEFAULT_SIGNALS
from ..sync.rank_errors import RankError, name_ranks
from . import world as _world
from .rendezvous import serve_on_loopback

T = TypeVar("T")


class _Child(NamedTuple):
    process: BaseProcess
    pipe: Connection  # on which it sends one _Outcome


class _Outcome(NamedTuple):
    """How a rank's function ended."""

    result: Any = None
    failure: str | None = None  # the rest of a sentence that begins "rank 3 ..."
    failed_at: float = 0.0  # a rank that died without a word counts as the first to fail


def spawn(
    fn: Callable[..., T], nprocs: int, *args: Any, timeout: Duration | None = None, backend: str | None = None
) -> list[T]:
    """Run ``fn(*args)`` on ``nprocs`` new local ranks, each with ``init(backend)`` done, and return their results.

    ``fn`` must be importable, and a script must call this under ``if __name__ == "__main__":``. SIGTERM and SIGUSR1
    are passed on to the ranks.

    Raises:
        RankError: A rank raised or died, or ``timeout`` passed. The other ranks are ended first.
    """
    nprocs = whole_number("spawn: nprocs", nprocs, 1)
    deadline = None if timeout is None else time.monotonic() + seconds("timeout", timeout)
    job = dumps((fn, args))  # by value: multiprocessing would put tensors in memory that all ranks share
    store = serve_on_loopback()
    port = store.port
    context = multiprocessing.get_context("spawn")
    children: list[_Child] = []
    try:
        for rank in range(nprocs):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_run_rank, args=(job, rank, nprocs, port, backend, writer))
            process.start()
            children.append(_Child(process, reader))
            writer.close()
        with _passing_signals_to(children):
            results = _collect_results(children, deadline)
        for child in children:
            child.process.join(None if deadline is None else max(0, deadline - time.monotonic()))
        for rank, child in enumerate(children):
            if child.process.exitcode != 0:
                raise RankError(f"spawn: rank {rank} returned, but then {_describe_exit(child.process.exitcode)}.")
        return results
    finally:
        for child in children:
            child.process.kill()
        for child in children:
            child.process.join()
            child.pipe.close()
        del store  # a traceback would keep it, and its port, alive


@contextlib.contextmanager
def _passing_signals_to(children: list[_Child]) -> Iterator[None]:
    """Forward signals to the ranks, as a launcher does. If one ended this process, they could not save."""

    def forward(number: int, frame: object) -> None:
        for child in children:
            if child.process.pid is not None and child.process.is_alive():
                os.kill(child.process.pid, number)

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            for number in DEFAULT_SIGNALS:
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, forward)
                    undo.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _describe_exit(status: int | None) -> str:
    if status is None:
        return "did not exit in time"
    if status < 0:
        names = {number.value: number.name for number in signal.Signals}  # most real-time signals have none
        return f"was killed by {names.get(-status, f'signal {-status}')}"
    return f"exited with status {status}"


def _collect_results(children: list[_Child], deadline: float | None) -> list[Any]:
    results = {}
    while waiting := [rank for rank in range(len(children)) if rank not in results]:
        if deadline is not None and time.monotonic() > deadline:
            raise RankError(f"spawn: {name_ranks(waiting)} did not finish within the timeout.")
        multiprocessing.connection.wait([children[rank].pipe for rank in waiting], 0.1)
        failed = {}
        for rank in waiting:
            outcome = _outcome_so_far(children[rank])
            if outcome is None:
                continue
            if outcome.failure is None:
                results[rank] = outcome.result
            else:
                failed[rank] = outcome
        if failed:
            first = min(failed, key=lambda rank: failed[rank].failed_at)  # the cause; the others lost their peer
            raise RankError(f"spawn: rank {first} {failed[first].failure}")
    return [results[rank] for rank in range(len(children))]


def _outcome_so_far(child: _Child) -> _Outcome | None:
    """How a rank has ended, or None while it is still at work."""
    alive = child.process.is_alive()  # asked apart, since a dead rank's own children may keep its pipe open
    if child.pipe.poll():
        with contextlib.suppress(EOFError, OSError):  # it died before its message, or in the middle of it
            outcome: _Outcome = pickle.loads(child.pipe.recv_bytes())
            return outcome
    elif alive:
        return None
    child.process.join(5)
    return _Outcome(failure=f"{_describe_exit(child.process.exitcode)} before it returned.")


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)


def _run_rank(job: bytes, rank: int, size: int, port: int, backend: str | None, pipe: Connection) -> None:
    threading.Thread(target=_end_with_parent, name="dt-parent", daemon=True).start()
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update(
        {name: str(value) for name, value in variables.items()}, MASTER_ADDR="127.0.0.1", DT_DIST_SPAWN="1"
    )
    if isinstance(sys.stdout, io.TextIOWrapper):  # this rank may be killed for another's failure
        sys.stdout.reconfigure(line_buffering=True)
    if size > 1 and "OMP_NUM_THREADS" not in os.environ:  # as torchrun does
        torch.set_num_threads(1)
    try:
        _world.init(backend)
        fn, args = pickle.loads(job)
        pipe.send_bytes(dumps(_Outcome(result=fn(*args))))
    except BaseException as error:
        # A rank that only passes on another's failure should not be named as its cause.
        # Each dt package has a RankError of its own.
        secondary = RankError.__name__ in (type(error).__name__, type(error.__cause__).__name__)
        if secondary:
            time.sleep(1)
        pipe.send_bytes(dumps(_Outcome(failure=f"raised:\n{traceback.format_exc()}", failed_at=time.time())))
        threading.Event().wait()  # the parent ends all ranks; leaving first would break the others' collectives
    _world.cleanup()

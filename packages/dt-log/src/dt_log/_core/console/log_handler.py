"""Rank-aware output for the ``logging`` module."""

from __future__ import annotations

import gc
import logging
import sys
from datetime import tzinfo
from logging.handlers import QueueHandler, QueueListener

from .. import rank as _rank
from ..clock import time_str, time_zone
from ..switch import Switch
from .printing import is_main_rank
from .tee_stream import original_stream

_current = Switch()


class _Handler(logging.Handler):
    def __init__(self, local: bool, tz: tzinfo | None) -> None:
        super().__init__()
        self._local = local
        self._tz = tz

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if record.levelno >= logging.WARNING or is_main_rank(self._local):
                tag = f" [rank {_rank.rank()}]" if _rank.world_size() > 1 else ""
                # sys.stderr is looked up each time, so that a later Tee sees the line
                sys.stderr.write(
                    f"{time_str(tz=self._tz)}{tag} {record.levelname} {record.name}: {self.format(record)}\n"
                )
                sys.stderr.flush()
        except Exception:
            self.handleError(record)


def _wrapped_by(handler: logging.Handler) -> list[logging.Handler]:
    """The handlers that it passes records to, itself or through a queue."""
    wrapped = [value for value in vars(handler).values() if isinstance(value, logging.Handler)]
    if isinstance(handler, QueueHandler):  # it need not know its listener
        listeners = [each for each in gc.get_objects() if issubclass(type(each), QueueListener)]
        wrapped += [inner for each in listeners if each.queue is handler.queue for inner in each.handlers]
    return wrapped


def _writes_to_the_console(handler: logging.Handler) -> bool:
    if wrapped := _wrapped_by(handler):
        return all(map(_writes_to_the_console, wrapped))
    stream = original_stream(getattr(handler, "stream", None))
    consoles = (original_stream(sys.stdout), original_stream(sys.stderr), sys.__stdout__, sys.__stderr__)
    return stream is not None and any(stream is console for console in consoles)


def configure_logging(
    level: int | str = logging.INFO, *, local: bool = False, tz: str | tzinfo | None = None
) -> Switch:
    """Log to stderr: everything from the main rank, warnings and errors from all ranks, tagged with the rank.

    Its handler takes the place of the root logger's handlers for the console, such as Hydra's or ``basicConfig``'s.
    Those for files stay. Calling it again replaces the first call.
    """
    global _current
    handler = _Handler(local, time_zone(tz))
    if isinstance(level, str):
        level = int(level) if level.strip().isdecimal() else level.strip().upper()
    handler.setLevel(level)  # refuses an unknown name before anything has changed
    _current.close()
    _current = Switch()
    root = logging.getLogger()
    _current._undo.callback(root.setLevel, root.level)
    _current._undo.callback(root.removeHandler, handler)
    for other in [other for other in root.handlers if _writes_to_the_console(other)]:
        root.removeHandler(other)
        _current._undo.callback(root.addHandler, other)
    root.setLevel(level)
    root.addHandler(handler)
    handler.setLevel(logging.NOTSET)  # a logger that was given its own level keeps it
    return _current

"""An opt-in replacement for the built-in ``print``."""

from __future__ import annotations

import builtins
import contextlib
import copyreg
import functools
import os
import pkgutil
import re
import sys
import types
from datetime import tzinfo
from typing import Any, NamedTuple

from ..clock import time_str, time_zone
from ..switch import Switch
from ..torch_internals import is_compiler_frame
from .printing import is_main_rank, print_is_routed
from .tee_stream import original_stream

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class _Route(NamedTuple):
    local: bool
    prefix: bool
    tz: tzinfo | None


_routes: list[_Route] = []  # the newest applies
_patch = Switch()


def _is_ours(frame: types.FrameType) -> bool:
    """Whether the frame is in a sub-folder of this package, or of a vendored copy of it."""
    package = re.split(r"\.(?:_core|_capture|_trackers|compat)\b", str(frame.f_globals.get("__package__")))
    return len(package) > 1 and f"{package[0]}._core.console.routing" in sys.modules


def _calling_frame() -> types.FrameType:
    """The nearest frame outside this package, its copies and torch.compile's wrappers."""
    frame = sys._getframe()
    while frame.f_back and (_is_ours(frame) or is_compiler_frame(frame)):
        frame = frame.f_back
    return frame


def caller(deeper: int = 0) -> str:
    """``file:line`` of the user's call, or of ``deeper`` frames above it."""
    frame = _calling_frame()
    for _ in range(deeper):
        frame = frame.f_back or frame
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _from_python_itself() -> bool:
    """Tracebacks and pdb are written with print, and must show on every rank."""
    frame = _calling_frame()
    module = str(frame.f_globals.get("__name__")).partition(".")[0]
    return module in sys.stdlib_module_names and frame.f_code.co_filename.startswith(_STANDARD_LIBRARY)


def _is_console(stream: Any, consoles: list[object]) -> bool:
    """Whether a stream is the console. The user's own file is not, even after ``redirect_stdout``."""
    if any(original_stream(stream) is console for console in consoles):
        return True
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return stream.fileno() in (1, 2)
    return False


def _joined(args: tuple[object, ...], sep: str | None, end: str | None) -> str:
    """What ``print`` would write."""
    sep = " " if sep is None else sep
    end = "\n" if end is None else end
    return sep.join(map(str, args)) + end


def _with_prefix(text: str, prefix: str) -> str:
    """The prefix goes after any line breaks that the text starts with."""
    body = text.lstrip("\r\n")
    return text.removesuffix(body) + prefix + body


def _install() -> None:
    original = builtins.print
    original_is_routed = print_is_routed()  # by a vendored copy
    consoles = [original_stream(sys.stdout), original_stream(sys.stderr)]
    line_is_open = False

    @functools.wraps(original)  # numba and pickle look print up by its module and name
    def routed(*args: object, force: bool = False, clean: bool = False, deeper: int = 0, **kwargs: Any) -> None:
        nonlocal line_is_open
        compiler = getattr(sys.modules.get("torch"), "compiler", None)
        if compiler is not None and compiler.is_dynamo_compiling():  # break the graph, as the real print does
            compiler.disable(routed)(*args, force=force, clean=clean, deeper=deeper, **kwargs)
            return
        stream = sys.stdout if kwargs.get("file") is None else kwargs["file"]
        if _routes and _is_console(stream, consoles) and not _from_python_itself():
            route = _routes[-1]
            if not (force or is_main_rank(route.local)):
                return
            text = _joined(args, kwargs.pop("sep", None), kwargs.pop("end", None))
            if route.prefix and not clean and not line_is_open and text.strip():
                text = _with_prefix(text, f"{time_str(tz=route.tz)} {caller(deeper)}: ")
            if text:
                line_is_open = not text.endswith("\n")
            args = (text,)  # one write, so that the lines of threads do not mix
            kwargs["end"] = ""
        if original_is_routed:
            kwargs.update(force=True, clean=True)
        original(*args, **kwargs)

    def reduce_builtin(function: Any) -> Any:
        """pickle refuses the real print while its name means something else."""
        if function is original:
            return pkgutil.resolve_name, ("builtins:print",)
        return function.__reduce__()

    def restore() -> None:
        if builtins.print is routed:  # otherwise someone has wrapped it since, and it passes calls through
            builtins.print = original

    vars(routed)["_dt_routes_print"] = True
    builtins.print = routed
    _patch._undo.callback(restore)
    if types.BuiltinFunctionType not in copyreg.dispatch_table:
        copyreg.pickle(types.BuiltinFunctionType, reduce_builtin)
        _patch._undo.callback(copyreg.dispatch_table.pop, types.BuiltinFunctionType, None)


def route_print(*, local: bool = False, prefix: bool = True, tz: str | tzinfo | None = None) -> Switch:
    """Make ``print`` silent off the main rank, until the result is closed. Printing to a file is left alone.

    ``print`` then also takes ``force=True`` (print on this rank), ``clean=True`` (no prefix) and ``deeper=n`` (name
    the caller ``n`` frames up).

    Args:
        local: Print on each host's main rank.
        prefix: Start lines with the time and the caller.
        tz: The prefix's time zone.
    """
    route = _Route(local, prefix, time_zone(tz))
    if not _routes:
        _install()
    _routes.append(route)

    def remove() -> None:
        _routes[:] = [other for other in _routes if other is not route]  # an equal one is another call's
        if not _routes:
            _patch.close()

    switch = Switch()
    switch._undo.callback(remove)
    return switch

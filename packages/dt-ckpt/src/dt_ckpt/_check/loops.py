"""Reads the user's source: which loops surround the optimizer step, and where variables are assigned."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FrameType

from .records import Loop

_LOOPS = (ast.For, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_CONDITIONAL = (ast.If, ast.IfExp, ast.While, ast.ExceptHandler, ast.Match)


@functools.cache
def _tree(file: str) -> ast.AST:
    return ast.parse("".join(linecache.getlines(file)))


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame and those that called it, as far as the script's top level."""
    while frame is not None:
        yield frame
        is_the_script = (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("__main__", "<module>")
        frame = None if is_the_script else frame.f_back


def loops_around(frame: FrameType) -> list[Loop]:
    """The loops of the frame's own function that its current line is in, outermost first."""
    return _loops_at(frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno)


@functools.cache
def _loops_at(file: str, function: str, line: int) -> list[Loop]:
    found: list[Loop] = []
    for node in ast.walk(_tree(file)):
        if isinstance(node, (*_LOOPS, *_SCOPES)) and node.lineno < line <= (node.end_lineno or 0):
            if isinstance(node, _LOOPS):
                first_uses = dict(reversed(list(_uses(node, is_certain=True))))
                lines = node.lineno, node.body[0].lineno, node.body[-1].end_lineno or line
                found.append(Loop(file, function, *lines, first_uses))
            else:
                found = []
    return found


def _uses(node: ast.AST, *, is_certain: bool) -> Iterator[tuple[str, bool]]:
    """Each use of a name in a loop, in the order of execution, and whether it is an assignment that is always made."""
    if isinstance(node, ast.Name):
        yield node.id, is_certain and isinstance(node.ctx, ast.Store)
        return
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr):
        parts.reverse()  # the value comes before the target
    is_loop_itself = isinstance(node, ast.While) and isinstance(node.test, ast.Constant)
    is_certain = is_certain and (is_loop_itself or not isinstance(node, (*_CONDITIONAL, ast.AugAssign)))
    for part in parts:
        yield from _uses(part, is_certain=is_certain)


@functools.cache
def assignments(code: CodeType, opcode: str) -> dict[str, int]:
    """The line on which some code first assigns each variable (``STORE_``), or each attribute (``STORE_ATTR``)."""
    lines: dict[str, int] = {}
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname.startswith(opcode) and (instruction.opname == "STORE_ATTR") == (opcode == "STORE_ATTR"):
            for name in instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]:
                lines.setdefault(str(name), line)
    return lines

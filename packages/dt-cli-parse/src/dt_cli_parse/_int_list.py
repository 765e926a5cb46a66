"""Lists of integers written with ranges."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from ._errors import ParseError, quote
from ._text import plain

_NUMBER = r"[+-]?[0-9]{1,100}"
_ITEM = re.compile(
    rf"""
    (?P<first> {_NUMBER} )                          # 5
    (?:
        (?: - | [ ]-[ ] ) (?P<last> {_NUMBER} )     # 5-10 or 5 - 10
        (?: [ ]?:[ ]? (?P<step> {_NUMBER} ) )?      # 0-100:10
    )?
    (?: [ ] | \Z )                                  # then another item, or the end
    """,
    re.VERBOSE,
)
# 1,000 or 10,050. Nobody writes a list item with a leading zero, so the comma is likely to separate thousands.
_THOUSANDS = re.compile(r"(?<![0-9])[1-9][0-9]{0,2},0[0-9]{2}(?![0-9])")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:,[0-9]{3})+")  # as a spreadsheet shows 1250
_SPACED = re.compile(r"(?<![0-9])[1-9][0-9]{0,2}[\u00a0\u2007\u2009\u202f][0-9]{3}(?![0-9])")  # as many locales do
_EXAMPLE = "Write numbers and inclusive ranges, like 1,2,5-10 or 0-100:10."


def parse_int_list(text: str | int | Iterable[int], *, limit: int = 10_000_000) -> list[int]:
    """Read numbers and inclusive ranges, keeping order and repeats. More than ``limit`` values is an error.

    >>> parse_int_list("1,2,5-7")
    [1, 2, 5, 6, 7]
    >>> parse_int_list("[-2--1, 0-20:10]")
    [-2, -1, 0, 10, 20]
    """
    items = _ranges_in_text(text) if isinstance(text, str) else _ranges_of_values(text)
    ranges = []
    count = 0
    for item in items:
        if item:
            count += (item[-1] - item[0]) // item.step + 1  # len() overflows on a huge range
        if count > limit:
            raise ParseError(
                f"{quote(text)} holds more than {limit:,} numbers. Check the ranges. In code, limit= allows more."
            )
        ranges.append(item)
    return list(chain.from_iterable(ranges))


def _ranges_of_values(values: int | Iterable[int]) -> Iterator[range]:
    """Convert an int or an iterable of ints, such as an argparse default, to ranges."""
    if isinstance(values, range):
        yield values
        return
    if isinstance(values, bytes | bytearray):
        raise _not_integers(values)
    try:
        for value in values if isinstance(values, Iterable) else [values]:
            number = operator.index(value)
            yield range(number, number + 1)
    except TypeError:
        raise _not_integers(values) from None


def _not_integers(values: object) -> ParseError:
    return ParseError(f"{quote(values)} is not a list of integers. {_EXAMPLE}")


def _ranges_in_text(text: str) -> Iterator[range]:
    body = plain(text)
    if match := _THOUSANDS.search(body):
        raise ParseError(f"{quote(match[0])} could be one number or two. Drop the comma, or put a space after it.")
    if match := _SPACED.search(body):
        raise ParseError(
            f"{quote(match[0])} has a no-break or thin space, as between thousands. Drop it, or use a comma."
        )
    lines = [line.strip() for line in body.splitlines()]
    is_a_column = any(map(str.isdecimal, lines))
    if is_a_column and (grouped := next(filter(_GROUPED.fullmatch, lines), None)):
        raise ParseError(f"{quote(grouped)} in a column of numbers has a thousands separator. Drop the comma.")
    if body[:1] + body[-1:] in ("[]", "()"):
        body = body[1:-1].strip()
        if not body:
            return
    for part in body.removesuffix(",").split(","):
        if not part.strip():
            raise ParseError(f"{quote(text)} has an empty item. {_EXAMPLE} An empty list is [].")
        for line in part.splitlines():
            yield from _ranges_on_line(" ".join(line.split()))


def _ranges_on_line(line: str) -> Iterator[range]:
    position = 0
    while position < len(line):
        match = _ITEM.match(line, position)
        if match is None:
            raise ParseError(f"{quote(line)} is not a number or a range. {_EXAMPLE}")
        if position and line[position] == "-":
            raise ParseError(f"{quote(line)} could be a range or a negative number. Write it like 3-5 or 5,-3.")
        first = int(match["first"])
        last = int(match["last"] or first)
        step = int(match["step"] or 1)
        if last < first:
            raise ParseError(f"the range {quote(match[0].strip())} runs backward. Write {last}-{first}.")
        if step < 1:
            raise ParseError(f"the step in {quote(match[0].strip())} must be 1 or more.")
        yield range(first, last + 1, step)
        position = match.end()


def format_int_list(values: Iterable[int]) -> str:
    """The text that ``parse_int_list`` reads back as ``values``.

    >>> format_int_list([1, 2, 5, 6, 7])
    '1,2,5-7'
    """
    runs: list[range] = []
    for value in map(operator.index, values):
        if runs and value == runs[-1].stop:
            runs[-1] = range(runs[-1].start, value + 1)
        else:
            runs.append(range(value, value + 1))
    items = []
    for run in runs:
        if len(run) > 2:
            items.append(f"{run[0]}-{run[-1]}")
        else:
            items.extend(map(str, run))
    return ",".join(items) or "[]"

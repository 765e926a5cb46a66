"""Checks of arguments and of stored state. Several dt packages hold an identical copy of this file."""

from __future__ import annotations

import contextlib
import operator

_LARGEST_EXACT_FLOAT = 2**53


def whole_number(name: str, value: object, least: int | None = None) -> int:
    """``value`` as a Python int. NumPy and torch integers pass, and so does 1e5; fractions and text do not.

    With ``least``, the value is a count, for which 1e18 is fine. Without, it is a seed or an id, in which every digit
    matters, so a float that is too large to hold them all is refused.
    """
    number = None
    if type(value) is int:
        number = value
    elif isinstance(value, float):
        if value.is_integer() and (least is not None or abs(value) <= _LARGEST_EXACT_FLOAT):
            number = int(value)
    elif hasattr(value, "__index__"):
        with contextlib.suppress(TypeError):  # every tensor has __index__, but only one integer converts
            number = operator.index(value)
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f", {least} or more"
        raise ValueError(f"{name} must be a whole number{bound}, got {value!r}.")
    return number

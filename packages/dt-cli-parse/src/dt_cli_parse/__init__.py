"""Strict parsers for ``type=`` in argparse, click and typer, and for environment variables."""

from ._errors import ParseError
from ._int_list import format_int_list, parse_int_list
from ._quantities import parse_count, parse_duration
from ._words import optional, parse_bool, parse_float_none, parse_int_none, parse_str_none

__version__ = "0.4.0"
__all__ = [
    "ParseError",
    "format_int_list",
    "optional",
    "parse_bool",
    "parse_count",
    "parse_duration",
    "parse_float_none",
    "parse_int_list",
    "parse_int_none",
    "parse_str_none",
]

import itertools
import pickle
import tracemalloc
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dt_cli_parse import (
    ParseError,
    compat,
    format_int_list,
    optional,
    parse_bool,
    parse_count,
    parse_duration,
    parse_float_none,
    parse_int_list,
    parse_int_none,
    parse_str_none,
)

PARSERS = [parse_int_list, parse_bool, parse_count, parse_duration, parse_float_none, parse_int_none, parse_str_none]

GOOD = {
    parse_int_list: [
        ("1,2,5-7", [1, 2, 5, 6, 7]),
        (" 1 , 2 ,\r\n", [1, 2]),
        ("1 2\t3\n-4", [1, 2, 3, -4]),
        ("[3, 1, 3]", [3, 1, 3]),
        ("(1,)", [1]),
        ("[]", []),
        ("\ufeff1–3，5", [1, 2, 3, 5]),
        ("1\u00a0- 3", [1, 2, 3]),
        ("-3,−5--4,-1-1", [-3, -5, -4, -1, 0, 1]),
        ("0-25:10", [0, 10, 20]),
        ("1,250\n3,400", [1, 250, 3, 400]),
        ("007,008, 100, 001", [7, 8, 100, 1]),
        ((2, 1), [2, 1]),
        (range(5, 0, -2), [5, 3, 1]),
        (4, [4]),
    ],
    parse_bool: [
        *[(word, True) for word in ["true", "YES", "y", "T", "On", "1", " true\r\n", True, 1]],
        *[(word, False) for word in ["False", "no", "N", "f", "OFF", "0", False]],
    ],
    parse_count: [
        ("50k", 50_000),
        ("1.5M", 1_500_000),
        ("1e6", 10**6),
        ("1e23", 10**23),
        ("8.2 m", 8_200_000),
        ("2B", 2 * 10**9),
        ("1_000", 1000),
        ("9007199254740993", 2**53 + 1),
        (7, 7),
        (1e6, 10**6),
    ],
    parse_duration: [
        ("90s", timedelta(seconds=90)),
        ("1h30m", timedelta(minutes=90)),
        ("1 Hour 30 min", timedelta(minutes=90)),
        ("1.5d", timedelta(hours=36)),
        ("250ms", timedelta(seconds=0.25)),
        ("2-12:00:00", timedelta(hours=60)),
        ("2-12", timedelta(hours=60)),
        ("2-12:30", timedelta(hours=60.5)),
        ("48:00:01", timedelta(hours=48, seconds=1)),
        ("90:30", timedelta(minutes=90.5)),
        ("0", timedelta(0)),
        (2.5, timedelta(seconds=2.5)),
        (timedelta(days=1), timedelta(days=1)),
    ],
    parse_float_none: [("NONE", None), ("null\n", None), (None, None), ("1e−4", 1e-4), ("inf", float("inf")), (2, 2.0)],
    parse_int_none: [("None", None), ("-3", -3), (0, 0)],
    parse_str_none: [("None", None), (None, None), ("none", "none"), ("null", "null"), (" a–b ", " a–b ")],
}

BAD = {
    parse_int_list: [
        ("5-3", "backward. Write 3-5"),
        ("", "empty"),
        ("1,,2", "empty"),
        ("1 -5", "could be a range or a negative"),
        ("0-10,000", "'10,000' could be one number or two"),
        ("980\r\n1,250\r\n7", "'1,250' in a column of numbers has a thousands separator"),
        *[(f"980\n1{space}250", "as between thousands") for space in "\u00a0\u202f"],
        ("1-5:0", "step"),
        *[(text, "not a number or a range") for text in ["1.5", "1-", "1-2-3", "[1,2", "a", "1:2", "2²", "1e3"]],
        *[(value, "not a list of integers") for value in [None, [1.5], ["1"], b"1"]],
        (range(10**30), "more than 10,000,000"),
    ],
    parse_bool: [(text, "true/false, yes/no") for text in ["ture", "", "2", None]],
    parse_count: [("1.5", "whole"), ("1.0001k", "whole"), *[(t, "not a count") for t in ["-1", "1,500", "1e999", "k"]]],
    parse_duration: [
        *[
            (text, "Give units")
            for text in ["90", "", "30m1h", "1:99:00", "1:99", "-5s", True, -1, float("nan"), "1h1h"]
        ],
        ("9" * 30 + "d", "too long"),
    ],
    parse_float_none: [("0,5", "not a number.*write None or null"), ("1e999", "too large"), ("", "not a number")],
    parse_int_none: [("1.5", "not an integer"), (1.5, "cannot read 1.5")],
}


@pytest.mark.parametrize(("parser", "text", "expected"), [(p, *case) for p in GOOD for case in GOOD[p]])
def test_values(parser, text, expected):
    value = parser(text)
    assert value == expected
    assert type(value) is type(expected)
    assert parser(value) == expected


@pytest.mark.parametrize(("parser", "text", "message"), [(p, *case) for p in BAD for case in BAD[p]])
def test_errors(parser, text, message):
    with pytest.raises(ParseError, match=message):
        parser(text)


def test_the_limit_is_found_before_anything_is_built():
    tracemalloc.start()
    try:
        for text in ("0-99999999999999", "1-9000000,1-9000000"):
            with pytest.raises(ParseError, match="more than 10,000,000"):
                parse_int_list(text)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert parse_int_list("0-20:10", limit=3) == [0, 10, 20]
    for values in ("0-30:10", itertools.count()):
        with pytest.raises(ParseError, match="more than 3"):
            parse_int_list(values, limit=3)


def test_optional_takes_other_words_and_pickles():
    parser = pickle.loads(pickle.dumps(optional(parse_count, words="auto")))
    assert parser("Auto") is None
    assert parser("2k") == 2000
    with pytest.raises(ParseError, match="not a count.*write auto"):
        parser("a")


@given(st.lists(st.integers(-8, 8) | st.integers()))
def test_int_lists_round_trip(values):
    assert parse_int_list(format_int_list(values)) == values


@given(st.integers(0, 10**30), st.integers(0, 10**8))
def test_quantities_round_trip(count, seconds):
    assert parse_count(f"{count // 1000}.{count % 1000:03}k") == count
    days, hours, minutes, rest = seconds // 86400, seconds // 3600 % 24, seconds // 60 % 60, seconds % 60
    assert parse_duration(f"{days}-{hours:02}:{minutes:02}:{rest:02}") == timedelta(seconds=seconds)
    assert parse_duration(f"{days}d{hours}h{minutes}m{rest}s") == timedelta(seconds=seconds)


@pytest.mark.parametrize("parser", PARSERS)
@given(text=st.text() | st.text("0123456789-–+,:._ \n[]()ekmhsd", max_size=12))
def test_any_text_gives_a_stable_value_or_a_parse_error(parser, text):
    try:
        value = parser(text)
    except ParseError as error:
        assert len(str(error)) < 400
    else:
        assert repr(parser(value)) == repr(value)


@pytest.mark.parametrize("unit", ["1", " ", "1 ", "1,", "-", "1-", "1_", "1:", "[", "1h"])
def test_a_megabyte_gives_a_short_error(unit):
    """Quadratic work on this input would run into the test's deadline."""
    text = "1" + unit * (1_000_000 // len(unit)) + "x"
    for parser in PARSERS[:-1]:
        with pytest.raises(ParseError) as caught:
            parser(text)
        assert len(str(caught.value)) < 400


def test_compat():
    assert compat.parse_int_list("1-3") == [1, 2, 3]
    assert compat.parse_float_none("None") is None
    assert compat.parse_str_none("None") is None
    assert compat.str2bool("yes") is True
    with pytest.raises(ValueError, match="not a boolean"):
        compat.str2bool("ture")

"""The formatting of values and options in messages."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmzoo.core.errors import format_list, format_option, quote_value, use_flag_names


@pytest.mark.parametrize(
    ("arguments", "keyword", "flag"),
    [
        (["date_order"], "date_order=", "--date-order"),
        (["date_order", "dmy"], "date_order='dmy'", "--date-order dmy"),
        (["force", True], "force=True", "--force"),
        (["weight", ""], "weight=''", "--weight ''"),
    ],
)
def test_an_option_is_spelled_for_the_interface_in_use(arguments, keyword, flag):
    with use_flag_names(), ThreadPoolExecutor(1) as executor:
        assert executor.submit(format_option, *arguments).result() == flag
    assert format_option(*arguments) == keyword


@given(st.text(max_size=200))
def test_a_quoted_value_has_no_control_characters(text):
    assert quote_value(text).isprintable()


def test_long_values_and_lists_are_truncated():
    assert quote_value("a" * 100) == repr("a" * 57 + "...")
    assert format_list(range(5), limit=2) == "'0', '1', ..."

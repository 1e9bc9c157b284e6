"""Detects the number format of each column of a text file, and builds SQL that normalizes it to a decimal point."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from fmzoo.core.schema import DecimalMark
from fmzoo.tables.column_names import has_list_name

# "point" and "comma" come from the option `decimal`, and then the other mark separates thousands.
# A column of plain numbers has no format.
NumberFormat = Literal["point", "comma", "inferred comma", "ambiguous", "duration"]

DECIMAL_COMMA = re.compile(r"[+-]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+([eE][+-]?\d+)?")  # 1,200 may be thousands.
DECIMAL_POINT = re.compile(r"[+-]?(?![1-9]\d{0,2}\.\d{3}$)\d+\.\d+([eE][+-]?\d+)?")
THOUSANDS_POINTS = r"\s*[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?\s*"
THOUSANDS_COMMAS = r"\s*[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?\s*"
MIN_DISTINCT_FRACTIONS = 80  # The sample size at which the absence of leading zeros is significant.
DURATION = r"(-?\d+) days?(?:,? \+?(\d\d?:\d\d:\d\d(?:\.\d+)?))?"  # As pandas and Python print a timedelta.


def detect_number_formats(
    columns: Mapping[str, Sequence[str]], separator: str, decimal: DecimalMark | None
) -> dict[str, NumberFormat]:
    """Returns the format of each column that does not hold plain numbers with a decimal point.

    Args:
        columns: The first values of each column, by name.
        separator: The file's field delimiter.
        decimal: The declared decimal mark, or None to infer it.
    """
    formats: dict[str, NumberFormat] = dict.fromkeys(columns, decimal) if decimal else {}
    if separator == ";" and not decimal:  # Spreadsheets write semicolons where the locale has a decimal comma.
        list_columns = [name for name, values in columns.items() if _is_id_list(name, values)]
        scalar_values = {value for name in columns.keys() - list_columns for value in columns[name]}
        if any(map(DECIMAL_COMMA.fullmatch, scalar_values)):
            formats = {name: "ambiguous" if name in list_columns else "inferred comma" for name in columns}
        elif not any(map(DECIMAL_POINT.fullmatch, scalar_values)):
            formats = dict.fromkeys(columns, "ambiguous")
    return formats | {name: "duration" for name, values in columns.items() if _is_duration(values)}


def build_numeric_sql(text_sql: str, number_format: NumberFormat | None) -> str:
    """Returns SQL that rewrites the text `text_sql` from `number_format` to a plain number with a decimal point.

    A duration becomes seconds. An ambiguous number, such as 77.516 among decimal commas, gets a comma instead, so that
    casting it fails.
    """
    swapped_sql = f"translate({text_sql}, ',.', '.,')"
    has_thousands_points_sql = f"regexp_full_match({text_sql}, '{THOUSANDS_POINTS}')"
    match number_format:
        case "point":
            return f"if(regexp_full_match({text_sql}, '{THOUSANDS_COMMAS}'), replace({text_sql}, ',', ''), {text_sql})"
        case "comma":
            return f"if({has_thousands_points_sql}, translate({text_sql}, ',.', '.'), {swapped_sql})"
        case "inferred comma":
            return swapped_sql
        case "ambiguous":
            return f"if({has_thousands_points_sql}, replace({text_sql}, '.', ','), {text_sql})"
        case "duration":
            days_sql, time_sql = (f"regexp_extract({text_sql}, '^\\s*{DURATION}\\s*$', {group})" for group in (1, 2))
            seconds_sql = f"86400 * TRY_CAST({days_sql} AS DOUBLE) + coalesce(epoch(TRY_CAST({time_sql} AS TIME)), 0)"
            return f"coalesce(({seconds_sql})::VARCHAR, {text_sql})"
    return text_sql


def _is_duration(values: Sequence[str]) -> bool:
    """Returns whether one of the first values is a duration with a time part. `3 days` alone may be a category."""
    return any(":" in value and re.fullmatch(DURATION, value) for value in values[:100])


def _is_id_list(name: str, values: Sequence[str]) -> bool:
    """Returns whether values such as `14,3` are lists of ids rather than numbers with a decimal comma."""
    id_lists = [value.split(",") for value in values if re.fullmatch(r"\d+(,(0|[1-9]\d*))+", value)]
    if not id_lists or any(re.fullmatch(r"-\d+,\d+|\d+,0\d+", value) for value in values):
        return False
    first_ids = {ids[0] for ids in id_lists}
    later_ids = {token for ids in id_lists for token in ids[1:]}
    # The integer and fractional parts of decimal numbers have different ranges.
    min_overlap = max(len(first_ids | later_ids) / 2, 3)
    has_same_range = max(map(len, later_ids)) > 1 and len(first_ids & later_ids) >= min_overlap
    # A tenth of all fractional parts begin with a zero, and none of these does.
    lacks_leading_zeros = sum(len(token) > 1 for token in later_ids) >= MIN_DISTINCT_FRACTIONS
    return has_list_name(name) or has_same_range or lacks_leading_zeros or any(len(ids) > 2 for ids in id_lists)

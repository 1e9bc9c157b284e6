"""Infers each column's feature type from its statistics and its name."""

import math
import re
from collections.abc import Sequence

from fmzoo.core.errors import InputError, format_option, quote_value
from fmzoo.core.normalization import UNIX_TIME_UNITS
from fmzoo.core.schema import TIME_PARTS, FeatureType
from fmzoo.tables.casts import build_number_cast
from fmzoo.tables.column_names import has_quantity_name, has_row_id_name, has_timestamp_name, has_version_name
from fmzoo.tables.column_statistics import ColumnStatistics, compute_column_statistics
from fmzoo.tables.reader import raise_first_invalid_value
from fmzoo.tables.table import HEAD_ROW_COUNT, Table, build_union_sql, connect_database

MIN_ROW_ID_ROWS = 20  # In fewer rows, any column may be unique by chance.
MIN_ROW_ID_UNIQUENESS = 0.95  # An export may repeat a few rows, and omit a few ids.
MAX_UNIT_CATEGORIES = 30  # Up to this many distinct values such as 10% are categories.


def infer_feature_types(
    tables: Sequence[Table], names: Sequence[str], time_column: str | None
) -> dict[str, tuple[FeatureType, str]]:
    """Returns each column's feature type, with a note for the user that is empty if the choice is obvious.

    Args:
        tables: The training tables.
        names: The columns to infer.
        time_column: A column that is known to hold times.

    Raises:
        InputError: If a column holds numbers mixed with invalid text, or numbers that may be versions.
    """
    time_notes = {feature_type: f"used as its {', '.join(parts)}" for feature_type, parts in TIME_PARTS.items()}
    results = {}
    for column in compute_column_statistics(tables, names):
        feature_type, note = _infer_feature_type(column, tables, column.name == time_column)
        results[column.name] = feature_type, time_notes.get(feature_type, note)
    return results


def is_unix_time(number: float) -> bool:
    """Returns whether `number` is a Unix time from 1985 to 2096, in any of `UNIX_TIME_UNITS`."""
    return any(5e8 < number / unit < 4e9 for unit in UNIX_TIME_UNITS)


def _infer_feature_type(column: ColumnStatistics, tables: Sequence[Table], is_time: bool) -> tuple[FeatureType, str]:
    """Returns the feature type and the note of the first rule that matches."""
    counts, present_count = column.type_counts, column.present_count
    location = f"{tables[0].name}, column {quote_value(column.name)}"
    if not column.extremes:
        return "ignore", "always missing"
    if len(column.extremes) == 1 and not counts["null"]:
        return "ignore", "constant"
    # Unlike a column of vectors, a column of code lists such as 401.9|250.01 also has single numbers.
    if counts["vector"] > present_count / 4 and column.number_count <= present_count / 50:
        return "vector", ""
    if counts["list"] + counts["vector"] + counts["caret list"] + counts["id list"] > present_count / 100:
        return "multi", ""
    # A few other values among dates are invalid, and the cast reports them later.
    if counts["date"] + counts["datetime"] > 0.9 * present_count:
        return "datetime" if counts["datetime"] else "date", ""
    if 0 < counts["time of day"] == present_count:
        return "clock", ""
    if column.number_count < present_count and _is_malformed_numeric_column(column):
        hint = f"write a plain number or leave it empty, or name the column in {format_option('categorical')}"
        for table in tables:
            raise_first_invalid_value(table, [build_number_cast(table, column.name, hint)])
    is_numeric = 0 < column.number_count == present_count
    # A timestamp that recurs, such as that of a batch of ratings, is more informative as an id than as a day and hour.
    is_time = is_time or (has_timestamp_name(column.name) and column.singleton_fraction > 0.5)
    if is_numeric and is_time and is_unix_time(column.median or 0):
        return "timestamp", ""
    if is_numeric and (version := column.version_example):
        if has_version_name(column.name):
            return "categorical", f"versions, in which {version} is not {version.rstrip('0')}"
        # 2.50 is far more often a price than a version.
        if re.search(r"\.[1-4]0$", version) and not has_quantity_name(column.name):
            raise InputError(
                f"{location} is ambiguous: {version[:-1]} and {version} may be one number or two versions; "
                f"name it in {format_option('numeric')} or in {format_option('categorical')}"
            )
    # A few non-integers among ids must not cause the ids to be rounded to float32.
    if is_numeric and counts["float"] > present_count / 100:
        return "numeric", ""
    is_integer = is_numeric and not counts["code"]
    # A row id has no signal, and in a file sorted by the label its magnitude leaks the label.
    if _is_row_id_column(column, tables, is_integer):
        return "ignore", "different in every row"
    if is_integer:
        return "whole", "used both as an id and as a quantity"
    if column.singleton_fraction > 0.8 and counts.total() <= HEAD_ROW_COUNT:
        return "categorical", "most values occur once, and so are out of vocabulary"
    return "categorical", "codes that parsing as numbers would alter" if is_numeric else ""


def _is_malformed_numeric_column(column: ColumnStatistics) -> bool:
    """Returns whether the column is numbers with a few invalid values, rather than categories such as `1, 2, 3, 4+`."""
    counts, number_count, present_count = column.type_counts, column.number_count, column.present_count
    if number_count + counts["with commas"] == present_count:
        return True
    if number_count + counts["with commas"] + counts["with unit"] == present_count:
        # A few recurring values, such as 10% and 20%, work well as categories.
        distinct_count = column.distinct_number_count + column.distinct_text_count
        return distinct_count > MAX_UNIT_CATEGORIES or column.singleton_fraction > 0.5
    if counts["alphanumeric"] > 1 and number_count + counts["alphanumeric"] == present_count:
        return False  # Codes of which only some have letters, such as the diagnoses 401, 250.01 and V51.
    # Zero-padded numbers are codes, and those may have letters, as postal codes do.
    is_quantity = counts["float"] > present_count / 2 or (column.distinct_number_count >= 10 and not counts["code"])
    return (
        is_quantity
        and number_count > present_count / 2
        and column.distinct_number_count >= 5 * column.distinct_text_count
    )


def _is_row_id_column(column: ColumnStatistics, tables: Sequence[Table], is_integer: bool) -> bool:
    """Returns whether the column is a unique identifier of the rows."""
    row_count = column.present_count
    min_row_count = max(MIN_ROW_ID_ROWS, MIN_ROW_ID_UNIQUENESS * column.type_counts.total())
    if row_count < min_row_count or column.singleton_fraction < MIN_ROW_ID_UNIQUENESS:
        return False
    union_sql = build_union_sql(tables, lambda table: [table.get_column_sql(column.name)])
    with connect_database(tables) as database:
        [(distinct_count, value_range)] = database.execute(f"""
            SELECT count(DISTINCT c0), max(TRY_CAST(c0 AS DOUBLE)) - min(TRY_CAST(c0 AS DOUBLE))
            FROM {union_sql}""").fetchall()
    if not is_integer:
        return distinct_count >= row_count
    # A quantity such as income can be unique too, but not if the birthday bound predicts many more collisions.
    collision_count = max(row_count - distinct_count, 0)
    has_too_few_collisions = row_count**2 / 2 >= 5 * (1 + collision_count) * (value_range or math.inf)
    # A file may be sorted by a quantity too, so its order counts only together with the column's name.
    is_sorted_id = bool(column.is_sorted and has_row_id_name(column.name))
    return distinct_count >= MIN_ROW_ID_UNIQUENESS * row_count and (has_too_few_collisions or is_sorted_id)

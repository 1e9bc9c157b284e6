"""Builds SQL that converts a column's text to its feature type, and detects the values that cannot be converted."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from fmzoo.core.errors import format_list, format_option, quote_value
from fmzoo.core.normalization import (
    MISSING_VECTOR,
    NO_ZONE,
    OVERSIZED_NUMBER,
    SPARSE_COMMENT,
    SPARSE_ENTRIES,
    VECTOR_SYNTAX,
    WHITESPACE,
)
from fmzoo.core.schema import (
    LIST_SEPARATOR,
    MAX_LIST_LENGTH,
    NUMERIC_DTYPES,
    SPARSE_TYPES,
    Column,
    FeatureSchema,
    FeatureType,
)
from fmzoo.core.tasks import get_task
from fmzoo.tables import dates
from fmzoo.tables.number_formats import THOUSANDS_POINTS
from fmzoo.tables.table import Table, quote_literal

MAX_LABEL = 1e30  # Also the limit for a weight.
MAX_FLOAT32 = 3.4e38
GROUP_COLUMN = "__fmzoo_group__"  # The name of `schema.group` in a batch, since it need not be a model input.
MISSING_TOKENS = ["", *r"na n/a #n/a <na> nan nat null none nil missing unknown ? - . \n".split()]  # noqa: SIM905


class Cast(NamedTuple):
    """The conversion and the validation of one column.

    Attributes:
        name: The column's name.
        value_sql: SQL for the converted value.
        invalid_sql: SQL for whether the value is invalid.
        error_message: The text that follows an invalid value in the error, such as "is not a number; ...".
        is_null_if_invalid: Whether `value_sql` is NULL for every invalid value, so that only NULLs need validation.
        specific_errors: Messages by SQL condition. The first whose condition holds replaces `error_message`.
    """

    name: str
    value_sql: str
    invalid_sql: str = "false"
    error_message: str = ""
    is_null_if_invalid: bool = False
    specific_errors: Mapping[str, str] = {}


def build_is_missing_sql(text: str) -> str:
    """Returns SQL for whether `text`, in a column of numbers or dates, is NULL or one of `MISSING_TOKENS`."""
    # One pattern, because DuckDB allocates memory for each constant, and turns a long `IN` into a join.
    pattern = quote_literal(rf"(?i)\s*({'|'.join(map(re.escape, MISSING_TOKENS))})\s*")
    return f"coalesce(regexp_full_match({text}, {pattern}), true)"


def build_label_class_sql(text: str) -> str:
    """Returns SQL for the normalized class of the label `text`: `Yes` and `yes.` give `yes`, and `1.0` gives `1`."""
    return rf"nullif(regexp_replace(lower(trim({text})), '^\+?(-?\d+)(\.0*)?$|^(.+)\.$', '\1\3'), '')"


def build_casts(table: Table, schema: FeatureSchema, *, include_label: bool) -> list[Cast]:
    """Returns a cast for each of `schema.columns`, and with `include_label` those of `build_label_casts`.

    Raises:
        InputError: If `table` lacks one of these columns.
    """
    for column in schema.table_columns:  # Reports a missing column before any rows are read.
        table.require_column(column.name)
    casts = [build_feature_cast(table, column, schema) for column in schema.columns]
    if not include_label:
        return casts
    key_casts = {cast.name: cast for cast in build_key_casts(table, schema)}
    return [key_casts.get(cast.name, cast) for cast in casts] + build_label_casts(table, schema)


def build_key_casts(table: Table, schema: FeatureSchema) -> list[Cast]:
    """Returns the casts that require both keys in every event of a retrieval task; none for another task."""
    message = "is not a key; give every event a user and an item, or remove the row"
    return [
        Cast(name, sql, f"coalesce(regexp_full_match({sql}, '{WHITESPACE}*'), true)", message)
        for name in ([] if schema.has_labels else schema.key_names)
        for sql in [table.get_id_sql(name)]
    ]


def build_number_cast(table: Table, name: str, hint: str) -> Cast:
    """Returns the cast of the column `name` to DOUBLE, whose error message ends with the fix `hint`."""
    text, number = table.get_column_sql(name), _build_double_sql(table, name)
    expected = "a number"
    if table.has_decimal_comma(name):
        expected += f" with a decimal comma, which {format_option('decimal')} or the file's other numbers require"
    return Cast(
        name,
        f"nullif({number}, 'nan')",
        f"{text} IS NOT NULL AND {number} IS NULL AND NOT {build_is_missing_sql(text)}",
        f"is not {expected}; {hint}",
        is_null_if_invalid=True,
        specific_errors=_describe_ambiguous_numbers(table, name),
    )


def build_feature_cast(table: Table, column: Column, schema: FeatureSchema) -> Cast:
    """Returns the cast of `column`: to DOUBLE for a number, to ISO 8601 text for a time, and otherwise to text."""
    name = column.name
    hint = f"correct the value or leave it empty, or train with the column in {format_option('categorical')}"
    if column.feature_type == "categorical":
        return Cast(name, table.get_id_sql(name))
    if column.feature_type in NUMERIC_DTYPES:
        return build_number_cast(table, name, hint)
    if schema.is_built_history(name) and not table.match_column_name(name):
        return Cast(name, "NULL::VARCHAR")
    if column.feature_type in ("multi", "sequence"):
        return _build_list_cast(table, name, schema.separators.get(name, ""))
    if column.feature_type == "text":
        return Cast(name, table.get_column_sql(name))
    if column.feature_type == "vector":
        return build_vector_cast(table, name, schema.get_vector_length(name))
    if column.feature_type in SPARSE_TYPES:
        return _build_sparse_cast(table, column, schema.slots.get(name, MAX_LIST_LENGTH))
    if column.feature_type == "clock":
        return _build_time_of_day_cast(table, name, hint)
    cast = _build_date_cast(table, name, schema, hint)
    return cast._replace(value_sql=f"strftime({cast.value_sql}, '%Y-%m-%d %H:%M:%S')")


def build_label_casts(table: Table, schema: FeatureSchema) -> list[Cast]:
    """Returns the casts of the labels and the weight, to DOUBLE, and of the group, for those that `schema` has.

    The label of a retrieval task is optional, and is only validated.
    """
    has_label = schema.has_labels or (schema.label and table.match_column_name(schema.label))
    casts = [_build_label_cast(table, label_schema) for label_schema in schema.label_schemas if has_label]
    if schema.other_labels:
        casts = [_allow_missing_values(cast, table.get_column_sql(cast.name)) for cast in casts]
    if schema.weight:
        casts.append(_build_weight_cast(table, schema.weight))
    if schema.group:
        casts.append(Cast(GROUP_COLUMN, table.get_id_sql(schema.group)))
    return casts


def build_time_cast(table: Table, name: str, schema: FeatureSchema) -> Cast:
    """Returns the cast of the column `name` to a sort key: a number as it is, a date as Unix seconds, or else NULL."""
    text, order = table.get_column_sql(name), dates.detect_date_order(table, name, schema.date_order)
    offset = f"coalesce(nullif({dates.build_utc_offset_sql(text)}, {dates.UNKNOWN_OFFSET}), 0)"
    number = _build_double_sql(table, name)
    seconds = f"epoch({dates.build_timestamp_sql(text, order)}) - 60 * {offset}"
    return Cast(name, f"if(isfinite({number}), {number}, {seconds})")


def build_slot_count_sql(text: str, feature_type: FeatureType) -> str:
    """Returns SQL for the number of fields that `text`, a row in the libFM or libFFM format, needs."""
    if feature_type == "libfm":
        return f"strlen({text}) - strlen(replace({text}, ':', ''))"
    return rf"1 + list_max(TRY_CAST(regexp_extract_all({text}, '(\d+):\S+', 1) AS BIGINT[]))"


def build_separator_count_sql(text: str, separators: str) -> str:
    """Returns SQL for the number of bytes of `text` that belong to one of the characters in `separators`."""
    return f"strlen({text}) - strlen(translate({text}, {quote_literal(separators)}, ''))"


def build_vector_cast(table: Table, name: str, length: int) -> Cast:
    """Returns a cast that leaves a vector as text, and validates that it is missing or has `length` numbers."""
    text = table.get_column_sql(name)
    is_missing = f"({build_is_missing_sql(text)} OR regexp_full_match({text}, '{MISSING_VECTOR}'))"
    is_malformed = f"(NOT regexp_full_match({text}, '{VECTOR_SYNTAX}') OR regexp_matches({text}, '{OVERSIZED_NUMBER}'))"
    hint = f"correct it or leave it empty, or train with the column in {format_option('ignore')}"
    return Cast(
        name,
        f"if({is_missing}, NULL, {text})",
        f"NOT {is_missing} AND ({is_malformed} OR {build_vector_length_sql(text)} <> {length})",
        f"does not have the {length} numbers of the column's vectors, not counting NaN or null; {hint}, "
        f"or in {format_option('multi')} if it holds ids",
        specific_errors={is_malformed: f"is not a vector of finite numbers, such as 0.5|-1.25|3; {hint}"},
    )


def build_vector_length_sql(text: str) -> str:
    """Returns SQL for the number of elements of `text`, which matches `VECTOR_SYNTAX`."""
    return f"len(regexp_extract_all({text}, '[0-9.eE+-]+'))"


def _build_double_sql(table: Table, name: str) -> str:
    """Returns SQL that casts the column `name` to DOUBLE, or to NULL where its text is not a number."""
    return f"TRY_CAST({table.get_numeric_sql(name)} AS DOUBLE)"


def _describe_ambiguous_numbers(table: Table, name: str) -> dict[str, str]:
    """Returns the `specific_errors` for numbers whose comma or point has several interpretations."""
    text, number_format = table.get_column_sql(name), table.number_formats.get(table.require_column(name))
    comma_option, point_option = format_option("decimal", "comma"), format_option("decimal", "point")
    errors = {
        rf"regexp_full_match({text}, '\s*\d+,\d+\s*')": (
            f"is not a number: its comma is ambiguous; give {comma_option} if it is a decimal mark, "
            f"{point_option} if it separates thousands, or {format_option('multi')} for a list of ids"
        )
    }
    if number_format in ("ambiguous", "inferred comma"):
        errors[f"regexp_full_match({text}, '{THOUSANDS_POINTS}')"] = (
            f"is ambiguous in a file with semicolons; give {comma_option} if its point separates thousands, "
            f"or {point_option} if it is a decimal mark"
        )
    return errors


def _build_list_cast(table: Table, name: str, separator: str) -> Cast:
    """Returns a cast that leaves a list as text, and validates its length."""
    text = table.get_column_sql(name)
    separator_count = build_separator_count_sql(text, LIST_SEPARATOR + separator)
    invalid_sql = f"strlen({text}) >= {MAX_LIST_LENGTH} AND {separator_count} >= {MAX_LIST_LENGTH}"
    return Cast(name, text, invalid_sql, f"has more than {MAX_LIST_LENGTH:,} items; shorten the list")


def _build_time_of_day_cast(table: Table, name: str, hint: str) -> Cast:
    """Returns the cast to HH:MM:SS text."""
    text = table.get_column_sql(name)
    value_sql = f"strftime({dates.build_time_of_day_sql(text)}, '%H:%M:%S')"
    invalid_sql = f"{value_sql} IS NULL AND NOT {build_is_missing_sql(text)}"
    return Cast(name, value_sql, invalid_sql, f"is not a time of day; {hint}", is_null_if_invalid=True)


def _build_date_cast(table: Table, name: str, schema: FeatureSchema, hint: str) -> Cast:
    """Returns the cast to a TIMESTAMP in the column's time zone."""
    time_zone = schema.get_time_zone(name)
    text, order = table.get_column_sql(name), dates.detect_date_order(table, name, schema.date_order)
    value_sql, local_time = dates.build_timestamp_sql(text, order, time_zone), dates.build_local_time_sql(text, order)
    year_error = "has an ambiguous two-digit year, which may be 19xx or 20xx; write the years with four digits"
    zone_error = (
        "has a time zone, but the training rows had none; remove it, or train with the column's UTC offset in "
        "`time_zones`"
        if time_zone == NO_ZONE
        else f"has an ambiguous time zone, which cannot be converted to {time_zone}; write its UTC offset"
    )
    errors = {dates.build_ambiguous_year_sql(local_time, text): year_error, f"{local_time} IS NOT NULL": zone_error}
    if not order:
        errors[rf"regexp_matches({text}, '^\s*({dates.NUMERIC_DATE})')"] = (
            "is ambiguous: its day, its month or its year may come first; "
            f"set {format_option('date_order')} to dmy, mdy or ymd"
        )
    invalid_sql = f"{value_sql} IS NULL AND NOT {build_is_missing_sql(text)}"
    message = f"is not a date{f' in the order {order}' if order else ''}; {hint}"
    return Cast(name, value_sql, invalid_sql, message, is_null_if_invalid=True, specific_errors=errors)


def _build_sparse_cast(table: Table, column: Column, slot_count: int) -> Cast:
    """Returns a cast that leaves a libFM or libFFM row as text, and validates its syntax, length and values."""
    text, entry = table.get_column_sql(column.name), SPARSE_ENTRIES[column.feature_type]
    # Only an exponent or 39 digits can overflow float32, and few rows have either.
    values = rf"TRY_CAST(regexp_extract_all({text}, ':[+-]?([^\s:]+)(\s|$)', 1) AS DOUBLE[])"
    overflows = rf"regexp_matches({text}, '[eE]\+?\d|\d{{39}}') AND list_max({values}) > {MAX_FLOAT32}"
    colon_count = build_slot_count_sql(text, "libfm")
    if column.feature_type == "libfm":
        colons_per_entry, expected = 1, f"at most {slot_count} entries id:value"
    else:
        colons_per_entry, expected = 2, f"entries field:id:value in {slot_count} fields"
    invalid_sql = rf"""NOT regexp_full_match({text}, '\s*({entry}(\s+|$))*')
        OR regexp_matches({text}, '{SPARSE_COMMENT}')
        OR {build_slot_count_sql(text, column.feature_type)} > {slot_count} OR ({overflows})
        OR {colon_count} > {colons_per_entry * MAX_LIST_LENGTH}"""
    message = f"is not a row of {expected}; correct it, or train with more `slots`"
    errors = {overflows: f"has a value beyond the float32 limit of {MAX_FLOAT32:g}; scale it down"}
    return Cast(column.name, text, invalid_sql, message, specific_errors=errors)


def _build_label_cast(table: Table, schema: FeatureSchema) -> Cast:
    """Returns the cast of the label to its class's index, which is 1 for the positive one, or to a finite number."""
    name, text = schema.label, table.get_numeric_sql(schema.label)
    if not schema.has_labels:
        invalid_sql = f"{build_label_class_sql(text)} IS DISTINCT FROM {quote_literal(str(schema.positive))}"
        message = f"is not {quote_value(schema.positive)}; retrieval takes positive events alone, so remove the row"
        return Cast(name, "1::DOUBLE", invalid_sql, message)
    if schema.classes:
        literals = list(map(quote_literal, schema.classes))
        position = f"""coalesce(list_position([{", ".join(literals)}], {text}),
            list_position([{", ".join(map(build_label_class_sql, literals))}], {build_label_class_sql(text)}))"""
        message = (
            f"is not one of the classes {format_list(schema.classes)}; correct the label or remove the row, "
            f"or train with {format_option('reset', True)} to add a class"
        )
        return Cast(name, f"({position} - 1)::DOUBLE", f"{position} IS NULL", message, is_null_if_invalid=True)
    if not get_task(schema.task).is_binary:
        number = _build_double_sql(table, name)
        invalid_sql = f"NOT coalesce(abs({number}) <= {MAX_LABEL}, false)"
        message = "is not a finite number; give every row a label, or remove the row"
        return Cast(name, number, invalid_sql, message, specific_errors=_describe_ambiguous_numbers(table, name))
    positive, negative = str(schema.positive), str(schema.negative)
    branches = f"WHEN {quote_literal(positive)} THEN 1 WHEN {quote_literal(negative)} THEN 0 END"
    # Most labels match without normalization.
    class_index = f"coalesce(CASE {text} {branches}, CASE {build_label_class_sql(text)} {branches})"
    message = f"is neither {quote_value(positive)} nor {quote_value(negative)}; correct the label, or remove the row"
    return Cast(name, f"{class_index}::DOUBLE", f"{class_index} IS NULL", message, is_null_if_invalid=True)


def _allow_missing_values(cast: Cast, text: str) -> Cast:
    """Returns the label's `cast` with NULL as the result, and no error, where its `text` is missing."""
    invalid_sql = f"({cast.invalid_sql}) AND NOT {build_is_missing_sql(text)}"
    return cast._replace(value_sql=f"nullif({cast.value_sql}, 'nan')", invalid_sql=invalid_sql)


def _build_weight_cast(table: Table, name: str) -> Cast:
    number = _build_double_sql(table, name)
    invalid_sql = f"NOT coalesce({number} BETWEEN 0 AND {MAX_LABEL}, false)"
    message = "is not a valid weight; give every row a finite number that is at least 0"
    return Cast(name, number, invalid_sql, message, specific_errors=_describe_ambiguous_numbers(table, name))

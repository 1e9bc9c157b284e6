"""Validates the settings of histories and sequence columns, and infers each sequence's length."""

from collections.abc import Sequence
from dataclasses import replace

from fmzoo.core.errors import InputError, format_option, quote_value
from fmzoo.core.schema import DEFAULT_SEQUENCE_LENGTH, HISTORY_COLUMN, LIST_SEPARATOR, FeatureSchema
from fmzoo.tables.casts import Cast, build_separator_count_sql
from fmzoo.tables.reader import validate_columns
from fmzoo.tables.table import Table


def validate_sequence_settings(table: Table, schema: FeatureSchema) -> None:
    """Raises an `InputError` unless the declared `schema` has the keys that its history or its sequences need."""
    option = format_option("history" if schema.history else "sequence")
    if not schema.item_key or (schema.history and not schema.user_key):
        keys = [format_option("user")] * bool(schema.history) + [format_option("item")]
        raise InputError(f"{option} needs {' and '.join(keys)}; name the key's column there")
    if schema.features.get(schema.item_key, "categorical") != "categorical":
        raise InputError(
            f"{option} needs the item's key {quote_value(schema.item_key)} to be categorical; remove its other type, "
            f"or give {format_option('reset', True)} if that is the last model's"
        )
    for name in schema.item:
        if schema.features.get(name) == "sequence":
            raise InputError(
                f"the sequence {quote_value(name)} describes a user; leave it out of {format_option('item')}"
            )
    if schema.history and (column := table.match_column_name(HISTORY_COLUMN)):
        raise InputError(
            f"{option} builds the column {quote_value(column)}, which {table.name} already has; rename that column, "
            f"or use it with {format_option('sequence')} in place of {option}"
        )
    if schema.history and schema.weights_only:
        raise InputError(
            f"{option} stores each user's history, which {format_option('weights_only', True)} forbids; "
            f"build the histories as a column, and name it in {format_option('sequence')}"
        )


def add_history(tables: Sequence[Table], schema: FeatureSchema, length: int | None) -> FeatureSchema:
    """Returns the inferred `schema` with `history` set to `length`, if all `tables` have what that needs."""
    if not length:
        return schema
    if not schema.time:
        raise InputError(
            f"{format_option('history')} needs the order of the events; name its column in {format_option('time')}"
        )
    if not schema.user_key:
        raise InputError(f"{format_option('history')} needs a column of ids in {format_option('user')}")
    for table in tables:
        table.require_column(schema.time)
    return replace(schema, history=length)


def infer_sequence_length(tables: Sequence[Table], name: str, separator: str) -> int:
    """Returns the length of the longest sequence in the column `name`, up to `DEFAULT_SEQUENCE_LENGTH`."""
    separator_counts = [
        validate_columns(table, [Cast(name, count_sql)])[0][1] or 0
        for table in tables
        for count_sql in [build_separator_count_sql(table.get_column_sql(name), LIST_SEPARATOR + separator)]
    ]
    return min(max(separator_counts) + 1, DEFAULT_SEQUENCE_LENGTH)

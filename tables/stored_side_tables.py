"""Stores a model's side tables as Parquet files, with only their keys and the columns that the model needs."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fmzoo.core.errors import quote_value
from fmzoo.core.schema import FeatureSchema
from fmzoo.tables.casts import build_feature_cast
from fmzoo.tables.formats.columnar import open_parquet
from fmzoo.tables.joins import Join, build_key_sql
from fmzoo.tables.table import Table, connect_database

FILE_NAME = "side-table-{}.parquet"
KEY_METADATA = b"fmzoo.key"  # In a file's metadata: the names of its key columns, as JSON.


class StoredSideTable(NamedTuple):
    """A stored side table. Its `key` columns hold normalized text, and its other `columns` typed values."""

    path: Path
    key: list[str]
    columns: list[str]

    def open_table(self) -> Table:
        """Opens the file, under a name for messages."""
        return replace(open_parquet(self.path), name="the model's side table")

    def read_rows(self, schema: FeatureSchema) -> pa.Table:
        """Returns all columns with the types of `schema`. A key that is not valid for its type is null."""
        table, names = self.open_table(), [*self.key, *self.columns]
        values_sql = ", ".join(build_feature_cast(table, schema.get_column(name), schema).value_sql for name in names)
        with connect_database([table]) as database:
            return database.sql(f"SELECT {values_sql} FROM {table.relation_sql}").to_arrow_table().rename_columns(names)


def list_stored_side_tables(directory: Path) -> list[StoredSideTable]:
    """Returns the side tables in `directory`, which need not exist, in the order in which they are joined."""
    side_tables = list[StoredSideTable]()
    while (path := directory / FILE_NAME.format(len(side_tables))).exists():
        file_schema = pq.read_schema(path)
        key = json.loads(file_schema.metadata[KEY_METADATA])
        side_tables.append(StoredSideTable(path, key, file_schema.names[len(key) :]))
    return side_tables


def write_side_tables(joins: Sequence[Join], schema: FeatureSchema, directory: Path) -> Iterator[str]:
    """Writes the side table of each of `joins` to `directory`, if the model needs it.

    Yields:
        A warning for each column with invalid values, which are stored as missing. Only a row that no training row
        was joined to can have one.
    """
    needed_names = [column.name for column in schema.table_columns]
    selections = []
    for join in reversed(joins):  # A table's key may be a column of an earlier one.
        key = [_match_schema_name(join.side_table, name, schema) for name in join.key]
        names = [name for name in needed_names if join.side_table.match_column_name(name) not in (None, *join.key)]
        if names or key == [schema.item_key]:  # A table with only the item's key adds items to the catalog.
            selections.append((join, key, names))
            needed_names += [name for name in key if name not in needed_names]
    for index, (join, key, names) in enumerate(reversed(selections)):
        table = replace(join.side_table, date_order=schema.date_order)
        casts = [build_feature_cast(table, schema.get_column(name), schema) for name in names]
        keys_sql = [build_key_sql(table.get_id_sql(name)) for name in join.key]
        flags_sql = [f"coalesce({cast.invalid_sql}, false)" for cast in casts]
        values_sql = [f"if({flag}, NULL, {cast.value_sql})" for flag, cast in zip(flags_sql, casts, strict=True)]
        with connect_database([table]) as database:
            rows = database.sql(f"""SELECT {", ".join([*keys_sql, *values_sql, *flags_sql])} FROM {table.relation_sql}
                WHERE {" AND ".join(f"{key_sql} IS NOT NULL" for key_sql in keys_sql)}""").to_arrow_table()
        stored_names = [*key, *names]
        stored_rows = pa.table(
            rows.columns[: len(stored_names)], stored_names, metadata={KEY_METADATA: json.dumps(key)}
        )
        pq.write_table(stored_rows, directory / FILE_NAME.format(index), compression="zstd")
        for name, flags in zip(names, rows.columns[len(stored_names) :], strict=True):
            if invalid_count := len(flags.filter(flags)):
                yield (
                    f"{quote_value(name)} is not a valid {schema.features[name]} value in {invalid_count:,} rows of "
                    f"{Path(table.name).name} that no event refers to; the model stores those as missing"
                )


def _match_schema_name(table: Table, name: str, schema: FeatureSchema) -> str:
    """Returns the column `name` of `table` in the case that `schema` has it in."""
    return next((candidate for candidate in schema.features if table.match_column_name(candidate) == name), name)

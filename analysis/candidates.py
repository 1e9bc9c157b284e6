"""Reads the inputs of top-k retrieval: the users, the candidate items and the user-item pairs to exclude."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import duckdb
import pyarrow as pa

from fmzoo.core.errors import InputError, format_list, format_option, quote_value
from fmzoo.core.schema import CONTEXT, ITEM, Column, FeatureSchema
from fmzoo.tables.casts import Cast, build_feature_cast
from fmzoo.tables.joins import build_key_sql
from fmzoo.tables.reader import build_select_sql, validate_columns
from fmzoo.tables.table import Table, connect_database

if TYPE_CHECKING:
    import pandas as pd


class EntityTable(NamedTuple):
    """A table of users or of items.

    Attributes:
        table: The data.
        schema: The model's schema.
        columns: The model's input columns that this table provides.
        key: The name of the column that identifies a row.
    """

    table: Table
    schema: FeatureSchema
    columns: Sequence[Column]
    key: str

    @property
    def casts(self) -> list[Cast]:
        """The casts of `columns`, and then that of the key, which stays text."""
        return [
            *(build_feature_cast(self.table, column, self.schema) for column in self.columns),
            Cast(self.key, self.table.get_column_sql(self.key)),
        ]

    @property
    def key_alias(self) -> str:
        """The key's name in the result of `build_select_sql` for `casts`."""
        return f"v{len(self.columns)}"

    def restore_key_dtype(self, keys: "pd.Series") -> Any:
        """Maps `keys`, which were read as text, to the source DataFrame's values, so that they join back to it."""
        query = f"SELECT {self.table.get_column_sql(self.key)} AS key FROM {self.table.relation_sql}"
        with connect_database([self.table]) as database:
            text_keys = database.execute(query).df()["key"]
        original_keys = self.table.frame.iloc[:, self.table.header.index(self.key)].set_axis(text_keys)
        return original_keys[~original_keys.index.duplicated()].reindex(keys).array

    def build_key_sql(self, text_sql: str, source: Table | None = None) -> str:
        """Returns SQL that normalizes the key `text_sql`, which was read from `source` or else from this table."""
        is_integer = any(
            column.feature_type == "whole" and self.table.require_column(column.name) == self.key
            for column in self.columns
        )
        key_sql = build_key_sql((source or self.table).get_id_sql(self.key, text_sql))
        # The model reads an integer column as numbers, so `05` is 5.
        return f"coalesce(TRY_CAST({key_sql} AS DOUBLE)::VARCHAR, {key_sql})" if is_integer else key_sql

    def select_model_inputs(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Returns the leading columns of `batch`, a result of `casts`, under the names that the model expects."""
        names = [column.name for column in self.columns]
        return pa.RecordBatch.from_arrays(batch.columns[: len(names)], names)


class Candidates:
    """The users and the items to score against each other. It holds the items in memory, and streams the users.

    Args:
        schema: The model's schema, which must have item columns.
        users: A row for each user, with the model's context columns.
        items: A row for each item, with the model's item columns. Identical rows count once.
        exclude: The user-item pairs that must not be recommended, with both key columns.
        keys: The names of the user's and the item's key column, or empty to infer them.
        use_model_keys: Whether the keys of `schema` take precedence over inferred ones.

    Attributes:
        users: The user table with its key.
        items: The item table with its key.
        item_rows: The model's inputs for each distinct item.
        item_keys: The key of each of `item_rows`, as text.

    Raises:
        InputError: If a column is absent, a value is invalid, a key is ambiguous, or there are no items.
    """

    def __init__(
        self,
        schema: FeatureSchema,
        users: Table,
        items: Table,
        exclude: Table | None,
        keys: Sequence[str],
        *,
        use_model_keys: bool = False,
    ) -> None:
        if len(keys) not in (0, 2):
            raise InputError(f"{format_option('keys')} takes the user's column and the item's, not {format_list(keys)}")

        def build_entity_table(table: Table, feature_group: str, key: str | None, other_table: Table) -> EntityTable:
            columns = schema.get_group_columns(feature_group)
            table = table.add_missing_columns(
                [column.name for column in columns if schema.is_built_history(column.name)]
            )
            if not key and (model_key := schema.item_key if feature_group == ITEM else schema.user_key):
                exclude_has_key = not exclude or exclude.match_column_name(model_key)
                key = model_key if exclude_has_key and use_model_keys else None
            key = table.require_column(key) if key else _infer_key(table, columns, other_table, exclude)
            return EntityTable(table, schema, columns, key)

        user_key, item_key = keys or (None, None)
        self.users = build_entity_table(users, CONTEXT, user_key, items)
        self.items = build_entity_table(items, ITEM, item_key, users)
        self.exclude = exclude
        for entities in (self.users, self.items):  # An invalid value must be rejected before any output.
            validate_columns(entities.table, entities.casts)
        self.item_rows, self.item_keys = self._read_items()

    def iterate_user_batches(self, batch_size: int) -> Iterator[tuple[pa.RecordBatch, pa.Array, pa.ListArray]]:
        """Yields the users in order, at most `batch_size` at a time.

        Yields:
            Their model inputs, their keys, and for each the indices in `item_rows` of its excluded items (or null).
        """
        users, items, exclude = self.users, self.items, self.exclude
        with connect_database([*filter(None, [exclude]), users.table, items.table]) as database:
            database.execute(f"CREATE TABLE users AS {build_select_sql(users.table, users.casts)}")
            self._create_item_table(database)
            for batch in database.sql(self._build_user_query()).to_arrow_reader(batch_size):
                yield users.select_model_inputs(batch), batch.columns[-2], batch.columns[-1]

    def _build_user_query(self) -> str:
        """Returns SQL for the rows of the table `users`, each with the list of its excluded items' indices."""
        users, items, exclude = self.users, self.items, self.exclude
        pairs_sql = "SELECT '', '' WHERE false"
        if exclude:
            key_columns_sql = f"{exclude.get_column_sql(users.key)}, {exclude.get_column_sql(items.key)}"
            pairs_sql = f"SELECT {key_columns_sql} FROM {exclude.relation_sql}"
        # Each distinct raw key is normalized once, and not once for each pair.
        return f"""
            WITH excluded_pairs(raw_user_key, raw_item_key) AS MATERIALIZED ({pairs_sql}),
            item_lookup AS (
                SELECT raw_item_key, items.rowid AS item_index
                FROM (SELECT DISTINCT raw_item_key FROM excluded_pairs)
                JOIN items ON item_key = {items.build_key_sql("raw_item_key", exclude)}),
            exclusions(user_key, item_indices) AS (
                SELECT {users.build_key_sql("raw_user_key", exclude)}, flatten(list(item_indices))
                FROM (
                    SELECT raw_user_key, list(item_index) AS item_indices
                    FROM excluded_pairs JOIN item_lookup USING (raw_item_key) GROUP BY raw_user_key)
                GROUP BY 1)
            SELECT users.*, item_indices
            FROM users LEFT JOIN exclusions ON user_key = {users.build_key_sql(users.key_alias)}
            ORDER BY users.rowid"""

    def _read_items(self) -> tuple[pa.RecordBatch, pa.ChunkedArray]:
        """Returns the model inputs and the key of each distinct item."""
        table = self.items.table
        with connect_database([table]) as database:
            self._create_item_table(database)
            rows = database.sql("SELECT * EXCLUDE (item_key) FROM items").to_arrow_table().combine_chunks()
            [(key_count,)] = database.execute("SELECT count(*) FROM (SELECT DISTINCT item_key FROM items)").fetchall()
        if key_count < len(rows):
            raise InputError(
                f"{table.name} has different rows with the same {quote_value(self.items.key)}; "
                f"keep one row for each item, or name its id column in {format_option('keys')}"
            )
        if not len(rows):
            raise InputError(f"{table.name} has a header but no rows; give a file with items in it")
        return self.items.select_model_inputs(rows.to_batches()[0]), rows.columns[-1]

    def _create_item_table(self, database: duckdb.DuckDBPyConnection) -> None:
        """Creates the table `items`: the distinct rows in order of first occurrence, with a normalized `item_key`."""
        items = self.items
        database.execute(f"CREATE TABLE raw_items AS {build_select_sql(items.table, items.casts)}")
        database.execute(f"""
            CREATE TABLE items AS SELECT * EXCLUDE (first_index), {items.build_key_sql(items.key_alias)} AS item_key
            FROM (SELECT *, min(rowid) AS first_index FROM raw_items GROUP BY ALL) ORDER BY first_index""")


def _infer_key(table: Table, columns: Sequence[Column], other_table: Table, exclude: Table | None) -> str:
    """Returns the column of `table` with the most distinct values, among those that `exclude` has too.

    A numeric feature ranks last. A tie goes to one of the model's `columns`, and then to the first.
    """
    names = table.columns
    if exclude:
        exclude_names = {name.casefold() for name in exclude.columns}
        names = [name for name in names if name.casefold() in exclude_names]
        if not names:
            raise InputError(f"{exclude.name} shares no column with {table.name}; give it the user and item id columns")
    feature_types = {table.require_column(column.name): column.feature_type for column in columns}
    # A column of both tables that is not a model input here, such as `id`, could identify a user or an item.
    names = [name for name in names if name in feature_types or name not in other_table.columns] or names
    with connect_database([table]) as database:
        counts_sql = ", ".join(f"count(DISTINCT {table.get_column_sql(name)})" for name in table.columns)
        [counts] = database.execute(f"SELECT {counts_sql} FROM {table.relation_sql}").fetchall()
    cardinalities = dict(zip(table.columns, counts, strict=True))
    key = max(
        names, key=lambda name: (feature_types.get(name) != "numeric", cardinalities[name], name in feature_types)
    )
    for name, feature_type in feature_types.items():
        if feature_type != "numeric" and cardinalities[name] > cardinalities[key]:
            raise InputError(
                f"{quote_value(key)} does not identify the rows of {table.name}, where {quote_value(name)} has more "
                f"distinct values; give {format_option('exclude')} the same id columns, "
                f"or name them in {format_option('keys')}"
            )
    return key

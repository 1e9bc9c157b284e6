"""Left joins of side tables to the main table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fmzoo.core.errors import InputError, format_list, format_option, quote_value
from fmzoo.core.normalization import build_normalized_id_sql
from fmzoo.tables.table import Table, connect_database


def build_key_sql(text_sql: str) -> str:
    """Returns SQL for a key normalized as the model's ids are, so that `5.0` matches `5`. A missing key is NULL."""
    return f"nullif({build_normalized_id_sql(text_sql)}, '')"


@dataclass(frozen=True)
class Join:
    """A left join of `side_table` to `main_table` on the columns `key`, which are spelled as in `side_table`."""

    main_table: Table
    side_table: Table
    key: Sequence[str]

    @classmethod
    def from_tables(cls, main_table: Table, side_table: Table, key: Sequence[str] = ()) -> "Join":
        """Returns the join on `key`, or if that is empty, on the one column that the tables have in common.

        Raises:
            InputError: If there is no key, or a column that is not in the key is in both tables.
        """
        common_columns = [name for name in side_table.columns if main_table.match_column_name(name)]
        if not key and not common_columns:
            raise InputError(
                f"{side_table.name} shares no column with {main_table.name}; "
                f"its columns are {format_list(side_table.columns)}. "
                "A key must have the same name in both files, so rename it in one. "
                f"If the side table has no header, give {describe_side_table_setting('columns')}"
            )
        key = [side_table.require_column(name) for name in key] or common_columns[:1]
        if set(common_columns) - set(key):
            raise InputError(
                f"{side_table.name} and {main_table.name} both have {format_list(common_columns)}; "
                f"rename those that are not the key, or name all as {describe_side_table_setting('key')}"
            )
        return cls(main_table, side_table, key)

    def build_table(self) -> Table:
        """Returns the rows of `main_table`, in order, with the non-key columns of `side_table` appended."""
        main_table, side_table = self.main_table, self.side_table
        added_columns = [name for name in side_table.columns if name not in self.key]
        added_formats = {name: value for name, value in side_table.number_formats.items() if name in added_columns}
        added_types = {name: value for name, value in side_table.feature_types.items() if name in added_columns}
        expressions = [f"main_table.c{index}" for index in range(len(main_table.header))]
        expressions += [
            f"side_table.{side_table.get_column_sql(name)} AS c{index}"
            for index, name in enumerate(added_columns, len(main_table.header))
        ]
        # A join reorders rows, so they are numbered first.
        numbered_sql = f"(SELECT *, row_number() OVER () AS row_index FROM {main_table.relation_sql})"
        join_sql = self._build_join_sql(numbered_sql)
        key = list(map(main_table.require_column, self.key))
        return replace(
            main_table,
            header=[*main_table.header, *added_columns],
            relation_sql=f"(SELECT {', '.join(expressions)} FROM {join_sql} ORDER BY row_index)",
            view_creators=[*main_table.view_creators, *side_table.view_creators],
            members=[replace(self, main_table=member).build_table() for member in main_table.members],
            number_formats={**main_table.number_formats, **added_formats},
            feature_types={**main_table.feature_types, **added_types},
            join_keys=[*main_table.join_keys, *key],
            source_tables={**main_table.source_tables, **dict.fromkeys(added_columns, side_table.name)},
            source_keys={**main_table.source_keys, **dict.fromkeys(added_columns, key)},
        )

    def validate_unique_keys(self) -> None:
        """Raises an `InputError` for the first duplicate key of `side_table`. Keys with a missing value are ignored."""
        key_sql = ", ".join(build_key_sql(self.side_table.get_id_sql(name)) for name in self.key)
        with connect_database([self.side_table]) as database:
            # This parses every column, so a malformed row is reported here with the side table's name.
            database.execute(f"CREATE TABLE side_table AS FROM {self.side_table.relation_sql}")
            duplicate = database.execute(f"""
                SELECT count(*), key FROM (SELECT [{key_sql}] AS key, rowid AS row_index FROM side_table)
                WHERE list_count(key) = len(key) GROUP BY key HAVING count(*) > 1 ORDER BY min(row_index)""").fetchone()
        if duplicate:
            row_count, key_values = duplicate
            key_text = ", ".join(
                f"{quote_value(name)} {quote_value(value)}" for name, value in zip(self.key, key_values, strict=True)
            )
            raise InputError(f"{self.side_table.name} has {row_count} rows with {key_text}; keep one row for each key")

    def count_unmatched_rows(self) -> tuple[int, int]:
        """Returns the row count of `main_table`, and the number of its rows without a match in `side_table`."""
        with connect_database([self.main_table, self.side_table]) as database:
            [counts] = database.execute(f"""
                SELECT count(*), count(*) FILTER (side_table.{self.side_table.get_column_sql(self.key[0])} IS NULL)
                FROM {self._build_join_sql(self.main_table.relation_sql)}""").fetchall()
        return counts

    def _build_join_sql(self, main_relation_sql: str) -> str:
        """Returns the LEFT JOIN for a FROM clause, with the aliases `main_table` and `side_table`."""

        def build_qualified_key_sql(alias: str, table: Table, name: str) -> str:
            return build_key_sql(table.get_id_sql(name, f"{alias}.{table.get_column_sql(name)}"))

        condition_sql = " AND ".join(
            f"{build_qualified_key_sql('main_table', self.main_table, name)} = "
            f"{build_qualified_key_sql('side_table', self.side_table, name)}"
            for name in self.key
        )
        return f"{main_relation_sql} main_table LEFT JOIN {self.side_table.relation_sql} side_table ON {condition_sql}"


def describe_side_table_setting(name: str) -> str:
    """Refers, in an error message, to a side table's setting, which only the configuration file can hold."""
    return f"its `{name}` in the {format_option('config')} file"

"""`Table`: an input of any format as a DuckDB relation of text columns, and the connection that queries it."""

import glob
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import duckdb

from fmzoo.core.errors import InputError, format_list, format_option, quote_value, suggest_closest_name
from fmzoo.core.schema import DateOrder, FeatureType
from fmzoo.tables.number_formats import NumberFormat, build_numeric_sql

MAX_COLUMNS = 1000
HEAD_ROW_COUNT = 20_000  # The sample size of checks that read only a table's first rows.
MAX_LINE_BYTES = 2_000_000

Database = duckdb.DuckDBPyConnection


@dataclass(frozen=True, eq=False)
class Table:
    """A lazily evaluated table in which every value is text or NULL. Query it under `connect_database`.

    Users' column names never appear in SQL: the columns are c0, c1, ..., in the order of `header`.

    Attributes:
        name: The file's path or another description, for messages.
        header: The name of each column, which may be empty.
        relation_sql: A view name or a subquery, for a FROM clause.
        view_creators: Functions that create the views that `relation_sql` reads. They do any slow work on a file.
        number_formats: The format of each column that does not hold plain numbers with a decimal point.
        date_order: The date order that the user declared.
        feature_types: The feature types that the file format determines.
        source_tables: The name of the side table of each joined column.
        source_keys: The columns on which each joined column's side table was joined.
        frame: The DataFrame, if the source is one.
        join_keys: The columns on which side tables were joined.
        partition_columns: The columns that come from Hive-style directory names.
        duration_columns: The columns of a duration type, which are read as seconds.
        format_error: The message for a missing column, if the file may be in an unsupported format.
        get_unfiltered_relation: Returns `relation_sql` including separator-only lines, or None if the file has none.
        date_order_hints: Whether the first lines have a day-first date, and whether they have a month-first one.
        members: The tables, one for each file and with this header, that it concatenates. Errors name the member.

    Raises:
        InputError: If there are more than `MAX_COLUMNS` columns, or two have the same name.
    """

    name: str
    header: Sequence[str]
    relation_sql: str
    view_creators: Sequence[Callable[[Database], object]] = ()
    number_formats: Mapping[str, NumberFormat] = field(default_factory=dict)
    date_order: DateOrder | None = None
    feature_types: Mapping[str, FeatureType] = field(default_factory=dict)
    source_tables: Mapping[str, str] = field(default_factory=dict)
    source_keys: Mapping[str, Sequence[str]] = field(default_factory=dict)
    frame: Any = None
    join_keys: Sequence[str] = ()
    partition_columns: Sequence[str] = ()
    duration_columns: Sequence[str] = ()
    format_error: str | None = None
    get_unfiltered_relation: Callable[[], str | None] = field(default=lambda: None)
    date_order_hints: tuple[bool, ...] = ()
    members: Sequence["Table"] = ()

    def __post_init__(self) -> None:
        if len(self.header) > MAX_COLUMNS:
            raise InputError(f"{self.name} has {len(self.header):,} columns; keep at most {MAX_COLUMNS:,}")
        for name, count in Counter(self.columns).items():
            if count > 1:
                hint = self._suggest_columns_option() or "rename all but one"
                raise InputError(f"{self.name} has {count} columns named {quote_value(name)}; {hint}")

    @property
    def columns(self) -> list[str]:
        """The nonempty names in `header`. An unnamed column is an exported index or a spreadsheet's padding."""
        return [name for name in self.header if name]

    def match_column_name(self, name: str) -> str | None:
        """Returns the column name that equals `name`, or else the only case-insensitive match, or else None."""
        if name in self.header:
            return name or None
        matches = [column for column in self.columns if column.casefold() == name.strip().casefold()]
        return matches[0] if len(matches) == 1 else None

    def require_column(self, name: str) -> str:
        """Returns `match_column_name(name)`, or raises an `InputError` that lists the columns if there is no match."""
        if column := self.match_column_name(name):
            return column
        if self.format_error:
            raise InputError(self.format_error)
        header_hint = self._suggest_columns_option()
        hint = f"{header_hint}; " if header_hint else suggest_closest_name(name, self.columns)
        raise InputError(
            f"{self.name} has no column {quote_value(name)}; {hint}its columns are {format_list(self.columns, 50)}"
        )

    def rename_columns(self, new_names: Mapping[str, str]) -> "Table":
        """Returns a copy with columns renamed by `new_names`, which maps old names to new ones."""
        return replace(
            self,
            members=[member.rename_columns(new_names) for member in self.members],
            header=[new_names.get(name, name) for name in self.header],
            number_formats={new_names.get(name, name): value for name, value in self.number_formats.items()},
        )

    def add_missing_columns(self, names: Sequence[str]) -> "Table":
        """Returns a copy that also has those of `names` that it lacks, with no values."""
        added_names = [name for name in names if not self.match_column_name(name)]
        added_sql = "".join(f", NULL::VARCHAR AS c{len(self.header) + index}" for index in range(len(added_names)))
        return replace(
            self,
            members=[member.add_missing_columns(added_names) for member in self.members],
            header=[*self.header, *added_names],
            relation_sql=f"(SELECT *{added_sql} FROM {self.relation_sql})",
        )

    def get_column_sql(self, name: str) -> str:
        """Returns the SQL identifier of the column `name`, such as `c3`."""
        return f"c{self.header.index(self.require_column(name))}"

    def get_numeric_sql(self, name: str) -> str:
        """Returns SQL for the text of the column `name`, with its numbers rewritten to use a decimal point."""
        return build_numeric_sql(self.get_column_sql(name), self.number_formats.get(self.require_column(name)))

    def get_id_sql(self, name: str, text_sql: str = "") -> str:
        """Returns SQL for the column `name` as ids. With decimal commas, pandas writes 5 as `5,0`, which this undoes.

        Args:
            name: The column.
            text_sql: An expression to use instead of the column's identifier, such as a qualified one.
        """
        text_sql = text_sql or self.get_column_sql(name)
        return rf"regexp_replace({text_sql}, '^(-?\d+),0+$', '\1')" if self.has_decimal_comma(name) else text_sql

    def has_decimal_comma(self, name: str) -> bool:
        """Returns whether the column `name` has a declared or inferred decimal comma."""
        return self.number_formats.get(self.require_column(name)) in ("comma", "inferred comma")

    def _suggest_columns_option(self) -> str | None:
        """Returns a hint if a file has a numeric column name, which suggests that its first line is data."""
        if self.frame is None and any(re.fullmatch(r"-?[\d.]+", name) for name in self.columns):
            return f"if it has no header, give {format_option('columns')}"
        return None


def quote_literal(text: str) -> str:
    """Returns a SQL expression for the string `text`, which may contain quotes and NUL characters."""
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def quote_path(path: Path | str) -> str:
    """Returns a SQL string for the absolute `path`, escaped so that DuckDB does not expand it as a glob."""
    return quote_literal(glob.escape(str(Path(path).absolute())))


def build_union_sql(tables: Sequence[Table], get_expressions: Callable[[Table], Iterable[str]]) -> str:
    """Returns a subquery that concatenates the SQL `get_expressions(table)` of `tables`, as the columns c0, c1, ..."""

    def build_select(table: Table) -> str:
        columns = (f"{expression} AS c{index}" for index, expression in enumerate(get_expressions(table)))
        return f"SELECT {', '.join(columns)} FROM {table.relation_sql}"

    return f"({' UNION ALL '.join(map(build_select, tables))})"


def build_head_values_sql(table: Table, names: Sequence[str], row_count: int) -> str:
    """Returns a subquery with a row for each `value` of the columns `names` in the first `row_count` rows.

    Its `column_index` is an index into `names`. Grouping by it lets one aggregate serve all columns.
    """
    columns_sql = ", ".join(map(table.get_column_sql, names))
    return f"""(SELECT unnest([{columns_sql}]) AS value, unnest(range({len(names)})) AS column_index
        FROM (SELECT {columns_sql} FROM {table.relation_sql} LIMIT {row_count}))"""


@contextmanager
def connect_database(tables: Sequence[Table] = ()) -> Iterator[Database]:
    """Opens a DuckDB connection that can query `tables`. It has a memory limit, and spills to a temporary directory.

    Raises:
        InputError: In place of a DuckDB error about a malformed file.
    """
    thread_count = min(os.cpu_count() or 1, 8)
    column_count = max((len(table.header) for table in tables), default=0)
    with tempfile.TemporaryDirectory(prefix="fmzoo-") as spill_directory:
        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            # Each thread has buffers for each column, which cannot be spilled.
            "memory_limit": f"{200 + thread_count * (100 + 2 * column_count)}MB",
            "temp_directory": spill_directory,
            "threads": thread_count,
        }
        with duckdb.connect(config=settings) as database:
            database.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
            try:
                for create_view in dict.fromkeys(creator for table in tables for creator in table.view_creators):
                    create_view(database)
                yield database
            except InputError:
                raise
            except (duckdb.Error, OSError) as error:  # An Arrow stream raises OSError.
                if not (tables and re.search("(?i)csv|parquet|decompress|thrift|TProtocol|in decode", str(error))):
                    raise
                raise InputError(_summarize_read_error(str(error), tables)) from None


def describe_invalid_utf8() -> str:
    """Returns the cause and the fix for an error message about a file that is not UTF-8."""
    return f"not UTF-8 text; name its encoding with {format_option('encoding')}, such as cp1252, latin-1 or utf-16"


def _summarize_read_error(message: str, tables: Sequence[Table]) -> str:
    """Reduces DuckDB's multi-line `message` about a malformed file to one line: location, cause and fix."""
    names = [member.name for table in tables for member in table.members or [table]]
    name = next((name for name in names if str(Path(name).absolute()) in message), None)
    name = name or next((name for name in names if Path(name).name in message), names[0])
    line_match = re.search(r"CSV Error on Line: (\d+)", message)
    location = f"{name}, line {line_match[1]}" if line_match else name
    if counts_match := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
        expected_count, actual_count = map(int, counts_match.groups())
        comparison = "more" if actual_count > expected_count else "fewer"
        return f"{location}: {comparison} fields than the header's {expected_count}; correct the row, or quote its text"
    causes = {
        "Invalid unicode": describe_invalid_utf8(),
        "in decode": "a column's bytes are not UTF-8 text; encode them as UTF-8",
        "unterminated quote": "a quote is not closed; close it, or double a quote that is part of the text",
        "Maximum line size": f"longer than {MAX_LINE_BYTES:,} bytes; shorten it, or close its quote",
        "state machine": "the line endings are mixed, or a quote is misplaced; save the file again",
    }
    cause = next((cause for substring, cause in causes.items() if substring in message), None)
    return f"{location}: {cause or message.splitlines()[0]}"

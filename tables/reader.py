"""Streams a table as typed Arrow batches, and reports the first invalid value with its row and column."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import compress
from typing import TypeVar

import duckdb
import pyarrow as pa

from fmzoo.core.errors import InputError, quote_value
from fmzoo.core.schema import FeatureSchema
from fmzoo.tables.casts import Cast, build_casts
from fmzoo.tables.table import Database, Table, connect_database

READ_BATCH_SIZE = 32_768
INVALID_VALUE_MARKER = "fmzoo found an invalid value"  # Identifies the DuckDB error that a failed cast raises.

Item = TypeVar("Item")


def build_select_sql(table: Table, casts: Sequence[Cast]) -> str:
    """Returns a query that applies `casts` to `table`, as the columns v0, v1, ...

    The query fails at an invalid value, so run it under `connect_with_validation`.
    """
    error_sql = f"error('{INVALID_VALUE_MARKER}')"
    expressions = [
        f"coalesce({cast.value_sql}, CASE WHEN {cast.invalid_sql} THEN {error_sql} END) AS v{index}"
        if cast.is_null_if_invalid
        else f"CASE WHEN {cast.invalid_sql} THEN {error_sql} ELSE {cast.value_sql} END AS v{index}"
        for index, cast in enumerate(casts)
    ]
    return f"SELECT {', '.join(expressions)} FROM {table.relation_sql}"


@contextmanager
def connect_with_validation(table: Table, casts: Sequence[Cast]) -> Iterator[Database]:
    """Opens a connection in which a failure of `build_select_sql(table, casts)` raises an `InputError`."""
    with connect_database([table]) as database:
        try:
            yield database
        except (duckdb.Error, OSError) as error:
            if INVALID_VALUE_MARKER in str(error):
                raise_first_invalid_value(table, casts)
            raise


def validate_columns(table: Table, casts: Sequence[Cast]) -> tuple[tuple, ...]:
    """Applies `casts` to every row of `table`, and returns the (minimum, maximum) of each cast's values.

    Raises:
        InputError: If a value is invalid.
    """
    ranges_sql = ", ".join(f"(min(v{index}), max(v{index}))" for index in range(len(casts)))
    with connect_with_validation(table, casts) as database:
        [ranges] = database.execute(f"SELECT {ranges_sql} FROM ({build_select_sql(table, casts)})").fetchall()
    return ranges


def raise_first_invalid_value(table: Table, casts: Sequence[Cast]) -> None:
    """Raises an `InputError` with the file, row and column of the first value that one of `casts` rejects, if any.

    Numbering the rows is single-threaded, so call this only when an invalid value is known to exist.
    """
    if table.members:
        for member in table.members:
            raise_first_invalid_value(member, casts)
        return
    cases_sql = " ".join(f"WHEN {cast.invalid_sql} THEN {index}" for index, cast in enumerate(casts))
    with connect_database([table]) as database:
        database.execute(f"""CREATE TABLE invalid AS
            FROM (SELECT row_number() OVER () AS row, CASE {cases_sql} END AS cast_index, * FROM {table.relation_sql})
            WHERE cast_index IS NOT NULL LIMIT 1""")
        if not (invalid_row := database.execute("SELECT row, cast_index FROM invalid").fetchone()):
            return
        row_number, cast_index = invalid_row
        cast = casts[cast_index]
        query = f"SELECT {', '.join([table.get_column_sql(cast.name), *cast.specific_errors])} FROM invalid"
        [(value, *conditions)] = database.execute(query).fetchall()
    error_message = next(compress(cast.specific_errors.values(), conditions), cast.error_message)
    value_text = quote_value(value) if value and value.strip() else "an empty value"
    location = f"{table.name}, row {row_number}, column {quote_value(cast.name)}"
    if side_table_name := table.source_tables.get(table.require_column(cast.name)):
        location += f" from {side_table_name}"
    raise InputError(f"{location}: {value_text} {error_message}") from None


def read_batches(table: Table, schema: FeatureSchema, *, include_label: bool) -> Iterator[pa.RecordBatch]:
    """Yields the columns of `schema` from `table`, in row order and in batches of at most `READ_BATCH_SIZE` rows.

    Text and dates are strings, numbers are float64, and missing values are null. With `include_label`, the batches
    also have the label and any weight column.

    Raises:
        InputError: If a column is missing or a value is invalid.
    """
    yield from read_cast_batches(table, build_casts(table, schema, include_label=include_label))


def read_cast_batches(
    table: Table, casts: Sequence[Cast], batch_size: int = READ_BATCH_SIZE
) -> Iterator[pa.RecordBatch]:
    """Yields the result of `casts` under their names, in row order. Raises an `InputError` for an invalid value."""
    names = [cast.name for cast in casts]
    with connect_with_validation(table, casts) as database:
        batches = database.sql(build_select_sql(table, casts)).to_arrow_reader(batch_size)
        yield from (pa.RecordBatch.from_arrays(batch.columns, names) for batch in batches)


def prefetch_items(items: Iterator[Item], buffer_size: int = 1) -> Iterator[Item]:
    """Returns an iterator over `items` that computes `buffer_size` of them ahead on another thread, starting now.

    DuckDB streams ordered rows on one thread, so the parallelism comes from pipelining the stages. No item may be None.
    """
    executor = ThreadPoolExecutor(1)
    futures = deque(executor.submit(next, items, None) for _ in range(buffer_size))

    def iterate_results() -> Iterator[Item]:
        try:
            while (item := futures.popleft().result()) is not None:
                futures.append(executor.submit(next, items, None))
                yield item
        finally:
            executor.shutdown(cancel_futures=True)

    return iterate_results()

"""Reads Parquet files and DataFrames, and casts their typed values to the text that a CSV file would hold."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from fmzoo.core.errors import InputError
from fmzoo.core.normalization import format_utc_offset, parse_utc_offset
from fmzoo.core.schema import LIST_SEPARATOR
from fmzoo.tables.table import HEAD_ROW_COUNT, Table, connect_database, quote_literal, quote_path

if TYPE_CHECKING:
    import pandas as pd

# SQL templates by DuckDB type id, for the types that need more than a cast to VARCHAR.
TEXT_CAST_TEMPLATES = {
    "blob": "decode({})",
    "float": "nullif({}::VARCHAR, 'nan')",
    "double": "nullif({}::VARCHAR, 'nan')",
    "interval": "epoch({})::VARCHAR",
    "time with time zone": "{}::TIME::VARCHAR",  # Arrow marks every time of day as UTC.
}
MAX_STRUCT_MEMBERS = 100
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def is_parquet(path: Path) -> bool:
    """Returns whether the file starts with Parquet's magic bytes."""
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def open_parquet(path: Path, row_range: range | None = None) -> Table:
    """Opens a Parquet file, or only the rows in `row_range`. Each struct member is a column, named `struct.member`."""
    import pyarrow.parquet

    source_sql = f"read_parquet({quote_path(path)}, hive_partitioning=false)"
    with connect_database([Table(str(path), [], source_sql)]) as database:
        duckdb_types = database.sql(f"FROM {source_sql}").types
    # Only the Arrow schema preserves time zones, durations and duplicate column names.
    fields = list(pyarrow.parquet.read_schema(path))
    if row_range:
        start, stop = row_range.start, row_range.stop
        if hides_row_numbers(fields):
            source_sql = f"(FROM {source_sql} LIMIT {len(row_range)} OFFSET {start})"
        else:
            source_sql = f"(FROM {source_sql} WHERE file_row_number >= {start} AND file_row_number < {stop})"
    columns = [
        column
        for index, (field, duckdb_type) in enumerate(zip(fields, duckdb_types, strict=True))
        for column in _flatten_column(field.name.strip(), f"c{index}", duckdb_type, field.type)
    ]
    header = ["" if name.startswith("__index_level_") else name for name, _ in columns]  # An unnamed pandas index.
    relation_sql = _build_relation_sql(source_sql, len(duckdb_types), [text_sql for _, text_sql in columns])
    duration_columns = [field.name.strip() for field in fields if pa.types.is_duration(field.type)]
    return Table(str(path), header, relation_sql, duration_columns=duration_columns)


def hides_row_numbers(fields: Iterable[pa.Field]) -> bool:
    """Returns whether one of a Parquet file's `fields` shadows DuckDB's virtual column `file_row_number`."""
    return any(field.name.lower() == "file_row_number" for field in fields)


def open_frame(frame: Any) -> Table:
    """Opens a pandas DataFrame, without its index.

    Raises:
        InputError: If `frame` is not a DataFrame or has no columns.
    """
    if not hasattr(frame, "set_axis") or frame.ndim != 2 or not len(frame.columns):
        raise InputError(f"expected a file's path or a DataFrame with columns, not a {type(frame).__name__}")
    frame = _expand_dictionaries(frame)
    header = [str(name).strip() for name in frame.columns]
    columns = (_normalize_series_dtype(column.reset_index(drop=True)) for _, column in frame.items())
    normalized_frame = type(frame)({f"c{index}": column for index, column in enumerate(columns)})
    view_name = f"frame_{id(normalized_frame)}"
    with connect_database() as database:
        duckdb_types = database.from_df(normalized_frame).types
        expressions = [_build_text_sql(f"c{index}", duckdb_type) for index, duckdb_type in enumerate(duckdb_types)]
    duration_columns = [name for name, (_, column) in zip(header, frame.items(), strict=True) if _has_durations(column)]
    return Table(
        "the DataFrame",
        header,
        _build_relation_sql(view_name, len(expressions), expressions),
        [lambda database: database.register(view_name, normalized_frame)],
        frame=frame,
        duration_columns=duration_columns,
    )


def write_parquet(table: Table, path: Path) -> None:
    """Writes the named columns of `table`, as text, to the Parquet file `path`."""
    import pyarrow.parquet

    with connect_database([table]) as database:
        columns_sql = ", ".join(map(table.get_column_sql, table.columns))
        relation = database.sql(f"SELECT {columns_sql} FROM {table.relation_sql}")
        pyarrow.parquet.write_table(relation.to_arrow_table().rename_columns(table.columns), path)


def _build_relation_sql(source_sql: str, source_column_count: int, expressions: Sequence[str]) -> str:
    """Returns a subquery that selects `expressions` over the source's columns c0, c1, ..., with NULL for ''."""
    columns_sql = ", ".join(f"nullif({expression}, '') AS c{index}" for index, expression in enumerate(expressions))
    aliases_sql = ", ".join(f"c{index}" for index in range(source_column_count))
    return f"(SELECT {columns_sql} FROM {source_sql} typed({aliases_sql}))"


def _build_text_sql(value_sql: str, duckdb_type: Any) -> str:
    """Returns SQL that casts a value to text. The items of a list are joined with `LIST_SEPARATOR`."""
    if duckdb_type.id in ("list", "array"):
        items_sql = f"list_transform({value_sql}, lambda item: {_build_text_sql('item', duckdb_type.children[0][1])})"
        return f"list_aggregate({items_sql}, 'string_agg', '{LIST_SEPARATOR}')"
    return TEXT_CAST_TEMPLATES.get(duckdb_type.id, "{}::VARCHAR").format(value_sql)


def _flatten_column(name: str, value_sql: str, duckdb_type: Any, arrow_type: pa.DataType) -> Iterator[tuple[str, str]]:
    """Yields the name and SQL for the text of a column, or of each member of a struct. A duration is in seconds."""
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if duckdb_type.id == "struct":
        for index, ((_, member_type), member) in enumerate(zip(duckdb_type.children, arrow_type, strict=True), 1):
            member_sql = f"struct_extract_at({value_sql}, {index})"
            yield from _flatten_column(f"{name}.{member.name}", member_sql, member_type, member.type)
    elif pa.types.is_duration(arrow_type):
        yield name, f"({value_sql} / {TICKS_PER_SECOND[arrow_type.unit]})::VARCHAR"
    elif time_zone := getattr(arrow_type, "tz", None):
        yield name, _build_local_time_sql(value_sql, time_zone)
    else:
        yield name, _build_text_sql(value_sql, duckdb_type)


def _build_local_time_sql(value_sql: str, time_zone: str) -> str:
    """Returns SQL that formats a UTC timestamp, as Parquet stores it, as local time in `time_zone` with its offset."""
    if (minutes := parse_utc_offset(time_zone)) is not None:
        return f"(timezone('UTC', {value_sql}) + to_minutes({minutes}))::VARCHAR || '{format_utc_offset(minutes)}'"
    local_time_sql = f"timezone({quote_literal(time_zone)}, {value_sql})"
    minutes_sql = f"((epoch({local_time_sql}) - epoch({value_sql})) / 60)::INT"
    sign_sql = f"if({minutes_sql} < 0, '-', '+')"
    offset_sql = f"printf('%s%02d:%02d', {sign_sql}, abs({minutes_sql}) // 60, abs({minutes_sql}) % 60)"
    return f"{local_time_sql}::VARCHAR || {offset_sql}"


def _expand_dictionaries(frame: "pd.DataFrame") -> "pd.DataFrame":
    """Replaces each column of dictionaries with one column for each key, like a Parquet struct."""
    import pandas as pd

    def expand_column(name: object, column: pd.Series) -> pd.DataFrame:
        if not _is_struct_column(column):
            return column.to_frame(name).reset_index(drop=True)
        members = pd.DataFrame([value if isinstance(value, dict) else {} for value in column], dtype=object)
        return _expand_dictionaries(members.add_prefix(f"{name}."))

    if not any(_is_struct_column(column) for _, column in frame.items()):
        return frame
    return pd.concat([expand_column(name, column) for name, column in frame.items()], axis=1)


def _is_struct_column(column: "pd.Series") -> bool:
    """Returns whether `column` holds dictionaries with few distinct keys. With more they are maps, and stay text."""
    if not _has_objects(column, dict):
        return False
    return len({key for value in column if isinstance(value, dict) for key in value}) <= MAX_STRUCT_MEMBERS


def _has_durations(column: "pd.Series") -> bool:
    return column.dtype.kind == "m" or _has_objects(column, timedelta)


def _has_objects(column: "pd.Series", object_type: type) -> bool:
    """Returns whether the first non-missing value in the first `HEAD_ROW_COUNT` is a Python object of `object_type`."""
    return column.dtype == object and isinstance(next(iter(column.iloc[:HEAD_ROW_COUNT].dropna()), None), object_type)


def _normalize_series_dtype(column: "pd.Series") -> "pd.Series":
    """Converts `column` for DuckDB, which infers the type of objects from a sample and lacks some pandas dtypes."""
    import pandas as pd

    if isinstance(column.dtype, pd.DatetimeTZDtype):
        return _format_local_times(column)
    if _has_durations(column):
        return pd.to_timedelta(column).dt.total_seconds()
    if column.dtype.kind in "biufM" and not isinstance(column.dtype, pd.SparseDtype):
        return column
    has_lists = any(map(pd.api.types.is_list_like, column.dropna().head(1)))
    return column if has_lists else column.astype(object).astype("string")


def _format_local_times(column: "pd.Series") -> "pd.Series":
    """Formats timezone-aware timestamps as local time with the UTC offset. `strftime` would run Python for each row."""
    local_times = column.dt.tz_localize(None)
    minutes = ((local_times - column.dt.tz_convert(None)).dt.total_seconds() // 60).fillna(0).astype(int)
    offsets = minutes.map({value: format_utc_offset(value) for value in minutes.unique()})
    strings = pc.binary_join_element_wise(pa.array(local_times).cast(pa.string()), pa.array(offsets, pa.string()), "")
    return strings.to_pandas().astype("string")

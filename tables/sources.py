"""Opens a user's sources (files, directories and DataFrames) as tables, with their side tables joined."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard, Union
from urllib.parse import unquote

from fmzoo.core import filesystem
from fmzoo.core.config import ReadingConfig, SideTable
from fmzoo.core.errors import InputError, format_list, format_option
from fmzoo.core.object_stores import is_remote, validate_uri
from fmzoo.tables.formats import open_file
from fmzoo.tables.formats.columnar import open_frame
from fmzoo.tables.formats.delimited import restore_empty_rows
from fmzoo.tables.joins import Join, describe_side_table_setting
from fmzoo.tables.remote_files import open_remote_file
from fmzoo.tables.stored_side_tables import StoredSideTable
from fmzoo.tables.table import Table, build_union_sql, quote_literal

if TYPE_CHECKING:
    import pandas as pd

Source = Union[str, os.PathLike[str], "pd.DataFrame"]
Sources = Source | Sequence[Source]

MAX_MERGED_FILES = 100
# Backup, lock and partial-download files. `a.csv.part` is a partial download, but `0.part` may be data.
BACKUP_NAME = re.compile(
    r"(?i).*(~|\.(bak|backup|save|sw[po])|\.[a-z]{2,8}\.(old|orig|tmp|part|crdownload))|#.*#|~\$.*"
)


class FileSlice(NamedTuple):
    """A file, or a range of its rows.

    Attributes:
        path: A local path or a URL.
        partition: The column values in its Hive-style directory names, such as `day=7`.
        rows: The rows to read from a Parquet file, or None for all.
    """

    path: str
    partition: Mapping[str, str] = {}
    rows: range | None = None

    @classmethod
    def from_directory_entry(cls, directory: str, path: str) -> "FileSlice | None":
        """Returns the file `path` under `directory`, or None if it is hidden, a backup or a marker like `_SUCCESS`."""
        names = os.path.relpath(path, directory).split("/")
        if any(name.startswith((".", "_")) or BACKUP_NAME.fullmatch(name) for name in names):
            return None
        assignments = (name.split("=", 1) for name in names[:-1] if "=" in name)
        return cls(path, {unquote(column): unquote(value) for column, value in assignments})


def is_path(source: object) -> TypeGuard[str | os.PathLike[str]]:
    """Returns whether `source` is a path or a URL, rather than a DataFrame."""
    return isinstance(source, (str, os.PathLike))


def to_absolute_path(source: Any, base_directory: str = "") -> str:
    """Expands `~` in the path `source`, and normalizes it relative to `base_directory`. A URI is validated."""
    validate_uri(source)
    path = source if is_remote(source) else posixpath.join(base_directory, Path(source).expanduser())
    return path.rstrip("/") if is_remote(path) else os.path.normpath(Path(path).absolute())


def to_source_list(sources: Sources | None) -> list[Source]:
    """Converts None, one source, or a list or tuple of sources to a list."""
    if sources is None:
        return []
    return list(sources) if isinstance(sources, (list, tuple)) else [sources]


def list_file_slices(source: str | os.PathLike[str]) -> list[FileSlice]:
    """Returns the file `source`, or the data files under that directory, sorted and each once despite symbolic links.

    Raises:
        InputError: If the directory has no data files, or a remote `source` does not exist.
    """
    if is_remote(source):
        return _list_remote_slices(str(source))
    path = Path(source).expanduser()
    if not path.is_dir():
        return [FileSlice(str(path))]
    real_directory = path.resolve()

    def is_linked(file_slice: FileSlice) -> bool:
        return Path(file_slice.path).resolve() != real_directory / Path(file_slice.path).relative_to(path)

    entries = (FileSlice.from_directory_entry(str(path), str(file)) for file in _walk_directory(path))
    # A file's real path is preferred to a link's, because it may name the partition.
    file_slices = deduplicate_slices(sorted(filter(None, entries), key=is_linked))
    if not file_slices:
        raise InputError(f"{path} is a directory with no files in it; give the path of a table")
    return sorted(file_slices, key=lambda file_slice: Path(file_slice.path))


def deduplicate_slices(file_slices: Sequence[FileSlice]) -> list[FileSlice]:
    """Returns the first of `file_slices` for each distinct file, after resolving symbolic links."""
    slices_by_real_path: dict[str, FileSlice] = {}
    for file_slice in file_slices:
        real_path = file_slice.path if is_remote(file_slice.path) else os.path.realpath(file_slice.path)
        slices_by_real_path.setdefault(real_path, file_slice)
    return list(slices_by_real_path.values())


def _list_remote_slices(uri: str) -> list[FileSlice]:
    if not (info := filesystem.get_file_info(uri)):
        raise InputError(f"{uri} does not exist; give the path of a table")
    if info["type"] != "directory":
        return [FileSlice(uri)]
    names = sorted((name for name, state in filesystem.list_file_states(uri).items() if state.size), key=Path)
    file_slices = [FileSlice.from_directory_entry(uri, posixpath.join(uri, name)) for name in names]
    if not any(file_slices):
        raise InputError(f"{uri} is a directory with no files in it; give the path of a table")
    return list(filter(None, file_slices))


def _walk_directory(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields the nonempty files and broken links under `directory`. Follows symbolic links, except to an ancestor."""
    real_directory = directory.resolve()
    if any(ancestor.is_relative_to(real_directory) for ancestor in ancestors):
        return
    for path in sorted(directory.iterdir()):
        if path.is_dir():
            if not path.name.startswith((".", "_")):
                yield from _walk_directory(path, (*ancestors, real_directory))
        elif not path.exists() or path.stat().st_size:
            yield path


class TableReader:
    """Opens sources as tables, and joins side tables to them.

    Args:
        config: The reading options and the side tables.
        frames: Further side tables, as DataFrames.
        input_columns: The input columns of a model that will score the rows. If set, empty rows and repeated files are
            kept, so that there is one score for each input row.
        stored_side_tables: A model's side tables, which supply those of their columns that a table still lacks.
    """

    def __init__(
        self,
        config: ReadingConfig | None = None,
        frames: Sequence["pd.DataFrame"] = (),
        input_columns: Collection[str] = (),
        stored_side_tables: Sequence[StoredSideTable] = (),
    ) -> None:
        self.config = config = config or ReadingConfig()
        self.input_columns, self.stored_side_tables = input_columns, stored_side_tables
        self._side_tables = [(open_side_table(side_table, config), side_table.key) for side_table in config.join]
        self._side_tables += [(open_frame(frame), ()) for frame in frames]
        self._joins: list[Join] = []

    def open_tables(self, sources: Sources) -> list[Table]:
        """Returns a joined table for each DataFrame in `sources`, and for each run of files with the same layout."""
        return [self._join_side_tables(table, self._side_tables) for table in self._open_unjoined(sources)]

    def open_concatenated(self, sources: Sources) -> Table:
        """Returns the rows of all `sources` as one joined table, with the columns of the first."""
        return self._join_side_tables(_concatenate_tables(self._open_unjoined(sources)), self._side_tables)

    def open_entities(self, sources: Sources) -> Table:
        """Returns a table of users or items, joined to each side table of which it has some columns but not all.

        If `sources` is the file of a side table, it is read with that side table's settings.
        """
        path = to_absolute_path(sources) if is_path(sources) else None
        same_file_table = next((side_table for side_table, _ in self._side_tables if side_table.name == path), None)
        table = same_file_table or _concatenate_tables(self._open_unjoined(sources))
        joinable_tables = [
            (side_table, key)
            for side_table, key in self._side_tables
            if 0 < sum(bool(table.match_column_name(name)) for name in side_table.columns) < len(side_table.columns)
        ]
        return self._join_side_tables(table, joinable_tables)

    def open_slices(self, file_slices: Sequence[FileSlice]) -> list[Table]:
        """Returns a joined table for each run of `file_slices` with the same layout."""
        tables = _merge_consecutive_files(map(self._open_file, file_slices))
        return [self._join_side_tables(table, self._side_tables) for table in tables]

    def list_joins(self) -> list[Join]:
        """Returns each side table's join to the first table that `open_tables` or `open_slices` has opened."""
        return self._joins[: len(self._side_tables)]

    def describe_joins(self, *, must_match: bool = False) -> list[str]:
        """Returns a line for each joined side table, with the number of rows opened so far that have no match in it.

        Raises:
            InputError: If `must_match` is set and no row has a match in some side table.
        """
        lines = []
        for side_table, _ in self._side_tables:
            if not (joins := [join for join in self._joins if join.side_table is side_table]):
                continue
            row_count, unmatched_count = map(sum, zip(*(join.count_unmatched_rows() for join in joins), strict=True))
            key = format_list(joins[0].key)
            if must_match and 0 < row_count == unmatched_count:
                raise InputError(f"no row has a match on {key} in {side_table.name}; compare the two files' keys")
            file_name = Path(side_table.name).name
            lines.append(f"Joined {file_name} on {key}: {unmatched_count:,} of {row_count:,} rows found no match")
        return lines

    def _open_unjoined(self, sources: Sources) -> list[Table]:
        """Like `open_tables`, without the side tables. A source may also be a `FileSlice`."""
        tables, opened_paths = list[Table](), set[str]()
        for source in to_source_list(sources):
            if isinstance(source, FileSlice):
                tables.append(self._open_file(source))
                continue
            if not is_path(source):
                tables.append(open_frame(source))
                continue
            for file_slice in list_file_slices(source):
                real_path = os.path.realpath(file_slice.path)
                # A file that is listed twice for scoring must yield its scores twice.
                if self.input_columns or real_path not in opened_paths:
                    tables.append(self._open_file(file_slice))
                opened_paths.add(real_path)
        if not tables:
            raise InputError("there is nothing to read; give a file or a DataFrame")
        return list(_merge_consecutive_files(tables))

    def _open_file(self, file_slice: FileSlice) -> Table:
        if is_remote(file_slice.path):
            table = open_remote_file(file_slice.path, self.config, file_slice.rows)
        else:
            table = open_file(Path(file_slice.path), self.config, file_slice.rows)
        if self.input_columns:
            table = restore_empty_rows(table, self.input_columns)
        return _add_partition_columns(table, file_slice.partition)

    def _join_side_tables(self, table: Table, side_tables: Sequence[tuple[Table, Sequence[str]]]) -> Table:
        """Joins each (side table, key) pair to `table`, validating each key once, and sets the date order."""
        for side_table, key in side_tables:
            join = Join.from_tables(table, side_table, key)
            if not any(previous.side_table is side_table and previous.key == join.key for previous in self._joins):
                join.validate_unique_keys()
            self._joins.append(join)
            table = join.build_table()
        for stored in self.stored_side_tables:
            present_names = [name for name in stored.columns if table.match_column_name(name)]
            if present_names != stored.columns and all(map(table.match_column_name, stored.key)):
                side_table = stored.open_table().rename_columns(dict.fromkeys(present_names, ""))
                table = Join(table, side_table, stored.key).build_table()
        return replace(table, date_order=self.config.date_order)


def open_table(source: Sources) -> Table:
    """Opens `source` as one table, with the default reading options."""
    return TableReader().open_concatenated(source)


def open_side_table(side_table: SideTable, config: ReadingConfig) -> Table:
    """Opens `side_table` with the decimal mark and the default encoding of `config`. Its `columns` replace any header.

    Raises:
        InputError: If the file cannot be read, or its `columns` omit or reorder those of its header.
    """
    path, columns = side_table.file, side_table.columns
    if re.search(r":[^/]+=[^/]+$", path) and not is_remote(path) and not Path(path).exists():
        raise InputError(
            f"{path}: join keys with different names are not supported; rename the key in one of the two files"
        )
    reader = TableReader(replace(config, columns=columns, encoding=side_table.encoding or config.encoding, join=()))
    try:
        table = reader.open_concatenated(path)
    except InputError as error:
        # The option applies only to the main table. The leading space protects a path such as `/columns=3/`.
        message = str(error).replace(f" {format_option('columns')}", f" {describe_side_table_setting('columns')}")
        raise InputError(message) from None
    if not columns or set(map(table.match_column_name, columns)) == set(table.columns):
        return table
    new_names = dict(zip(table.header, columns, strict=False))
    is_reordered = any(table.match_column_name(new_name) not in (None, name) for name, new_name in new_names.items())
    if len(columns) != len(table.header) or is_reordered:
        raise InputError(
            f"{table.name} has the header {format_list(table.header)}, but its `columns` are {format_list(columns)}; "
            "name every column in the header's order, or omit `columns`"
        )
    return table.rename_columns(new_names)


def _add_partition_columns(table: Table, partition: Mapping[str, str]) -> Table:
    """Appends a constant column for each entry of `partition` that `table` lacks."""
    added_values = {name: value for name, value in partition.items() if not table.match_column_name(name)}
    if not added_values:
        return table
    columns_sql = ", ".join(
        f"nullif({quote_literal(value)}, '__HIVE_DEFAULT_PARTITION__') AS c{index}"
        for index, value in enumerate(added_values.values(), len(table.header))
    )
    return replace(
        table,
        header=[*table.header, *added_values],
        relation_sql=f"(SELECT *, {columns_sql} FROM {table.relation_sql})",
        partition_columns=list(added_values),
    )


def _merge_consecutive_files(tables: Iterable[Table]) -> Iterator[Table]:
    """Concatenates each run of files with the same layout. Planning a query costs more than reading a small file."""

    def get_layout(table: Table) -> object:
        if table.frame is not None:
            return table  # Tables compare by identity, so a DataFrame is never merged.
        return table.header, table.number_formats, table.feature_types, table.date_order_hints, table.partition_columns

    for _, group in groupby(tables, get_layout):
        while members := list(islice(group, MAX_MERGED_FILES)):
            if len(members) == 1:
                yield members[0]
                continue
            relation_sql = f"({' UNION ALL '.join(f'FROM {member.relation_sql}' for member in members)})"
            view_creators = [creator for member in members for creator in member.view_creators]
            yield replace(members[0], relation_sql=relation_sql, view_creators=view_creators, members=members)


def _concatenate_tables(tables: Sequence[Table]) -> Table:
    """Returns the rows of all `tables`, with the columns and the number formats of the first."""
    first_table = tables[0]
    if len(tables) == 1:
        return first_table
    has_decimal_comma = any(map(first_table.has_decimal_comma, first_table.columns))
    for table in tables:
        if any(map(table.has_decimal_comma, table.columns)) != has_decimal_comma:
            raise InputError(
                f"only one of {first_table.name} and {table.name} has decimal commas; use the same decimal mark in both"
            )
    return replace(
        first_table,
        header=first_table.columns,
        relation_sql=build_union_sql(tables, lambda table: map(table.get_column_sql, first_table.columns)),
        view_creators=[creator for table in tables for creator in table.view_creators],
        frame=None,
        members=(),
    )

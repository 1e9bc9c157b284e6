"""Opens a file in an object store as a table, from a local copy of only the bytes that its rows need."""

import os
import posixpath
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fmzoo.core import filesystem
from fmzoo.core.config import ReadingConfig
from fmzoo.core.errors import InputError
from fmzoo.tables.formats import open_file
from fmzoo.tables.formats.columnar import hides_row_numbers
from fmzoo.tables.table import Table

PARQUET_MAGIC_BYTES, PARQUET_TRAILER_BYTES = 4, 8


def open_remote_file(uri: str, config: ReadingConfig, row_range: range | None = None) -> Table:
    """Like `open_file`. The local copy, which every pass over the table reads, is deleted with the table."""
    directory = tempfile.TemporaryDirectory(prefix="fmzoo-")
    path = Path(directory.name, posixpath.basename(uri))
    if row_range and uri.lower().endswith(".parquet"):
        _download_byte_ranges(uri, path, row_range)
    else:
        filesystem.copy_file(uri, str(path))
    try:
        table = open_file(path, config, row_range)
    except InputError as error:
        raise InputError(str(error).replace(str(path), uri)) from None
    return replace(table, name=uri, view_creators=[*table.view_creators, lambda _: directory])


def _download_byte_ranges(uri: str, path: Path, row_range: range) -> None:
    """Writes a sparse copy of a Parquet file, with its footer and the row groups that overlap `row_range`."""
    with filesystem.open_file(uri) as source, path.open("wb") as target:
        for start, stop in _list_byte_ranges(uri, source.seek(0, os.SEEK_END), row_range):
            source.seek(start)
            target.seek(start)
            for offset in range(start, stop, filesystem.BLOCK_BYTES):
                target.write(source.read(min(filesystem.BLOCK_BYTES, stop - offset)))


def _list_byte_ranges(uri: str, file_size: int, row_range: range) -> Iterator[tuple[int, int]]:
    parquet_file = filesystem.open_parquet_file(uri)
    if hides_row_numbers(parquet_file.schema_arrow):  # DuckDB then skips no row group.
        yield 0, file_size
        return
    metadata, first_row = parquet_file.metadata, 0
    yield 0, PARQUET_MAGIC_BYTES
    for row_group in map(metadata.row_group, range(metadata.num_row_groups)):
        if first_row < row_range.stop and row_range.start < first_row + row_group.num_rows:
            chunks = list(map(row_group.column, range(row_group.num_columns)))
            starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
            stops = [start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True)]
            yield min(starts), max(stops)
        first_row += row_group.num_rows
    yield file_size - metadata.serialized_size - PARQUET_TRAILER_BYTES, file_size

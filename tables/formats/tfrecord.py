"""Reads TFRecord files of `tf.Example` without TensorFlow, which takes seconds to import."""

import io
import struct
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING

import google_crc32c

from fmzoo.core.errors import InputError
from fmzoo.core.schema import LIST_SEPARATOR
from fmzoo.tables.formats.text import open_binary
from fmzoo.tables.table import Database, Table, quote_path

if TYPE_CHECKING:
    import pyarrow as pa

DECODE_BATCH_SIZE = 16_384
# A record is its length (8 bytes), the length's checksum (4), its payload, and the payload's checksum (4).
HEADER_BYTES = 12


def is_tfrecord(first_bytes: bytes) -> bool:
    """Returns whether a file that starts with `first_bytes` holds records, uncompressed or compressed with zlib."""
    with suppress(zlib.error):
        if _is_record_header(zlib.decompressobj().decompress(first_bytes, HEADER_BYTES)):
            return True
    return _is_record_header(first_bytes[:HEADER_BYTES])


def open_tfrecord(path: Path) -> Table:
    """Returns a table with a column for each feature of any record, backed by temporary Parquet files.

    Raises:
        InputError: If a record is corrupt, is not a `tf.Example`, or has bytes that are not UTF-8.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    directory = tempfile.TemporaryDirectory(prefix="fmzoo-")  # `create_view` keeps it alive.
    sql_names: dict[str, str] = {}
    for index, batch in enumerate(_decode_batches(path)):
        batch_names = [sql_names.setdefault(name, f"c{len(sql_names)}") for name in batch.schema.names]
        try:
            columns = [*map(_join_list_values, batch.columns), pa.nulls(len(batch), pa.string())]
        except pa.ArrowInvalid:
            raise InputError(f"{path} has a feature whose bytes are not UTF-8 text; encode it as UTF-8") from None
        # The padding column preserves the row count of a batch in which no record has a feature.
        pq.write_table(pa.table(columns, [*batch_names, "padding"]), Path(directory.name, f"{index:08}.parquet"))
    view_name = f"records_{id(directory)}"

    def create_view(database: Database) -> None:
        paths_sql = ", ".join(map(quote_path, sorted(Path(directory.name).iterdir())))
        columns_sql = ", ".join(sql_names.values()) or "padding"
        database.execute(
            f"CREATE VIEW {view_name} AS SELECT {columns_sql} FROM read_parquet([{paths_sql}], union_by_name=true)"
        )

    return Table(str(path), list(sql_names), view_name, [create_view])


def _join_list_values(lists: "pa.Array") -> "pa.Array":
    """Joins the values of each list with `LIST_SEPARATOR`. An empty result is null."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if lists.null_count == len(lists):
        return pa.nulls(len(lists), pa.string())
    strings = pc.binary_join(lists.cast(pa.large_list(pa.string())), LIST_SEPARATOR)
    return pc.if_else(pc.equal(strings, ""), None, strings)


def _decode_batches(path: Path) -> Iterator["pa.RecordBatch"]:
    """Yields batches of `DECODE_BATCH_SIZE` examples, with a list column for each feature."""
    import pyarrow  # noqa: F401  The decoder needs it imported to return its result.
    from tfx_bsl.coders.example_coder import ExamplesToRecordBatchDecoder

    records = _read_records(path)
    while batch := list(islice(records, DECODE_BATCH_SIZE)):
        try:
            yield ExamplesToRecordBatchDecoder().DecodeBatch(batch)
        except RuntimeError as error:
            raise InputError(f"{path} does not hold tf.Example records with consistent types: {error}") from None


def _read_records(path: Path) -> Iterator[bytes]:
    """Yields each record's payload, after verifying both of its checksums."""
    with _open_decompressed(path) as file:
        while header := file.read(HEADER_BYTES):
            payload = file.read(int.from_bytes(header[:8], "little")) if _is_record_header(header) else None
            if payload is None or file.read(4) != _compute_checksum(payload):
                raise InputError(f"{path} has a corrupt or truncated record; copy it again")
            yield payload


@contextmanager
def _open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Opens a TFRecord file that is uncompressed, or compressed with gzip or zlib."""
    with open_binary(path) as file:
        starts_with_record = _is_record_header(file.read(HEADER_BYTES))
        file.seek(0)
        if starts_with_record:
            yield file
            return
        # The standard library has no file object for a zlib stream.
        with tempfile.TemporaryFile() as decompressed_file:
            decompressor = zlib.decompressobj()
            while block := file.read(io.DEFAULT_BUFFER_SIZE):
                decompressed_file.write(decompressor.decompress(block))
            if not decompressor.eof:
                raise InputError(f"{path} is a truncated zlib file; copy it again")
            decompressed_file.seek(0)
            yield decompressed_file


def _is_record_header(header: bytes) -> bool:
    """Returns whether `header` is a length followed by its checksum."""
    return len(header) == HEADER_BYTES and header[8:] == _compute_checksum(header[:8])


def _compute_checksum(content: bytes) -> bytes:
    """Returns the masked CRC-32C that TFRecord uses."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

"""Detects a file's format from its first bytes, and opens it as a `Table`."""

from pathlib import Path

from fmzoo.core.config import ReadingConfig
from fmzoo.tables.formats.columnar import is_parquet, open_parquet
from fmzoo.tables.formats.delimited import open_delimited
from fmzoo.tables.formats.libfm import detect_sparse_type, open_libfm
from fmzoo.tables.formats.text import TextFile, open_binary
from fmzoo.tables.formats.tfrecord import is_tfrecord, open_tfrecord
from fmzoo.tables.formats.unsupported import SIGNATURE_BYTES, reject_unsupported_format, validate_regular_file
from fmzoo.tables.table import Table


def open_file(path: Path, config: ReadingConfig, row_range: range | None = None) -> Table:
    """Opens a TFRecord, Parquet, libFM or delimited text file.

    Args:
        path: The file.
        config: The encoding, column names and decimal mark of a text file.
        row_range: The rows to read from a Parquet file. Other formats ignore it.

    Raises:
        InputError: If the file is missing, malformed or in an unsupported format.
    """
    validate_regular_file(path)
    with open_binary(path) as file:
        first_bytes = file.read(SIGNATURE_BYTES)
    if is_tfrecord(first_bytes):
        return open_tfrecord(path)
    reject_unsupported_format(path, first_bytes)
    if is_parquet(path) or path.suffix.lower() == ".parquet":
        return open_parquet(path, row_range)
    text_file = TextFile(path, config.encoding)
    if sparse_type := detect_sparse_type(text_file.head_lines):
        return open_libfm(text_file, sparse_type)
    return open_delimited(text_file, config.columns, config.decimal)

"""Reads and writes the Examples artifact.

fmzoo's ExampleGen writes Parquet in which each value is a one-element list or null, the form that TFX's standard
components read. The `tf.Example` records of another ExampleGen can be read too.
"""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from tfx.components.util import examples_utils
from tfx.proto import example_gen_pb2
from tfx.types import artifact_utils
from tfx.types.standard_artifacts import Examples

from fmzoo.core import filesystem
from fmzoo.core.schema import FeatureSchema
from fmzoo.tables.batching import combine_batches
from fmzoo.tables.reader import READ_BATCH_SIZE
from fmzoo.tables.sources import open_table
from fmzoo.tables.split_hash import read_batches_with_split_hash
from fmzoo.transform.ops import hash_strings

TRAIN, EVAL = "train", "eval"
SIDE_TABLES_DIRECTORY = "side_tables"
# The artifact's properties: 1 if the validation rows were held out of the training files, and warnings as JSON.
IS_HELD_OUT, SIDE_TABLE_WARNINGS = "is_held_out", "side_table_warnings"


class RowGroupRef(NamedTuple):
    """One row group of a Parquet file or, if `row_group` is None, an entire file of `tf.Example` records."""

    uri: str
    row_group: int | None

    def read_batches(self, schema: FeatureSchema) -> Iterator[pa.RecordBatch]:
        """Yields the rows with the types of `schema`, a numeric label and the `SPLIT_HASH` column."""
        if self.row_group is not None:
            yield from self.read_columns(None)
            return
        with filesystem.download_to_temporary_path(self.uri) as path:
            table = open_table(path)
            has_times = bool(schema.time and table.match_column_name(schema.time))
            yield from read_batches_with_split_hash([table], schema, hash_strings, is_time_split=has_times)

    def read_columns(self, names: list[str] | None) -> Iterator[pa.RecordBatch]:
        """Yields the columns `names` of a Parquet row group, or all of its columns for None."""
        table = filesystem.open_parquet_file(self.uri).read_row_group(self.row_group, names)
        return map(unnest_columns, table.combine_chunks().to_batches())


def get_split_uri(examples: Examples, split: str) -> str:
    """Returns the directory of `split` in an artifact that has splits."""
    return artifact_utils.get_split_uri([examples], split)


def list_catalog_splits(examples: Examples) -> list[str]:
    """Returns the splits that come from the training files. The export has their users, items and events."""
    return [TRAIN, EVAL] if examples.get_int_custom_property(IS_HELD_OUT) else [TRAIN]


def count_catalog_rows(examples: Examples) -> int | None:
    """Returns the number of rows that come from the training files, or None for `tf.Example` records."""
    if not is_parquet_artifact(examples):
        return None
    directories = [get_split_uri(examples, split) for split in list_catalog_splits(examples)]
    uris = [posixpath.join(directory, name) for directory in directories for name in filesystem.list_files(directory)]
    return sum(filesystem.open_parquet_file(uri).metadata.num_rows for uri in uris)


def is_parquet_artifact(examples: Examples) -> bool:
    """Whether `examples` holds Parquet, and not `tf.Example` records."""
    return examples_utils.get_payload_format(examples) == example_gen_pb2.FORMAT_PARQUET


def list_split_row_groups(examples: Examples, split: str) -> list[RowGroupRef]:
    """Returns the row groups of all files of `split`, in the order of the files' names."""
    directory = get_split_uri(examples, split)
    uris = [posixpath.join(directory, name) for name in filesystem.list_files(directory)]
    if not is_parquet_artifact(examples):
        return [RowGroupRef(uri, None) for uri in uris]
    return [
        RowGroupRef(uri, index) for uri in uris for index in range(filesystem.open_parquet_file(uri).num_row_groups)
    ]


def read_file_batches(uri: str) -> Iterator[pa.RecordBatch]:
    """Yields all rows of the Parquet file at `uri`, with a batch for each row group."""
    file = filesystem.open_parquet_file(uri)
    for index in range(file.num_row_groups):
        yield unnest_columns(combine_batches(file.read_row_group(index)))


def read_split(examples: Examples, split: str, schema: FeatureSchema) -> Iterator[pa.RecordBatch]:
    """Yields all rows of `split`, as `RowGroupRef.read_batches` does."""
    for row_group in list_split_row_groups(examples, split):
        yield from row_group.read_batches(schema)


@contextmanager
def open_parquet_writer(directory: str, name: str) -> Iterator[Callable[[pa.RecordBatch], None]]:
    """Yields a function that appends a batch to `directory/name.parquet`. The file is created with its first row."""
    with ExitStack() as stack:
        writers: list[pq.ParquetWriter] = []

        def write_batch(batch: pa.RecordBatch) -> None:
            if not len(batch):
                return
            nested_batch = nest_columns(batch)
            if not writers:
                path = Path(stack.enter_context(filesystem.upload_on_exit(directory)), f"{name}.parquet")
                # Compression would add 20% to the ingestion time, for files that are deleted two runs later.
                writer = pq.ParquetWriter(
                    path, nested_batch.schema, compression="none", use_dictionary=False, write_statistics=False
                )
                writers.append(stack.enter_context(writer))
            writers[0].write_batch(nested_batch, READ_BATCH_SIZE)

        yield write_batch


def nest_columns(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Wraps each value of `batch` in a one-element list. A null stays null."""

    def nest_column(column: pa.Array) -> pa.Array:
        is_null = column.is_null().to_numpy(zero_copy_only=False)
        offsets = np.concatenate([[0], np.cumsum(~is_null)]).astype(np.int32)
        return pa.ListArray.from_arrays(pa.array(offsets, mask=np.append(is_null, False)), column.drop_null())

    return pa.RecordBatch.from_arrays([nest_column(column) for column in batch.columns], batch.schema.names)


def unnest_columns(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Inverts `nest_columns`."""

    def unnest_column(column: pa.Array) -> pa.Array:
        if not column.null_count:
            return column.flatten()
        is_null = column.is_null().to_numpy(zero_copy_only=False)
        return pc.take(column.flatten(), pa.array(np.cumsum(~is_null) - 1, mask=is_null))

    return pa.RecordBatch.from_arrays([unnest_column(column) for column in batch.columns], batch.schema.names)

"""Partitions a log by a hash of the user, builds each partition's histories, and restores the rows' order.

A partition has an Arrow stream for each file of the log, with one batch, which may be empty, for each batch of that
file. So the streams of one file can be joined batch by batch.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
from pandas.util import hash_array

from fmzoo.core.schema import HISTORY_COLUMN
from fmzoo.tables.batching import combine_batches, update_columns
from fmzoo.tables.histories import EVENT_SCHEMA, HistoryIndex
from fmzoo.tables.reader import READ_BATCH_SIZE
from fmzoo.tables.table import connect_database, quote_literal, quote_path

BATCH_INDEX = pa.field("index", pa.int32())  # A row's index in its original batch.
PARTITION_SCHEMA = EVENT_SCHEMA.append(BATCH_INDEX)
HISTORY_SCHEMA = pa.schema([BATCH_INDEX, pa.field(HISTORY_COLUMN, pa.string())])


def write_partitions(batches: Iterable[pa.RecordBatch], paths: Sequence[Path]) -> None:
    """Distributes the `batches` of one file, in `EVENT_SCHEMA`, over `paths`, which has a stream for each partition."""
    with ExitStack() as stack:
        writers = [stack.enter_context(_open_stream_writer(path, PARTITION_SCHEMA)) for path in paths]
        for batch in batches:
            partition_ids = _compute_partition_ids(batch["user"], len(paths))
            order = np.argsort(partition_ids, kind="stable").astype(np.int32)
            rows = update_columns(batch.take(order), {BATCH_INDEX.name: pa.array(order)})
            offsets = np.searchsorted(partition_ids[order], np.arange(len(paths) + 1))
            for writer, start, end in zip(writers, offsets, offsets[1:], strict=False):
                writer.write_batch(rows[start:end])


def read_partition(paths: Iterable[Path]) -> Iterator[pa.RecordBatch]:
    """Yields the rows of one partition's streams, in batches that are large enough for a `HistoryIndex`."""
    batches, row_count = [], 0
    for batch in (batch for path in paths for batch in _read_stream(path)):
        batches.append(batch)
        row_count += len(batch)
        if row_count >= READ_BATCH_SIZE:
            yield combine_batches(batches)
            batches, row_count = [], 0
    if row_count:
        yield combine_batches(batches)


def write_partition_histories(index: HistoryIndex, output_paths: Mapping[Path, Path]) -> None:
    """Writes a stream of histories for each stream of `output_paths`, from which `index` was built in that order."""
    start = 0
    for path, output_path in output_paths.items():
        with _open_stream_writer(output_path, HISTORY_SCHEMA) as writer:
            for batch in _read_stream(path):
                columns = [batch[BATCH_INDEX.name], index.read_histories(start, len(batch))]
                writer.write_batch(pa.record_batch(columns, schema=HISTORY_SCHEMA))
                start += len(batch)


def join_histories(paths: Iterable[Path]) -> Iterator[pa.Array]:
    """Yields the histories of each batch of one file, from `paths`, which has a stream for each partition."""
    for batches in zip(*map(_read_stream, paths), strict=True):
        rows = combine_batches(batches)
        yield rows[HISTORY_COLUMN].take(np.argsort(rows[BATCH_INDEX.name].to_numpy(), kind="stable"))


def merge_latest_events(paths: Iterable[Path], latest_file: Path) -> None:
    """Concatenates the latest events of all partitions, in `paths`, to `latest_file`."""
    with connect_database() as database:
        database.execute(f"""COPY (FROM read_parquet([{", ".join(map(quote_path, paths))}], hive_partitioning=false))
            TO {quote_literal(str(latest_file))} (FORMAT parquet, COMPRESSION zstd)""")


def _compute_partition_ids(users: pa.Array, partition_count: int) -> np.ndarray:
    """Uses a hash that is the same in every process. The ids are int16, for which NumPy's stable sort is linear."""
    users = users.fill_null("").dictionary_encode()
    hashes = hash_array(users.dictionary.to_numpy(zero_copy_only=False), categorize=False)
    return (hashes % np.uint64(partition_count)).astype(np.int16)[users.indices.to_numpy()]


def _open_stream_writer(path: Path, schema: pa.Schema) -> pa.RecordBatchStreamWriter:
    path.parent.mkdir(parents=True, exist_ok=True)
    return pa.ipc.new_stream(str(path), schema)


def _read_stream(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        yield from pa.ipc.open_stream(file)

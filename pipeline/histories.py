"""A Beam job that adds each row's history to the Examples artifact, and stores each user's latest one there.

Its stages pass their data through files under the artifact's URI, so the workers need no shared disk. A stage deletes
nothing, so that a runner can retry it.
"""

import math
import posixpath
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import apache_beam as beam
import pyarrow as pa
from tfx.types.standard_artifacts import Examples

from fmzoo.core import filesystem
from fmzoo.core.schema import HISTORY_COLUMN, FeatureSchema
from fmzoo.pipeline.examples import (
    EVAL,
    SIDE_TABLES_DIRECTORY,
    TRAIN,
    get_split_uri,
    list_catalog_splits,
    open_parquet_writer,
    read_file_batches,
)
from fmzoo.serving.metadata import TABLES_DIRECTORY
from fmzoo.tables import history_partitions
from fmzoo.tables.batching import update_columns
from fmzoo.tables.catalog import HISTORIES_FILE
from fmzoo.tables.histories import HistoryIndex, select_event_columns
from fmzoo.tables.reader import READ_BATCH_SIZE

PARTITION_BYTES = 2**29  # Of the splits' files.
MAX_PARTITIONS = 256  # A worker has an open file for each. Beyond this, partitions grow, and their sorts spill.


class SplitFile(NamedTuple):
    """A Parquet file of a split, with an `id` that is unique among both splits, and whether it can have events."""

    id: str
    uri: str
    has_events: bool


def write_histories(
    pipeline: beam.Pipeline, examples: Examples, schema: FeatureSchema, warm_start_version: str | None
) -> None:
    """Runs the empty `pipeline` to rewrite both splits with their histories.

    These continue the stored ones of any `warm_start_version`. The rows of a validation file get histories, but are not
    part of any.
    """
    files, total_bytes = [], 0
    for split in (TRAIN, EVAL):
        directory, has_events = get_split_uri(examples, split), split in list_catalog_splits(examples)
        for name, state in filesystem.list_file_states(directory).items():
            files.append(SplitFile(f"{split}-{name}", posixpath.join(directory, name), has_events))
            total_bytes += state.size
    partition_count = min(math.ceil(total_bytes / PARTITION_BYTES), MAX_PARTITIONS)
    builder = HistoryBuilder(schema, f"{examples.uri}/.histories", partition_count)
    builder.partition_previous_events(warm_start_version)
    with pipeline:
        (
            pipeline
            | beam.Create(files)
            | "PartitionRows" >> beam.Map(builder.partition_rows)
            | "BuildHistories" >> _run_stage(builder.build_partition, range(partition_count))
            | "JoinHistories" >> _run_stage(builder.join_histories, files)
        )
    builder.merge_latest_events(f"{examples.uri}/{SIDE_TABLES_DIRECTORY}")
    for uri in [builder.directory, *(file.uri for file in files)]:
        filesystem.delete_path(uri)


@beam.ptransform_fn
def _run_stage(previous_stage: beam.PCollection, function: Callable[[Any], None], items: Sequence) -> beam.PCollection:
    """Once `previous_stage` is complete, distributes `items` over the workers and calls `function` with each."""
    return (
        previous_stage
        | beam.CombineGlobally(any).without_defaults()
        | "ListItems" >> beam.FlatMap(lambda _: items)
        | beam.Reshuffle()
        | beam.Map(function)
    )


@dataclass(frozen=True)
class HistoryBuilder:
    """The three stages of the Beam job, and the driver's steps before and after it.

    Attributes:
        schema: It has `history` and both keys.
        directory: It gets `previous/<partition>`, `rows/<partition>/<file id>`,
            `histories/<file id>/<partition>` and `latest/<partition>`.
        partition_count: The number of partitions of the users.
    """

    schema: FeatureSchema
    directory: str
    partition_count: int

    def partition_previous_events(self, version: str | None) -> None:
        """Partitions the stored histories of any `version`. The driver does so, since the workers may not reach it."""
        batches: Iterable[pa.RecordBatch] = []
        if version:
            file = filesystem.open_parquet_file(f"{version}/{TABLES_DIRECTORY}/{HISTORIES_FILE}")
            batches = file.iter_batches(READ_BATCH_SIZE)
        with filesystem.upload_on_exit(f"{self.directory}/previous") as directory:
            paths = [directory / str(partition) for partition in range(self.partition_count)]
            history_partitions.write_partitions(batches, paths)

    def partition_rows(self, file: SplitFile) -> None:
        """Distributes the users, items and times of `file` over the partitions."""
        batches = (
            select_event_columns(batch, self.schema, has_events=file.has_events)
            for batch in read_file_batches(file.uri)
        )
        with filesystem.upload_on_exit(f"{self.directory}/rows") as directory:
            paths = [directory / str(partition) / file.id for partition in range(self.partition_count)]
            history_partitions.write_partitions(batches, paths)

    def build_partition(self, partition: int) -> None:
        """Writes the histories of the rows in `partition`, and its users' latest events."""
        with (
            filesystem.download_to_temporary_path(f"{self.directory}/rows/{partition}") as rows_directory,
            filesystem.download_to_temporary_path(f"{self.directory}/previous/{partition}") as previous_file,
            filesystem.upload_on_exit(self.directory) as directory,
            # The system's temporary directory is often in memory.
            tempfile.TemporaryDirectory(dir=directory) as scratch_directory,
        ):
            row_files = sorted(rows_directory.iterdir())
            (directory / "latest").mkdir(exist_ok=True)
            index = HistoryIndex(
                history_partitions.read_partition(row_files),
                self.schema,
                Path(scratch_directory),
                latest_file=directory / "latest" / str(partition),
                previous_batches=history_partitions.read_partition([previous_file]),
            )
            history_partitions.write_partition_histories(
                index, {path: directory / "histories" / path.name / str(partition) for path in row_files}
            )

    def join_histories(self, file: SplitFile) -> None:
        """Writes a copy of `file` with its histories, beside it."""
        split_directory, name = posixpath.split(file.uri)
        with (
            filesystem.download_to_temporary_path(f"{self.directory}/histories/{file.id}") as directory,
            open_parquet_writer(split_directory, f"{Path(name).stem}-histories") as write_batch,
        ):
            histories = history_partitions.join_histories(directory.iterdir())
            for batch, batch_histories in zip(read_file_batches(file.uri), histories, strict=True):
                write_batch(update_columns(batch, {HISTORY_COLUMN: batch_histories}))

    def merge_latest_events(self, tables_uri: str) -> None:
        """Writes all users' latest events to `HISTORIES_FILE` in `tables_uri`."""
        with (
            filesystem.download_to_temporary_path(f"{self.directory}/latest") as source,
            filesystem.upload_on_exit(tables_uri) as target,
        ):
            history_partitions.merge_latest_events(sorted(source.iterdir()), target / HISTORIES_FILE)

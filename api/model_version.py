"""`ModelVersion`: a pushed version's files, and the reading and scoring of tables that all its uses share."""

import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from fmzoo.analysis.oov import OovCounter
from fmzoo.core.errors import InputError, format_list, format_option
from fmzoo.core.filesystem import download_to_temporary_path
from fmzoo.core.schema import FeatureSchema
from fmzoo.garbage_collection import reduce_garbage_collection
from fmzoo.logs import redirect_logs
from fmzoo.options import build_reading_config, get_side_frames
from fmzoo.serving.metadata import TABLES_DIRECTORY, ModelMetadata
from fmzoo.serving.versions import find_version
from fmzoo.tables.casts import build_casts
from fmzoo.tables.catalog import Catalog
from fmzoo.tables.reader import READ_BATCH_SIZE, prefetch_items, read_batches
from fmzoo.tables.sources import Sources, TableReader
from fmzoo.tables.table import Table

if TYPE_CHECKING:
    from fmzoo.serving.saved_model import SavedModel

# Limits on what is read ahead, such as while TensorFlow loads.
MAX_PREFETCHED_VALUES, MAX_PREFETCHED_BATCHES = 2**24, 16


class ModelVersion:
    """The metadata, the catalog and the SavedModel of the version at `path`. The arguments are those of `Model`."""

    def __init__(self, path: str | os.PathLike[str], *, verbose: bool = False) -> None:
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        self.path = stack.enter_context(download_to_temporary_path(find_version(path))).absolute()
        self.metadata = ModelMetadata(self.path)
        self.schema, self._run_record = self.metadata.schema, self.metadata.read_run_record()
        self.catalog, self._verbose = Catalog(self.path / TABLES_DIRECTORY, self.schema), verbose

    @cached_property
    def saved_model(self) -> "SavedModel":
        """The SavedModel. It is loaded on first use, so that a wrong column is reported before TensorFlow loads."""
        with redirect_logs(verbose=self._verbose), reduce_garbage_collection():
            from fmzoo.serving.saved_model import SavedModel

            return SavedModel(self.path)

    def create_reader(self, options: Mapping[str, Any], input_columns: Sequence[str] = ()) -> TableReader:
        """Returns a reader for the reading `options`, whose decimal mark defaults to that of training.

        Given the model's `input_columns`, it keeps empty rows and repeated files, so that each row gets a prediction.
        """
        config = build_reading_config(options)
        config = replace(config, decimal=config.decimal or self.schema.decimal)
        return TableReader(config, get_side_frames(options), input_columns, self.catalog.side_tables)

    def open_tables(self, data: Sources, options: Mapping[str, Any], *, is_labelled: bool = False) -> list[Table]:
        """Opens `data` with its side tables, and describes the joins on stderr."""
        input_columns = [] if is_labelled else [column.name for column in self.schema.table_columns]
        reader = self.create_reader(options, input_columns)
        tables = reader.open_tables(data)
        for table in tables:
            self.metadata.validate_durations(table)
        print_joins(reader)
        return tables

    def score_batches(
        self, batches: Iterable[pa.RecordBatch]
    ) -> Iterator[tuple[pa.RecordBatch, dict[str, np.ndarray]]]:
        """Yields each batch with its outputs, and then warns of columns with an excessive out-of-vocabulary rate."""
        oov_counter = OovCounter(self.schema)
        for batch in batches:
            outputs = self.saved_model.predict(batch)
            oov_counter.add_batch(batch, outputs)
            yield batch, outputs
        for warning in oov_counter.describe_excess_rates(self._run_record):
            print(warning, file=sys.stderr)

    def resolve_include_seen(self, include_seen: bool | None) -> bool:
        """Returns `include_seen`, or if it is None the setting of training."""
        return bool(self.schema.include_seen if include_seen is None else include_seen)

    def build_missing_catalog_error(self, consequence: str) -> InputError:
        """Returns the error for a call that needs the catalog. Its message ends with `consequence`."""
        return InputError(
            f"{self.path} was not trained with {format_option('user')} and {format_option('item')}, or holds only "
            f"weights, so {consequence}"
        )


def read_tables(tables: Sequence[Table], schema: FeatureSchema, *, is_labelled: bool) -> Iterator[pa.RecordBatch]:
    """Returns the batches of all `tables`, which a background thread prefetches."""
    for table in tables:  # Raises for a missing column now, and not during the iteration.
        build_casts(table, schema, include_label=is_labelled)
    batches = (batch for table in tables for batch in read_batches(table, schema, include_label=is_labelled))
    prefetch_count = np.clip(MAX_PREFETCHED_VALUES // (READ_BATCH_SIZE * len(schema.fields)), 1, MAX_PREFETCHED_BATCHES)
    return show_progress(prefetch_items(batches, prefetch_count))


def show_progress(batches: Iterator[pa.RecordBatch | pa.Table]) -> Iterator[pa.RecordBatch | pa.Table]:
    """Yields `batches`, and counts their rows in a progress bar if stderr is a terminal."""
    with tqdm(desc="scoring", unit=" rows", unit_scale=True, delay=1, leave=False, disable=None) as progress_bar:
        for batch in batches:
            yield batch
            progress_bar.update(len(batch))


def print_joins(reader: TableReader) -> None:
    """Describes the joins of `reader` on stderr."""
    for line in reader.describe_joins():
        print(line, file=sys.stderr)


def report_missing_columns(names: Sequence[str]) -> None:
    """Says on stderr that the context columns `names`, if any, count as missing."""
    if names:
        print(f"There is no column {format_list(names)}, so it counts as missing", file=sys.stderr)

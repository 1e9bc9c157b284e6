"""Converts typed Arrow batches to the NumPy arrays that the Transform graph and the SavedModel take."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import pyarrow as pa

from fmzoo.core.schema import Column, FeatureSchema

THREAD_COUNT = min(os.cpu_count() or 1, 4)

Result = TypeVar("Result")


def to_arrays(batch: pa.RecordBatch, columns: Sequence[Column]) -> dict[str, np.ndarray]:
    """Returns each of `columns` by name, as an array of its serving dtype. A missing value is `b""` or NaN."""
    return {column.name: _to_serving_array(batch.column(column.name), column) for column in columns}


def map_batches_in_parallel(
    function: Callable[[pa.RecordBatch], Result], batch: pa.RecordBatch, slice_size: int
) -> list[Result]:
    """Applies `function` to each slice of `slice_size` rows of `batch`, and returns the results in order.

    It uses a thread pool, because feeding a graph keeps only one core busy.
    """
    slices = (batch.slice(start, slice_size) for start in range(0, len(batch), slice_size))
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        return list(executor.map(function, slices))


def combine_batches(batches: Sequence[pa.RecordBatch] | pa.Table) -> pa.RecordBatch:
    """Returns one batch with all rows of a table, or of at least one batch."""
    table = batches if isinstance(batches, pa.Table) else pa.Table.from_batches(batches)
    return pa.RecordBatch.from_arrays([values.combine_chunks() for values in table.columns], table.column_names)


def update_columns(batch: pa.RecordBatch, updates: Mapping[str, pa.Array | None]) -> pa.RecordBatch:
    """Returns `batch` with the columns of `updates` added or replaced, or dropped where they are None."""
    columns = {**dict(zip(batch.schema.names, batch.columns, strict=True)), **updates}
    return pa.RecordBatch.from_pydict({name: column for name, column in columns.items() if column is not None})


def concatenate_outputs(outputs: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenates the `outputs` of several batches. A table without rows has none, which gives an empty array."""
    return np.concatenate(outputs) if outputs else np.empty(0, np.float32)


def get_labels(batch: pa.RecordBatch, schema: FeatureSchema) -> np.ndarray:
    """Returns each row's first label: a number, a class's index, NaN if it is missing, or 1 in a retrieval task."""
    return np.asarray(batch.column(schema.label)) if schema.has_labels else np.ones(len(batch))


def get_targets(batch: pa.RecordBatch, schema: FeatureSchema) -> np.ndarray:
    """Returns `get_labels` or, for a model with several outputs, its `Objective`'s targets `(rows, outputs)`."""
    if schema.classes:
        return get_labels(batch, schema)[:, None] == np.arange(len(schema.classes))
    if schema.other_labels:
        return np.column_stack([get_labels(batch, label_schema) for label_schema in schema.label_schemas])
    return get_labels(batch, schema)


def get_weights(batch: pa.RecordBatch, schema: FeatureSchema) -> np.ndarray:
    """Returns the sample weight of each row of `batch`, which is 1 if `schema` has no weight column."""
    return batch.column(schema.weight).to_numpy() if schema.weight else np.ones(len(batch))


def select_labelled_rows(batch: pa.RecordBatch, schema: FeatureSchema) -> pa.RecordBatch:
    """Returns the rows that have a positive weight and the first label of `schema`."""
    return batch.filter((get_weights(batch, schema) > 0) & ~np.isnan(get_labels(batch, schema)))


def _to_serving_array(values: pa.Array, column: Column) -> np.ndarray:
    """Returns `values` as a NumPy array of `column.serving_dtype`. Strings become bytes, and a null one is empty."""
    if column.serving_dtype == "string":
        return values.cast(pa.binary()).fill_null(b"").to_numpy(zero_copy_only=False)
    with np.errstate(over="ignore"):  # The graph clips infinity to its largest known value.
        return values.to_numpy(zero_copy_only=False).astype(column.serving_dtype)

"""Computes each row's split hash: a number in [0, 1) that is stable across runs and determines the row's split."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from fmzoo.core.normalization import MAYBE_UNNORMALIZED, build_normalized_id_sql
from fmzoo.core.schema import LIST_SEPARATOR, Column, FeatureSchema
from fmzoo.tables.batching import get_labels
from fmzoo.tables.casts import build_casts, build_time_cast
from fmzoo.tables.duplicates import count_copies
from fmzoo.tables.reader import READ_BATCH_SIZE, build_select_sql, connect_with_validation, prefetch_items
from fmzoo.tables.table import Table, quote_literal

BLOCK_ROWS, BLOCK_BYTES = 2**20, 2**25  # Identical rows are counted within a block of at most this size.
# The columns that are appended to a batch. These values are stored.
SPLIT_HASH, NEGATED_TIMESTAMP = "__fmzoo_lot__", "__fmzoo_age__"
ROW_HASH, IS_COPY = "__fmzoo_row_hash__", "__fmzoo_is_copy__"
MISSING_TIME = -1e300  # Sorts a row without a time as the oldest.

# From an array of bytes to int64. The caller supplies `fmzoo.transform.ops.hash_strings`, which needs TensorFlow.
StringHash = Callable[[np.ndarray], ArrayLike]


class HashedBatch(NamedTuple):
    """Typed rows, with a uint64 hash of each row's features."""

    rows: pa.RecordBatch
    feature_hashes: np.ndarray


def read_batches_with_split_hash(
    tables: Iterable[Table], schema: FeatureSchema, hash_strings: StringHash, *, is_time_split: bool = False
) -> Iterator[pa.RecordBatch]:
    """Yields the typed, labelled rows with the additional columns `SPLIT_HASH`, `ROW_HASH` and `IS_COPY`.

    The row hash, in [0, 1), covers the features and the label. The split hash also covers the row's index among
    identical rows that are independent events. So it is unchanged when a file is reordered or grows, and a row shares
    it only with its copies. Versions store split hashes, so a change to the hash function is a change of format.

    Args:
        tables: The tables to read, in order.
        schema: A complete schema.
        hash_strings: A hash function for byte strings that is stable across releases.
        is_time_split: Whether to add `NEGATED_TIMESTAMP`, from the column `schema.time`.

    Raises:
        InputError: If a column is missing, or a value is invalid for its feature type.
    """
    batches = (batch for table in tables for batch in _read_hashed_batches(table, schema, hash_strings, is_time_split))
    for block in prefetch_items(_group_into_blocks(batches)):
        yield from _append_split_hashes(block, schema)


def _group_into_blocks(batches: Iterable[HashedBatch]) -> Iterator[list[HashedBatch]]:
    """Groups consecutive batches until they reach `BLOCK_ROWS` or `BLOCK_BYTES`."""
    block, row_count, byte_count = [], 0, 0
    for batch in batches:
        block.append(batch)
        row_count, byte_count = row_count + len(batch.rows), byte_count + batch.rows.nbytes
        if row_count >= BLOCK_ROWS or byte_count >= BLOCK_BYTES:
            yield block
            block, row_count, byte_count = [], 0, 0
    if block:
        yield block


def _append_split_hashes(block: list[HashedBatch], schema: FeatureSchema) -> Iterator[pa.RecordBatch]:
    """Yields the rows of `block` with `SPLIT_HASH`, `ROW_HASH` and `IS_COPY`."""
    rows = pa.Table.from_batches([batch.rows for batch in block])
    feature_hashes = np.concatenate([batch.feature_hashes for batch in block])
    # One value for each combination of labels.
    labels = reduce(
        _combine_hashes, (_to_bit_pattern(get_labels(rows, label_schema)) for label_schema in schema.label_schemas)
    )
    row_hashes = _combine_hashes(feature_hashes, labels)
    order = np.argsort(row_hashes, kind="stable")
    occurrence_indices = np.empty(len(order), np.uint64)
    occurrence_indices[order] = np.arange(len(order)) - np.searchsorted(row_hashes[order], row_hashes[order])
    if schema.has_labels:
        copy_counts = count_copies(feature_hashes, row_hashes, labels, lambda: _count_combinations(rows, schema))
    else:  # A repeat of a training event is of no use for validation, unless seen items are recommended.
        copy_counts = np.full(len(order), 1 if schema.include_seen else len(order), np.uint64)
    event_indices, copy_indices = np.divmod(occurrence_indices, copy_counts)
    hash_columns = {
        SPLIT_HASH: _scale_to_unit_interval(_combine_hashes(row_hashes, event_indices)),
        ROW_HASH: _scale_to_unit_interval(row_hashes),
        IS_COPY: copy_indices > 0,
    }
    for name, values in hash_columns.items():
        rows = rows.append_column(name, pa.array(values))
    # Each of many small files would yield a batch, and downstream steps have a fixed cost per batch.
    if len(block) > 1 + 2 * len(rows) // READ_BATCH_SIZE:
        rows = rows.combine_chunks()
    yield from rows.to_batches(READ_BATCH_SIZE)


def _count_combinations(rows: pa.Table, schema: FeatureSchema) -> float:
    """Returns the product of the input columns' cardinalities."""
    if (
        schema.layout.list_count or schema.sequence_lengths
    ):  # The model learns each item of a list or a sparse row separately.
        return math.inf
    names = (column.name for column in schema.table_columns if column.name not in schema.aliases)
    return math.prod(float(pc.count_distinct(rows[name], mode="all").as_py()) for name in names)


def _read_hashed_batches(
    table: Table, schema: FeatureSchema, hash_strings: StringHash, is_time_split: bool
) -> Iterator[HashedBatch]:
    """Yields the typed rows of `table`, with a hash of their normalized features."""
    casts = build_casts(table, schema, include_label=True)
    names, values = [cast.name for cast in casts], [f"v{index}" for index in range(len(casts))]
    if is_time_split:
        names.append(NEGATED_TIMESTAMP)
        values.append(f"-coalesce(v{len(casts)}, {MISSING_TIME})")
        casts.append(build_time_cast(table, str(schema.time), schema))
    # A row keeps its hash if its joined values change, or if it moves to another partition.
    added_columns = {*table.source_tables, *table.partition_columns}
    main_columns = [column for column in schema.table_columns if table.require_column(column.name) not in added_columns]
    hashed_columns = sorted(main_columns, key=lambda column: column.name.casefold())
    texts = [_build_text_sql(column, schema) for column in hashed_columns if column.serving_dtype == "string"]
    joined = "concat(" + "".join(f"{text}, chr(31), " for text in texts) + "'')"
    query = f"""SELECT {", ".join(values)}, replace({_build_normalized_list_sql("joined", "chr(31)")}, ' ', '')
        FROM (SELECT *, {joined} AS joined FROM ({build_select_sql(table, casts)}))"""

    def hash_batch(batch: pa.RecordBatch) -> HashedBatch:
        # Unlike DuckDB's hash, this one never changes, and it is several times as fast as md5.
        joined_texts = batch.columns[-1].cast(pa.binary()).to_numpy(zero_copy_only=False)
        hashes = np.asarray(hash_strings(joined_texts)).view(np.uint64)
        for column in hashed_columns:
            if column.serving_dtype != "string":
                hashes = _combine_hashes(
                    hashes, _to_bit_pattern(batch.column(column.index).fill_null(np.nan).to_numpy())
                )
        return HashedBatch(pa.RecordBatch.from_arrays(batch.columns[:-1], names), hashes)

    with connect_with_validation(table, casts) as database:
        yield from map(hash_batch, prefetch_items(iter(database.sql(query).to_arrow_reader(READ_BATCH_SIZE))))


def _build_text_sql(column: Column, schema: FeatureSchema) -> str:
    """Returns SQL for the text to hash for `column`, in which a list has normalized ids."""
    text, separator = f"v{column.index}", schema.separators.get(column.name, LIST_SEPARATOR)
    is_list = column.feature_type in ("multi", "sequence")
    return _build_normalized_list_sql(text, quote_literal(separator)) if is_list else text


def _build_normalized_list_sql(text: str, separator: str) -> str:
    """Returns SQL that normalizes each id in `text`, a list delimited by `separator`."""
    ids = f"list_transform(string_split({text}, {separator}), lambda id: {build_normalized_id_sql('id')})"
    # One regex search over the entire text is much cheaper than one for each id.
    return f"if(regexp_matches({text}, '{MAYBE_UNNORMALIZED}'), array_to_string({ids}, {separator}), {text})"


def _to_bit_pattern(numbers: np.ndarray) -> np.ndarray:
    """Reinterprets float64 values as uint64."""
    return (numbers + 0.0).view(np.uint64)  # The sum turns -0.0 into 0.0.


def _scale_to_unit_interval(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(11)) / 2**53


def _combine_hashes(state: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Combines `values` into the hashes `state` with one step of SplitMix64."""
    mixed = (state ^ values) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))

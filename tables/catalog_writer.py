"""Aggregates a run's rows into the files that `Catalog` reads, in DuckDB's bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fmzoo.core.errors import InputError, format_option
from fmzoo.core.schema import CONTEXT, ITEM, FeatureSchema
from fmzoo.tables.batching import get_labels, get_weights
from fmzoo.tables.catalog import ITEMS_FILE, LABEL_SUM, SEEN_FILE, TRAINED_WEIGHT
from fmzoo.tables.keys import format_keys
from fmzoo.tables.reader import READ_BATCH_SIZE
from fmzoo.tables.stored_side_tables import list_stored_side_tables
from fmzoo.tables.table import Database, connect_database, quote_literal, quote_path

SCRATCH_FILE, IS_PREVIOUS = "rows.parquet", "__fmzoo_is_previous__"


class PreviousCatalog(NamedTuple):
    """The catalog of the version that a warm start continues from.

    Attributes:
        directory: Its files, of which any may be absent.
        overlap: The fraction of the smaller of the two runs' training rows that both have. That fraction of the
            smaller of two weights is not added, so that a cumulative file's events count once.
    """

    directory: Path
    overlap: float


# Returns a new iterator over typed batches, each with whether the model trains on it, or it is held out.
BatchReader = Callable[[], Iterable[tuple[pa.RecordBatch, bool]]]


def write_catalog(
    directory: Path, schema: FeatureSchema, read_batches: BatchReader, previous: PreviousCatalog | None = None
) -> None:
    """Writes the items if `schema` has an item key, and the seen items if it has a user key too.

    Args:
        directory: It already has the side tables. The keys of those that describe items are items too.
        schema: A complete schema.
        read_batches: The run's rows. Of an item's rows, the last gives its columns.
        previous: A catalog to add to this one.

    Raises:
        InputError: If a retrieval task has fewer than two items.
    """
    if not schema.item_key:
        return
    with connect_database() as database:
        database.execute("SET preserve_insertion_order = false")
        item_count = _write_items(database, directory, schema, read_batches, previous)
        if item_count < 2 and not schema.has_labels:
            raise InputError(f"retrieval needs at least two items, but {format_option('item')} has {item_count}")
        # Format 1 could leave an item's joined columns in the context, where `recommend` has no values for them.
        context_names = {column.name for column in schema.get_group_columns(CONTEXT)}
        is_item_in_context = any(
            {*side_table.key} <= {*schema.item} and context_names & {*side_table.columns}
            for side_table in list_stored_side_tables(directory)
        )
        if schema.user_key and not (is_item_in_context and schema.has_labels):
            _write_seen_items(database, directory, schema, read_batches, previous)
    (directory / SCRATCH_FILE).unlink()


def _create_view(
    database: Database, name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch], directory: Path
) -> None:
    """Writes `batches` to `SCRATCH_FILE`, and creates the view `name` of it. DuckDB cannot scan TFX's old Arrow."""
    with pq.ParquetWriter(directory / SCRATCH_FILE, schema) as writer:
        for batch in batches:
            writer.write_batch(batch, READ_BATCH_SIZE)
    database.execute(
        f"CREATE VIEW {name} AS FROM read_parquet({quote_path(directory / SCRATCH_FILE)}, hive_partitioning=false)"
    )


def _write_items(
    database: Database,
    directory: Path,
    schema: FeatureSchema,
    read_batches: BatchReader,
    previous: PreviousCatalog | None,
) -> int:
    """Writes `ITEMS_FILE`, and returns the number of items."""
    side_tables = list_stored_side_tables(directory)
    joined_names = set[str]()
    for side_table in side_tables:
        if {*schema.item, *joined_names}.issuperset(side_table.key):
            joined_names.update(side_table.columns)
    columns = [
        column for column in schema.get_group_columns(ITEM) if column.name not in {schema.item_key, *joined_names}
    ]
    value_types = {
        f"v{index}": pa.string() if column.serving_dtype == "string" else pa.float64()
        for index, column in enumerate(columns)
    }
    row_schema = pa.schema(
        {
            "key": pa.string(),
            **value_types,
            "weight": pa.float64(),
            "label_sum": pa.float64(),
            "is_previous": pa.bool_(),
        }
    )
    names = [str(schema.item_key), *(column.name for column in columns), TRAINED_WEIGHT, LABEL_SUM, IS_PREVIOUS]

    def iterate_sources() -> Iterator[dict[str, pa.Array]]:
        """Yields some of the columns `names`, in ascending precedence."""
        for side_table in side_tables:
            if side_table.key == [schema.item_key]:
                yield {names[0]: format_keys(side_table.read_rows(schema)[0].combine_chunks())}
        if previous and (previous.directory / ITEMS_FILE).exists():
            items = pq.read_table(previous.directory / ITEMS_FILE)
            yield {name: items[name].combine_chunks() for name in items.column_names} | {
                IS_PREVIOUS: pa.array(np.ones(len(items), bool))
            }
        for batch, is_trained in read_batches():
            weights = get_weights(batch, schema) * is_trained
            yield {column.name: batch[column.name] for column in columns} | {
                names[0]: format_keys(batch[names[0]]),
                TRAINED_WEIGHT: pa.array(weights),
                LABEL_SUM: pa.array(weights * np.nan_to_num(get_labels(batch, schema))),
            }

    def iterate_rows() -> Iterator[pa.RecordBatch]:
        start = 0
        for source in iterate_sources():
            positions = np.arange(start, start := start + len(source[names[0]]))
            arrays = [
                source.get(name, pa.nulls(len(positions))).cast(field.type)
                for name, field in zip(names, row_schema, strict=True)
            ]
            yield pa.RecordBatch.from_arrays([*arrays, pa.array(positions)], [*row_schema.names, "position"])

    _create_view(database, "item_rows", row_schema.append(pa.field("position", pa.int64())), iterate_rows(), directory)
    values_sql = "".join(f"arg_max_null({name}, position), " for name in value_types)
    weight_sql, label_sum_sql = (_build_total_sql(name, "weight", previous) for name in ("weight", "label_sum"))
    items = database.sql(f"""SELECT key, {values_sql} {weight_sql} AS total, {label_sum_sql}
        FROM item_rows WHERE key IS NOT NULL GROUP BY key ORDER BY total DESC, key""").to_arrow_table()
    pq.write_table(items.rename_columns(names[:-1]), directory / ITEMS_FILE, compression="zstd")
    return len(items)


def _write_seen_items(
    database: Database,
    directory: Path,
    schema: FeatureSchema,
    read_batches: BatchReader,
    previous: PreviousCatalog | None,
) -> None:
    """Writes `SEEN_FILE`."""
    event_schema = pa.schema(
        {
            "user": pa.string(),
            "item": pa.string(),
            "weight": pa.float32(),
            "trained_weight": pa.float32(),
            "is_previous": pa.bool_(),
        }
    )

    def iterate_events() -> Iterator[pa.RecordBatch]:
        if previous and (previous.directory / SEEN_FILE).exists():
            for pairs in pq.ParquetFile(previous.directory / SEEN_FILE).iter_batches():
                yield pa.RecordBatch.from_arrays([*pairs.columns, np.ones(len(pairs), bool)], schema=event_schema)
        for batch, is_trained in read_batches():
            keys, weights = [format_keys(batch[name]) for name in schema.key_names], get_weights(batch, schema)
            yield pa.RecordBatch.from_arrays(
                [*keys, weights, weights * is_trained, np.zeros(len(batch), bool)], schema=event_schema
            )

    _create_view(database, "events", event_schema, iterate_events(), directory)
    totals_sql = (f"{_build_total_sql(name, name, previous)}::FLOAT AS {name}" for name in ("weight", "trained_weight"))
    database.execute(f"""COPY (
        SELECT user, item, {", ".join(totals_sql)}
        FROM events WHERE user IS NOT NULL AND item IS NOT NULL GROUP BY user, item ORDER BY user, item
    ) TO {quote_literal(str(directory / SEEN_FILE))} (FORMAT parquet, COMPRESSION zstd)""")


def _build_total_sql(value: str, weight: str, previous: PreviousCatalog | None) -> str:
    """Returns SQL for the sum of the column `value`, less the previous rows' overlap by the column `weight`."""
    total_sql = f"coalesce(sum({value}), 0)"
    if not previous:
        return total_sql
    previous_weight = f"coalesce(sum({weight}) FILTER (is_previous), 0)"
    shared_fraction = f"least(coalesce(sum({weight}), 0) / nullif({previous_weight}, 0) - 1, 1)"
    return f"({total_sql} - coalesce({previous.overlap} * {shared_fraction} * sum({value}) FILTER (is_previous), 0))"

"""Builds a run's `Catalog` from its examples, and encodes it for training a retrieval model."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from tfx.types.standard_artifacts import Examples

from fmzoo.core import filesystem
from fmzoo.core.schema import FeatureSchema
from fmzoo.models.retrieval.catalog import EncodedCatalog
from fmzoo.models.training.rows import Rows
from fmzoo.pipeline.examples import EVAL, SIDE_TABLES_DIRECTORY, TRAIN, list_catalog_splits, read_split
from fmzoo.tables.batching import map_batches_in_parallel, to_arrays
from fmzoo.tables.catalog import Catalog
from fmzoo.tables.catalog_writer import PreviousCatalog, write_catalog
from fmzoo.tables.reader import READ_BATCH_SIZE
from fmzoo.transform.graph import TransformGraph

CATALOG_DIRECTORY = "catalog"  # In the Trainer's artifact, where the Evaluator finds it even if the export has none.


def build_catalog(
    examples: Examples,
    schema: FeatureSchema,
    directory: Path,
    previous: PreviousCatalog | None,
    *,
    is_refit: bool = False,
) -> Catalog:
    """Writes the side tables, the items and the seen items to `directory`, which is created only if there are any.

    With `is_refit`, the validation rows count as training rows.
    """
    filesystem.copy_files(posixpath.join(examples.uri, SIDE_TABLES_DIRECTORY), str(directory))

    def read_batches() -> Iterator[tuple[pa.RecordBatch, bool]]:
        for split in (TRAIN, EVAL) if is_refit else list_catalog_splits(examples):
            yield from ((batch, is_refit or split == TRAIN) for batch in read_split(examples, split, schema))

    if schema.item_key:
        directory.mkdir(parents=True, exist_ok=True)
        write_catalog(directory, schema, read_batches, previous)
    return Catalog(directory, schema)


def encode_catalog(catalog: Catalog, transform: TransformGraph, value_scales: np.ndarray) -> EncodedCatalog:
    """Looks up the users and the items in the vocabulary of `transform`. Values are divided by `value_scales`."""
    schema = transform.schema

    def encode_rows(batch: pa.RecordBatch) -> Rows:
        arrays = [
            batch[column.name] if column.name in batch.schema.names else pa.nulls(len(batch), column.serving_dtype)
            for column in schema.columns
        ]
        encoded = transform(
            to_arrays(pa.record_batch(arrays, [column.name for column in schema.columns]), schema.columns)
        )
        indices = encoded["indices"].numpy()
        return Rows(indices, encoded["values"].numpy() / value_scales[indices], np.ones(len(batch), np.float32))

    user_entry = schema.get_field_slice(schema.get_key_field(schema.user_key)).start
    user_rows = map_batches_in_parallel(
        lambda batch: encode_rows(batch).indices[:, user_entry].copy(),
        pa.record_batch([catalog.seen_items.users.keys], [schema.user_key]),
        READ_BATCH_SIZE,
    )
    return EncodedCatalog(
        schema,
        transform.vocabulary_size,
        np.concatenate(user_rows),
        Rows.concatenate(map_batches_in_parallel(encode_rows, catalog.items, READ_BATCH_SIZE)),
        catalog.seen_items.trained_weights,
        catalog.joined_columns,
    )

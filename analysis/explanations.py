"""Inspects a SavedModel: the additive contributions to each row's score, and the embeddings of a field's values."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from fmzoo.core.errors import InputError, format_option, quote_value
from fmzoo.core.schema import Field
from fmzoo.serving import signature_names
from fmzoo.serving.saved_model import SavedModel
from fmzoo.tables.keys import format_keys
from fmzoo.transform import vocabulary

MAX_BLOCK_VALUES = 2**21  # Rows times terms, in one table of explanations.


def explain_batches(model: SavedModel, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Yields tables with the `score` of each row of `batches`, and a column for each of the terms that sum to it.

    The first table is empty, so that there is a header even without rows.

    Raises:
        InputError: If `model` has too many fields to have been exported with the `explain` signature.
    """
    if signature_names.EXPLAIN not in model.signatures:
        raise InputError(
            f"explain takes a model of at most {signature_names.MAX_EXPLAINED_FIELDS} columns, and fewer with several "
            "labels or classes; train on fewer"
        )
    term_names, _ = model.metadata.read_terms()
    header = [*([f"score_{name}" for name in model.schema.output_names] or ["score"]), *term_names]
    yield pa.table([pa.array([], pa.float32())] * len(header), header)
    batch_size = max(MAX_BLOCK_VALUES // len(header), 1)
    for batch in batches:
        for outputs in model.run_in_batches(batch, signature_names.EXPLAIN, batch_size):
            yield pa.table(list(np.vstack([outputs["score"].T, outputs["contributions"].T]).copy("C")), header)


def build_embedding_table(model: SavedModel, field: Field) -> pa.Table:
    """Returns the embedding that `model` computes for each value of `field`.

    Returns:
        The columns `value`, `kind`, and `v0`, `v1` and so on. The rows are the vocabulary, most frequent first (of
        kind "known"), the missing value ("missing") and an out-of-vocabulary value ("unknown").

    Raises:
        InputError: If the model has no embeddings for `field`.
    """
    tokens = vocabulary.read_tokens(model.directory / "assets" / vocabulary.FILE_NAME, field.index)
    if field.encoding == "whole":
        tokens = [token for token in tokens if token.lstrip("-").isdigit()]  # All non-integers share one other token.
        numbers = np.array(tokens, float)
        # An out-of-vocabulary number still has its buckets, so a non-integer near the median represents them all.
        oov_number = np.median(numbers).round() + 0.5 if tokens else 0.5
        values = pa.array([*numbers, None, oov_number], pa.float64())
    else:
        oov_token = "x" * (1 + max(map(len, tokens), default=0))  # Longer than any token.
        values = pa.array([*tokens, None, oov_token], pa.string())
    embeddings = _compute_embeddings(model, field, values)
    if not embeddings.size and model.metadata.read_feature_selection():
        raise InputError(
            f"training omitted {quote_value(field.name)}, which carries no detectable signal; "
            f"train with {format_option('target_statistics', False)} to embed every column"
        )
    if not embeddings.any():
        raise InputError(
            f"this model has no vectors for {quote_value(field.name)}; "
            f"train with {format_option('model', 'fm')} or {format_option('model', 'deepfm')}"
        )
    key_columns = {
        "value": pa.array([*tokens, None, None], pa.string()),
        "kind": ["known"] * len(tokens) + ["missing", "unknown"],
    }
    vector_columns = {f"v{index}": column for index, column in enumerate(np.ascontiguousarray(embeddings.T))}
    return pa.table(key_columns | vector_columns)


def build_tower_table(model: SavedModel, batches: Iterable[pa.RecordBatch], key: str, signature_name: str) -> pa.Table:
    """Returns the `key` of each row of `batches` as text, and its `vector` from `SavedModel.run_tower`."""
    tables = []
    for batch in batches:
        vectors = model.run_tower(batch, signature_name)
        vector_column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        tables.append(pa.table([format_keys(batch[key]), vector_column], [key, "vector"]))
    return pa.concat_tables(tables)


def _compute_embeddings(model: SavedModel, field: Field, values: pa.Array) -> np.ndarray:
    """Returns the concatenated embeddings of `field` for each of `values`, with every other column missing."""
    columns = model.schema.columns
    arrays = [
        values if column == field.column else pa.nulls(len(values), pa.type_for_alias(column.serving_dtype))
        for column in columns
    ]
    batch = pa.RecordBatch.from_arrays(arrays, [column.name for column in columns])
    _, source_field_indices = model.metadata.read_terms()
    field_mask = np.equal(source_field_indices, field.index)
    embeddings = np.concatenate(
        [outputs["vectors"][:, field_mask] for outputs in model.run_in_batches(batch, signature_names.FIELD_EMBEDDINGS)]
    )
    return embeddings.reshape(len(values), field_mask.sum() * embeddings.shape[-1])

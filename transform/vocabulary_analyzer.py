"""The vocabulary's analyzer on Beam, which counts the tokens of all fields by batch, and its lookup in the graph."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam

from fmzoo.core import filesystem
from fmzoo.core.schema import FeatureSchema
from fmzoo.transform import vocabulary
from fmzoo.transform.ops import Tokens

MAX_DISTINCT_TOKENS = 20_000_000  # Beyond this many, the less frequent half is dropped, which bounds the memory.


def look_up_tokens(
    token_sets: Mapping[Any, Tokens], schema: FeatureSchema, previous_path: str | None
) -> tuple[dict[Any, tf.Tensor], dict[Any, tf.Tensor]]:
    """Adds the analyzer that builds the vocabulary, and maps each token to its embedding row.

    Args:
        token_sets: The tokens of all fields, under any keys.
        schema: The fields and the vocabulary's size limit.
        previous_path: A vocabulary file whose counts are added to those of the data, or None.

    Returns:
        The embedding rows, and hashes of the normalized tokens, which also distinguish those that the vocabulary
        lacks. Both are in int32, under the keys of `token_sets`.
    """
    salts = _compute_salts(schema)
    key_sets = [tokens.compute_keys(salts) for tokens in token_sets.values()]
    [deferred_path] = tft.experimental.ptransform_analyzer(
        count_tokens(token_sets.values(), schema),
        _VocabularyAnalyzer(schema, previous_path),
        output_dtypes=[tf.string],
        output_shapes=[[]],
        output_asset_default_values=[vocabulary.HEADER_LINE],
    )
    set_sizes = tf.stack([tf.size(keys) for keys in key_sets])

    def look_up_keys(keys: tf.Tensor, path: Any) -> tuple[tf.Tensor, tf.Tensor]:
        # Once the file is known, the table is built outside the function, or every call would load it again.
        with nullcontext() if tf.is_symbolic_tensor(path) else tf.init_scope():
            source = tf.lookup.TextFileInitializer(path, tf.int64, 0, tf.int64, tf.lookup.TextFileIndex.LINE_NUMBER)
            table = tf.lookup.StaticHashTable(source, -1)
        key_sets, line_number_sets = tf.split(keys, set_sizes), tf.split(table.lookup(keys), set_sizes)
        results = [
            _resolve_tokens(*arguments, table, salts, schema)
            for arguments in zip(token_sets.values(), key_sets, line_number_sets, strict=True)
        ]
        return tf.stack([tf.concat(parts, 0) for parts in zip(*results, strict=True)]), table.size()

    results = tft.apply_vocabulary(tf.concat(key_sets, 0), deferred_path, lookup_fn=look_up_keys)
    indices, codes = (
        dict(zip(token_sets, tf.split(tf.cast(integers, tf.int32), set_sizes), strict=True))
        for integers in (results[0], tf.bitwise.right_shift(results[1] * vocabulary.FIBONACCI_HASH_MULTIPLIER, 32))
    )
    return indices, codes


def count_tokens(token_sets: Iterable[Tokens], schema: FeatureSchema) -> list[tf.Tensor]:
    """Returns the input of `TokenCountCombiner` for one batch."""
    salts = _compute_salts(schema)
    batch_counts = [_count_batch_tokens(tokens, salts) for tokens in token_sets if tokens.is_counted]
    *integer_columns, strings = (tf.concat(parts, 0) for parts in zip(*batch_counts, strict=True))
    # The tokens are joined, or each would become a Python object, which Beam would pickle to estimate its size.
    return [*integer_columns, tf.strings.length(strings), tf.strings.reduce_join(strings)[None]]


def _compute_salts(schema: FeatureSchema) -> tf.Tensor:
    return tf.constant([vocabulary.compute_field_salt(field) for field in schema.fields], tf.int64)


def _resolve_tokens(
    tokens: Tokens, raw_keys: tf.Tensor, line_numbers: tf.Tensor, table: Any, salts: tf.Tensor, schema: FeatureSchema
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the tokens' embedding rows and normalized keys. Their `line_numbers` in the vocabulary are -1 for a miss.

    A miss falls back to its normalized form, then to its hash bucket, and then to its field's out-of-vocabulary row.
    """
    # The vocabulary's tokens are normalized, so a hit needs no normalization.
    miss_positions = tf.where(line_numbers < 0)
    misses = tokens.gather_normalized(miss_positions[:, 0])
    keys = misses.compute_keys(salts)
    fallback_lines = table.lookup(keys)
    bucket_keys = vocabulary.compute_hash_bucket_keys(keys, tf.gather(salts, misses.field_indices), schema.buckets)
    fallback_lines = tf.where(fallback_lines < 0, table.lookup(bucket_keys), fallback_lines)
    missing_indices = 2 * tf.cast(misses.field_indices, tf.int64)  # `Field.missing_index`, which `oov_index` follows.
    fallback_indices = tf.where(fallback_lines < 0, missing_indices + 1, schema.first_vocabulary_index + fallback_lines)
    fallback_indices = tf.where(misses.is_missing, missing_indices, fallback_indices)
    return (
        tf.tensor_scatter_nd_update(schema.first_vocabulary_index + line_numbers, miss_positions, fallback_indices),
        tf.tensor_scatter_nd_update(raw_keys, miss_positions, keys),
    )


def _count_batch_tokens(tokens: Tokens, salts: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Returns the normalized key, field index, count and normalized string of each distinct raw token in a batch."""
    _, group_ids, counts = tf.unique_with_counts(tokens.compute_keys(salts))
    first_positions = tf.math.unsorted_segment_min(tf.range(tf.size(group_ids)), group_ids, tf.size(counts))
    distinct = tokens.gather_normalized(first_positions)
    return distinct.compute_keys(salts), distinct.field_indices, tf.cast(counts, tf.int64), distinct.strings


class _VocabularyAnalyzer(tft_beam.experimental.PTransformAnalyzer):
    """Replaces `tft.vocabulary`, which runs Python code for each token and drops those that contain a newline."""

    def __init__(self, schema: FeatureSchema, previous_path: str | None) -> None:
        super().__init__()
        self.schema, self.previous_path = schema, previous_path

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        count_table = batches | beam.CombineGlobally(TokenCountCombiner(self.schema))
        return count_table | beam.Map(write_vocabulary, self.base_temp_dir, self.schema, self.previous_path)


class TokenCountCombiner(beam.CombineFn):
    """Sums the batches' counts into one count table of at most `limit` rows.

    An accumulator is a list of count tables. The first has unique keys. The others are those of single batches, in
    which two raw tokens may have the same normalized key.
    """

    def __init__(self, schema: FeatureSchema) -> None:
        self.limit = max(MAX_DISTINCT_TOKENS, 4 * schema.vocabulary)

    def create_accumulator(self) -> list[pa.Table]:
        return [vocabulary.COUNT_TABLE_SCHEMA.empty_table()]

    def add_input(self, tables: list[pa.Table], batch: Sequence[np.ndarray]) -> list[pa.Table]:
        *integer_columns, lengths, [joined_tokens] = batch
        offsets = np.append(0, lengths).cumsum(dtype=np.int64)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(joined_tokens)]
        tokens = pa.Array.from_buffers(pa.large_binary(), len(lengths), buffers)
        tables.append(vocabulary.build_count_table([*integer_columns, tokens]).filter(lengths > 0))
        # Merging when the new rows outnumber the merged ones keeps the total work near linear.
        return self.compact(tables) if sum(map(len, tables)) > 2 * len(tables[0]) + 10**6 else tables

    def compact(self, tables: list[pa.Table]) -> list[pa.Table]:
        merged = vocabulary.merge_counts(tables) if len(tables) != 1 else tables[0]
        if len(merged) > self.limit:
            merged = merged.filter(vocabulary.mark_most_frequent(merged, self.limit // 2))
        return [merged]

    def merge_accumulators(self, accumulators: Iterable[list[pa.Table]]) -> list[pa.Table]:
        return self.compact([table for tables in accumulators for table in tables])

    def extract_output(self, tables: list[pa.Table]) -> pa.Table:
        return self.compact(tables)[0]


def write_vocabulary(
    count_table: pa.Table, directory: str, schema: FeatureSchema, previous_path: str | None
) -> np.ndarray:
    """Writes the vocabulary file, with the counts in `previous_path` added, and returns its path as a scalar array."""
    if previous_path:
        with filesystem.open_file(previous_path) as file:
            count_table = vocabulary.merge_counts([vocabulary.parse_vocabulary(file.read()), count_table])
    path = f"{directory}/{vocabulary.FILE_NAME}"
    filesystem.write_file(vocabulary.serialize_vocabulary(count_table, schema), path)
    return np.array(path.encode(), dtype=object)

"""The TensorFlow Transform `preprocessing_fn`: the only preprocessing, for training and for serving."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fmzoo.core.schema import BUCKET_COUNT, LIST_SEPARATOR, TIME_PARTS, Column, FeatureSchema, Field, FieldEncoding
from fmzoo.core.tasks import get_task
from fmzoo.transform.bucket_analyzer import compute_bucket_boundaries
from fmzoo.transform.graph import STACKED_ENCODINGS, get_block_name
from fmzoo.transform.moments_analyzer import compute_moments
from fmzoo.transform.ops import (
    SparseFeatures,
    Tokens,
    interpolate_buckets,
    mask_unknown_items,
    normalize_list_separator,
    parse_sparse_rows,
    split_lists,
    split_sequences,
)
from fmzoo.transform.text_ops import split_words
from fmzoo.transform.time_ops import extract_time_parts
from fmzoo.transform.vector_ops import encode_vectors, parse_vectors
from fmzoo.transform.vocabulary_analyzer import look_up_tokens


class WarmStartEncoding(NamedTuple):
    """The preprocessing state that a warm start inherits from the previous version, or that `RemoteAnalysis` fits.

    Attributes:
        vocabulary_path: Its vocabulary file, whose counts are added to the new ones, or None if it has none.
        bucket_boundaries: Its `TransformGraph.bucket_boundaries`, which are reused.
        vector_moments: Its `TransformGraph.vector_moments`, which are reused.
    """

    vocabulary_path: str | None
    bucket_boundaries: np.ndarray
    vector_moments: Mapping[str, np.ndarray] = {}


def preprocessing_fn(
    inputs: Mapping[str, tf.Tensor], schema: FeatureSchema, warm_start: WarmStartEncoding | None = None
) -> dict[str, Any]:
    """Maps blocks of raw columns to the indices and values of the one-hot vector.

    The feature groups are encoded separately, so that ranking can give them different row counts.

    Args:
        inputs: The blocks of `group_columns_into_blocks`, each `(batch, columns)`.
        schema: A complete schema.
        warm_start: The state to start from, or None to fit the vocabulary, the boundaries and the moments.

    Returns:
        The outputs of `FeatureGroupEncoder.encode_fields` for each feature group, keyed `{group}_{output}`.
    """
    encoders = {group: FeatureGroupEncoder(inputs, group, schema) for group in schema.feature_groups}
    token_sets = {
        (group, name): tokens for group, encoder in encoders.items() for name, tokens in encoder.token_sets.items()
    }
    previous_vocabulary_path = warm_start.vocabulary_path if warm_start else None
    token_indices, token_codes = (
        look_up_tokens(token_sets, schema, previous_vocabulary_path) if token_sets else ({}, {})
    )
    outputs: dict[str, Any] = {}
    start = 0  # The group's position among the fields that have buckets.
    for group, encoder in encoders.items():
        end = start + len(encoder.select_fields("whole", "numeric"))
        group_outputs = encoder.encode_fields(
            {name: token_indices[group, name] for name in encoder.token_sets},
            {name: token_codes[group, name] for name in encoder.token_sets},
            schema.first_bucket_index + (BUCKET_COUNT + 1) * start,
            warm_start.bucket_boundaries[start:end] if warm_start else None,
            warm_start.vector_moments if warm_start else {},
        )
        outputs |= {f"{group}_{key}": tensor for key, tensor in group_outputs.items()}
        start = end
    return {
        key: tf.cast(tensor, tf.int64) if key.endswith(("indices", "codes")) else tensor
        for key, tensor in outputs.items()
    }


class _Lists(NamedTuple):
    """The items `(batch * field_count, None)` of some list fields, as tokens or embedding rows, and flat values."""

    items: tf.RaggedTensor
    values: tf.Tensor
    field_count: int


class FeatureGroupEncoder:
    """Encodes the fields of one feature group in two phases, between which the caller looks up the tokens.

    The constructor parses `inputs` into tokens, and `encode_fields` builds the outputs. Fields of one encoding are
    stacked, so that they share their operations and analyzers.

    Attributes:
        token_sets: The tokens to look up, keyed by encoding or, for a sequence and for libFM text, by `Column.key`.
    """

    def __init__(self, inputs: Mapping[str, tf.Tensor], feature_group: str, schema: FeatureSchema) -> None:
        self.schema, self.fields = schema, schema.feature_groups[feature_group]
        self.blocks = {
            column: inputs[get_block_name(column, feature_group)] for column in schema.get_group_columns(feature_group)
        }
        self.time_parts = {
            column: extract_time_parts(block[:, 0], column, schema.get_time_zone(column.name))
            for column, block in self.blocks.items()
            if column.feature_type in TIME_PARTS
        }
        self.stacked_values = {
            encoding: self._stack_fields(fields)
            for encoding in STACKED_ENCODINGS
            if (fields := self.select_fields(encoding))
        }
        self.token_sets: dict[str, Tokens] = {
            encoding: self._tokenize_fields(values, self.select_fields(encoding))
            for encoding, values in self.stacked_values.items()
            if encoding != "numeric"
        }
        self.sequence_coordinates = {field: self._parse_sequence(field) for field in self.select_fields("sequence")}
        self.lists: dict[str, _Lists] = {}
        if multi_hot_fields := self.select_fields("multi"):
            self._parse_multi_hot_fields(multi_hot_fields)
        for column in dict.fromkeys(field.column for field in self.select_fields("sparse")):
            self._parse_sparse_column(column)
        if text_fields := self.select_fields("text"):
            self._parse_text_fields(text_fields)

    def select_fields(self, *encodings: FieldEncoding) -> list[Field]:
        """Returns the group's fields that have one of `encodings`."""
        return [field for field in self.fields if field.encoding in encodings]

    def stack_numbers(self) -> tf.Tensor:
        """Returns the values `(fields, batch)` of the integer and then the numeric fields, in float64."""
        blocks = [
            tf.cast(values, tf.float64) for encoding, values in self.stacked_values.items() if encoding != "categorical"
        ]
        return tf.transpose(tf.concat(blocks, axis=1))

    def parse_vectors(self, field: Field) -> tf.Tensor:
        """Returns the values `(batch, length)` of a vector field, with NaN for a missing vector."""
        return parse_vectors(self.blocks[field.column][:, 0], field.name, len(self.schema.vector_indices[field]))

    def encode_fields(
        self,
        token_indices: Mapping[str, tf.Tensor],
        token_codes: Mapping[str, tf.Tensor],
        first_bucket_index: int,
        fixed_boundaries: np.ndarray | None,
        fixed_moments: Mapping[str, np.ndarray],
    ) -> dict[str, Any]:
        """Builds the group's outputs.

        Args:
            token_indices: The embedding row of each token, keyed as `token_sets` is.
            token_codes: A hash of each token, likewise.
            first_bucket_index: The embedding row of the group's first bucket boundary.
            fixed_boundaries: The group's bucket boundaries, or None to compute them from the data.
            fixed_moments: The moments of vector columns, by name. Those of any other are computed from the data.

        Returns:
            Those of these that apply to the group: `indices` and `values` of the fixed-width fields, `(batch,
            entries)`; their `codes`, as in `list_code_columns`; `edges`, the bucket boundaries; `list_indices` and
            `list_values`, ragged `(batch, None)`; `list_lengths`, `(batch, lists)`; and `moments_{Column.key}` for each
            vector column, bitcast to int64.
        """
        outputs, features = {}, []
        codes = [
            tf.reshape(token_codes[encoding], (-1, len(fields)))
            for encoding in STACKED_ENCODINGS
            if encoding in token_codes and (fields := self.select_fields(encoding))
        ]
        if categorical_fields := self.select_fields("categorical"):
            features.append(self._encode_ids(token_indices["categorical"], categorical_fields))
        if self.select_fields("whole", "numeric"):
            buckets, boundaries = self._bucketize_numbers(first_bucket_index, fixed_boundaries)
            outputs["edges"] = tf.cast(boundaries, tf.float32)
            # Rounding up gives the minimum, which is often 0, a code of its own.
            codes.append(tf.where(buckets.values[..., 1] > 0, buckets.indices[..., 1], buckets.indices[..., 0]))
            if integer_count := len(self.select_fields("whole")):
                integer_buckets = SparseFeatures(*(tensor[:, :integer_count] for tensor in buckets))
                features.append(self._encode_integers(token_indices["whole"], integer_buckets))
            if self.select_fields("numeric"):
                features.append(SparseFeatures(*(tensor[:, integer_count:] for tensor in buckets)))
        features += [
            self._encode_sequence(token_indices[field.column.key], field) for field in self.sequence_coordinates
        ]
        if codes:
            outputs["codes"] = tf.concat(codes, axis=1)
        if features:
            outputs["indices"] = tf.concat([_flatten_fields(feature.indices) for feature in features], axis=1)
            outputs["values"] = tf.concat([_flatten_fields(feature.values) for feature in features], axis=1)
        encoded_lists = [
            lists._replace(items=lists.items.with_values(token_indices[name])) for name, lists in self.lists.items()
        ]
        for field in self.select_fields("vector"):
            name, indices = field.name, self.schema.vector_indices[field]
            vectors = self.parse_vectors(field)
            moments = tf.constant(fixed_moments[name]) if name in fixed_moments else compute_moments(vectors)
            outputs[f"moments_{field.column.key}"] = tf.bitcast(moments, tf.int64)  # An output cannot be float64.
            entries = encode_vectors(vectors, moments, indices, field.missing_index)
            encoded_lists.append(_Lists(*entries, field_count=1))
        return outputs | _concatenate_lists(encoded_lists) if encoded_lists else outputs

    def _stack_fields(self, fields: Sequence[Field]) -> tf.Tensor:
        """Returns the values `(batch, fields)` of one encoding: its block and any time parts, in field order."""
        column_fields = [field for field in fields if not field.part]
        time_fields = [field for field in fields if field.part]
        if not time_fields:
            return self.blocks[column_fields[0].column]
        tensors = [self.blocks[column_fields[0].column]] if column_fields else []
        tensors += [self.time_parts[field.column][str(field.part)][:, None] for field in time_fields]
        order = np.argsort([field.index for field in column_fields + time_fields])
        return tf.gather(tf.concat(tensors, axis=1), order, axis=1)

    def _tokenize_fields(self, values: tf.Tensor, fields: Sequence[Field]) -> Tokens:
        """Flattens `values`. Those of an alias become missing, so that they do not enter the vocabulary."""
        is_alias = [field.name in self.schema.aliases for field in fields]
        missing_value = tf.constant("" if values.dtype == tf.string else np.nan, values.dtype)
        return Tokens.from_block(tf.where(is_alias, missing_value, values) if any(is_alias) else values, fields)

    def _get_list_block(self, field: Field) -> tf.Tensor:
        """Returns the block of a list or a sequence, with `LIST_SEPARATOR` in place of any other separator."""
        separator = self.schema.separators.get(field.name, LIST_SEPARATOR)
        return normalize_list_separator(self.blocks[field.column], separator)

    def _parse_sequence(self, field: Field) -> tf.Tensor:
        """Adds the sequence's items as tokens of the item's key, and returns their coordinates."""
        schema = self.schema
        items, coordinates = split_sequences(self._get_list_block(field)[:, 0], schema.get_sequence_length(field.name))
        field_indices = tf.fill(tf.shape(items), schema.get_key_field(schema.item_key).index)
        # A sequence repeats the items of positive rows, so with its counts the vocabulary would reveal their labels.
        is_counted = not (schema.has_labels or schema.is_built_history(field.name))
        self.token_sets[field.column.key] = Tokens(
            items, field_indices, needs_normalization=True, is_counted=is_counted
        )
        return coordinates

    def _encode_sequence(self, token_indices: tf.Tensor, field: Field) -> SparseFeatures:
        """Returns one entry for each position of the sequence `field`, the most recent first."""
        length = self.schema.get_sequence_length(field.name)
        shape = tf.stack([tf.shape(self.blocks[field.column], tf.int64)[0], length])
        indices = tf.reshape(tf.scatter_nd(self.sequence_coordinates[field], token_indices, shape), (-1, 1, length))
        return mask_unknown_items(indices, field, self.schema.first_vocabulary_index)

    def _parse_multi_hot_fields(self, fields: Sequence[Field]) -> None:
        """Adds the lists of `fields`. An item's value is 1 / its list's length, which gives mean pooling."""
        blocks = [self._get_list_block(field) for field in fields]
        items = split_lists(tf.reshape(tf.concat(blocks, axis=1), [-1]))
        values = tf.gather(tf.cast(1 / items.row_lengths(), tf.float32), items.value_rowids())
        self._add_lists("multi", _Lists(items, values, len(fields)), fields)

    def _parse_sparse_column(self, column: Column) -> None:
        """Adds a list for each slot of a column of libFM or libFFM text."""
        fields, is_libffm = [field for field in self.fields if field.column == column], column.feature_type == "libffm"
        ids, values = parse_sparse_rows(self.blocks[column][:, 0], len(fields), is_libffm)
        # A libFM id has one embedding row at any position in the line, so all slots use the first one's vocabulary.
        self._add_lists(column.key, _Lists(ids, values, len(fields)), fields if is_libffm else fields[:1])

    def _parse_text_fields(self, fields: Sequence[Field]) -> None:
        """Adds the words of `fields`. Each of n words has the value 1 / sqrt(n), so that a text has unit norm."""
        words = split_words(tf.reshape(tf.concat([self.blocks[field.column] for field in fields], axis=1), [-1]))
        values = tf.gather(tf.math.rsqrt(tf.cast(words.row_lengths(), tf.float32)), words.value_rowids())
        self._add_lists("text", _Lists(words, values, len(fields)), fields)

    def _add_lists(self, name: str, lists: _Lists, vocabulary_fields: Sequence[Field]) -> None:
        """Records `lists` and their tokens. Consecutive lists cycle through `vocabulary_fields`."""
        self.lists[name] = lists
        positions = lists.items.value_rowids() % len(vocabulary_fields)
        field_indices = tf.gather([field.index for field in vocabulary_fields], positions)
        self.token_sets[name] = Tokens(lists.items.values, field_indices)

    def _bucketize_numbers(
        self, first_bucket_index: int, fixed_boundaries: np.ndarray | None
    ) -> tuple[SparseFeatures, tf.Tensor]:
        """Returns the bucket entries of the integer and then the numeric fields, and their boundaries."""
        numbers = self.stack_numbers()
        if fixed_boundaries is None:
            boundaries = compute_bucket_boundaries(numbers, get_task(self.schema.task))
        else:
            boundaries = tf.constant(fixed_boundaries, tf.float64)
        fields = self.select_fields("whole", "numeric")
        return interpolate_buckets(numbers, boundaries, first_bucket_index, fields), boundaries

    def _encode_ids(self, token_indices: tf.Tensor, fields: Sequence[Field]) -> SparseFeatures:
        """Returns one entry for each field, whose value is 1, or 0 for an alias."""
        indices = tf.reshape(token_indices, (-1, len(fields), 1))
        values = [[float(field.name not in self.schema.aliases)] for field in fields]
        return SparseFeatures(indices, tf.broadcast_to(values, tf.shape(indices)))

    def _encode_integers(self, token_indices: tf.Tensor, buckets: SparseFeatures) -> SparseFeatures:
        """Returns each integer's id entry and two bucket entries. An out-of-vocabulary id's buckets get the value 0."""
        fields = self.select_fields("whole")
        ids = self._encode_ids(token_indices, fields)
        if any(is_id := [field.name in self.schema.ids for field in fields]):
            is_reserved = ids.indices < self.schema.first_bucket_index
            buckets = buckets._replace(values=tf.where(is_reserved & tf.constant(is_id)[:, None], 0.0, buckets.values))
        return SparseFeatures(*(tf.concat(pair, axis=-1) for pair in zip(ids, buckets, strict=True)))


def _concatenate_lists(encoded_lists: Sequence[_Lists]) -> dict[str, Any]:
    """Returns the `list_*` outputs. They are ragged, because padding to one long list multiplies a batch's size."""
    lengths = [tf.reshape(lists.items.row_lengths(), (-1, lists.field_count)) for lists in encoded_lists]

    def concatenate_by_row(flat_tensors: Sequence[tf.Tensor]) -> tf.RaggedTensor:
        ragged_tensors = [
            tf.RaggedTensor.from_row_lengths(entries, tf.reduce_sum(list_lengths, axis=1), validate=False)
            for entries, list_lengths in zip(flat_tensors, lengths, strict=True)
        ]
        return tf.concat(ragged_tensors, axis=1)

    return {
        "list_lengths": tf.concat(lengths, axis=1),
        "list_indices": concatenate_by_row([lists.items.values for lists in encoded_lists]),
        "list_values": concatenate_by_row([lists.values for lists in encoded_lists]),
    }


def _flatten_fields(entries: tf.Tensor) -> tf.Tensor:
    """Reshapes `(batch, fields, width)` to `(batch, fields * width)`."""
    return tf.reshape(entries, (-1, entries.shape[1] * entries.shape[2]))

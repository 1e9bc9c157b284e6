"""A fitted Transform graph, run with TensorFlow alone, and the layout of its inputs and outputs.

Its inputs are blocks: `(batch, columns)` tensors that stack the columns of one feature group and feature type.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fmzoo.core.schema import BUCKET_COUNT, Column, FeatureSchema, Field, FieldEncoding
from fmzoo.transform import vocabulary

STACKED_ENCODINGS: tuple[FieldEncoding, ...] = ("categorical", "whole", "numeric")
MODEL_INPUT_DTYPES = {"indices": tf.int32, "values": tf.float32}

ModelInputs = dict[str, tf.Tensor]  # With the keys of `MODEL_INPUT_DTYPES`.


def get_block_name(column: Column, feature_group: str) -> str:
    """Returns the name of the graph input that holds `column`. A list or time column has a dedicated block."""
    return f"{feature_group}_{column.feature_type}" if column.feature_type in STACKED_ENCODINGS else column.key


def group_columns_into_blocks(schema: FeatureSchema) -> dict[str, list[Column]]:
    """Returns the columns of each graph input, by block name and in stacking order."""
    blocks = defaultdict(list)
    for feature_group in schema.feature_groups:
        for column in schema.get_group_columns(feature_group):
            blocks[get_block_name(column, feature_group)].append(column)
    return dict(blocks)


class EncodedLists(NamedTuple):
    """The entries of a feature group's list fields, without padding.

    Attributes:
        indices: Each entry's embedding row, `(entries,)`, ordered by batch row and then by field.
        values: Each entry's value, in the same order.
        lengths: Each list's number of entries, `(batch, lists)`.
    """

    indices: tf.Tensor
    values: tf.Tensor
    lengths: tf.Tensor

    def compute_entry_coordinates(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns, for each entry, the index of its batch row and the index of its list within that row."""
        # `tf.repeat` would allocate a tensor of the row count times the longest list's length.
        list_ends, list_count = tf.cumsum(tf.reshape(self.lengths, [-1])), self.lengths.shape[1]
        list_ids = tf.searchsorted(list_ends, tf.range(tf.size(self.indices)), side="right")
        return list_ids // list_count, list_ids % list_count

    def mark_reserved_indices(self, reserved_indices: Sequence[int]) -> tf.Tensor:
        """Returns `(batch, len(reserved_indices))`: 1 where a row has an entry for that reserved embedding row."""
        index_limit = max(reserved_indices) + 1
        row_indices, _ = self.compute_entry_coordinates()
        coordinates = tf.boolean_mask(tf.stack([row_indices, self.indices], axis=1), self.indices < index_limit)
        shape = (tf.shape(self.lengths)[0], index_limit)
        counts = tf.scatter_nd(coordinates, tf.ones(tf.shape(coordinates)[:1]), shape)
        return tf.sign(tf.gather(counts, reserved_indices, axis=1))

    def pad_to_length(self, length: tf.Tensor) -> ModelInputs:
        """Returns the entries as `(batch, length, lists)`, each list padded with entries of value 0."""
        lengths = tf.reshape(self.lengths, [-1])

        def pad_entries(entries: tf.Tensor) -> tf.Tensor:
            padded = tf.RaggedTensor.from_row_lengths(entries, lengths, validate=False).to_tensor(shape=[None, length])
            return tf.transpose(tf.reshape(padded, [*tf.unstack(tf.shape(self.lengths)), length]), [0, 2, 1])

        return {"indices": pad_entries(self.indices), "values": pad_entries(self.values)}


class EncodedGroup(NamedTuple):
    """The encoding of one feature group.

    Attributes:
        fixed: The `indices` and `values` of its fixed-width fields, each `(batch, entries)`.
        codes: Those fields' codes in int32, `(batch, columns)`, as in `list_code_columns`.
        lists: The entries of its list fields, or None if it has none.
    """

    fixed: ModelInputs
    codes: tf.Tensor
    lists: EncodedLists | None


class TransformGraph:
    """Encodes raw columns as a model's inputs.

    Args:
        directory: The Transform component's `transform_graph` artifact.
        schema: The schema with which the graph was fitted.

    Attributes:
        saved_model: The loaded graph. An export must track it, or the vocabulary file is not saved.
        vocabulary_path: The vocabulary file, which does not exist if all fields are `numeric` or `vector`.
        vocabulary_size: The length of the one-hot vector, with the reserved rows, the buckets and the positions.
    """

    def __init__(self, directory: Path, schema: FeatureSchema) -> None:
        self.schema, self.blocks = schema, group_columns_into_blocks(schema)
        self.saved_model = tf.saved_model.load(str(directory / "transform_fn"))
        self.vocabulary_path = directory / "transform_fn" / "assets" / vocabulary.FILE_NAME
        self.vocabulary_size = schema.first_vocabulary_index + vocabulary.count_lines(self.vocabulary_path)

    def __call__(self, columns: Mapping[str, Any]) -> ModelInputs:
        """Encodes `columns`, each `(batch,)` and keyed by name, as `indices` and `values` of shape `(batch, entries)`.

        List fields are padded to the batch's longest list and interleaved, as `FieldLayout` describes. The
        result also has the `codes`, for a model with target statistics.
        """
        groups = self.encode_groups(columns).values()
        parts = [group.fixed for group in groups]
        if group_lists := [group.lists for group in groups if group.lists]:
            lengths = [tf.reshape(lists.lengths, [-1]) for lists in group_lists]
            max_length = tf.reduce_max(tf.concat([[1], *lengths], axis=0))
            interleaved = _concatenate_inputs([lists.pad_to_length(max_length) for lists in group_lists], axis=2)
            shape = (-1, max_length * self.schema.layout.list_count)
            parts.append({key: tf.reshape(entries, shape) for key, entries in interleaved.items()})
        return _concatenate_inputs(parts, axis=1) | {"codes": tf.concat([group.codes for group in groups], axis=1)}

    def encode_groups(self, columns: Mapping[str, Any]) -> dict[str, EncodedGroup]:
        """Encodes each feature group separately, and without padding.

        The groups may have different row counts. A group that is absent from `columns` has zero rows.
        """
        inputs = self._stack_blocks(columns)
        outputs = self.saved_model.transform_fn(inputs)

        def collect_outputs(group: str, fields: Sequence[Field]) -> EncodedGroup:
            """Returns the encoded entries of the feature group `group`, in the model's dtypes."""
            row_count = tf.shape(inputs[get_block_name(fields[0].column, group)])[0]
            fixed = {
                key: tf.cast(outputs.get(f"{group}_{key}", tf.zeros((row_count, 0))), dtype)
                for key, dtype in MODEL_INPUT_DTYPES.items()
            }
            codes = tf.cast(outputs.get(f"{group}_codes", tf.zeros((row_count, 0))), tf.int32)
            if not (list_count := sum(field.is_list for field in fields)):
                return EncodedGroup(fixed, codes, None)
            indices, values = (
                tf.cast(outputs[f"{group}_list_{key}"].values, dtype) for key, dtype in MODEL_INPUT_DTYPES.items()
            )
            lengths = tf.reshape(tf.cast(outputs[f"{group}_list_lengths"], tf.int32), (row_count, list_count))
            return EncodedGroup(fixed, codes, EncodedLists(indices, values, lengths))

        return {group: collect_outputs(group, fields) for group, fields in self.schema.feature_groups.items()}

    @property
    def bucket_boundaries(self) -> np.ndarray:
        """The fitted boundaries, `(fields, BUCKET_COUNT + 1)`, with a row for each integer or numeric field."""
        outputs = self.saved_model.transform_fn(self._stack_blocks({}))
        no_boundaries = np.empty((0, BUCKET_COUNT + 1))
        return np.vstack([outputs.get(f"{group}_edges", no_boundaries) for group in self.schema.feature_groups])

    @property
    def vector_moments(self) -> dict[str, np.ndarray]:
        """For each vector column, the fitted mean and standard deviation of each position, `(2, length)`."""
        outputs = self.saved_model.transform_fn(self._stack_blocks({}))
        return {
            field.name: outputs[f"{group}_moments_{field.column.key}"].numpy().view(np.float64)
            for group, fields in self.schema.feature_groups.items()
            for field in fields
            if field.encoding == "vector"
        }

    def describe_indices(self, indices: Iterable[int]) -> dict[int, tuple[str, str]]:
        """Maps each embedding row in `indices` to the name of its field and the value that it represents."""
        schema, lines = self.schema, vocabulary.read_vocabulary_file(self.vocabulary_path).split(b"\n")

        def describe_index(index: int) -> tuple[str, str]:
            if index < schema.first_bucket_index:
                return schema.fields[index // 2].name, "(rare or new)" if index % 2 else "(missing)"
            for field, vector_indices in schema.vector_indices.items():
                if index in vector_indices:
                    return field.name, f"(position {index - vector_indices.start})"
            if index < schema.first_vector_index:
                position, boundary_index = divmod(index - schema.first_bucket_index, BUCKET_COUNT + 1)
                field = schema.select_fields("whole", "numeric")[position]
                return field.name, f"(percentile {100 * boundary_index / BUCKET_COUNT:.0f})"
            _, field_index, _, token = lines[index - schema.first_vocabulary_index].decode().split("\t")
            return schema.fields[int(field_index)].name, token or "(hashed)"

        return {index: describe_index(index) for index in indices}

    def _stack_blocks(self, columns: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        """Returns the graph's inputs. A block that is absent from `columns` gets zero rows."""
        return {
            name: tf.stack([columns[column.name] for column in block], axis=1)
            if block[0].name in columns
            else tf.zeros([0, len(block)], block[0].serving_dtype)
            for name, block in self.blocks.items()
        }


def _concatenate_inputs(parts: Sequence[ModelInputs], axis: int) -> ModelInputs:
    return {key: tf.concat([part[key] for part in parts], axis=axis) for key in MODEL_INPUT_DTYPES}

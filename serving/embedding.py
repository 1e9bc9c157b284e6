"""Looks up a model's field embeddings in the export, where lists are not padded."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from fmzoo.core.schema import CONTEXT, FeatureSchema
from fmzoo.models import FieldModel
from fmzoo.transform.graph import MODEL_INPUT_DTYPES, EncodedGroup, EncodedLists

# The linear weights `(batch, fields)` and the embedding vectors `(batch, fields, dim)`.
Embeddings = Sequence[tf.Tensor]


class Embedder:
    """Computes what `model.build_embedder()` does for padded rows, in memory linear in the lists' total length."""

    def __init__(self, model: FieldModel, schema: FeatureSchema) -> None:
        self.model, self.schema = model, schema
        self.padded_embedder = model.build_embedder()
        self.list_field_indices = {
            group: [field.index for field in fields if field.is_list] for group, fields in schema.feature_groups.items()
        }

    def look_up_fields(self, groups: Mapping[str, EncodedGroup], context_rows: tf.Tensor | None = None) -> Embeddings:
        """Returns the embeddings of all fields.

        Args:
            groups: The result of `TransformGraph.encode_groups`.
            context_rows: For each item, the index of its row in the context. None if the groups have the same rows.
        """

        def align_rows(group: str, tensor: tf.Tensor) -> tf.Tensor:
            return tf.gather(tensor, context_rows) if group == CONTEXT and context_rows is not None else tensor

        # The model expects at least one entry for each list, which has the value 0 here.
        padding = [(0, 0), (0, self.schema.layout.list_count)]
        inputs = {}
        for key in MODEL_INPUT_DTYPES:
            fixed_entries = [align_rows(group, encoded.fixed[key]) for group, encoded in groups.items()]
            inputs[key] = tf.pad(tf.concat(fixed_entries, axis=1), padding)
        if self.model.statistics:
            inputs["codes"] = tf.concat([align_rows(group, encoded.codes) for group, encoded in groups.items()], axis=1)
        embeddings = self.padded_embedder(inputs)
        pooled = {group: self._pool_lists(group, encoded.lists) for group, encoded in groups.items() if encoded.lists}
        if not pooled:
            return embeddings
        output_indices = [index for group in pooled for index in self._get_list_output_indices(group)]
        list_embeddings = tf.concat([align_rows(group, tensor) for group, tensor in pooled.items()], axis=1)
        if output_indices != sorted(output_indices):
            list_embeddings = tf.gather(list_embeddings, np.argsort(output_indices), axis=1)
        return _append_list_embeddings([tensor[:, : -len(output_indices)] for tensor in embeddings], list_embeddings)

    def look_up_group(self, group: str, encoded: EncodedGroup) -> Embeddings:
        """Returns the embeddings of the fields of the feature group `group`, for a model without `index_remapper`."""
        fixed_field_indices = [field.index for field in self.schema.feature_groups[group] if not field.is_list]
        layout = self.schema.layout.select_fields(fixed_field_indices)
        segment_layout, _ = layout.split_sequences(self.model.pooling_class.get_segment_widths)
        embeddings: Embeddings = (
            self.model.embedding.look_up_fields(**encoded.fixed, layout=segment_layout) if fixed_field_indices else ()
        )
        if self.model.pooling and layout.sequences:
            embeddings = self.model.pooling.pool_fields(embeddings[0], embeddings[1], layout)
        if not encoded.lists:
            return embeddings
        return _append_list_embeddings(embeddings, self._pool_lists(group, encoded.lists))

    def _get_list_output_indices(self, group: str) -> list[int]:
        """Returns the embedding layer's outputs that come from the group's lists. GBFM may have several for each."""
        return [
            output_index
            for output_index, field_index in enumerate(self.model.source_field_indices)
            if field_index in self.list_field_indices[group]
        ]

    def _pool_lists(self, group: str, lists: EncodedLists) -> tf.Tensor:
        """Returns the weighted sum of embedding rows for each list output of `group`, `(batch, outputs, dim + 1)`."""
        table, output_indices = self.model.embedding.table.value, self._get_list_output_indices(group)
        row_indices, list_indices = lists.compute_entry_coordinates()
        indices, values = lists.indices, lists.values
        if remapper := self.model.index_remapper:
            # Each entry is repeated for every output that reads its list, and then belongs to that output.
            source_list_indices = [
                self.list_field_indices[group].index(self.model.source_field_indices[index]) for index in output_indices
            ]
            entry_indices, list_indices = tf.unstack(tf.where(list_indices[:, None] == source_list_indices), axis=1)
            row_indices, indices, values = (
                tf.gather(tensor, entry_indices) for tensor in (row_indices, indices, values)
            )
            indices, values = remapper.look_up_category_codes(indices, values)
            indices += tf.gather([remapper.block_offsets[index] for index in output_indices], list_indices)
        row_indices, list_indices, indices = (
            tf.cast(tensor, tf.int64) for tensor in (row_indices, list_indices, indices)
        )
        row_count, output_count = tf.shape(lists.lengths, tf.int64)[0], len(output_indices)
        coordinates = tf.stack([row_indices * output_count + list_indices, indices], axis=1)
        multi_hot = tf.SparseTensor(coordinates, values, [row_count * output_count, table.shape[0]])
        return tf.reshape(tf.sparse.sparse_dense_matmul(multi_hot, table), (-1, output_count, table.shape[1]))


def _append_list_embeddings(embeddings: Sequence[tf.Tensor], pooled_rows: tf.Tensor) -> Embeddings:
    """Splits `pooled_rows` into linear weights and vectors, and appends them to `embeddings`, which may be empty."""
    weights, vectors = pooled_rows[..., -1], pooled_rows[..., :-1]
    if not embeddings:
        return weights, vectors
    return tf.concat([embeddings[0], weights], axis=1), tf.concat([embeddings[1], vectors], axis=1)

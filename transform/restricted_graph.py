"""A Transform graph that was fitted to the validation rows too, restricted to what the training rows have."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from fmzoo.core.schema import BUCKET_COUNT
from fmzoo.transform import vocabulary
from fmzoo.transform.graph import EncodedGroup, TransformGraph
from fmzoo.transform.ops import mask_unknown_items


class RestrictedGraph(TransformGraph):
    """`graph`, with an untrained token out of vocabulary, and an untrained bucket replaced by the nearest trained one.

    Under a time split, the vocabulary and the buckets cover the newest rows, so that a refit can learn their ids and
    dates. A model that has not been refitted must treat those as it would any later ones.

    Args:
        graph: The fitted graph, whose state is shared.
        is_trained: A mask of the embedding rows that training has updated.
    """

    def __init__(self, graph: TransformGraph, is_trained: np.ndarray) -> None:
        vars(self).update(vars(graph))
        schema, replacements = self.schema, np.arange(self.vocabulary_size, dtype=np.int32)
        for start in range(schema.first_bucket_index, schema.first_vector_index, BUCKET_COUNT + 1):
            rows = np.arange(start, start + BUCKET_COUNT + 1)
            if (trained_rows := rows[is_trained[rows]]).size:
                replacements[rows] = trained_rows[np.abs(rows[:, None] - trained_rows).argmin(axis=1)]
        field_indices = vocabulary.parse_vocabulary(vocabulary.read_vocabulary_file(self.vocabulary_path))["field"]
        tokens = slice(self.vocabulary_size - len(field_indices), None)
        oov_indices = np.take([field.oov_index for field in schema.fields], field_indices.to_numpy())
        replacements[tokens] = np.where(is_trained[tokens], replacements[tokens], oov_indices)
        self._replacements = tf.constant(replacements)

    def encode_groups(self, columns: Mapping[str, Any]) -> dict[str, EncodedGroup]:
        return {name: self._restrict_group(name, group) for name, group in super().encode_groups(columns).items()}

    def _restrict_group(self, name: str, group: EncodedGroup) -> EncodedGroup:
        indices, values = tf.gather(self._replacements, group.fixed["indices"]), group.fixed["values"]
        fields = [field for field in self.schema.feature_groups[name] if not field.is_list]
        layout = self.schema.layout.select_fields(field.index for field in fields)
        # As in the graph itself, an out-of-vocabulary id's buckets get the value 0.
        id_entries, oov_indices = np.zeros(layout.fixed_width, np.int32), np.full(layout.fixed_width, -1, np.int32)
        for position, field in enumerate(fields):
            if field.name in self.schema.ids:
                entries = layout.get_slice(position)
                id_entries[entries], oov_indices[entries][1:] = entries.start, field.oov_index
        values = tf.where(tf.gather(indices, id_entries, axis=1) == oov_indices, 0.0, values)
        for position in layout.sequences:
            entries = layout.get_slice(position)
            sequence = mask_unknown_items(indices[:, entries], fields[position], self.schema.first_vocabulary_index)
            indices, values = (
                tf.concat([tensor[:, : entries.start], masked, tensor[:, entries.stop :]], axis=1)
                for tensor, masked in zip((indices, values), sequence, strict=True)
            )
        lists = group.lists and group.lists._replace(indices=tf.gather(self._replacements, group.lists.indices))
        return group._replace(fixed={"indices": indices, "values": values}, lists=lists)

"""Token dropout, which trains the missing and out-of-vocabulary embeddings that no training example uses."""

import copy
import math
from collections.abc import Mapping

import numpy as np

from fmzoo.core.schema import FeatureSchema
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.rows import Rows

REPLACEMENTS_PER_EPOCH = 100  # For each reserved token.
MAX_DROPOUT_RATE = 0.005


class ReservedTokenDropout:
    """Replaces a few random values with each reserved token (missing or out-of-vocabulary) that `train` lacks.

    A token that occurs in `train` is learned from those examples alone, because a missing value may be informative.
    """

    def __init__(self, schema: FeatureSchema, train: ShardedDataset) -> None:
        self.schema = schema
        # Sparse fields are skipped: they have no missing entries, and their out-of-vocabulary ids contribute nothing.
        self.field_slices = {
            field: schema.get_field_slice(field)
            for field in schema.select_fields("categorical", "whole", "numeric", "multi", "text", "vector")
            if field.name not in schema.aliases
        }
        self.unused_indices = set(range(schema.first_bucket_index))
        for indices, values, *_ in train.iterate_shuffle_buffers():
            is_reserved = (indices < schema.first_bucket_index) & (values > 0)
            self.unused_indices -= set(np.unique(indices[is_reserved]).tolist())
        self.dropout_rate = min(MAX_DROPOUT_RATE, REPLACEMENTS_PER_EPOCH / len(train))

    def remap_fields(self, slices: Mapping[int, slice]) -> "ReservedTokenDropout":
        """Returns a copy for rows of another layout. `slices` has the entries of each remaining field, by its index."""
        remapped = copy.copy(self)
        remapped.field_slices = {field: slices[field.index] for field in self.field_slices if field.index in slices}
        return remapped

    def __call__(self, rows: Rows, rng: np.random.Generator) -> None:
        """Modifies `rows` in place."""
        row_count = len(rows.labels)
        for field, entries in self.field_slices.items():
            has_vocabulary = field.encoding not in ("numeric", "vector")
            reserved_indices = {field.missing_index, field.oov_index} if has_vocabulary else {field.missing_index}
            for token_index in sorted(reserved_indices & self.unused_indices):
                dropped_rows = rng.integers(row_count, size=math.floor(row_count * self.dropout_rate + rng.random()))
                # An out-of-vocabulary integer keeps its bucket entries, unless it is an id.
                if token_index == field.missing_index or field.encoding != "whole" or field.name in self.schema.ids:
                    rows.values[dropped_rows, entries] = 0
                rows.indices[dropped_rows, entries.start] = token_index
                rows.values[dropped_rows, entries.start] = 1

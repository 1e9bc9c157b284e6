"""`ExampleBuilder`: turns encoded events into training examples, with a sampled history and with feature dropout."""

import numpy as np

from fmzoo.core.schema import CONTEXT, ITEM, Field
from fmzoo.models.retrieval.catalog import EncodedCatalog
from fmzoo.models.retrieval.history import sample_history
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.trainer import TrainingInputs

HISTORY_SIZE = 16
# Each dropout rate simulates requests in which those inputs are absent.
USER_ID_DROPOUT = 0.2  # `recommend_from_history`.
UNKNOWN_USER_DROPOUT = 0.02  # A user without an id or a history.
CONTEXT_DROPOUT = 0.2  # A request without the context columns, or a user who is not in a side table.
ITEM_ID_DROPOUT, FEATURELESS_ITEM_ID_DROPOUT = 0.2, 0.005  # An item that has no events.


class ExampleBuilder:
    """Builds the rows that `compute_sampled_softmax_loss` trains on.

    Attributes:
        layout: That of the result. Without a sequence, the user's field is followed by `HISTORY_SIZE` entries for a
            sample of their other items.
    """

    def __init__(self, inputs: TrainingInputs, catalog: EncodedCatalog) -> None:
        self.inputs, self.catalog, self.schema = inputs, catalog, inputs.schema
        self.user_field, self.item_field = map(self.schema.get_key_field, self.schema.key_names)
        self.layout = self.schema.layout.widen_fields(
            [self.user_field.index], 0 if self.schema.layout.sequences else HISTORY_SIZE
        )
        context_fields, item_fields = (
            [
                field
                for field in self.schema.feature_groups[group]
                if field.name not in (*self.schema.key_names, *self.schema.aliases) and field.encoding != "sequence"
            ]
            for group in (CONTEXT, ITEM)
        )
        self.item_id_dropout = ITEM_ID_DROPOUT if item_fields else FEATURELESS_ITEM_ID_DROPOUT
        self.dropout_groups = [
            [field for field in context_fields if (field.column.name in catalog.joined_columns) == is_joined]
            for is_joined in (False, True)
        ]
        row_counts = sum(
            np.bincount(rows.indices[:, catalog.item_entry], minlength=inputs.vocabulary_size)
            for rows in inputs.train.iterate_shuffle_buffers()
        )
        self.log_counts = np.log(np.maximum(row_counts, 1), dtype=np.float32)

    def build_examples(self, rows: Rows, rng: np.random.Generator) -> Rows:
        """Returns `rows`, which it modifies, in `layout`. Each label is the log count of the row's item."""
        catalog, entry = self.catalog, self.catalog.user_entry
        users, items = catalog.find_events(rows)
        log_counts = self.log_counts[rows.indices[:, catalog.item_entry]]
        has_sequences = bool(self.layout.sequences)
        if not has_sequences:
            event_weights = rows.weights_or_ones * self.inputs.train.mean_weight if self.schema.include_seen else None
            history_items, history_values = sample_history(
                catalog.trained_weights, users.clip(0), items, event_weights, HISTORY_SIZE, rng
            )

        def draw_mask(rate: float) -> np.ndarray:
            return rng.random(len(users), np.float32) < rate

        self.inputs.augment(rows, rng)
        for fields in filter(None, self.dropout_groups):
            is_dropped = draw_mask(CONTEXT_DROPOUT)
            for field in fields:
                self._set_missing(rows, field, is_dropped)
        rows.indices[draw_mask(self.item_id_dropout), catalog.item_entry] = self.item_field.oov_index
        if has_sequences:
            rows.indices[draw_mask(USER_ID_DROPOUT), entry] = self.user_field.oov_index
            return rows._replace(labels=log_counts)
        # Without other items, the user's id could only memorize the event.
        is_unknown = draw_mask(UNKNOWN_USER_DROPOUT) | ~history_values.any(axis=1) | (users < 0)
        is_unknown |= rows.indices[:, entry] < self.schema.first_vocabulary_index
        rows.indices[is_unknown, entry] = self.user_field.oov_index
        rows.values[draw_mask(USER_ID_DROPOUT) & ~is_unknown, entry] = 0
        history_values[is_unknown] = 0
        # An entry of value 0 must not name an item, or its row would be updated.
        history_rows = np.where(history_values > 0, catalog.item_rows[history_items], self.user_field.missing_index)
        indices, values = (
            np.hstack([array[:, : entry + 1], history, array[:, entry + 1 :]], dtype=array.dtype)
            for array, history in [(rows.indices, history_rows), (rows.values, history_values)]
        )
        return Rows(indices, values, log_counts, rows.weights)

    def _set_missing(self, rows: Rows, field: Field, mask: np.ndarray) -> None:
        """Gives `field` the encoding of a missing value in the masked `rows`. For sparse text that is no entry."""
        entries = self.schema.get_field_slice(field)
        rows.values[mask, entries] = 0
        rows.indices[mask, entries.start] = field.missing_index
        rows.values[mask, entries.start] = field.encoding != "sparse"

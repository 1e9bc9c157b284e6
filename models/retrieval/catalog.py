"""`EncodedCatalog`: the items and the users' histories, in terms of the embedding table's rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from fmzoo.core.schema import HISTORY_COLUMN, FeatureSchema
from fmzoo.models.retrieval.history import pool_history
from fmzoo.models.training.rows import Rows


@dataclass(frozen=True)
class EncodedCatalog:
    """The users and the items of a retrieval task.

    Attributes:
        schema: A schema with both keys.
        vocabulary_size: The number of table rows.
        user_rows: The table row of each user's key.
        items: Each item as an encoded row, in which all context columns are missing.
        trained_weights: `(users, items)`: the total weight of each pair's training events.
        joined_columns: The columns that come from side tables.
    """

    schema: FeatureSchema
    vocabulary_size: int
    user_rows: np.ndarray
    items: Rows
    trained_weights: csr_array
    joined_columns: frozenset[str] = frozenset()

    @cached_property
    def user_entry(self) -> int:
        """The position of the user's key in an encoded row."""
        return self.schema.get_field_slice(self.schema.get_key_field(self.schema.user_key)).start

    @cached_property
    def item_entry(self) -> int:
        """The position of the item's key in an encoded row."""
        return self.schema.get_field_slice(self.schema.get_key_field(self.schema.item_key)).start

    @property
    def item_rows(self) -> np.ndarray:
        """The table row of each item's key."""
        return self.items.indices[:, self.item_entry]

    @cached_property
    def is_trained_item(self) -> np.ndarray:
        """A mask of the items that have a training event."""
        return self.trained_weights.sum(axis=0) > 0

    def find_events(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Returns the index of the user and of the item of each of `rows`, or -1 for one that is unknown."""
        return self._indices_by_row[rows.indices[:, self.user_entry]], self._indices_by_row[
            rows.indices[:, self.item_entry]
        ]

    def find_history_items(self, rows: Rows) -> np.ndarray:
        """Returns `(rows, length)`: the index of each item of the history that the schema builds, if any, or -1."""
        if not self.schema.history:
            return np.empty((len(rows.labels), 0), np.int32)
        return self._indices_by_row[
            rows.indices[:, self.schema.get_field_slice(self.schema.get_key_field(HISTORY_COLUMN))]
        ]

    def add_history(self, table: np.ndarray) -> None:
        """Adds the pooled histories to the users' rows of `table`, in place. Untrained ids become out of vocabulary.

        A model with a sequence has no pooled histories, which would hold each event's later items in training.
        """
        user_field, item_field = map(self.schema.get_key_field, self.schema.key_names)
        table[[item_field.missing_index, *self.item_rows[~self.is_trained_item]]] = table[item_field.oov_index]
        unknown_user = table[user_field.missing_index] = table[user_field.oov_index].copy()
        pooled, has_history = self._pool_histories(table)
        self._assign_users(table, np.where(has_history, table[self.user_rows, :-1] + pooled, unknown_user[:-1]))

    def subtract_history(self, table: np.ndarray) -> None:
        """Inverts `add_history` for the users' rows, in place. A user without a history gets zeros."""
        pooled, has_history = self._pool_histories(table)
        self._assign_users(table, np.where(has_history, table[self.user_rows, :-1] - pooled, 0))

    def _pool_histories(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pooled, has_history = pool_history(self.trained_weights, table[self.item_rows, :-1])
        return pooled * (not self.schema.layout.sequences), has_history

    def _assign_users(self, table: np.ndarray, vectors: np.ndarray) -> None:
        has_row = self.user_rows >= self.schema.first_vocabulary_index
        table[self.user_rows[has_row], :-1] = vectors[has_row]

    @cached_property
    def _indices_by_row(self) -> np.ndarray:
        """For each table row, the index of its user or item, or -1."""
        indices = np.full(self.vocabulary_size, -1, np.int32)
        for rows in (self.user_rows, self.item_rows):
            indices[rows] = np.arange(len(rows))
        indices[: self.schema.first_vocabulary_index] = -1
        return indices

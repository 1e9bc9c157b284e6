"""`Rows`: a batch of encoded examples in memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

NO_POSITIVE_WEIGHT_MESSAGE = (
    "Expected a row whose weight is above 0 in both the training and the validation set, but one of them has none."
)


class Rows(NamedTuple):
    """Examples as the (index, value) entries of sparse one-hot vectors, with their labels and sample weights.

    Attributes:
        indices: The embedding table row of each entry: int32 of shape `(rows, entries)`.
        values: The value of each entry, or 0 for padding: float32 of shape `(rows, entries)`.
        labels: float32 of shape `(rows,)`, or the targets `(rows, outputs)` of an `Objective` with several outputs.
        weights: Non-negative, of shape `(rows,)`. Only their ratios matter. None means ones.
    """

    indices: np.ndarray
    values: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None = None

    @property
    def weights_or_ones(self) -> np.ndarray:
        return np.ones(len(self.labels), np.float32) if self.weights is None else self.weights

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The four attributes, with ones in place of absent weights."""
        return self.indices, self.values, self.labels, self.weights_or_ones

    def take(self, selection: np.ndarray | slice) -> "Rows":
        """Returns the rows in `selection`: a slice, a boolean mask or an array of row indices."""
        if isinstance(selection, slice) or selection.dtype == bool:
            return Rows._make(None if array is None else array[selection] for array in self)
        # Four times as fast as indexing.
        return Rows._make(None if array is None else array.take(selection, axis=0) for array in self)

    def drop_zero_weight_rows(self) -> "Rows":
        """Returns the rows of positive weight. The others would still affect batch normalization and weight decay.

        Raises:
            ValueError: If a weight is negative or not finite.
        """
        if self.weights is None:
            return self
        if (invalid_weights := self.weights[~(np.isfinite(self.weights) & (self.weights >= 0))]).size:
            raise ValueError(f"Expected `weights` to be finite and at least 0, but received {invalid_weights[0]}.")
        return self if self.weights.all() else self.take(self.weights > 0)

    def divide_weights(self, divisor: float) -> "Rows":
        """Returns the rows with their weights divided by `divisor`, in float32."""
        return self._replace(weights=(self.weights_or_ones.astype(float) / divisor).astype(np.float32))

    def normalize_weights(self) -> "Rows":
        """Returns the rows of positive weight, with weights whose mean is 1.

        Raises:
            ValueError: If a weight is invalid, or none is positive.
        """
        rows = self.drop_zero_weight_rows()
        if not len(rows.labels):
            raise ValueError(NO_POSITIVE_WEIGHT_MESSAGE)
        return rows.divide_weights(rows.weights_or_ones.mean(dtype=float))

    def compute_label_moments(self) -> tuple[Any, Any, Any]:
        """Returns the total weight, and the labels' weighted mean and variance; with several outputs, each one's."""
        labels = self.labels.T.astype(float)
        weights, labels = self.weights_or_ones * ~np.isnan(labels), np.nan_to_num(labels)
        totals = np.maximum(weights.sum(axis=-1, dtype=float), np.finfo(float).tiny)
        means = (weights * labels).sum(axis=-1) / totals
        return totals, means, (weights * (labels - means[..., None]) ** 2).sum(axis=-1) / totals

    @staticmethod
    def concatenate(batches: Sequence["Rows"]) -> "Rows":
        """Concatenates `batches`, and pads those with shorter lists with entries of value 0."""
        row_width = max(batch.indices.shape[1] for batch in batches)

        def pad_entries(array: np.ndarray) -> np.ndarray:
            return array if array.shape[1] == row_width else np.pad(array, [(0, 0), (0, row_width - array.shape[1])])

        return Rows(
            np.concatenate([pad_entries(batch.indices) for batch in batches]),
            np.concatenate([pad_entries(batch.values) for batch in batches]),
            np.concatenate([batch.labels for batch in batches]),
            np.concatenate([batch.weights_or_ones for batch in batches]),
        )

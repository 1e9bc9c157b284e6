"""Feature frequencies and label moments, which set each table row's learning rate and L2 coefficient."""

from typing import NamedTuple

import numpy as np

from fmzoo.core.layout import FieldLayout
from fmzoo.models.training.dataset import ShardedDataset

REFERENCE_FREQUENCY = 200  # A table row of this frequency has the base learning rate.
MAX_LEARNING_RATE_MULTIPLIER = 3


class FeatureStatistics(NamedTuple):
    """The statistics of one pass over a dataset.

    Attributes:
        frequencies: For each table row, the sum of its entries' absolute values times their sample weights.
        groups: For each table row, its prior group: twice its field's index, plus 1 for a bucket; -1 if it is unused.
        row_count: The number of examples.
        label_means: For each output, weighted by the sample weights.
        label_variances: Likewise.
    """

    frequencies: np.ndarray
    groups: np.ndarray
    row_count: int
    label_means: np.ndarray
    label_variances: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: ShardedDataset, layout: FieldLayout, vocabulary_size: int) -> "FeatureStatistics":
        """Computes the statistics of `dataset` for a table of `vocabulary_size` rows."""
        frequencies, groups, label_moments = np.zeros(vocabulary_size), np.full(vocabulary_size, -1, np.int32), []
        for rows in dataset.iterate_shuffle_buffers():
            is_nonzero = rows.values != 0
            indices = rows.indices[is_nonzero]
            weighted_values = np.abs(rows.values * rows.weights_or_ones[:, None])[is_nonzero]
            frequencies += np.bincount(indices, weighted_values, vocabulary_size)
            entry_groups = np.broadcast_to(_compute_entry_groups(layout, is_nonzero.shape[1]), is_nonzero.shape)
            has_group = is_nonzero & (entry_groups >= 0)
            groups[rows.indices[has_group]] = entry_groups[has_group]
            label_moments.append(rows.compute_label_moments())
        weights, means, variances = map(np.vstack, zip(*label_moments, strict=True))
        mean = np.average(means, 0, weights)
        variance = np.average(variances + (means - mean) ** 2, 0, weights)
        return cls(frequencies, groups, len(dataset), mean, variance)

    @property
    def vocabulary_size(self) -> int:
        return len(self.frequencies)

    @property
    def is_bucket(self) -> np.ndarray:
        """A mask of the table rows that are buckets of a numeric field."""
        return (self.groups > 0) & (self.groups % 2 == 1)

    @property
    def learning_rate_multipliers(self) -> np.ndarray:
        """For each table row. A rare id has few updates in which to converge, and a frequent one would oscillate."""
        return np.minimum((REFERENCE_FREQUENCY / (1 + self.frequencies)) ** 0.25, MAX_LEARNING_RATE_MULTIPLIER)

    def scale_to_row_count(self, row_count: int) -> "FeatureStatistics":
        """Returns the expected statistics of `row_count` examples from the same distribution."""
        return self._replace(frequencies=self.frequencies * row_count / self.row_count, row_count=row_count)


def _compute_entry_groups(layout: FieldLayout, row_width: int) -> np.ndarray:
    """Returns each entry's prior group, `(row_width,)`: twice its field's index, plus 1 for a bucket entry.

    That of a sequence's entry is -1, because its table row belongs to the item's field.
    """
    groups = np.empty(row_width, np.int32)
    for field_index in range(layout.field_count):
        field_groups = groups[layout.get_slice(field_index)]
        field_groups[:] = -1 if field_index in layout.sequences else 2 * field_index
        field_groups[-2:] += layout.has_buckets(field_index)
    return groups

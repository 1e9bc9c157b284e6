"""Implicit-feedback features, as in SVD++: a truncated SVD of the user-item co-occurrence matrix.

In training, the embedding of an id of those two fields is its table row plus a learned linear projection of its
features. The projection is then merged into the table, so the trained model has no additional weights.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fmzoo.core.layout import FieldLayout
from fmzoo.models.layers import FieldEmbedding
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.feature_statistics import FeatureStatistics
from fmzoo.models.training.rows import Rows

FEATURE_COUNT = 16  # For each id.
FEATURE_LIMIT = 6  # In standard deviations.
MIN_ID_COUNT, MIN_MEAN_DEGREE, MAX_CANDIDATE_FIELDS = 100, 5, 6
SELECTION_SAMPLE_ROWS, SVD_SAMPLE_ROWS = 200_000, 2_000_000
SVD_ITERATIONS, SVD_OVERSAMPLING = 12, 7


class CooccurrenceFeatures(NamedTuple):
    """The features of the ids of two fields. Without fields, every method leaves its argument's values unchanged.

    Attributes:
        layout: The model's layout, without the features.
        field_indices: The two fields, or none.
        features: For each of those fields, shape `(vocabulary_size, FEATURE_COUNT)`; 0 for the ids of other fields.
    """

    layout: FieldLayout
    field_indices: tuple[int, ...] = ()
    features: tuple[np.ndarray, ...] = ()

    @classmethod
    def from_dataset(
        cls, dataset: ShardedDataset, statistics: FeatureStatistics, layout: FieldLayout, scale: float = 1
    ) -> "CooccurrenceFeatures":
        """Selects the two fields that act as user and item, if any, and computes their features from a sample.

        Each feature has the standard deviation `scale`.
        """
        field_indices = _select_user_item_fields(dataset.sample_shards(SELECTION_SAMPLE_ROWS), statistics, layout)
        if not field_indices:
            return cls(layout)
        id_pairs = _read_ids(dataset.sample_shards(SVD_SAMPLE_ROWS), layout, field_indices)
        features = _compute_svd_features(id_pairs, statistics.vocabulary_size)
        return cls(layout, field_indices, tuple(scale * field_features for field_features in features))

    @property
    def entry_count(self) -> int:
        """The number of entries added to each example in training, and of rows added to the table."""
        return len(self.field_indices) * FEATURE_COUNT

    def extend_embedding(self, embedding: FieldEmbedding) -> FieldEmbedding:
        """Returns a layer with the same outputs as `embedding`, whose additional table rows are the projections."""
        if not self.field_indices:
            return embedding
        widths = self.layout.widen_fields(self.field_indices, FEATURE_COUNT).widths
        extended = FieldEmbedding(embedding.rows + self.entry_count, embedding.dim, widths=widths)
        extended.build((None, None))
        # L2 regularization splits a trained table's component along the features about equally between the ids' rows
        # and the projection, so a warm start restores that split.
        table = embedding.table.numpy()
        projections = [
            np.linalg.lstsq(features.T @ features, features.T @ table, rcond=1e-4)[0] / 2 for features in self.features
        ]
        residuals = self.merge_into_embeddings(np.vstack([table, *(-projection for projection in projections)]))
        extended.table.assign(np.vstack([residuals, *projections]))
        return extended

    def append_features(self, rows: Rows) -> Rows:
        """Returns `rows` as input for the extended embedding, with the features as entries of their id's field."""
        if not self.field_indices:
            return rows
        id_columns = _get_id_columns(self.layout, self.field_indices)
        indices, values = np.hsplit(rows.indices, id_columns), np.hsplit(rows.values, id_columns)
        for position, features in reversed(list(enumerate(self.features))):
            ids, id_values = indices[position + 1][:, 0], values[position + 1][:, :1]
            first_projection_row = len(features) + position * FEATURE_COUNT
            projection_rows = first_projection_row + np.arange(FEATURE_COUNT, dtype=rows.indices.dtype)
            indices.insert(position + 1, np.broadcast_to(projection_rows, (len(ids), FEATURE_COUNT)))
            values.insert(position + 1, id_values * features.take(ids, axis=0))
        return rows._replace(indices=np.hstack(indices), values=np.hstack(values))

    def extend_statistics(self, statistics: FeatureStatistics) -> FeatureStatistics:
        """Returns `statistics` for the extended table. A projection's rows join the prior group of its field's ids."""
        frequencies = [statistics.frequencies @ np.abs(features) for features in self.features]
        groups = [np.full(FEATURE_COUNT, 2 * field_index) for field_index in self.field_indices]
        return statistics._replace(
            frequencies=np.concatenate([statistics.frequencies, *frequencies]),
            groups=np.concatenate([statistics.groups, *groups]),
        )

    def merge_into_embeddings(self, extended_table: np.ndarray) -> np.ndarray:
        """Returns the model's table that gives the same logits: each id's row plus its projected features."""
        projection_starts = len(extended_table) - FEATURE_COUNT * np.arange(len(self.field_indices), 0, -1)
        table, *projections = np.split(extended_table, projection_starts)
        return sum(
            (features @ projection for features, projection in zip(self.features, projections, strict=True)), table
        )


def _select_user_item_fields(
    dataset: ShardedDataset, statistics: FeatureStatistics, layout: FieldLayout
) -> tuple[int, ...]:
    """Returns the two high-cardinality fields whose co-occurrence graph has the highest mean degree, or ().

    Fields that determine each other, such as a movie and its title, have a mean degree of 1.
    """
    id_counts = np.bincount(statistics.groups[statistics.groups >= 0], minlength=2 * layout.field_count)[::2]
    fields_by_cardinality = [
        int(index)
        for index in np.argsort(-id_counts, kind="stable")
        if not layout.is_list(index) and id_counts[index] >= MIN_ID_COUNT
    ]
    if len(candidates := sorted(fields_by_cardinality[:MAX_CANDIDATE_FIELDS])) < 2:
        return ()
    ids = dict(zip(candidates, _read_ids(dataset, layout, tuple(candidates)).T, strict=True))
    distinct_counts = {index: _count_distinct(field_ids) for index, field_ids in ids.items()}

    def compute_mean_degree(first: int, second: int) -> float:
        edge_count = _count_distinct(ids[first] * statistics.vocabulary_size + ids[second])
        return edge_count / max(distinct_counts[first], distinct_counts[second])

    mean_degrees = {pair: compute_mean_degree(*pair) for pair in combinations(candidates, 2)}
    best_pair = max(mean_degrees, key=mean_degrees.__getitem__)
    if mean_degrees[best_pair] < MIN_MEAN_DEGREE:
        return ()
    return best_pair if _has_exclusive_ids(dataset, layout, best_pair, statistics.vocabulary_size) else ()


def _has_exclusive_ids(
    dataset: ShardedDataset, layout: FieldLayout, field_indices: tuple[int, ...], vocabulary_size: int
) -> bool:
    """Whether no other entry uses an id of those fields.

    One field's projection cannot be merged into a shared table row, as when two columns both hold players.
    """
    id_columns = _get_id_columns(layout, field_indices)
    is_used = np.zeros((len(field_indices) + 1, vocabulary_size), bool)  # By each field, then by all other entries.
    for rows in dataset.iterate_shuffle_buffers():
        for position, column in enumerate(id_columns):
            is_used[position, rows.indices[:, column]] = True
        other_indices, other_values = (np.delete(array, id_columns, axis=1) for array in (rows.indices, rows.values))
        is_used[-1, other_indices[other_values != 0]] = True
    return is_used.sum(axis=0).max() == 1


def _read_ids(dataset: ShardedDataset, layout: FieldLayout, field_indices: tuple[int, ...]) -> np.ndarray:
    """Returns the ids of those fields, with shape `(rows, len(field_indices))`."""
    id_columns = _get_id_columns(layout, field_indices)
    return np.concatenate([rows.indices[:, id_columns] for rows in dataset.iterate_shuffle_buffers()], dtype=np.int64)


def _get_id_columns(layout: FieldLayout, field_indices: tuple[int, ...]) -> list[int]:
    """Returns the column of each field's first entry, which holds its id."""
    return [layout.get_slice(index).start for index in field_indices]


def _count_distinct(values: np.ndarray) -> int:
    return len(tf.unique(values).y)  # `np.unique` would sort them.


def _compute_svd_features(id_pairs: np.ndarray, vocabulary_size: int) -> tuple[np.ndarray, ...]:
    """Returns the features of both columns of `id_pairs`, from their degree-normalized co-occurrence matrix."""
    pair_keys, pair_counts = np.unique(id_pairs[:, 0] * vocabulary_size + id_pairs[:, 1], return_counts=True)
    unique_ids, coordinates = zip(
        *(np.unique(ids, return_inverse=True) for ids in np.divmod(pair_keys, vocabulary_size)), strict=True
    )
    # The logarithm and the added mean degree keep a few ids that occur only together from taking a singular vector.
    edge_weights = 1 + np.log(pair_counts)
    degrees = [np.bincount(axis_coordinates, edge_weights) for axis_coordinates in coordinates]
    scales = [(degree + degree.mean()) ** -0.5 for degree in degrees]
    edge_weights *= scales[0][coordinates[0]] * scales[1][coordinates[1]]
    matrix = tf.SparseTensor(np.column_stack(coordinates), edge_weights, [len(ids) for ids in unique_ids])
    features = []
    for ids, degree, scale, vectors in zip(unique_ids, degrees, scales, _compute_truncated_svd(matrix), strict=True):
        standardized = _standardize_features(vectors[:, :FEATURE_COUNT] * np.sqrt(scale)[:, None], degree)
        features.append(np.zeros((vocabulary_size, FEATURE_COUNT), np.float32))
        features[-1][ids, : standardized.shape[1]] = standardized
    return tuple(features)


def _compute_truncated_svd(matrix: tf.SparseTensor) -> tuple[np.ndarray, np.ndarray]:
    """Returns the leading columns of `U @ S` and `V` in the SVD of `matrix`, by subspace iteration."""
    right = np.random.default_rng(0).normal(size=(matrix.shape[1], FEATURE_COUNT + SVD_OVERSAMPLING))
    for _ in range(SVD_ITERATIONS):
        left = tf.sparse.sparse_dense_matmul(matrix, right)
        right = np.linalg.svd(tf.sparse.sparse_dense_matmul(matrix, left, adjoint_a=True), full_matrices=False)[0]
    return tf.sparse.sparse_dense_matmul(matrix, right).numpy(), right


def _standardize_features(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Gives each column a weighted mean of 0 and a variance of 1, and clips outliers."""
    centered = features - np.average(features, axis=0, weights=weights)
    scales = np.sqrt(np.average(centered**2, axis=0, weights=weights))
    return (centered / np.maximum(scales, 1e-6)).clip(-FEATURE_LIMIT, FEATURE_LIMIT)

"""The L2 coefficient of each table row. A coefficient of `precision / row_count` is a Gaussian prior."""

from typing import NamedTuple

import numpy as np

from fmzoo.models.training.feature_statistics import REFERENCE_FREQUENCY, FeatureStatistics

INITIAL_LINEAR_PRECISION = 20
MAX_PRECISION = 1e7
MAX_PRECISION_CHANGE = 4  # The factor by which one epoch can change a group's prior precision.
MAX_GROUP_L2_FACTOR = 10  # The factor by which the coefficient of a group's embeddings can differ from `l2`.
BUCKET_L2_FACTOR = 4


class L2Regularization(NamedTuple):
    """The L2 regularization of the embedding table. With only `l2`, it is uniform.

    Attributes:
        l2: The base coefficient of the embeddings.
        is_frequency_weighted: Whether an embedding's coefficient grows with its id's frequency. Without batch
            normalization, a frequent id's embedding would grow at little cost, and let the rare ids that it
            interacts with overfit.
        linear: The coefficient of the linear weights of each prior group of `FeatureStatistics`. Unless
            `is_frequency_weighted`, it also scales the group's embedding coefficient, so that a field whose linear
            weights are mostly noise gets small embeddings too.
    """

    l2: float
    is_frequency_weighted: bool = False
    linear: tuple[float, ...] = ()

    def compute_row_coefficients(self, statistics: FeatureStatistics) -> np.ndarray:
        """Returns the coefficients of each table row's embedding and linear weight, `(vocabulary_size, 2)`."""
        embedding_l2 = self.l2 * (1 + self.is_frequency_weighted * statistics.frequencies / REFERENCE_FREQUENCY)
        if not self.linear:
            return np.column_stack([embedding_l2, embedding_l2])
        is_used, linear_l2 = statistics.groups >= 0, np.take(self.linear, statistics.groups)
        typical_l2 = np.exp(np.log(linear_l2[is_used]).mean()) if is_used.any() else linear_l2.mean()
        linear_l2[~is_used] = typical_l2
        if self.is_frequency_weighted:
            embedding_l2[statistics.is_bucket] *= BUCKET_L2_FACTOR
        else:
            embedding_l2 *= np.sqrt(linear_l2 / typical_l2).clip(1 / MAX_GROUP_L2_FACTOR, MAX_GROUP_L2_FACTOR)
        return np.column_stack([embedding_l2, linear_l2])

    def update_empirical_bayes_priors(
        self, statistics: FeatureStatistics, linear_weights: np.ndarray, hessian: float, noise_variance: float
    ) -> "L2Regularization":
        """Returns the regularization after one empirical Bayes update of `linear` (MacKay, 1992).

        A group's precision becomes its effective number of parameters, divided by its weights' sum of squares.

        Args:
            statistics: Of the training set.
            linear_weights: The linear weight of each table row.
            hessian: The second derivative of a typical example's loss with respect to its logit.
            noise_variance: The variance that the loss leaves out: that of a regression's residuals, and otherwise 1.
        """
        is_used, precisions = statistics.groups >= 0, np.multiply(self.linear, statistics.row_count)
        groups, data_precisions = statistics.groups[is_used], hessian * statistics.frequencies[is_used]
        group_count = len(precisions)
        effective_counts = np.bincount(groups, data_precisions / (data_precisions + precisions[groups]), group_count)
        squared_norms = np.bincount(groups, np.square(linear_weights[is_used], dtype=float), group_count)
        estimates = np.divide(
            noise_variance * effective_counts, squared_norms, out=precisions.copy(), where=squared_norms > 0
        )
        estimates = estimates.clip(precisions / MAX_PRECISION_CHANGE, precisions * MAX_PRECISION_CHANGE)
        estimates = estimates.clip(1 / MAX_PRECISION, MAX_PRECISION)
        return self._replace(linear=tuple((estimates / statistics.row_count).tolist()))

    def scale_to_more_rows(self, row_count_ratio: float) -> "L2Regularization":
        """Returns the coefficients that give the same priors on `row_count_ratio` times as many examples."""
        return self._replace(l2=self.l2 / row_count_ratio, linear=tuple(l2 / row_count_ratio for l2 in self.linear))

"""Fits one boosting term by alternating Newton steps, with all previous terms frozen."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fmzoo.core.tasks import LabelledTask
from fmzoo.models.gbfm.fields import FieldData

SWEEP_COUNT = 6
INITIAL_STDDEV = 0.05


class FieldDesignMatrix(NamedTuple):
    """The tensors of a `FieldData` for a subset of the rows, with only the unique values that occur in those."""

    unique_value_index: tf.Tensor
    category_codes: tf.Tensor
    values: tf.Tensor

    @classmethod
    def from_field(cls, field: FieldData, row_indices: np.ndarray | slice) -> "FieldDesignMatrix":
        """Returns the design matrix of `field` for the rows `row_indices`."""
        used_indices, unique_value_index = tf.unique(field.unique_value_index[row_indices])
        category_codes, values = tf.gather(field.category_codes, used_indices), tf.gather(field.values, used_indices)
        return cls(unique_value_index, category_codes, values)

    def to_sparse(self, category_count: tf.Tensor, entry_values: tf.Tensor) -> tf.SparseTensor:
        """Returns a `(unique_values, category_count)` matrix of `entry_values`, where `self.values` is nonzero.

        `entry_values` has the shape of `self.values`, and `self.category_codes` gives each entry's column index.
        Multiplying by the matrix avoids materializing a vector for each entry.
        """
        nonzeros = tf.where(self.values != 0)
        codes = tf.cast(tf.gather_nd(self.category_codes, nonzeros), tf.int64)
        shape = tf.cast([tf.shape(entry_values)[0], category_count], tf.int64)
        return tf.SparseTensor(tf.stack([nonzeros[:, 0], codes], axis=1), tf.gather_nd(entry_values, nonzeros), shape)

    def look_up_unique_values(self, table: tf.Tensor) -> tf.Tensor:
        """Returns each unique value's sum-pooled embedding from `table`, which has one row for each category."""
        return tf.reduce_sum(tf.gather(table, self.category_codes) * self.values[..., None], axis=1)

    def look_up_rows(self, table: tf.Tensor) -> tf.Tensor:
        """Returns each row's sum-pooled embedding from `table`."""
        return tf.gather(self.look_up_unique_values(table), self.unique_value_index)


DESIGN_MATRIX_SPEC = FieldDesignMatrix(
    tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, None])
)


def compute_term(p: FieldDesignMatrix, q: FieldDesignMatrix, table_p: tf.Tensor, table_q: tf.Tensor) -> tf.Tensor:
    """Returns each row's `<u, v> + a + b`, where its pooled embeddings in the two tables are `[u, a]` and `[v, b]`."""
    u, v = p.look_up_unique_values(table_p), q.look_up_unique_values(table_q)
    # The dot product of [u, a, 1] and [v, 1, b].
    u = tf.concat([u, tf.ones_like(u[:, -1:])], axis=1)
    v = tf.concat([v[:, :-1], tf.ones_like(v[:, -1:]), v[:, -1:]], axis=1)
    return tf.reduce_sum(tf.gather(u, p.unique_value_index) * tf.gather(v, q.unique_value_index), axis=1)


def apply_newton_step(
    design: FieldDesignMatrix, table: tf.Tensor, g: tf.Tensor, h: tf.Tensor, l2: tf.Tensor
) -> tf.Tensor:
    """Returns the table that minimizes a block-diagonal second-order bound on the regularized loss.

    Args:
        design: The field's design matrix.
        table: Its current table, `(categories, dim)`.
        g: The gradient with respect to each unique value's pooled embedding, `(unique_values, dim)`.
        h: The flattened Hessian with respect to it, `(unique_values, dim * dim)`.
        l2: The L2 coefficient on the summed loss.
    """
    category_count, dim = tf.shape(table)[0], table.shape[1]
    # The entries of a value are updated simultaneously, so each takes the Hessian of all. For one entry it is exact.
    bound = tf.abs(design.values) * tf.reduce_sum(tf.abs(design.values), axis=1, keepdims=True)
    matrix = design.to_sparse(category_count, design.values)
    gradient = tf.sparse.sparse_dense_matmul(matrix, g, adjoint_a=True) + l2 * table
    hessian = tf.sparse.sparse_dense_matmul(design.to_sparse(category_count, bound), h, adjoint_a=True)
    hessian = tf.reshape(hessian, (-1, dim, dim))
    return table - tf.linalg.solve(hessian + l2 * tf.eye(dim), gradient[..., None])[..., 0]


class TermFitter:
    """Fits terms of one `rank` under the loss of one `task`, with graphs that are traced only once.

    Attributes:
        update_linear_weights: The traced `_update_linear_weights`.
    """

    def __init__(self, task: LabelledTask, rank: int) -> None:
        self.task, self.rank = task, rank
        table_spec, weights_spec = tf.TensorSpec((None, rank + 1)), tf.TensorSpec((None, 1))
        loss_specs = [tf.TensorSpec((None,))] * 3 + [tf.TensorSpec(())]  # logits, labels, row_weights and l2
        self._traced_update_table = tf.function(
            self._update_table,
            input_signature=[DESIGN_MATRIX_SPEC, DESIGN_MATRIX_SPEC, table_spec, table_spec, *loss_specs],
        )
        self.update_linear_weights = tf.function(
            self._update_linear_weights, input_signature=[DESIGN_MATRIX_SPEC, weights_spec, *loss_specs]
        )

    def initialize_tables(self, category_counts: tuple[int, int], rng: np.random.Generator) -> list[np.ndarray]:
        """Returns zeros for the first (larger) field, which is updated first, and random embeddings for the second."""
        tables = [np.zeros((category_count, self.rank + 1), np.float32) for category_count in category_counts]
        tables[1][:, :-1] = rng.normal(scale=INITIAL_STDDEV, size=(category_counts[1], self.rank))
        return tables

    def fit_pair(
        self,
        p: FieldDesignMatrix,
        q: FieldDesignMatrix,
        tables: list[np.ndarray],
        logits: tf.Tensor,
        labels: tf.Tensor,
        row_weights: tf.Tensor,
        l2: float,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Fits the term to add to `logits` for fields `p` and `q`, starting from `tables`, and returns its tables."""
        table_p, table_q = tables
        for _ in range(SWEEP_COUNT):
            table_p = self._traced_update_table(p, q, table_p, table_q, logits, labels, row_weights, l2)
            table_q = self._traced_update_table(q, p, table_q, table_p, logits, labels, row_weights, l2)
        return table_p, table_q

    def _update_table(
        self,
        design: FieldDesignMatrix,
        frozen_design: FieldDesignMatrix,
        table: tf.Tensor,
        frozen_table: tf.Tensor,
        logits: tf.Tensor,
        labels: tf.Tensor,
        row_weights: tf.Tensor,
        l2: tf.Tensor,
    ) -> tf.Tensor:
        """Returns `table` after one Newton step, with the other field's table frozen."""
        term = compute_term(design, frozen_design, table, frozen_table)
        g, h = self.task.compute_derivatives(logits + term, labels, row_weights, ops=tf.math)
        frozen_embeddings = frozen_design.look_up_unique_values(frozen_table)
        jacobian = tf.concat([frozen_embeddings[:, :-1], tf.ones_like(frozen_embeddings[:, -1:])], axis=1)
        outer_products = tf.reshape(jacobian[:, :, None] * jacobian[:, None, :], (-1, (self.rank + 1) ** 2))
        # A sparse matrix product sums the rows' outer products without materializing them.
        indices = tf.cast(tf.stack([design.unique_value_index, frozen_design.unique_value_index], axis=1), tf.int64)
        shape = tf.cast([tf.shape(design.category_codes)[0], tf.shape(jacobian)[0]], tf.int64)
        hessian = tf.sparse.sparse_dense_matmul(tf.SparseTensor(indices, h, shape), outer_products)
        gradient = tf.sparse.sparse_dense_matmul(tf.SparseTensor(indices, g, shape), jacobian)
        return apply_newton_step(design, table, gradient, hessian, l2)

    def _update_linear_weights(
        self,
        design: FieldDesignMatrix,
        weights: tf.Tensor,
        logits: tf.Tensor,
        labels: tf.Tensor,
        row_weights: tf.Tensor,
        l2: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a field's linear `weights` after one Newton step, and the `logits` updated to match."""
        g, h = (
            tf.math.unsorted_segment_sum(values, design.unique_value_index, tf.shape(design.category_codes)[0])[:, None]
            for values in self.task.compute_derivatives(logits, labels, row_weights, ops=tf.math)
        )
        new_weights = apply_newton_step(design, weights, g, h, l2)
        return new_weights, logits + design.look_up_rows(new_weights - weights)[:, 0]

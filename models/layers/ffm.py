"""The pairwise term of a field-aware factorization machine."""

import keras
import numpy as np
from keras import ops

from fmzoo.models.layers.base import PairLayer
from fmzoo.models.layers.shapes import Shape, Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class FFMLayer(PairLayer):
    """Field-aware pairwise interactions: `sum(<v_pq, v_qp> for p < q)` (Juan et al., 2016).

    v_pq is the embedding of field p for its interaction with field q. The last axis of the input concatenates
    v_p0, v_p1 and so on. v_pp is unused.

    Maps `(batch, fields, fields * dim)` to `(batch, 1)`, and has no weights.

    Raises:
        ValueError: If the size of the last axis is not a multiple of the number of fields.

    Example:
        >>> float(FFMLayer()(keras.ops.array([[[9.0, 2.0], [3.0, 9.0]]]))[0, 0])
        6.0
    """

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        if self.dim % self.field_count:
            raise ValueError(
                f"FFMLayer expects the shape (batch, fields, fields * dim), but received {tuple(input_shape)}."
            )

    def compute_interactions(self, vectors: Tensor) -> Tensor:
        # A matrix product with a 0/1 mask selects the pairs and sums them in one pass.
        upper_triangle = np.triu(np.ones((self.field_count, self.field_count)), 1)
        pair_mask = np.repeat(upper_triangle, self.dim // self.field_count)[:, None]
        products = ops.reshape(self._compute_products(vectors), (-1, self.field_count * self.dim))
        return ops.matmul(products, ops.convert_to_tensor(pair_mask, self.compute_dtype))

    def compute_pair_matrix(self, vectors: Tensor) -> Tensor:
        return ops.sum(self._compute_products(vectors), axis=-1)

    def _compute_products(self, vectors: Tensor) -> Tensor:
        """Returns the element-wise products `v_pq * v_qp`, with the shape `(batch, fields, fields, dim)`."""
        by_partner = ops.reshape(vectors, (-1, self.field_count, self.field_count, self.dim // self.field_count))
        return by_partner * ops.transpose(by_partner, (0, 2, 1, 3))

"""The pairwise term of a field-weighted factorization machine."""

import keras
from keras import ops

from fmzoo.models.layers.base import PairLayer
from fmzoo.models.layers.shapes import Shape, Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class FwFMLayer(PairLayer):
    """Field-weighted pairwise interactions: `sum(r_pq * <v_p, v_q> for p < q)` (Pan et al., 2018).

    r_pq is the learned interaction strength of fields p and q, stored in the upper triangle of the weight `strengths`.
    It is initialized to ones, with which the layer equals `FMLayer`.

    Maps `(batch, fields, dim)` to `(batch, 1)`.

    Example:
        >>> float(FwFMLayer()(keras.ops.array([[[1.0, 2.0], [3.0, 4.0], [0.0, 1.0]]]))[0, 0])
        17.0
    """

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.strengths = self.add_weight(
            name="strengths", shape=(self.field_count, self.field_count), initializer="ones"
        )

    def compute_interactions(self, vectors: Tensor) -> Tensor:
        # With the field axis first, the batch needs only one matrix product.
        by_field = ops.reshape(ops.transpose(vectors, (1, 0, 2)), (self.field_count, -1))
        weighted_sums = ops.matmul(ops.triu(self.strengths, 1), by_field)
        products = ops.sum(by_field * weighted_sums, axis=0)
        return ops.sum(ops.reshape(products, (-1, self.dim)), axis=1, keepdims=True)

    def compute_pair_matrix(self, vectors: Tensor) -> Tensor:
        return super().compute_pair_matrix(vectors) * ops.cast(self.strengths, vectors.dtype)

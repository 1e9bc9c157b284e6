"""The pairwise term of a factorization machine."""

import keras
from keras import ops

from fmzoo.models.layers.base import PairLayer
from fmzoo.models.layers.shapes import Shape, Tensor, validate_field_vectors


@keras.saving.register_keras_serializable(package="fmzoo")
class FMLayer(PairLayer):
    """Second-order FM interactions: the sum of the dot products of all pairs of field embeddings (Rendle, 2010).

    It takes time linear in the number of fields, because
    `sum(<v_p, v_q> for p < q) = (|sum(v_p)|^2 - sum(|v_p|^2)) / 2`.

    Maps `(batch, fields, dim)` to `(batch, 1)`. It has no weights, so the number of fields may vary.

    Example:
        >>> float(FMLayer()(keras.ops.array([[[1.0, 2.0], [3.0, 4.0], [0.0, 1.0]]]))[0, 0])
        17.0
    """

    def build(self, input_shape: Shape) -> None:
        validate_field_vectors(self, input_shape, is_static=False)

    def compute_interactions(self, vectors: Tensor) -> Tensor:
        # In half precision, the difference of the two sums would suffer catastrophic cancellation.
        vectors = ops.cast(vectors, self.variable_dtype)
        square_of_sum = ops.sum(ops.square(ops.sum(vectors, axis=1)), axis=1)
        sum_of_squares = ops.sum(ops.square(vectors), axis=(1, 2))
        return ops.cast(ops.expand_dims(square_of_sum - sum_of_squares, -1) / 2, self.compute_dtype)

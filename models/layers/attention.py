"""The attention from a candidate item to a user's history, as in the Deep Interest Network."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from fmzoo.models.layers.shapes import Shape, Tensor, apply_mask, compute_inverse_root, normalize_rms, validate_positive

MASKED_LOGIT = -1e4  # Within the range of half precision.


@keras.saving.register_keras_serializable(package="fmzoo")
class TargetAttention(keras.Layer):
    """Pools a history with weights that depend on the candidate (DIN; Zhou et al., 2018), and on the position.

    The candidate q, and the unmasked items k_p together, are each scaled to a root mean square of 1. The weights are
    the softmax over the positions p of `<u, relu(A q + B k_p + C (q * k_p) + c_p)> + d_p`. The result is the weighted
    sum of the unscaled items, or zeros if all are masked. The paper's input `q - k_p` is linear in the others, and its
    attention has neither the position nor the softmax.

    Maps a candidate `(batch, dim)` and a history `(batch, length, dim)`, which may have a mask, to `(batch, dim)`.

    Args:
        units: The width of the hidden layer.

    Raises:
        ValueError: If `units` is below 1, or the shapes are not static or do not agree.

    Example:
        >>> tuple(TargetAttention()([keras.ops.ones((2, 4)), keras.ops.ones((2, 5, 4))]).shape)
        (2, 4)
    """

    def __init__(self, units: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        validate_positive("units", units)
        self.units = units

    def build(self, input_shape: Sequence[Shape]) -> None:
        sizes = [tuple(shape[1:]) for shape in input_shape if keras.tree.is_nested(shape)]
        if list(map(len, sizes)) != [1, 2] or None in sizes[1] or sizes[0][0] != sizes[1][1]:
            raise ValueError(
                "TargetAttention expects a candidate of shape (batch, dim) and a history of shape (batch, length, dim) "
                f"with static sizes, but received {input_shape}."
            )
        self.length, self.dim = length, dim = [size or 0 for size in sizes[1]]
        self.input_spec = [keras.InputSpec(shape=(None, dim)), keras.InputSpec(shape=(None, length, dim))]
        self.kernel = self.add_weight(name="kernel", shape=(3 * dim, self.units), initializer="glorot_uniform")
        self.position_bias = self.add_weight(name="position_bias", shape=(length, self.units), initializer="zeros")
        # It starts as the mean. From random weights, it often fails to find a position that matters.
        self.output_kernel = self.add_weight(name="output_kernel", shape=(self.units, 1), initializer="zeros")
        self.output_bias = self.add_weight(name="output_bias", shape=(length,), initializer="zeros")

    def call(self, inputs: Sequence[Tensor], mask: Sequence[Tensor | None] | None = None) -> Tensor:
        history_mask = mask[1] if mask else None
        return self.pool_history(inputs[0], apply_mask(inputs[1], history_mask), history_mask)

    def pool_history(self, candidate: Tensor, history: Tensor, mask: Tensor | None) -> Tensor:
        """Returns the layer's output for a `history` whose masked positions are zeros."""
        # Broadcasting over a short last axis is slow, so each operation on the whole history is a matrix product.
        counts = self.length if mask is None else ops.maximum(ops.sum(ops.cast(mask, history.dtype), axis=1), 1)
        square_sums = ops.sum(ops.square(ops.reshape(history, (-1, self.length * self.dim))), axis=1)
        key_scales = ops.reshape(compute_inverse_root(square_sums / (counts * self.dim)), (-1, 1, 1))
        query = normalize_rms(candidate)
        query_kernel, key_kernel, product_kernel = ops.split(ops.cast(self.kernel, query.dtype), 3, axis=0)
        # `B k + C (q * k)` is one product with a kernel for each row.
        products = ops.matmul(history, key_scales * (key_kernel + ops.expand_dims(query, -1) * product_kernel))
        biases = ops.matmul(query, ops.tile(query_kernel, (1, self.length))) + ops.reshape(self.position_bias, [-1])
        hidden = ops.relu(ops.reshape(products, (-1, self.units)) + ops.reshape(biases, (-1, self.units)))
        logits = ops.reshape(ops.matmul(hidden, self.output_kernel), (-1, self.length)) + self.output_bias
        if mask is not None:
            logits = ops.where(mask, logits, MASKED_LOGIT)
        return ops.squeeze(ops.matmul(ops.expand_dims(ops.softmax(logits), 1), history), 1)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return input_shape[0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": self.units}

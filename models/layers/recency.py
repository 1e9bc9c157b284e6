"""The encoder of an ordered history in the user tower."""

from typing import Any

import keras
import numpy as np
from keras import ops

from fmzoo.models.layers.shapes import (
    Shape,
    Tensor,
    apply_mask,
    normalize_rms,
    validate_field_vectors,
    validate_positive,
)


@keras.saving.register_keras_serializable(package="fmzoo")
class RecencyEncoder(keras.Layer):
    """Encodes a history, whose most recent item is first, at a cost linear in its length.

    With n_p the item at position p, scaled to a root mean square of 1 and after dropout, it computes
    `s = sum(w_p * n_p)`, and returns `s + W_2 relu(W_1 [s, n_0] + b_1) + b_2`. Each w_p is a vector, which starts at
    `1 / (p + 1)`. A masked item counts as zeros.

    Maps `(batch, length, dim)` to `(batch, dim)`.

    Args:
        units: The width of the hidden layer.
        dropout: The rate of dropout in training.

    Raises:
        ValueError: If `units` is below 1, or `dropout` is not between 0 and 1.

    Example:
        >>> tuple(RecencyEncoder()(keras.ops.ones((2, 5, 4))).shape)
        (2, 4)
    """

    def __init__(self, units: int = 256, *, dropout: float = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        validate_positive("units", units)
        self.units, self.dropout = units, keras.layers.Dropout(dropout, dtype=self.dtype_policy)

    def build(self, input_shape: Shape) -> None:
        validate_field_vectors(self, input_shape)
        length, dim = (size or 0 for size in input_shape[1:])
        self.position_kernel = self.add_weight(name="position_kernel", shape=(length, dim), initializer="zeros")
        self.position_kernel.assign(np.ones(dim) / np.arange(1, length + 1)[:, None])
        self.hidden = keras.layers.Dense(self.units, activation="relu", dtype=self.dtype_policy)
        self.projection = keras.layers.Dense(dim, dtype=self.dtype_policy)
        self.hidden.build((None, 2 * dim))
        self.projection.build((None, self.units))

    def call(self, history: Tensor, mask: Tensor | None = None, training: bool | None = None) -> Tensor:
        items = self.dropout(normalize_rms(apply_mask(history, mask)), training=training)
        pooled = ops.sum(items * self.position_kernel, axis=1)
        residual = self.projection(self.hidden(ops.concatenate([pooled, items[:, 0]], axis=1)))
        return pooled + ops.cast(residual, self.compute_dtype)  # `SparseStep` may run a Dense layer in bfloat16.

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], input_shape[2])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": self.units, "dropout": self.dropout.rate}

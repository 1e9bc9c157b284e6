"""The bilinear fusion of FinalMLP."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from fmzoo.models.layers.shapes import Shape, Tensor, apply_mask, validate_positive


@keras.saving.register_keras_serializable(package="fmzoo")
class BilinearFusion(keras.Layer):
    """Multi-head bilinear fusion of two streams x and y (FinalMLP; Mao et al., 2023).

    Computes `<a, x> + <b, y> + sum(x_h W_h y_h)` over the heads h. W has `m * n / heads` weights, initialized to zero.

    Maps a pair of tensors, `(batch, m)` and `(batch, n)`, to `(batch, outputs)`.

    Args:
        heads: The number of equal chunks into which each stream is split.
        outputs: The number of results, each with its own a, b and W.

    Raises:
        ValueError: If `heads` or `outputs` is below 1, or `heads` does not divide both m and n.

    Example:
        >>> tuple(BilinearFusion(heads=2)([keras.ops.ones((3, 4)), keras.ops.ones((3, 6))]).shape)
        (3, 1)
    """

    def __init__(self, heads: int = 1, *, outputs: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        validate_positive("heads", heads)
        validate_positive("outputs", outputs)
        self.heads, self.output_units = heads, outputs

    def build(self, input_shape: Sequence[Shape]) -> None:
        dimensions = [shape[1] for shape in input_shape if keras.tree.is_nested(shape) and len(shape) == 2]
        if len(input_shape) != 2 or len(dimensions) != 2 or None in dimensions:
            raise ValueError(f"BilinearFusion expects two streams of shape (batch, width), but received {input_shape}.")
        m, n = filter(None, dimensions)
        if m % self.heads or n % self.heads:
            raise ValueError(
                f"BilinearFusion expects widths divisible by `heads={self.heads}`, but received {m} and {n}."
            )
        self.input_spec = [keras.InputSpec(ndim=2, axes={1: width}) for width in dimensions]
        self.linear = self.add_weight(name="linear", shape=(m + n, self.output_units), initializer="glorot_uniform")
        shape = (self.heads, m // self.heads, self.output_units * n // self.heads)
        self.kernel = self.add_weight(name="kernel", shape=shape, initializer="zeros")

    def call(self, streams: Sequence[Tensor], mask: Sequence[Tensor | None] | None = None) -> Tensor:
        x, y = map(apply_mask, streams, mask or [None, None])
        chunks = ops.split(x, self.heads, axis=1)
        shape = (-1, self.output_units, self.kernel.shape[2] // self.output_units)
        projections = [ops.reshape(ops.matmul(chunk, self.kernel[head]), shape) for head, chunk in enumerate(chunks)]
        linear_term = ops.matmul(ops.concatenate([x, y], axis=1), self.linear)
        return linear_term + ops.sum(ops.concatenate(projections, axis=2) * ops.expand_dims(y, 1), axis=2)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return (input_shape[0][0], self.output_units)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"heads": self.heads, "outputs": self.output_units}

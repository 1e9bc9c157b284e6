"""The cross network of DCN V2."""

import math
from typing import Any

import keras
from keras import ops

from fmzoo.models.layers.base import FieldLayer
from fmzoo.models.layers.shapes import Shape, Tensor, validate_feature_shape, validate_positive


@keras.saving.register_keras_serializable(package="fmzoo")
class CrossNetwork(FieldLayer):
    """Cross network: explicit element-wise feature crosses of bounded degree (DCN V2; Wang et al., 2021).

    Flattens its input to x_0, and applies `x_(l+1) = x_0 * (W_l x_l + b_l) + x_l` once for each cross layer.

    Maps `(batch, fields, dim)` to `(batch, fields * dim)`. A `(batch, n)` input keeps its shape.

    Args:
        depth: The number of cross layers. Each raises the degree of the interactions by one.

    Raises:
        ValueError: If `depth` is below 1.

    Example:
        >>> tuple(CrossNetwork(2)(keras.ops.ones((2, 3, 4))).shape)
        (2, 12)
    """

    def __init__(self, depth: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        validate_positive("depth", depth)
        self.depth = depth

    def build(self, input_shape: Shape) -> None:
        validate_feature_shape(self, input_shape)
        _, self.width = self.compute_output_shape(input_shape)
        self.crosses = [keras.layers.Dense(self.width, dtype=self.dtype_policy) for _ in range(self.depth)]
        for cross in self.crosses:
            cross.build((None, self.width))

    def compute_interactions(self, vectors: Tensor) -> Tensor:
        x = x_0 = ops.reshape(vectors, (-1, self.width))
        for cross in self.crosses:
            # `SparseStep` may run a Dense layer in bfloat16.
            x = x_0 * ops.cast(cross(x), self.compute_dtype) + x
        return x

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], math.prod(filter(None, input_shape[1:])))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"depth": self.depth}

"""The compressed interaction network (CIN) of xDeepFM."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from fmzoo.models.layers.base import FieldLayer
from fmzoo.models.layers.shapes import Shape, Tensor, validate_positive


@keras.saving.register_keras_serializable(package="fmzoo")
class CIN(FieldLayer):
    """Compressed interaction network: explicit vector-wise interactions of rising order (Lian et al., 2018).

    With `x^0` the field embeddings, feature map h of layer k is the sum over i and j of the Hadamard products
    `W^k_ijh * x^(k-1)_i * x^0_j`. The output concatenates the sum-pooled feature maps of all layers.

    Maps `(batch, fields, dim)` to `(batch, sum(maps))`.

    Args:
        maps: The number of feature maps of each layer.

    Raises:
        ValueError: If `maps` is empty or has a number below 1.

    Example:
        >>> tuple(CIN([5, 6])(keras.ops.ones((2, 3, 4))).shape)
        (2, 11)
    """

    def __init__(self, maps: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.maps = tuple(map(int, maps))
        validate_positive("maps", *self.maps or [0])

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        map_counts = zip((self.field_count, *self.maps), self.maps, strict=False)
        self.kernels = [
            self.add_weight(
                name=f"kernel_{k}", shape=(input_count, self.field_count, output_count), initializer="lecun_uniform"
            )
            for k, (input_count, output_count) in enumerate(map_counts)
        ]

    def compute_interactions(self, vectors: Tensor) -> Tensor:
        field_count, dim = self.field_count, self.dim
        elements = ops.reshape(ops.transpose(vectors, (0, 2, 1)), (-1, field_count))
        maps, pooled = elements, []
        for kernel in self.kernels[:-1]:
            input_count, _, output_count = kernel.shape
            # Applying the kernel first avoids materializing the outer product of the maps and the fields.
            projected = ops.reshape(
                ops.matmul(maps, ops.reshape(kernel, (input_count, -1))), (-1, field_count, output_count)
            )
            maps = ops.squeeze(ops.matmul(ops.expand_dims(elements, 1), projected), 1)
            pooled.append(ops.sum(ops.reshape(maps, (-1, dim, output_count)), axis=1))
        # The last layer's maps are only pooled. Pooling before the kernel divides their cost by `dim`.
        input_count, _, output_count = self.kernels[-1].shape
        products = ops.transpose(ops.matmul(vectors, ops.reshape(maps, (-1, dim, input_count))), (0, 2, 1))
        last_pooled = ops.matmul(
            ops.reshape(products, (-1, input_count * field_count)), ops.reshape(self.kernels[-1], (-1, output_count))
        )
        return ops.concatenate([*pooled, last_pooled], axis=1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], sum(self.maps))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"maps": self.maps}

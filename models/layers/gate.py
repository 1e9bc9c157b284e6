"""The feature gate of FinalMLP."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from fmzoo.models.layers.base import FieldLayer
from fmzoo.models.layers.shapes import Shape, Tensor, validate_field_indices, validate_positive


@keras.saving.register_keras_serializable(package="fmzoo")
class FieldGate(FieldLayer):
    """Context-aware feature gating: scales each embedding element by 0 to 2 (FinalMLP; Mao et al., 2023).

    Computes `2 * sigmoid(W_2 relu(W_1 c + b_1) + b_2) * v` for the embeddings v and the context c.

    Preserves the shape `(batch, fields, dim)` and the mask.

    Args:
        context: The indices of the fields whose concatenated embeddings are c. If empty, c is a constant, and all
            rows get the same learned scales.
        units: The width of the hidden layer.

    Raises:
        ValueError: If `units` is below 1, or an index in `context` is out of range.

    Example:
        >>> tuple(FieldGate(context=[0])(keras.ops.ones((2, 3, 4))).shape)
        (2, 3, 4)
    """

    def __init__(self, context: Sequence[int] = (), *, units: int = 32, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        validate_positive("units", units)
        self.context, self.units = tuple(map(int, context)), units

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        validate_field_indices(self, self.context, input_shape)
        self.hidden = keras.layers.Dense(self.units, activation="relu", dtype=self.dtype_policy)
        self.logits = keras.layers.Dense(self.field_count * self.dim, dtype=self.dtype_policy)
        self.hidden.build((None, len(self.context) * self.dim or 1))
        self.logits.build((None, self.units))

    def compute_interactions(self, vectors: Tensor) -> Tensor:
        field_count, dim = self.field_count, self.dim
        if self.context:
            context = ops.reshape(ops.take(vectors, list(self.context), axis=1), (-1, len(self.context) * dim))
        else:
            context = ops.ones((1, 1), self.compute_dtype)
        # `SparseStep` may run a Dense layer in bfloat16.
        scales = 2 * ops.sigmoid(ops.cast(self.logits(self.hidden(context)), self.compute_dtype))
        return ops.reshape(ops.reshape(vectors, (-1, field_count * dim)) * scales, (-1, field_count, dim))

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> Tensor | None:
        return previous_mask

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"context": self.context, "units": self.units}

"""The multilayer perceptron of the deep models."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers, ops

from fmzoo.models.layers.shapes import Shape, Tensor, apply_mask, validate_feature_shape, validate_positive


@keras.saving.register_keras_serializable(package="fmzoo")
class MLP(keras.Layer):
    """Multilayer perceptron: flattens its input, and applies `relu(batch_norm(W x))` layers and a linear one.

    Maps `(batch, ...)` to `(batch, outputs)`. A masked field counts as zeros.

    Args:
        hidden: The width of each hidden layer.
        outputs: The width of the linear output layer. If None, the last hidden layer is the output.
        normalize: Whether to use batch normalization. If False, the hidden layers are `relu(W x + b)`.

    Raises:
        ValueError: If a width is below 1, or `hidden` is empty and `outputs` is None.

    Example:
        >>> tuple(MLP([8, 8])(keras.ops.ones((2, 3, 4))).shape)
        (2, 1)
    """

    def __init__(
        self, hidden: Sequence[int], *, outputs: int | None = 1, normalize: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.hidden, self.output_units, self.normalize = tuple(map(int, hidden)), outputs, normalize
        validate_positive("hidden", *self.hidden)
        validate_positive("outputs", 1 if outputs is None and self.hidden else outputs or 0)

    def build(self, input_shape: Shape) -> None:
        validate_feature_shape(self, input_shape)
        policy = self.dtype_policy
        self.network = keras.Sequential([layers.Flatten(dtype=policy)])
        for units in self.hidden:
            self.network.add(layers.Dense(units, use_bias=not self.normalize, dtype=policy))
            if self.normalize:
                self.network.add(layers.BatchNormalization(momentum=0.9, dtype=policy))
            self.network.add(layers.Activation("relu", dtype=policy))
        if self.output_units:
            self.network.add(layers.Dense(self.output_units, use_bias=False, dtype=policy))
        self.network.build(input_shape)

    def call(self, inputs: Tensor, mask: Tensor | None = None, training: bool | None = None) -> Tensor:
        # `SparseStep` may run a Dense layer in bfloat16.
        return ops.cast(self.network(apply_mask(inputs, mask), training=training), self.compute_dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.output_units or self.hidden[-1])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"hidden": self.hidden, "outputs": self.output_units, "normalize": self.normalize}

"""The multi-gate mixture of experts."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from fmzoo.models.layers.mlp import MLP
from fmzoo.models.layers.shapes import Shape, Tensor, apply_mask, validate_feature_shape, validate_positive


@keras.saving.register_keras_serializable(package="fmzoo")
class MixtureOfExperts(keras.Layer):
    """Mixes shared expert networks with a softmax gate for each task (MMoE; Ma et al., 2018).

    Output k is `sum(softmax(gate_k(x))_e * expert_e(x))` over the experts e. Each expert is an `MLP` without an
    output layer. The gates are the outputs of one `MLP` with a hidden layer of `gate_units`.

    Maps `(batch, ...)` to `(batch, gates, hidden[-1])`. A masked field counts as zeros.

    Args:
        hidden: The width of each hidden layer of an expert.
        experts: The number of experts.
        gates: The number of tasks.
        gate_units: The width of the gates' hidden layer.

    Raises:
        ValueError: If a size is below 1.

    Example:
        >>> tuple(MixtureOfExperts([8], experts=4, gates=3)(keras.ops.ones((2, 5, 4))).shape)
        (2, 3, 8)
    """

    def __init__(self, hidden: Sequence[int], *, experts: int, gates: int, gate_units: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name, size in {"experts": experts, "gates": gates, "gate_units": gate_units}.items():
            validate_positive(name, size)
        validate_positive("hidden", *hidden or [0])
        self.hidden, self.expert_count, self.gate_count, self.gate_units = (
            tuple(map(int, hidden)),
            experts,
            gates,
            gate_units,
        )
        policy = self.dtype_policy
        # The first layers of all experts and of the gates are one product, since they have the same input.
        self.first_layer = MLP([experts * self.hidden[0] + gate_units], outputs=None, dtype=policy)
        self.later_layers = [
            MLP(self.hidden[1:], outputs=None, dtype=policy) for _ in range(experts) if self.hidden[1:]
        ]
        self.gate_logits = keras.layers.Dense(gates * experts, use_bias=False, dtype=policy)

    def build(self, input_shape: Shape) -> None:
        validate_feature_shape(self, input_shape)
        self.first_layer.build(input_shape)
        for network in self.later_layers:
            network.build((None, self.hidden[0]))
        self.gate_logits.build((None, self.gate_units))

    def call(self, inputs: Tensor, mask: Tensor | None = None, training: bool | None = None) -> Tensor:
        boundaries = [self.hidden[0] * (index + 1) for index in range(self.expert_count)]
        *outputs, gate_inputs = ops.split(self.first_layer(apply_mask(inputs, mask), training=training), boundaries, 1)
        for index, network in enumerate(self.later_layers):
            outputs[index] = network(outputs[index], training=training)
        # `SparseStep` may run a Dense layer in bfloat16.
        logits = ops.cast(self.gate_logits(gate_inputs), self.compute_dtype)
        gates = ops.softmax(ops.reshape(logits, (-1, self.gate_count, self.expert_count)))
        return ops.matmul(gates, ops.stack(outputs, axis=1))

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.gate_count, self.hidden[-1])

    def get_config(self) -> dict[str, Any]:
        sizes = {"experts": self.expert_count, "gates": self.gate_count, "gate_units": self.gate_units}
        return super().get_config() | {"hidden": self.hidden, **sizes}

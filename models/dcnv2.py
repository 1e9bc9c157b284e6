"""DCN V2: a cross network in parallel with an MLP."""

from collections.abc import Sequence

import keras

from fmzoo.models.base import FieldModel
from fmzoo.models.layers import MLP, CrossNetwork
from fmzoo.models.layers.score import expand_output_axis
from fmzoo.models.layers.shapes import Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class DCNv2(FieldModel):
    """Deep and cross network, version 2, in its parallel form (Wang et al., 2021).

    `logit = w0 + sum(w_i * x_i) + <u, CrossNetwork(embeddings)> + MLP(embeddings)`

    Args:
        hidden: The width of each hidden layer of the MLP.
        depth: The number of cross layers.
        **kwargs: The arguments of `FieldModel`.
    """

    @staticmethod
    def terms(
        weights: Tensor, vectors: Tensor, hidden: Sequence[int] = (128, 128), depth: int = 2, outputs: int = 1
    ) -> list[Tensor]:
        crossed = keras.layers.Dense(outputs, use_bias=False)(CrossNetwork(depth)(vectors))
        deep = MLP(hidden, outputs=outputs)(vectors)
        return [weights, expand_output_axis(crossed), expand_output_axis(deep)]

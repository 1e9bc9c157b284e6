"""xDeepFM: a compressed interaction network in parallel with an MLP."""

from collections.abc import Sequence

import keras

from fmzoo.models.base import FieldModel
from fmzoo.models.layers import CIN, MLP
from fmzoo.models.layers.score import expand_output_axis
from fmzoo.models.layers.shapes import Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class XDeepFM(FieldModel):
    """A compressed interaction network and an MLP with shared embeddings (Lian et al., 2018).

    `logit = w0 + sum(w_i * x_i) + <u, CIN(embeddings)> + MLP(embeddings)`

    Args:
        hidden: The width of each hidden layer of the MLP.
        depth: The number of CIN layers.
        maps: The number of feature maps of each CIN layer.
        **kwargs: The arguments of `FieldModel`.
    """

    @staticmethod
    def terms(
        weights: Tensor,
        vectors: Tensor,
        hidden: Sequence[int] = (128, 128),
        depth: int = 2,
        maps: int = 16,
        outputs: int = 1,
    ) -> list[Tensor]:
        compressed = keras.layers.Dense(outputs, use_bias=False)(CIN([maps] * depth)(vectors))
        deep = MLP(hidden, outputs=outputs)(vectors)
        return [weights, expand_output_axis(compressed), expand_output_axis(deep)]

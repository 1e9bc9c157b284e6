"""DeepFM: a factorization machine in parallel with an MLP."""

from collections.abc import Sequence

import keras

from fmzoo.models.base import FieldModel
from fmzoo.models.layers import MLP, FMLayer
from fmzoo.models.layers.score import expand_output_axis
from fmzoo.models.layers.shapes import Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class DeepFM(FieldModel):
    """A factorization machine and an MLP with shared embeddings (Guo et al., 2017).

    `logit = w0 + sum(w_i * x_i) + FMLayer(embeddings) + MLP(embeddings)`

    Args:
        hidden: The width of each hidden layer of the MLP.
        **kwargs: The arguments of `FieldModel`.
    """

    @staticmethod
    def terms(weights: Tensor, vectors: Tensor, hidden: Sequence[int] = (128, 128), outputs: int = 1) -> list[Tensor]:
        pairwise = FMLayer()(vectors)
        deep = MLP(hidden, outputs=outputs)(vectors)
        return [weights, pairwise, expand_output_axis(deep)]

"""The factorization machine."""

import keras

from fmzoo.models.base import FieldModel
from fmzoo.models.layers import FMLayer
from fmzoo.models.layers.shapes import Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class FM(FieldModel):
    """Second-order factorization machine (Rendle, 2010).

    `logit = w0 + sum(w_i * x_i) + sum(<v_i, v_j> * x_i * x_j)`, over the pairs of entries of different fields.

    Args:
        **kwargs: The arguments of `FieldModel`.
    """

    is_two_tower_decomposable = True

    @staticmethod
    def terms(weights: Tensor, vectors: Tensor) -> list[Tensor]:
        return [weights, FMLayer()(vectors)]

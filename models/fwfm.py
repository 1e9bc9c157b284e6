"""The field-weighted factorization machine."""

import keras

from fmzoo.models.base import FieldModel
from fmzoo.models.layers import FwFMLayer
from fmzoo.models.layers.shapes import Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class FwFM(FieldModel):
    """Field-weighted factorization machine (Pan et al., 2018).

    `logit = w0 + sum(w_p) + sum(r_pq * <v_p, v_q>)`, over the pairs of fields p < q.

    Args:
        **kwargs: The arguments of `FieldModel`.
    """

    @staticmethod
    def terms(weights: Tensor, vectors: Tensor) -> list[Tensor]:
        return [weights, FwFMLayer()(vectors)]

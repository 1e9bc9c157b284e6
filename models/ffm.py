"""The field-aware factorization machine."""

from typing import Any

import keras

from fmzoo.models.base import FieldModel
from fmzoo.models.layers import FFMLayer
from fmzoo.models.layers.shapes import Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class FFM(FieldModel):
    """Field-aware factorization machine (Juan et al., 2016).

    `logit = w0 + sum(w_p) + sum(<v_pq, v_qp>)`, over the pairs of fields p < q.

    Args:
        dim: The size of one embedding. Each id has one embedding for each field.
        **kwargs: The arguments of `FieldModel`.
    """

    def __init__(self, *, dim: int = 4, **kwargs: Any) -> None:
        super().__init__(dim=dim, **kwargs)

    @staticmethod
    def count_vectors_per_row(field_count: int) -> int:
        return field_count

    @staticmethod
    def terms(weights: Tensor, vectors: Tensor) -> list[Tensor]:
        return [weights, FFMLayer()(vectors)]

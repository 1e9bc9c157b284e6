"""Logistic or linear regression: the baseline with no interactions."""

from typing import Any

import keras

from fmzoo.models.base import FieldModel
from fmzoo.models.layers.shapes import Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class Linear(FieldModel):
    """Logistic regression, or linear regression with `task="regression"`.

    `logit = w0 + sum(w_i * x_i)`

    Args:
        dim: The embedding dimension. The model uses no embeddings.
        **kwargs: The arguments of `FieldModel`.
    """

    is_two_tower_decomposable = True

    def __init__(self, *, dim: int = 0, **kwargs: Any) -> None:
        super().__init__(dim=dim, **kwargs)

    @staticmethod
    def terms(weights: Tensor, vectors: Tensor) -> list[Tensor]:
        return [weights]

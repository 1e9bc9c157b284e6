"""The factorization machine as two towers, for retrieval."""

from collections.abc import Sequence
from typing import Any

import keras

from fmzoo.core.tasks import TaskName
from fmzoo.models.layers import MFLayer
from fmzoo.models.layers.mf import normalize_vectors
from fmzoo.models.layers.sequences import RecencyPooling
from fmzoo.models.layers.shapes import Tensor
from fmzoo.models.mf import MF


@keras.saving.register_keras_serializable(package="fmzoo")
class TwoTower(MF):
    """The FM's pairs between two groups of fields, as a cosine, plus the linear weights.

    `logit = (sum(w_i * x_i) + cos(v_user, v_item)) / temperature`, where v_user and v_item are the summed embeddings
    of the user's and of the item's fields. The temperature is the reciprocal of the weight `score.scale`.
    A sequence's embedding is the output of a `RecencyEncoder`.

    Args:
        task: By default "retrieval", whose prediction is the logit.
        **kwargs: The arguments of `MF`, and with `sequences` the `dropout` of their encoders.

    Attributes:
        towers: The indices of the user's fields, and those of the item's.
    """

    pooling_class, pooling_settings = RecencyPooling, ("dropout",)

    def __init__(self, *, task: TaskName = "retrieval", **kwargs: Any) -> None:
        super().__init__(task=task, **kwargs)
        self.towers = tuple(tuple(self.get_config()[name]) for name in ("user", "item"))

    @staticmethod
    def terms(weights: Tensor, vectors: Tensor, user: Sequence[int] = (), item: Sequence[int] = ()) -> list[Tensor]:
        return [weights, MFLayer(user, item, normalized=True)(vectors)] if user or item else [weights]

    @staticmethod
    def pool_tower(vectors: Tensor) -> Tensor:
        return normalize_vectors(MF.pool_tower(vectors))

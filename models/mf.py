"""Matrix factorization with biases."""

from collections.abc import Sequence
from typing import Any

import keras

from fmzoo.models.base import FieldModel
from fmzoo.models.layers import MFLayer
from fmzoo.models.layers.shapes import Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class MF(FieldModel):
    """Matrix factorization with biases (Koren et al., 2009).

    `logit = w0 + w_user + w_item + <v_user, v_item>`, where v_user and v_item are the summed embeddings of the user's
    and of the item's fields. Any other field adds only its linear weight.

    Args:
        user: The indices of the user's fields.
        item: The indices of the item's fields.
        **kwargs: The arguments of `FieldModel`.
    """

    accepts_user_item_fields = True

    def __init__(self, *, user: Sequence[int] = (0,), item: Sequence[int] = (1,), **kwargs: Any) -> None:
        super().__init__(user=user, item=item, **kwargs)
        # A tower sums all of its fields' embeddings, which would include the unused ones of any other field.
        self.is_two_tower_decomposable = len(user) + len(item) == self.layout.field_count

    @staticmethod
    def terms(weights: Tensor, vectors: Tensor, user: Sequence[int] = (), item: Sequence[int] = ()) -> list[Tensor]:
        if not user and not item:  # A single tower has no user-item interaction.
            return [weights]
        return [weights, MFLayer(user, item)(vectors)]

"""Neural collaborative filtering."""

from collections.abc import Sequence

import keras
from keras import ops

from fmzoo.models.base import FieldModel
from fmzoo.models.layers import MLP, MFLayer
from fmzoo.models.layers.score import expand_output_axis
from fmzoo.models.layers.shapes import Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class NCF(FieldModel):
    """Neural collaborative filtering (NeuMF of He et al., 2017).

    `logit = w0 + sum(w_i * x_i) + <h, p_user * p_item> + MLP(q_user, q_item)`

    Each id has two embeddings of size `dim`: p for the generalized matrix factorization (GMF) tower, and q for the
    MLP tower. A field in neither `user` nor `item` adds only its linear weight.

    Args:
        user: The indices of the user's fields.
        item: The indices of the item's fields.
        hidden: The width of each hidden layer of the MLP.
        **kwargs: The arguments of `FieldModel`.
    """

    accepts_user_item_fields = True

    @staticmethod
    def count_vectors_per_row(field_count: int) -> int:
        return 2

    @staticmethod
    def terms(
        weights: Tensor,
        vectors: Tensor,
        user: Sequence[int] = (0,),
        item: Sequence[int] = (1,),
        hidden: Sequence[int] = (64, 32),
        outputs: int = 1,
    ) -> list[Tensor]:
        p, q = ops.split(vectors, 2, axis=-1)
        product = MFLayer(user, item, weighted=True)(p)
        # With batch normalization, the MLP would need L2 regularization so strong that the GMF tower vanishes.
        deep = MLP(hidden, outputs=outputs, normalize=False)(
            ops.stack([q[:, field] for field in (*user, *item)], axis=1)
        )
        return [weights, product, expand_output_axis(deep)]

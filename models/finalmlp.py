"""FinalMLP: two gated MLPs with bilinear fusion."""

import math
from collections.abc import Sequence

import keras

from fmzoo.models.base import FieldModel
from fmzoo.models.layers import MLP, BilinearFusion, FieldGate
from fmzoo.models.layers.score import expand_output_axis
from fmzoo.models.layers.shapes import Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class FinalMLP(FieldModel):
    """Two feature-gated MLP streams with bilinear fusion (Mao et al., 2023).

    `logit = w0 + sum(w_i * x_i) + BilinearFusion(MLP_1(gate_1(embeddings)), MLP_2(gate_2(embeddings)))`

    Args:
        user: The indices of the first gate's context fields. If empty, its context is a constant.
        item: The same for the second gate.
        hidden: The width of each hidden layer of both MLPs.
        **kwargs: The arguments of `FieldModel`.
    """

    accepts_user_item_fields = True

    @staticmethod
    def terms(
        weights: Tensor,
        vectors: Tensor,
        user: Sequence[int] = (),
        item: Sequence[int] = (),
        hidden: Sequence[int] = (128, 128),
        outputs: int = 1,
    ) -> list[Tensor]:
        streams = [MLP(hidden, outputs=None)(FieldGate(context)(vectors)) for context in (user, item)]
        return [weights, expand_output_axis(BilinearFusion(math.gcd(hidden[-1], 4), outputs=outputs)(streams))]

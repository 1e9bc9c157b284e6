"""MMoE: a multi-gate mixture of experts, for several labels."""

from collections.abc import Sequence

import keras
from keras import ops

from fmzoo.models.base import FieldModel
from fmzoo.models.layers import MLP, FMLayer, MixtureOfExperts
from fmzoo.models.layers.score import expand_output_axis
from fmzoo.models.layers.shapes import Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class MMoE(FieldModel):
    """A mixture of experts with a gate and a tower for each label (Ma et al., 2018), beside a factorization machine.

    `logit_k = w0 + sum(w_i * x_i) + FMLayer(embeddings) + tower_k(MixtureOfExperts(embeddings)_k)`

    Args:
        hidden: The width of each hidden layer of an expert.
        experts: The number of experts.
        tower: The width of each hidden layer of a tower.
        **kwargs: The arguments of `FieldModel`.
    """

    @staticmethod
    def terms(
        weights: Tensor,
        vectors: Tensor,
        hidden: Sequence[int] = (64, 64),
        experts: int = 4,
        tower: Sequence[int] = (32,),
        outputs: int = 1,
    ) -> list[Tensor]:
        mixtures = MixtureOfExperts(hidden, experts=experts, gates=outputs)(vectors)
        towers = ops.concatenate([MLP(tower)(mixture) for mixture in ops.unstack(mixtures, outputs, axis=1)], axis=1)
        return [weights, FMLayer()(vectors), expand_output_axis(towers)]

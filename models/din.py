"""The Deep Interest Network: DeepFM with attention from the candidate item to the user's history."""

from collections.abc import Sequence
from typing import Any

import keras

from fmzoo.models.deepfm import DeepFM
from fmzoo.models.layers.sequences import AttentionPooling


@keras.saving.register_keras_serializable(package="fmzoo")
class DIN(DeepFM):
    """`DeepFM` in which a sequence's embedding is its `TargetAttention` from the candidate (Zhou et al., 2018).

    The paper has the MLP alone. The pairwise term adds the product of the candidate and the attended history.

    Args:
        sequences: As in `FieldModel`; at least one.
        candidate: The index of the field whose ids share the sequences' table rows.
        **kwargs: The arguments of `DeepFM`.

    Raises:
        ValueError: If there is no sequence, or `candidate` is not the index of another field.
    """

    pooling_class, pooling_settings = AttentionPooling, ("candidate",)

    def __init__(self, *, sequences: Sequence[int], candidate: int, **kwargs: Any) -> None:
        if not sequences:
            raise ValueError("Expected at least one field index in `sequences`, but received none. Use `DeepFM`.")
        super().__init__(sequences=sequences, candidate=candidate, **kwargs)

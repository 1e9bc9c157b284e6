"""The layers that reduce each sequence field of a model to one embedding.

The embedding layer returns a sum for each *segment* of a sequence. A model that ignores the order has one segment.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from fmzoo.core.layout import FieldLayout, Widths
from fmzoo.models.layers.attention import TargetAttention
from fmzoo.models.layers.recency import RecencyEncoder
from fmzoo.models.layers.shapes import Shape, Tensor

SEGMENT_GROWTH = 0.6  # A segment's width, as a fraction of the number of more recent items.


@keras.saving.register_keras_serializable(package="fmzoo")
class SequencePooling(keras.Layer):
    """Maps the linear weights and the embeddings of all segments and other fields to those of the fields.

    This class takes each sequence's mean. Its linear weight is that of its items times a learned factor, which starts
    at 0: an item's weight is its bias as a candidate.

    Args:
        widths: Each field's width, as in `FieldLayout`.
        sequences: The indices of the sequence fields.
    """

    def __init__(self, widths: Widths, sequences: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layout = FieldLayout(widths, sequences)

    @staticmethod
    def get_segment_widths(length: int) -> list[int]:
        """Returns the widths of the segments of a sequence of `length` items, the most recent first."""
        return [length]

    def build(self, weights_shape: Shape, vectors_shape: Shape) -> None:
        self.linear_factors = self.add_weight(
            name="linear_factors", shape=(len(self.layout.sequences),), initializer="zeros"
        )

    def call(self, weights: Tensor, vectors: Tensor, training: bool | None = None) -> tuple[Tensor, Tensor]:
        return self.pool_fields(weights, vectors, self.layout, training)

    def pool_fields(
        self, weights: Tensor, vectors: Tensor, layout: FieldLayout, training: bool | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns what `call` does for `layout`, which may be a subset of the fields with all of the sequences."""
        _, source_indices = layout.split_sequences(self.get_segment_widths)
        spans = [(source_indices.index(index), source_indices.count(index)) for index in layout.sequences]
        boundaries = [boundary for start, count in spans for boundary in (start, start + count)]
        # The parts alternate between other fields and a sequence. The gradient of a split is one concatenation.
        weight_parts, vector_parts = (list(ops.split(tensor, boundaries, axis=1)) for tensor in (weights, vectors))
        other_vectors = vector_parts[::2]
        for index, part in enumerate(range(1, len(boundaries), 2)):
            weight_parts[part] = self.linear_factors[index] * ops.sum(weight_parts[part], axis=1, keepdims=True)
            vector_parts[part] = ops.expand_dims(
                self.pool_segments(index, vector_parts[part], other_vectors, training), 1
            )
        return ops.concatenate(weight_parts, axis=1), ops.concatenate(vector_parts, axis=1)

    def pool_segments(self, index: int, segments: Tensor, other_vectors: list[Tensor], training: bool | None) -> Tensor:
        """Returns `(batch, dim)` for the sequence number `index`. `other_vectors` has the other fields, in runs."""
        return ops.squeeze(segments, 1)

    def compute_output_shape(self, weights_shape: Shape, vectors_shape: Shape) -> tuple[Shape, Shape]:
        shape = (weights_shape[0], self.layout.field_count)
        return shape, (*shape, vectors_shape[2])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"widths": self.layout.widths, "sequences": self.layout.sequences}

    def _list_segment_shapes(self, dim: int | None) -> list[Shape]:
        _, source_indices = self.layout.split_sequences(self.get_segment_widths)
        return [(None, source_indices.count(index), dim) for index in self.layout.sequences]


@keras.saving.register_keras_serializable(package="fmzoo")
class AttentionPooling(SequencePooling):
    """A `SequencePooling` with a `TargetAttention` for each sequence, from the field at the index `candidate`."""

    def __init__(self, widths: Widths, sequences: Sequence[int], candidate: int, **kwargs: Any) -> None:
        super().__init__(widths, sequences, **kwargs)
        if candidate in sequences or candidate not in range(len(widths)):
            raise ValueError(f"Expected `candidate` to index a field that is not a sequence, but received {candidate}.")
        self.candidate = candidate
        self.attentions = [TargetAttention(dtype=self.dtype_policy) for _ in sequences]

    @staticmethod
    def get_segment_widths(length: int) -> list[int]:
        return [1] * length

    def build(self, weights_shape: Shape, vectors_shape: Shape) -> None:
        super().build(weights_shape, vectors_shape)
        for attention, shape in zip(self.attentions, self._list_segment_shapes(vectors_shape[2]), strict=True):
            attention.build([(None, vectors_shape[2]), shape])

    def pool_segments(self, index: int, segments: Tensor, other_vectors: list[Tensor], training: bool | None) -> Tensor:
        preceding_sequences = [-1, *(sequence for sequence in self.layout.sequences if sequence < self.candidate)]
        candidate = other_vectors[len(preceding_sequences) - 1][:, self.candidate - preceding_sequences[-1] - 1]
        mask = ops.any(ops.not_equal(segments, 0), axis=2)
        # Each item has the value 1 / count, as for a mean.
        counts = ops.sum(ops.cast(mask, segments.dtype), axis=1, keepdims=True)
        return counts * self.attentions[index].pool_history(candidate, segments, mask)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"candidate": self.candidate}


@keras.saving.register_keras_serializable(package="fmzoo")
class RecencyPooling(SequencePooling):
    """A `SequencePooling` with a `RecencyEncoder` of that `dropout` for each sequence.

    The segments grow with their age, so the encoder's cost is logarithmic in the sequence's length.
    """

    def __init__(self, widths: Widths, sequences: Sequence[int], dropout: float = 0, **kwargs: Any) -> None:
        super().__init__(widths, sequences, **kwargs)
        self.dropout = dropout
        self.encoders = [RecencyEncoder(dropout=dropout, dtype=self.dtype_policy) for _ in sequences]

    @staticmethod
    def get_segment_widths(length: int) -> list[int]:
        widths = list[int]()
        while (start := sum(widths)) < length:
            widths.append(min(max(int(SEGMENT_GROWTH * start), 1), length - start))
        return widths

    def build(self, weights_shape: Shape, vectors_shape: Shape) -> None:
        super().build(weights_shape, vectors_shape)
        for encoder, shape in zip(self.encoders, self._list_segment_shapes(vectors_shape[2]), strict=True):
            encoder.build(shape)

    def pool_segments(self, index: int, segments: Tensor, other_vectors: list[Tensor], training: bool | None) -> Tensor:
        return self.encoders[index](segments, training=training)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"dropout": self.dropout}

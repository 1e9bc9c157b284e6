"""Base classes of the layers that take field embeddings."""

from itertools import combinations

import keras
import numpy as np
from keras import ops

from fmzoo.models.layers.shapes import Shape, Tensor, apply_mask, validate_field_vectors


class FieldLayer(keras.Layer):
    """A layer over field embeddings `(batch, fields, dim)`, in which a masked field counts as a zero vector.

    A subclass implements `compute_interactions`. By default the output has the shape `(batch, 1)` and no mask.
    """

    def build(self, input_shape: Shape) -> None:
        validate_field_vectors(self, input_shape)
        # Inside a graph, a tensor may have lost its static shape.
        self.field_count, self.dim = (size or 0 for size in input_shape[1:])

    def call(self, vectors: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.compute_interactions(apply_mask(vectors, mask))

    def compute_interactions(self, vectors: Tensor) -> Tensor:
        """Returns the layer's output for the field embeddings `vectors`, to which the mask is already applied."""
        raise NotImplementedError

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> Tensor | None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], 1)


class PairLayer(FieldLayer):
    """A layer whose output is a sum of pairwise terms, which `build_contribution_model` reports separately."""

    def list_pairs(self, field_count: int) -> list[tuple[int, int]]:
        """Returns the index pairs of the fields that interact, among `field_count` fields."""
        return list(combinations(range(field_count), 2))

    def compute_pair_matrix(self, vectors: Tensor) -> Tensor:
        """Returns a `(batch, fields, fields)` tensor whose element `[:, p, q]` is the term of fields p and q."""
        return ops.matmul(vectors, ops.transpose(vectors, (0, 2, 1)))

    def compute_pair_terms(self, vectors: Tensor, field_count: int) -> Tensor:
        """Returns the term of each pair in `list_pairs(field_count)`, with the shape `(batch, pairs)`."""
        flat_indices = np.array([p * field_count + q for p, q in self.list_pairs(field_count)], np.int32)
        return ops.take(ops.reshape(self.compute_pair_matrix(vectors), (-1, field_count**2)), flat_indices, axis=1)

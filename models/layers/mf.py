"""The user-item interaction of matrix factorization."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import keras
from keras import ops

from fmzoo.models.layers.base import PairLayer
from fmzoo.models.layers.shapes import Shape, Tensor, validate_field_indices

NORM_EPSILON = 1e-12


@keras.saving.register_keras_serializable(package="fmzoo")
class MFLayer(PairLayer):
    """Matrix factorization: `sum(h * p * q)`, where p and q are the summed user and item field embeddings.

    Maps `(batch, fields, dim)` to `(batch, 1)`.

    Args:
        user: The indices of the user's fields.
        item: The indices of the item's fields.
        weighted: Whether h is learned, as in generalized matrix factorization (He et al., 2017). Otherwise it is
            all ones, which gives the dot product (Koren et al., 2009).
        normalized: Whether p and q are scaled to unit length, which makes the dot product their cosine.

    Raises:
        ValueError: If `user` and `item` overlap, or either is empty or has an index that is out of range.

    Example:
        >>> float(MFLayer(user=[0, 1], item=[2])(keras.ops.array([[[1.0, 2.0], [3.0, 4.0], [0.0, 1.0]]]))[0, 0])
        6.0
    """

    def __init__(
        self,
        user: Sequence[int],
        item: Sequence[int],
        *,
        weighted: bool = False,
        normalized: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.user, self.item, self.weighted = tuple(map(int, user)), tuple(map(int, item)), weighted
        self.normalized = normalized
        if not self.user or not self.item or set(self.user) & set(self.item):
            raise ValueError(f"`user` and `item` must be non-empty and disjoint, but received {user} and {item}.")

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        validate_field_indices(self, [*self.user, *self.item], input_shape)
        if self.weighted:
            self.kernel = self.add_weight(name="kernel", shape=input_shape[2:], initializer="ones")

    def compute_interactions(self, vectors: Tensor) -> Tensor:
        p, q = self._sum_groups(vectors)
        if self.normalized:
            p, q = normalize_vectors(p), normalize_vectors(q)
        return ops.sum(self._apply_kernel(p) * q, axis=1, keepdims=True)

    def list_pairs(self, field_count: int) -> list[tuple[int, int]]:
        return list(product(self.user, self.item))

    def compute_pair_matrix(self, vectors: Tensor) -> Tensor:
        products = ops.matmul(self._apply_kernel(vectors), ops.transpose(vectors, (0, 2, 1)))
        if not self.normalized:
            return products
        p, q = self._sum_groups(vectors)
        return products * ops.expand_dims(_compute_inverse_norms(p) * _compute_inverse_norms(q), -1)

    def _sum_groups(self, vectors: Tensor) -> list[Tensor]:
        return [ops.sum(ops.take(vectors, list(group), axis=1), axis=1) for group in (self.user, self.item)]

    def _apply_kernel(self, vectors: Tensor) -> Tensor:
        return vectors * ops.cast(self.kernel, vectors.dtype) if self.weighted else vectors

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "user": self.user,
            "item": self.item,
            "weighted": self.weighted,
            "normalized": self.normalized,
        }


def normalize_vectors(vectors: Tensor) -> Tensor:
    """Scales the rows of `vectors` `(batch, dim)` to unit length. A row of zeros stays, and has a finite gradient."""
    return vectors * _compute_inverse_norms(vectors)


def _compute_inverse_norms(vectors: Tensor) -> Tensor:
    return ops.rsqrt(ops.sum(ops.square(vectors), axis=1, keepdims=True) + NORM_EPSILON)

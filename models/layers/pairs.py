"""The layers of GBFM, in which each selected pair of fields has two separate embedding tables."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import keras
from keras import ops

from fmzoo.core.layout import FieldLayout, Widths
from fmzoo.models.layers.base import PairLayer
from fmzoo.models.layers.shapes import Shape, Tensor, validate_field_indices


@keras.saving.register_keras_serializable(package="fmzoo")
class CopyFields(keras.Layer):
    """Duplicates fields, and remaps the indices of each copy to a separate block of the embedding table.

    The non-trainable weight `levels` maps each input index to its category code, which counts from 0 within its field.
    A copy of a field with n categories takes the next n rows of the table. The code -1 marks an index that training
    never saw, whose value becomes 0.

    Maps `indices` and `values`, both `(batch, entries)`, to those of the copies.

    Args:
        rows: The number of input indices, over all fields.
        widths: Each input field's width, as in `FieldEmbedding`.
        sizes: Each input field's number of categories.
        copies: The input field of each output field. Copies of list fields must come last.

    Example:
        >>> layer = CopyFields(4, widths=[1, 1], sizes=[2, 2], copies=[0, 1, 1])
        >>> _ = layer.levels.assign([0, 1, 0, 1])
        >>> indices, _ = layer(keras.ops.array([[1, 2]]), keras.ops.ones((1, 2)))
        >>> [int(index) for index in indices[0]]
        [1, 2, 4]
    """

    def __init__(
        self, rows: int, *, widths: Widths, sizes: Sequence[int], copies: Sequence[int], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.rows, self.layout, self.sizes, self.copies = rows, FieldLayout(widths), tuple(sizes), tuple(copies)
        self.output_layout = self.layout.select_fields(copies)
        self.levels = self.add_weight(name="levels", shape=(rows,), initializer="zeros", dtype="int32", trainable=False)
        self.built = True

    @property
    def block_offsets(self) -> list[int]:
        """The first table row of each copy, followed by the total row count."""
        return [0, *accumulate(self.sizes[field] for field in self.copies)]

    def call(self, indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        codes, values = self.look_up_category_codes(indices, values)
        columns, offsets = self._compute_entry_mapping(ops.shape(indices)[1])
        return ops.take(codes, columns, axis=1) + offsets, ops.take(values, columns, axis=1)

    def look_up_category_codes(self, indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the category code of each of `indices`, and `values`. Both are 0 for an index unseen in training."""
        codes = ops.take(self.levels, indices, axis=0)
        return ops.maximum(codes, 0), ops.where(codes < 0, ops.zeros_like(values), values)

    def _compute_entry_mapping(self, row_width: Any) -> tuple[Tensor, Tensor]:
        """Returns the input column and the block offset of each output entry, for inputs of `row_width` entries."""
        layout, copies = self.layout, list(zip(self.copies, self.block_offsets, strict=False))
        columns = range(layout.fixed_width)
        fixed_entries = [(column, offset) for field, offset in copies for column in columns[layout.get_slice(field)]]
        list_heads = [(layout.get_slice(field).start, offset) for field, offset in copies if layout.is_list(field)]
        mapping = ops.reshape(ops.array(fixed_entries, "int32"), (len(fixed_entries), 2))
        if layout.list_count:
            # Each further list element shifts the input column, and keeps the block offset.
            shifts = ops.arange(0, row_width - layout.fixed_width, layout.list_count, dtype="int32")
            list_entries = ops.array(list_heads, "int32") + ops.reshape(shifts, (-1, 1, 1)) * ops.array([1, 0], "int32")
            mapping = ops.concatenate([mapping, ops.reshape(list_entries, (-1, 2))])
        return mapping[:, 0], mapping[:, 1]

    def compute_output_spec(self, indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        shape = (indices.shape[0], self.output_layout.row_width)
        return keras.KerasTensor(shape, "int32"), keras.KerasTensor(shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        arguments = {"rows": self.rows, "widths": self.layout.widths, "sizes": self.sizes, "copies": self.copies}
        return super().get_config() | arguments


@keras.saving.register_keras_serializable(package="fmzoo")
class PairProducts(PairLayer):
    """The dot products `<v_p, v_q>` of selected pairs of field embeddings.

    Maps `(batch, fields, dim)` to `(batch, pairs)`, and has no weights.

    Args:
        pairs: The two field indices of each product.

    Raises:
        ValueError: If `pairs` is empty or has an index that is out of range.

    Example:
        >>> float(PairProducts([(0, 2)])(keras.ops.array([[[1.0, 2.0], [3.0, 4.0], [0.0, 1.0]]]))[0, 0])
        2.0
    """

    def __init__(self, pairs: Sequence[Sequence[int]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pairs = [(int(p), int(q)) for p, q in pairs]
        if not self.pairs:
            raise ValueError(f"`pairs` must have at least one pair of field indices, but received {pairs}.")

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        validate_field_indices(self, [field for pair in self.pairs for field in pair], input_shape)

    def compute_interactions(self, vectors: Tensor) -> Tensor:
        left, right = (ops.take(vectors, ops.array(indices), axis=1) for indices in zip(*self.pairs, strict=True))
        return ops.sum(left * right, axis=-1)

    def list_pairs(self, field_count: int) -> list[tuple[int, int]]:
        return list(self.pairs)

    def compute_pair_terms(self, vectors: Tensor, field_count: int) -> Tensor:
        return self.compute_interactions(vectors)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], len(self.pairs))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"pairs": self.pairs}

"""One embedding table for the linear weights and the latent vectors of all fields."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import keras
import numpy as np
from keras import ops

from fmzoo.core.layout import FieldLayout, FieldRun, Widths
from fmzoo.models.layers.ids import mask_fractional_ids, validate_integer_ids
from fmzoo.models.layers.shapes import Shape, Tensor, apply_mask, validate_positive

MAX_UNROLLED_WIDTH = 3  # Wider fields are pooled by one reduction, and not by one addition for each entry.


def get_vocabulary_sizes(rows: int | Sequence[int]) -> tuple[int, ...]:
    """Returns each column's vocabulary size, or `()` if `rows` is a scalar. Raises a ValueError for one below 1."""
    sizes = tuple(map(int, np.ravel(rows)))
    validate_positive("rows", *sizes or [0])
    return sizes if np.ndim(rows) else ()


def map_ids_to_rows(ids: Tensor, vocabulary_sizes: Sequence[int]) -> Tensor:
    """Maps `ids` `(batch, columns)`, numbered from 0 in each column, to rows of one shared embedding table.

    An id outside `[0, vocabulary_sizes[column])` maps to the out-of-vocabulary row, which follows all others.
    """
    sizes = np.array(vocabulary_sizes, np.int32)
    ids = ops.cast(ids, "int32")
    is_in_vocabulary = ops.logical_and(ops.greater_equal(ids, 0), ops.less(ids, sizes))
    return ops.where(is_in_vocabulary, ops.add(ids, np.cumsum(sizes, dtype=np.int32) - sizes), sum(vocabulary_sizes))


@keras.saving.register_keras_serializable(package="fmzoo")
class FieldEmbedding(keras.Layer):
    """Looks up sparse features in one embedding table, and sum-pools them by field.

    A field is a set of entries, each an index i with a value x_i. Its linear weight is `sum(x_i * w_i)` and its
    embedding is `sum(x_i * v_i)`, where row i of the table is `[v_i, w_i]`.

    Args:
        rows: The vocabulary size of each column, if each column numbers its ids from 0. Ids outside that range share
            one out-of-vocabulary row. Or a single number, the table's row count, which all indices must be below.
        dim: The embedding dimension. With 0 the table has only linear weights.
        widths: The number of consecutive entries of each field. If omitted, every field has one. A width of None
            marks a list field. List fields come last and are interleaved in the remaining entries, so appending
            entries of value 0 pads all of them.
        linear: Whether the table has linear weights. If False, the layer returns only the embeddings.
        initializer: The table's initializer, by name or as an object. If omitted, a narrow normal distribution.
        regularizer: The table's regularizer, by name or as an object.

    Call arguments:
        indices: Integers of shape `(batch, entries)`. A non-integer raises a ValueError, or in a compiled function
            makes its row of the output NaN.
        values: Floats of the same shape. If omitted, all are 1.
        mask: Booleans of the same shape. An entry whose mask is false adds nothing.

    Returns:
        The linear weights `(batch, fields)` and the embeddings `(batch, fields, dim)`.

    Raises:
        ValueError: If `rows`, `dim` or `widths` is invalid, or the shape of `indices` does not match them.

    Example:
        >>> weights, vectors = FieldEmbedding(rows=[2, 5, 3], dim=4)(keras.ops.array([[0, 4, 0]]))
        >>> tuple(weights.shape), tuple(vectors.shape)
        ((1, 3), (1, 3, 4))
    """

    def __init__(
        self,
        rows: int | Sequence[int],
        dim: int,
        *,
        widths: Widths | None = None,
        linear: bool = True,
        initializer: Any = None,
        regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        # Autocasting would round ids of a float dtype to half precision.
        super().__init__(**kwargs | {"autocast": False})
        self.vocabulary_sizes = get_vocabulary_sizes(rows)
        min_dim = 0 if linear else 1
        if dim < min_dim:
            raise ValueError(f"`dim` must be at least {min_dim} with `linear={linear}`, but received {dim}.")
        self.rows = sum(self.vocabulary_sizes) + 1 if self.vocabulary_sizes else int(np.sum(rows))
        self.dim = dim
        self.linear = linear
        self.layout = None if widths is None else FieldLayout(widths)
        self.initializer = keras.initializers.get(initializer or keras.initializers.RandomNormal(stddev=1e-3))
        self.regularizer = keras.regularizers.get(regularizer)

    def build(self, indices_shape: Shape) -> None:
        if len(indices_shape) != 2:
            raise ValueError(f"FieldEmbedding expects indices of shape (batch, entries), but received {indices_shape}.")
        column_count = len(self.vocabulary_sizes)
        if column_count and indices_shape[1] != column_count:
            raise ValueError(
                f"FieldEmbedding expects ids of shape (batch, {column_count}), one column for each size in `rows`, "
                f"but received {indices_shape}."
            )
        if self.layout and (row_width := self.layout.row_width) and indices_shape[1] not in (None, row_width):
            raise ValueError(
                f"FieldEmbedding expects indices of shape (batch, {row_width}), the sum of `widths`, "
                f"but received {indices_shape}."
            )
        self.input_spec = keras.InputSpec(ndim=2, axes={1: column_count} if column_count else None)
        self.table = self.add_weight(
            name="table",
            shape=(self.rows, self.dim + self.linear),
            initializer=self.initializer,
            regularizer=self.regularizer,
            autocast=False,  # Casting the whole table would cost more than the lookup.
        )

    def call(self, indices: Tensor, values: Tensor | None = None, mask: Tensor | None = None) -> Any:
        ids = apply_mask(indices, mask)
        if keras.backend.is_float_dtype(ids.dtype):
            validate_integer_ids(ids)
        if self.vocabulary_sizes:
            indices = map_ids_to_rows(indices, self.vocabulary_sizes)
        if mask is not None:
            values = apply_mask(ops.ones_like(indices, self.compute_dtype) if values is None else values, mask)
            indices = apply_mask(indices, mask)
        outputs = self.look_up_fields(indices, values, self.layout)
        return keras.tree.map_structure(lambda output: mask_fractional_ids(ids, output), outputs)

    def look_up_fields(self, indices: Tensor, values: Tensor | None, layout: FieldLayout | None) -> Any:
        """Returns the pooled embeddings as `call` does, for any `layout`, such as a subset of the layer's fields.

        Args:
            indices: Table rows `(batch, entries)`, which are neither validated nor offset.
            values: Their values, or None for ones.
            layout: The fields to pool the entries into, or None for one field for each entry.
        """

        def look_up_entries(columns: slice) -> Tensor:
            rows = ops.take(self.table, ops.cast(indices[:, columns], "int32"), axis=0)
            rows = ops.cast(rows, self.compute_dtype)
            return rows if values is None else rows * ops.expand_dims(ops.cast(values[:, columns], rows.dtype), -1)

        def pool_run(run: FieldRun) -> Tensor:
            if len(run.slices) <= MAX_UNROLLED_WIDTH:
                return reduce(operator.add, map(look_up_entries, run.slices))
            entries = look_up_entries(slice(run.slices[0].start, run.slices[0].stop))
            return ops.sum(ops.reshape(entries, (-1, run.field_count, len(run.slices), self.table.shape[1])), axis=2)

        if layout is None:
            pooled_groups = [look_up_entries(slice(None))]
        else:
            pooled_groups = list(map(pool_run, layout.iterate_fixed_runs()))
            if list_count := layout.list_count:
                batch_size, row_width = ops.shape(indices)
                shape = (batch_size, (row_width - layout.fixed_width) // list_count, list_count, self.table.shape[1])
                list_entries = look_up_entries(slice(layout.fixed_width, None))
                pooled_groups.append(ops.sum(ops.reshape(list_entries, shape), axis=1))
        embeddings = ops.concatenate(pooled_groups, axis=1)
        if not self.linear:
            return embeddings
        vectors, weights = ops.split(embeddings, [self.dim], axis=-1)
        return ops.squeeze(weights, -1), vectors

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None

    def compute_output_shape(self, indices_shape: Shape) -> Shape | tuple[Shape, Shape]:
        batch_size, row_width = indices_shape
        field_count = self.layout.field_count if self.layout else row_width
        vectors_shape = (batch_size, field_count, self.dim)
        return ((batch_size, field_count), vectors_shape) if self.linear else vectors_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "rows": self.vocabulary_sizes or self.rows,
            "dim": self.dim,
            "widths": self.layout.widths if self.layout else None,
            "linear": self.linear,
            "initializer": keras.initializers.serialize(self.initializer),
            "regularizer": keras.regularizers.serialize(self.regularizer),
        }

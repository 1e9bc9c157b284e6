"""Encoded rows, regrouped by field and deduplicated for boosting."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from fmzoo.core.layout import FieldLayout
from fmzoo.models.training.rows import Rows

MIN_CATEGORY_ROWS = 5


@dataclass(frozen=True)
class FieldData:
    """One field's entries, stored once for each unique value of the field.

    A category is an index that the field uses, and its code counts from 0 within the field.

    Attributes:
        unique_value_index: The index of each row's unique value, `(rows,)`.
        category_codes: The code of each entry of each unique value, `(unique_values, width)`.
        values: The values of those entries, `(unique_values, width)`.
        embedding_rows: The original index of each category, `(categories,)`.
        primary_codes: The one category that represents each unique value in pair selection, `(unique_values,)`.
    """

    unique_value_index: np.ndarray
    category_codes: np.ndarray
    values: np.ndarray
    embedding_rows: np.ndarray
    primary_codes: np.ndarray

    @property
    def category_count(self) -> int:
        return len(self.embedding_rows)

    def get_primary_codes(self, row_indices: np.ndarray | slice) -> np.ndarray:
        """Returns the primary category code of each of the rows `row_indices`."""
        return self.primary_codes[self.unique_value_index[row_indices]]


def split_fields(splits: Sequence[Rows], layout: FieldLayout) -> list[FieldData]:
    """Returns the data of each field of `layout`, over the concatenated rows of `splits`.

    Raises:
        ValueError: If two fields use the same index.
    """
    fields = []
    for field_index in range(layout.field_count):
        columns = layout.get_slice(field_index)
        rows = Rows.concatenate(
            [Rows(split.indices[:, columns], split.values[:, columns], split.labels) for split in splits]
        )
        fields.append(_build_field_data(rows.indices.astype(np.int32), rows.values.astype(np.float32)))
    indices, field_counts = np.unique(np.concatenate([field.embedding_rows for field in fields]), return_counts=True)
    if (shared_indices := indices[field_counts > 1]).size:
        raise ValueError(
            f"Expected each field to use a disjoint range of `indices`, but several use index {shared_indices[0]}. "
            "Add a different offset to each field's ids."
        )
    return fields


def _build_field_data(indices: np.ndarray, values: np.ndarray) -> FieldData:
    """Deduplicates one field's entries `(rows, width)`, and assigns its category codes."""
    fingerprints = tf.bitcast(tf.fingerprint(np.hstack([indices, values.view(np.int32)])), tf.int64)
    _, unique_value_index, counts = (output.numpy() for output in tf.unique_with_counts(fingerprints))
    representative_rows = np.empty(len(counts), int)
    representative_rows[unique_value_index] = np.arange(len(unique_value_index))
    indices, values = indices[representative_rows], values[representative_rows]
    # Padding has the value 0 and may have any index, which must not become a category.
    is_nonzero = values != 0
    indices = np.where(is_nonzero, indices, indices.flat[np.argmax(is_nonzero)])
    embedding_rows, codes = np.unique(indices, return_inverse=True)
    codes = codes.reshape(indices.shape).astype(np.int32)
    primary_codes = _select_primary_codes(codes, np.abs(values), counts)
    return FieldData(unique_value_index, codes, values, embedding_rows, primary_codes)


def _select_primary_codes(codes: np.ndarray, magnitudes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Selects each unique value's rarest dominant category that has at least `MIN_CATEGORY_ROWS` rows, if any has.

    So an id takes precedence over its bucket, unless the id is too rare.
    """
    is_dominant = magnitudes >= np.minimum(magnitudes.max(axis=1, keepdims=True), 0.5)
    row_counts = np.bincount(codes.ravel(), (is_dominant * counts[:, None]).ravel())[codes]
    sort_keys = np.where(is_dominant, np.where(row_counts < MIN_CATEGORY_ROWS, counts.sum() + 1, row_counts), np.inf)
    return np.take_along_axis(codes, sort_keys.argmin(axis=1)[:, None], axis=1)[:, 0]

"""The graph operations that parse and standardize pretrained vectors."""

import math

import numpy as np
import tensorflow as tf

from fmzoo.core.normalization import MISSING_VECTOR, OVERSIZED_NUMBER, VECTOR_DELIMITERS, VECTOR_SYNTAX
from fmzoo.transform.ops import assert_condition

MAX_Z_SCORE = 8.0
MIN_RELATIVE_DEVIATION = 1e-11  # Below this fraction of the mean, a standard deviation is rounding error.


def parse_vectors(strings: tf.Tensor, name: str, length: int) -> tf.Tensor:
    """Returns `(batch, length)` in float64, with NaN for a missing vector. The graph asserts that others are valid.

    Args:
        strings: `(batch,)`, each in `VECTOR_SYNTAX` or `MISSING_VECTOR`.
        name: The column's name, for the error message.
        length: The number of elements of each vector.
    """
    message = f"A value of {name} is not a vector of {length} finite numbers."  # TensorFlow would escape quotes.
    strings, row_ids = tf.unique(strings)  # An item's vector recurs in a batch, and parsing is the main cost.
    is_missing = tf.strings.regex_full_match(strings, MISSING_VECTOR)
    positions = tf.where(~is_missing)
    present = tf.gather_nd(strings, positions)
    elements = tf.raw_ops.StringSplit(input=present, delimiter=VECTOR_DELIMITERS, skip_empty=True)
    lengths = tf.math.unsorted_segment_sum(
        tf.ones_like(elements.values, tf.int32), elements.indices[:, 0], tf.size(present)
    )
    is_valid = tf.strings.regex_full_match(present, VECTOR_SYNTAX) & tf.equal(lengths, length)
    is_valid &= ~tf.strings.regex_full_match(present, f"(?s).*(?:{OVERSIZED_NUMBER}).*")
    numbers = tf.strings.to_number(assert_condition(is_valid, message, elements.values), tf.float64)
    missing_vectors = tf.fill((tf.size(strings), length), tf.constant(np.nan, tf.float64))
    vectors = tf.tensor_scatter_nd_update(missing_vectors, positions, tf.reshape(numbers, (-1, length)))
    return tf.ensure_shape(tf.gather(vectors, row_ids), (None, length))


def encode_vectors(
    vectors: tf.Tensor, moments: tf.Tensor, indices: range, missing_index: int
) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """Encodes each vector as one entry for each position, whose value is the clipped z-score / sqrt(length).

    A typical vector then has unit norm, as a one-hot field does. A missing one has the single entry `missing_index`.

    Args:
        vectors: The result of `parse_vectors`.
        moments: The result of `compute_moments`. A constant position gets the value 0.
        indices: The embedding row of each position.
        missing_index: The field's missing-value row.

    Returns:
        The embedding rows, `(batch, None)`, and their values, flat and in the same order.
    """
    mean, deviation = moments[0], moments[1]
    z_scores = tf.where(deviation > MIN_RELATIVE_DEVIATION * tf.abs(mean), (vectors - mean) / deviation, 0)
    values = tf.cast(tf.clip_by_value(z_scores, -MAX_Z_SCORE, MAX_Z_SCORE), tf.float32) / math.sqrt(len(indices))
    is_missing, position_indices = tf.math.is_nan(vectors[:, :1]), tf.range(indices.start, indices.stop)
    has_entry = ~is_missing | tf.equal(position_indices, indices.start)
    entry_indices = tf.boolean_mask(tf.where(is_missing, missing_index, position_indices), has_entry)
    row_lengths = tf.reduce_sum(tf.cast(has_entry, tf.int64), axis=1)
    return (
        tf.RaggedTensor.from_row_lengths(entry_indices, row_lengths, validate=False),
        tf.boolean_mask(tf.where(is_missing, 1.0, values), has_entry),
    )

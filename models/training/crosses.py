"""The gain of a feature cross, by which both GBFM and the target statistics select crosses greedily.

A gain is twice the loss reduction of a term, in the second-order approximation. `g` and `h` are each row's gradient
and Hessian of the loss. Codes are int32 categories that count from 0. All arguments have the shape `(rows,)`.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

CODES_SPEC, FLOATS_SPEC = tf.TensorSpec((None,), tf.int32), tf.TensorSpec((None,), tf.float32)


def cross_codes(p: tf.Tensor, q: tf.Tensor) -> tf.Tensor:
    """Returns a code for each cell of the contingency table of the codes `p` and `q`."""
    p_count, q_count = (tf.cast(tf.reduce_max(codes), tf.int64) + 1 for codes in (p, q))
    return tf.cond(
        p_count * q_count <= tf.size(p, tf.int64),
        lambda: p * tf.cast(q_count, tf.int32) + q,
        lambda: tf.unique(tf.cast(p, tf.int64) * q_count + tf.cast(q, tf.int64)).idx,
    )


def sum_by_code(codes: tf.Tensor, *columns: tf.Tensor) -> list[tf.Tensor]:
    """Returns, for each of `columns`, its sum over the rows of each category in `codes`."""
    category_count = tf.reduce_max(codes) + 1
    return [tf.math.unsorted_segment_sum(column, codes, category_count) for column in columns]


def fit_leave_one_out_term(codes: tf.Tensor, g: tf.Tensor, h: tf.Tensor, l2: Any) -> tf.Tensor:
    """Returns each row's Newton step for one weight for each category, fitted to the category's other rows.

    The term is independent of the row's own label, so noise has no expected gain.
    """
    gradient, hessian = (tf.gather(sums, codes) for sums in sum_by_code(codes, g, h))
    return (g - gradient) / (hessian - h + l2)


def compute_line_search(term: tf.Tensor, g: tf.Tensor, h: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the best multiple of `term`, and its gain, which has the multiple's sign."""
    slope = -tf.reduce_sum(g * term)
    step_size = tf.math.divide_no_nan(slope, tf.reduce_sum(h * term * term))
    return step_size, step_size * tf.abs(slope)


def compute_gains(compute_gain: Callable[[Any], Any], candidates: Iterable[Any]) -> np.ndarray:
    """Returns `compute_gain` of each of `candidates`, on all cores."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return np.array(list(pool.map(compute_gain, candidates)))

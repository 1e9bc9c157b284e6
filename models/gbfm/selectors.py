"""Selectors, which propose the next pair of fields from each row's gradient g and Hessian h of the loss.

A gain is twice the loss reduction of a term, in the second-order approximation. The arguments `p` and `q` of the gain
functions are the category codes of two fields, and all their arguments have the shape `(rows,)`.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fmzoo.models.training.crosses import (
    CODES_SPEC,
    FLOATS_SPEC,
    compute_gains,
    compute_line_search,
    cross_codes,
    fit_leave_one_out_term,
    sum_by_code,
)

Pair = tuple[int, int]

L2 = 1.0
CROSS_BUDGET, PROBE_BUDGET = 20_000_000, 6_000_000  # Limits on the number of rows times the number of pairs.
LARGEST_FIELD_COUNT = 4
PROBE_RANK, PROBE_ALTERNATIONS, PROBE_L2, PROBE_TRAIN_FRACTION = 2, 6, 20.0, 0.8


class GradientSample(NamedTuple):
    """Shuffled training rows: their primary category codes `(fields, rows)`, gradients g and Hessians h `(rows,)`."""

    codes: tf.Tensor
    g: tf.Tensor
    h: tf.Tensor

    def take_first(self, row_count: int) -> "GradientSample":
        """Returns the first `row_count` rows, which are a random subsample."""
        return GradientSample(self.codes[:, :row_count], self.g[:row_count], self.h[:row_count])


# Proposes pairs other than the excluded ones. The boosting loop fits each, and takes the best on validation.
Selector = Callable[[GradientSample, Collection[Pair]], list[Pair]]


def select_greedy_pair(sample: GradientSample, excluded_pairs: Collection[Pair]) -> list[Pair]:
    """The paper's selector, as reconstructed: the best single field, and then the best field to multiply it by."""
    first_layers = [fit_greedy_layer(codes, sample.g, sample.h, tf.ones_like(sample.g)) for codes in sample.codes]
    for p in np.argsort([-gain for gain, _ in first_layers]).tolist():
        candidates = [q for q in range(len(first_layers)) if q != p and (min(p, q), max(p, q)) not in excluded_pairs]
        if candidates:
            _, f = first_layers[p]
            q = max(candidates, key=lambda q: fit_greedy_layer(sample.codes[q], sample.g, sample.h, f)[0])
            return [(min(p, q), max(p, q))]
    return []


def select_shortlist(sample: GradientSample, excluded_pairs: Collection[Pair]) -> list[Pair]:
    """The default selector: the two best pairs by `compute_cross_gain` and the three best by `compute_probe_gain`.

    They are computed on subsamples, within `CROSS_BUDGET` and `PROBE_BUDGET`. If `sample` exceeds the latter, the
    best pair of the highest-cardinality fields, probed on all of it, is added.

    Only the probe detects an interaction whose combinations of categories never repeat.
    """
    pairs = [pair for pair in combinations(range(len(sample.codes)), 2) if pair not in excluded_pairs]
    if not pairs:
        return []
    best_pairs = _select_top_pairs(2, pairs, compute_cross_gain, sample.take_first(CROSS_BUDGET // len(pairs)))
    best_pairs += _select_top_pairs(3, pairs, compute_probe_gain, sample.take_first(PROBE_BUDGET // len(pairs)))
    if len(pairs) * len(sample.g) > PROBE_BUDGET:
        # In a small subsample most ids occur once, so the highest-cardinality fields are also probed on all rows.
        largest_fields = np.argsort(-tf.reduce_max(sample.codes, axis=1), kind="stable")[:LARGEST_FIELD_COUNT].tolist()
        largest_pairs = [pair for pair in pairs if set(pair) <= set(largest_fields)]
        best_pairs += _select_top_pairs(1, largest_pairs, compute_probe_gain, sample)
    return list(dict.fromkeys(best_pairs))


SELECTORS: dict[str, Selector] = {"shortlist": select_shortlist, "greedy": select_greedy_pair}


@tf.function(input_signature=[CODES_SPEC, FLOATS_SPEC, FLOATS_SPEC, FLOATS_SPEC], autograph=False)
def fit_greedy_layer(codes: tf.Tensor, g: tf.Tensor, h: tf.Tensor, f: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Fits one weight for each category in `codes` by ridge regression, for the term `f * weights[codes]`.

    `f` is the previous layer's term for each row, or ones for the first layer.

    Returns:
        The term's gain, and its value for each row.
    """
    a, b = sum_by_code(codes, -g * f, h * f * f)
    return tf.reduce_sum(a * a / (b + L2)), f * tf.gather(a / (b + L2), codes)


def compute_greedy_gain(sample: GradientSample, pair: Pair) -> float:
    """Returns the gain of two greedy layers on the fields of `pair`, in the better of the two orders."""

    def compute_ordered_gain(first_field: int, second_field: int) -> float:
        """Returns the gain of a layer on `second_field` that multiplies a layer on `first_field`."""
        _, f = fit_greedy_layer(sample.codes[first_field], sample.g, sample.h, tf.ones_like(sample.g))
        return float(fit_greedy_layer(sample.codes[second_field], sample.g, sample.h, f)[0])

    return max(compute_ordered_gain(*pair), compute_ordered_gain(*pair[::-1]))


@tf.function(input_signature=[CODES_SPEC, CODES_SPEC, FLOATS_SPEC, FLOATS_SPEC], autograph=False)
def compute_cross_gain(p: tf.Tensor, q: tf.Tensor, g: tf.Tensor, h: tf.Tensor) -> tf.Tensor:
    """Returns the leave-one-out gain of one weight for each cell of the contingency table of `p` and `q`."""
    return -tf.reduce_sum(g * fit_leave_one_out_term(cross_codes(p, q), g, h, L2))


@tf.function(input_signature=[CODES_SPEC, CODES_SPEC, FLOATS_SPEC, FLOATS_SPEC], autograph=False)
def compute_probe_gain(p: tf.Tensor, q: tf.Tensor, g: tf.Tensor, h: tf.Tensor) -> tf.Tensor:
    """Returns the signed held-out gain of a low-rank fit to the first `PROBE_TRAIN_FRACTION` of the rows."""
    train_count = tf.cast(PROBE_TRAIN_FRACTION * tf.cast(tf.size(g), tf.float32), tf.int32)
    holdout_mask = tf.cast(tf.range(tf.size(g)) >= train_count, g.dtype)
    term = _fit_probe_term(p, q, g * (1 - holdout_mask), h * (1 - holdout_mask)) * holdout_mask
    return compute_line_search(term, g, h)[1]


def _fit_probe_term(p: tf.Tensor, q: tf.Tensor, g: tf.Tensor, h: tf.Tensor) -> tf.Tensor:
    """Returns each row's value of a rank-`PROBE_RANK` interaction term of the category codes `p` and `q`.

    Alternating least squares fits one rank-1 component at a time to `-g / h`, with the weights `h`.
    """

    def fit_factor(codes: tf.Tensor, frozen_factor: tf.Tensor, residual: tf.Tensor) -> tf.Tensor:
        """Returns each row's factor for `codes`, from a ridge regression given the other field's `frozen_factor`."""
        weights = h * frozen_factor * frozen_factor
        a, b = sum_by_code(codes, residual * frozen_factor, weights)
        # The L2 coefficient scales with the frozen factor, so that the product cannot collapse to zero.
        return tf.gather(tf.math.divide_no_nan(a, b + PROBE_L2 * tf.reduce_mean(weights)), codes)

    term = tf.zeros_like(g)
    for component in range(PROBE_RANK):
        residual = -g - h * term
        v = tf.gather(tf.random.stateless_normal([tf.reduce_max(q) + 1], (component, 0)), q)
        for _ in range(PROBE_ALTERNATIONS):
            u = fit_factor(p, v, residual)
            v = fit_factor(q, u, residual)
        term += u * v
    return term


def _select_top_pairs(count: int, pairs: Sequence[Pair], compute_gain: Callable, sample: GradientSample) -> list[Pair]:
    """Returns the `count` of `pairs` that have the highest gain on `sample`, best first."""
    # Renumbering the categories bounds the number of segments by the size of the sample.
    codes = {field: tf.unique(sample.codes[field]).idx for field in {field for pair in pairs for field in pair}}
    gains = compute_gains(lambda pair: compute_gain(codes[pair[0]], codes[pair[1]], sample.g, sample.h), pairs)
    return [pairs[index] for index in np.argsort(-gains, kind="stable")[:count]]

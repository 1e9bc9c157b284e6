"""Compares each gain with a brute-force ridge regression on the dense design matrix."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from fmzoo.models.gbfm import selectors
from fmzoo.models.gbfm.selectors import (
    L2,
    GradientSample,
    compute_cross_gain,
    compute_greedy_gain,
    compute_probe_gain,
    select_greedy_pair,
    select_shortlist,
)

SEEDS = st.integers(0, 10**6)


def make_random_rows(seed, row_count=60):
    rng = np.random.default_rng(seed)
    p, q = rng.integers(4, size=row_count, dtype="int32"), rng.integers(3, size=row_count, dtype="int32")
    return p, q, rng.normal(size=row_count).astype("float32"), rng.uniform(0.1, 1, row_count).astype("float32")


def make_sample(codes, g, h):
    return GradientSample(tf.constant(codes, tf.int32), tf.constant(g, tf.float32), tf.constant(h, tf.float32))


def encode_one_hot(codes):
    return np.eye(codes.max() + 1)[codes]


def fit_ridge(design, g, h, l2):
    """Returns the optimal second-order increment, and twice its reduction of the regularized loss."""
    weights = np.linalg.solve(design.T * h @ design + l2 * np.eye(design.shape[1]), -design.T @ g)
    f = design @ weights
    return f, -2 * (g @ f + h @ f**2 / 2 + l2 * weights @ weights / 2)


@given(SEEDS)
def test_greedy_gain_equals_that_of_two_sequential_ridge_regressions(seed):
    p, q, g, h = make_random_rows(seed)
    expected = [
        fit_ridge(encode_one_hot(b) * fit_ridge(encode_one_hot(a), g, h, L2)[0][:, None], g, h, L2)[1]
        for a, b in [(p, q), (q, p)]
    ]
    assert compute_greedy_gain(make_sample([p, q], g, h), (0, 1)) == pytest.approx(max(expected), rel=1e-3)


@given(SEEDS)
def test_the_greedy_selector_takes_the_best_field_and_then_its_best_partner(seed):
    (a, b, g, h), (c, d, _, _) = make_random_rows(seed), make_random_rows(seed + 1)
    fields = [a, b, c, d]
    first = max(range(4), key=lambda i: fit_ridge(encode_one_hot(fields[i]), g, h, L2)[1])
    f = fit_ridge(encode_one_hot(fields[first]), g, h, L2)[0]
    ranked_fields = sorted(
        set(range(4)) - {first}, key=lambda i: -fit_ridge(encode_one_hot(fields[i]) * f[:, None], g, h, L2)[1]
    )
    best, second = (tuple(sorted((first, other))) for other in ranked_fields[:2])
    assert select_greedy_pair(make_sample(fields, g, h), set()) == [best]
    assert select_greedy_pair(make_sample(fields, g, h), {best}) == [second]


@given(SEEDS)
def test_cross_gain_sums_over_distinct_rows_with_the_same_categories(seed):
    p, q, g, h = make_random_rows(seed)
    is_same_cross = (p[:, None] == p) & (q[:, None] == q)
    expected = sum(
        g[i] * g[j] / (h[is_same_cross[i]].sum() - h[i] + L2) for i, j in np.argwhere(is_same_cross) if i != j
    )
    assert float(compute_cross_gain(p, q, g, h)) == pytest.approx(expected, abs=1e-3)


@given(SEEDS)
def test_probe_gain_equals_that_of_the_best_rescaling_on_held_out_rows(seed):
    p, q, g, h = make_random_rows(seed)
    is_train = np.arange(len(g)) < 48
    term = np.zeros(len(g))
    for rank in range(selectors.PROBE_RANK):
        v = tf.random.stateless_normal([q.max() + 1], (rank, 0)).numpy()[q].astype(float)
        for codes in [p, q] * selectors.PROBE_ALTERNATIONS:
            l2 = selectors.PROBE_L2 * np.mean(h * is_train * v**2)
            u, v = v, fit_ridge(encode_one_hot(codes) * v[:, None], (g + h * term) * is_train, h * is_train, l2)[0] / v
        term += u * v
    best, gain = fit_ridge(term[~is_train, None], g[~is_train], h[~is_train], 0)
    assert float(compute_probe_gain(p, q, g, h)) == pytest.approx(np.sign(best @ term[~is_train]) * gain, abs=0.01)


def test_balanced_xor_has_no_greedy_gain_and_ranks_first_on_the_shortlist():
    rng = np.random.default_rng(0)
    codes = rng.integers(2, size=(8, 2000))
    codes[[2, 5]] = rng.permutation(np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (500, 1))).T
    sample = make_sample(codes, 0.5 - (codes[2] ^ codes[5]), np.full(2000, 0.25))
    assert compute_greedy_gain(sample, (2, 5)) == 0
    assert select_greedy_pair(sample, set()) != [(2, 5)]
    assert select_shortlist(sample, set())[0] == (2, 5)
    assert (2, 5) not in select_shortlist(sample, {(2, 5)})


@pytest.mark.parametrize("budget", [selectors.PROBE_BUDGET, 2800])
def test_probe_detects_a_pair_whose_category_combinations_never_repeat(budget, monkeypatch):
    monkeypatch.setattr(selectors, "PROBE_BUDGET", budget)
    rng = np.random.default_rng(0)
    users, items = np.divmod(rng.permutation(200 * 200)[:12_000], 200)
    codes = np.vstack([rng.integers(20, size=(6, 12_000)), users, items])
    g = rng.normal(size=200)[users] * rng.normal(size=200)[items] + rng.normal(size=12_000)
    sample = make_sample(codes, g, np.ones(12_000))
    assert float(compute_cross_gain(sample.codes[6], sample.codes[7], sample.g, sample.h)) == 0
    assert (6, 7) in select_shortlist(sample, set())

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmzoo.analysis.metrics import ScoredExamples, compute_metric_with_influence, compute_metrics
from fmzoo.core.tasks import BINARY, REGRESSION


def sample_labels_and_scores(row_count, seed):
    """Returns binary labels, and their true logits plus standard normal noise."""
    rng = np.random.default_rng(seed)
    logits = 1.5 * rng.normal(size=row_count)
    return (rng.logistic(size=row_count) < logits).astype(float), logits + rng.normal(size=row_count)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(-3, 3)), min_size=1, max_size=30))
def test_auc_is_the_fraction_of_concordant_pairs(examples):
    labels, scores = np.array(examples, float).T
    concordances = [
        np.sign(positive - negative) / 2 + 0.5 for positive in scores[labels == 1] for negative in scores[labels == 0]
    ]
    expected = np.mean(concordances) if concordances else math.nan
    assert compute_metrics(BINARY, labels, scores)["auc"] == pytest.approx(expected, nan_ok=True)


def test_binary_metrics_match_known_values():
    metrics = compute_metrics(BINARY, np.array([1.0, 0.0]), np.array([math.log(3), 0]))
    assert metrics == pytest.approx({"auc": 1, "log_loss": -math.log(0.75 * 0.5) / 2, "rows": 2})


def test_regression_metrics_match_known_values():
    metrics = compute_metrics(REGRESSION, np.array([1.0, 2.0]), np.array([2.0, 9.0]))
    assert metrics == pytest.approx({"rmse": 5, "mae": 4, "rows": 2})


def test_integer_weights_equal_repeated_rows():
    labels, scores = sample_labels_and_scores(50, seed=0)
    scores, weights = scores.round(), np.arange(50) % 4
    expected = compute_metrics(BINARY, labels.repeat(weights), scores.repeat(weights)) | {"rows": 50}
    assert compute_metrics(BINARY, labels, scores, weights) == pytest.approx(expected)


def test_mae_is_weighted():
    metrics = compute_metrics(REGRESSION, np.zeros(3), np.array([0.2, 0.4, 0.9]), np.array([1, 3, 0]))
    assert metrics["mae"] == pytest.approx(0.35)


@pytest.mark.parametrize("metric", ["auc", "log_loss", "rmse"])
def test_standard_error_matches_the_standard_deviation_over_samples(metric):
    def estimate_metric(seed):
        examples = ScoredExamples(*sample_labels_and_scores(500, seed), 1 + np.arange(500) % 3)
        value, influences = compute_metric_with_influence(metric, examples)
        return value, np.linalg.norm(influences)

    values, standard_errors = np.array([estimate_metric(seed) for seed in range(400)]).T
    assert standard_errors.mean() == pytest.approx(values.std(), rel=0.12)

import numpy as np
import pandas as pd
import pytest

from fmzoo.analysis.curves import MAX_ROC_POINTS, compute_calibration_curve, compute_roc_curve, compute_sliced_metrics
from fmzoo.analysis.metrics import ScoredExamples, compute_metrics
from fmzoo.core.schema import FeatureSchema
from fmzoo.core.tasks import BINARY, REGRESSION


def make_examples(labels, scores, weights=None):
    weights = np.ones(len(labels)) if weights is None else weights
    return ScoredExamples(*np.array([labels, scores, weights], float))


def test_roc_curve_is_weighted_and_merges_tied_scores():
    examples = make_examples([1, 0, 1, 0], [3, 2, 2, 1], [3, 1, 1, 3])
    assert compute_roc_curve(examples) == [[0, 0, 0.25, 1], [0, 0.75, 1, 1]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("labels", "scores", "expected"),
    [
        ([1, 1], [1, 2], [[0, 0, 0], [0, 0.5, 1]]),
        ([0, 0], [1, 2], [[0, 0.5, 1], [0, 0, 0]]),
        ([], [], [[0], [0]]),
        ([0, 1], [1, np.inf], [[0, 0, 1], [0, 1, 1]]),
    ],
    ids=["only positives", "only negatives", "no rows", "infinite score"],
)
def test_roc_curve_is_defined_for_degenerate_input(labels, scores, expected):
    assert compute_roc_curve(make_examples(labels, scores)) == expected


def test_thinned_roc_curve_preserves_the_auc():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=5000)
    examples = make_examples(rng.logistic(size=5000) < scores, scores)
    false_positive_rates, true_positive_rates = np.array(compute_roc_curve(examples))
    assert len(false_positive_rates) == MAX_ROC_POINTS
    area = np.diff(false_positive_rates) @ (true_positive_rates[1:] + true_positive_rates[:-1]) / 2
    assert area == pytest.approx(compute_metrics(BINARY, *examples)["auc"], abs=1e-3)


def test_calibration_curve_has_the_weighted_means_of_each_decile():
    scores = np.arange(20)[::-1]
    curve = compute_calibration_curve(REGRESSION, make_examples(2 * scores, scores, [3, 1] * 10))
    expected_predictions = np.arange(0, 20, 2) + 0.75
    np.testing.assert_allclose(curve, [expected_predictions, 2 * expected_predictions])


def test_sliced_metrics_cover_missing_values_and_skip_constant_columns():
    schema = FeatureSchema("y", "regression", features={"size": "whole", "site": "categorical"})
    frame = pd.DataFrame({"size": [2, np.nan, 2], "site": "a"})
    slices = compute_sliced_metrics(frame, make_examples([0, 0, 0], [1, 5, 1]), schema)
    assert slices == {
        "size": [{"value": "2", "rmse": 1, "mae": 1, "rows": 2}, {"value": "(missing)", "rmse": 5, "mae": 5, "rows": 1}]
    }

"""Each task's link, loss, derivatives and baseline, against their definitions."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit

from fmzoo.core.tasks import BINARY, REGRESSION, TASKS, get_metric, get_task

OPS = SimpleNamespace(
    sigmoid=expit, softplus=lambda x: np.logaddexp(0, x), square=np.square, maximum=np.maximum, abs=np.abs
)
LOGITS, LABELS, WEIGHTS = np.array([-0.8, 0.3, 1.0, 2.0]), np.array([0.0, 0.0, 1.0, 1.0]), np.array([1, 2, 0.5, 3])
STEP = 1e-4

each_task = pytest.mark.parametrize("task", [BINARY, REGRESSION], ids=lambda task: task.name)


def test_the_binary_loss_is_the_negative_log_likelihood():
    probabilities = 1 / (1 + np.exp(-LOGITS))
    expected = -WEIGHTS * np.log(np.where(LABELS == 1, probabilities, 1 - probabilities))
    assert BINARY.compute_predictions(LOGITS, OPS) == pytest.approx(probabilities)
    assert BINARY.compute_losses(LOGITS, LABELS, WEIGHTS, OPS) == pytest.approx(expected)


def test_the_regression_loss_is_half_the_squared_error():
    assert REGRESSION.compute_losses(LOGITS, LABELS, WEIGHTS, OPS) == pytest.approx([0.32, 0.09, 0, 1.5])


@each_task
def test_derivatives_match_finite_differences(task):
    below, at, above = (task.compute_losses(LOGITS + shift, LABELS, WEIGHTS, OPS) for shift in (-STEP, 0, STEP))
    gradients, hessians = task.compute_derivatives(LOGITS, LABELS, WEIGHTS, OPS)
    assert gradients == pytest.approx((above - below) / (2 * STEP), abs=1e-6)
    assert hessians == pytest.approx((above - 2 * at + below) / STEP**2, abs=1e-5)


def test_a_confident_error_has_a_bounded_newton_step():
    gradient, hessian = BINARY.compute_derivatives(30.0, 0.0, 1.0, OPS)
    assert gradient / hessian == pytest.approx(4)


@each_task
def test_the_baseline_logit_minimizes_the_loss(task):
    logit = task.compute_baseline_logit(np.average(LABELS, weights=WEIGHTS))
    gradients, _ = task.compute_derivatives(np.full(len(LABELS), logit), LABELS, WEIGHTS, OPS)
    assert gradients.sum() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(("task", "expected"), [(BINARY, [1, 1, 0, 0]), (REGRESSION, [1, 1, 1, 0])])
def test_labels_outside_the_domain_are_invalid(task, expected):
    assert task.mark_valid_labels(np.array([0, 1, 0.5, np.nan])).tolist() == expected


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_every_metric_of_a_task_is_declared(task):
    assert set(task.gated_metrics) <= set(task.metrics)
    assert all(get_metric(name).title for name in task.metrics)


def test_an_unknown_task_is_rejected():
    with pytest.raises(ValueError, match=r"`task`.*'binary'.*'ranking'"):
        get_task("ranking")

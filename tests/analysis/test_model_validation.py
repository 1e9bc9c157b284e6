import numpy as np
import pytest

from fmzoo.analysis.metrics import ScoredExamples, compute_metrics
from fmzoo.analysis.model_validation import BaselineModel, check_refit, validate_model
from fmzoo.core.config import GateConfig
from fmzoo.core.tasks import BINARY, REGRESSION
from fmzoo.pipeline import trained_rows
from fmzoo.pipeline.trained_rows import TrainedRows, compute_unseen_mask
from fmzoo.serving.validation_result import MetricEstimate

# Far above chance, and with so large a standard error that every candidate is near it.
SIGNIFICANT_METRIC = MetricEstimate(value=0.8, error=1, chance=0.5, z_score=20)
ROW_COUNT = 2000

parametrize_task = pytest.mark.parametrize("task", [BINARY, REGRESSION], ids=lambda task: task.name)


def make_split(row_count=ROW_COUNT, seed=0, task=BINARY):
    """Returns labels, and a function that simulates a model: the true logits plus noise of a given scale."""
    rng = np.random.default_rng(seed)
    logits = 1.5 * rng.normal(size=row_count)
    if task.is_binary:
        labels = (rng.logistic(size=row_count) < logits).astype(float)
    else:
        labels = logits + rng.normal(size=row_count)
    return labels, lambda noise_scale: logits + noise_scale * rng.normal(size=row_count)


def run_gate(
    labels,
    scores,
    baseline_scores=None,
    task=BINARY,
    unseen_mask=True,
    stored_metric=SIGNIFICANT_METRIC,
    is_warm_start=False,
    force=False,
    **thresholds,
):
    baseline = None
    if baseline_scores is not None:
        unseen_mask = np.broadcast_to(unseen_mask, len(labels))
        baseline = BaselineModel(1, baseline_scores, unseen_mask, stored_metric, is_warm_start)
    examples = ScoredExamples(labels, scores, np.ones(len(labels)))
    return validate_model(task, examples, baseline, GateConfig(**thresholds), force)


def list_failed_checks(result):
    return [check for check in result.checks if not check.passed]


@parametrize_task
def test_equal_models_pass_and_worse_models_fail(task):
    splits = [make_split(seed=seed, task=task) for seed in range(100)]
    assert sum(run_gate(labels, simulate(0.3), simulate(0.3), task).passed for labels, simulate in splits) >= 98
    assert not any(run_gate(labels, simulate(1.2), simulate(0.3), task).passed for labels, simulate in splits)


def test_best_of_many_fits_to_noise_does_not_replace_the_baseline():
    for seed in range(100):
        (labels, _), (_, simulate) = make_split(seed=seed), make_split(seed=seed + 100)
        trials = (simulate(100) / 1e4 for _ in range(20))
        best_scores = max(trials, key=lambda scores: compute_metrics(BINARY, labels, scores)["auc"])
        assert not run_gate(labels, best_scores, simulate(0)).passed


def test_inverted_labels_fail_on_the_baselines_auc():
    labels, simulate = make_split()
    [check] = list_failed_checks(run_gate(1 - labels, -simulate(0), simulate(0)))
    assert check.measured == pytest.approx(compute_metrics(BINARY, 1 - labels, simulate(0))["auc"])
    assert check.required < 0.5


def test_first_model_must_beat_chance():
    labels, _ = make_split()
    assert not run_gate(labels, np.zeros(ROW_COUNT)).passed


def test_first_model_must_meet_the_threshold():
    labels, simulate = make_split()
    assert run_gate(labels, simulate(0), min_auc=0.75).passed
    threshold_check, chance_check = run_gate(labels, simulate(0), min_auc=0.99).checks
    assert not threshold_check.passed
    assert threshold_check.required == 0.99
    assert 0.5 < chance_check.required < 0.55


def test_force_passes_a_failing_model_with_a_remark():
    labels, _ = make_split()
    result = run_gate(labels, np.zeros(ROW_COUNT), force=True)
    assert result.passed
    assert "force=True" in result.remarks[0]


def test_small_split_pushes_a_first_model_with_a_remark():
    labels, simulate = make_split(50)
    result = run_gate(labels, simulate(5))
    assert result.passed
    assert result.checks == []
    assert result.record.z_score == 0
    assert len(result.remarks) == 1


def test_small_split_replaces_only_a_baseline_that_was_never_validated():
    labels, simulate = make_split(50)
    assert run_gate(labels, simulate(0), simulate(0), stored_metric=MetricEstimate()).passed
    [check] = list_failed_checks(run_gate(labels, simulate(0), simulate(0)))
    assert (check.metric, check.measured, check.required) == ("rows", 50, 200)


def test_rows_that_the_baseline_was_trained_on_are_not_compared():
    labels, simulate = make_split()
    unseen_mask = np.arange(ROW_COUNT) % 2 == 0
    overfitted_scores = np.where(unseen_mask, simulate(0), 10 * labels - 5)
    assert not run_gate(labels, simulate(0), overfitted_scores).passed
    assert run_gate(labels, simulate(0), overfitted_scores, unseen_mask=unseen_mask).passed

    result = run_gate(labels, simulate(0), overfitted_scores, unseen_mask=False)
    assert [check.metric for check in result.checks] == ["auc", "auc"]  # The stored metric and chance.
    assert "version 1" in result.remarks[0]


def test_baseline_that_beats_its_stored_metric_blocks_only_a_candidate_below_that_metric():
    (previous_labels, simulate_previous), (labels, simulate) = make_split(seed=1), make_split(seed=2)
    stored_metric = run_gate(previous_labels, simulate_previous(0)).record
    overfitted_scores = simulate(0) + 2 * labels - 1
    result = run_gate(labels, simulate(0), overfitted_scores, stored_metric=stored_metric)
    assert result.passed
    assert "version 1" in result.remarks[0]
    assert not run_gate(labels, simulate(1.2), overfitted_scores, stored_metric=stored_metric).passed


@parametrize_task
def test_data_that_degrades_both_models_fails_against_the_stored_metric(task):
    previous_labels, simulate_previous = make_split(seed=1, task=task)
    labels, simulate = make_split(seed=2, task=task)
    stored_metric = run_gate(previous_labels, simulate_previous(0), task=task).record
    degraded_scores = simulate(3) / 5
    assert run_gate(labels, simulate(0), simulate(0), task, stored_metric=stored_metric).passed
    [check] = list_failed_checks(run_gate(labels, degraded_scores, degraded_scores, task, stored_metric=stored_metric))
    assert f"{stored_metric.value:.4f}" in check.rule


def test_few_unseen_rows_still_reject_a_far_worse_model():
    labels, simulate = make_split()
    unseen_mask = np.arange(ROW_COUNT) < 80
    scores = np.where(unseen_mask, -1, 1) * simulate(0)
    assert not run_gate(labels, scores, simulate(0), unseen_mask=unseen_mask).passed


@pytest.mark.parametrize("unseen_count", [0, 60, 1000])
def test_seen_rows_neither_block_a_warm_start_nor_inflate_its_metric(unseen_count):
    labels, simulate = make_split()
    unseen_mask = np.arange(ROW_COUNT) < unseen_count
    scores = np.where(unseen_mask, simulate(0), 10 * labels - 5)
    assert run_gate(labels, scores, scores, unseen_mask=unseen_mask, is_warm_start=True).passed
    assert not run_gate(labels, scores, scores, unseen_mask=unseen_mask, is_warm_start=True, min_auc=0.93).passed


def test_unseen_mask_is_correct_beyond_the_limit_of_tracked_hashes(monkeypatch):
    monkeypatch.setattr(trained_rows, "MAX_TRACKED_HASHES", 1000)
    baseline_hashes, candidate_hashes, unseen_hashes = np.random.default_rng(0).random((3, 5000))
    baseline_rows, candidate_rows = (
        TrainedRows(np.empty(0)).add_hashes(hashes[:3000]).add_hashes(hashes[2000:])
        for hashes in (baseline_hashes, candidate_hashes)
    )
    assert np.array_equal(baseline_rows.split_hashes, np.sort(baseline_hashes)[:1000])
    assert compute_unseen_mask(unseen_hashes, baseline_rows, candidate_rows).all()
    assert compute_unseen_mask(baseline_hashes, baseline_rows, baseline_rows).all()
    mask = compute_unseen_mask(np.concatenate([baseline_hashes, unseen_hashes]), baseline_rows, candidate_rows)
    assert not mask[:5000].any()
    assert mask[5000:].sum() > 800


def test_the_overlap_is_a_fraction_of_the_smaller_set():
    hashes = np.random.default_rng(0).random(1000)
    old, cumulative, shifted = (TrainedRows(np.sort(part)) for part in (hashes[:400], hashes, hashes[300:]))
    assert (old.compute_overlap(cumulative), cumulative.compute_overlap(old), old.compute_overlap(shifted)) == (
        1,
        1,
        0.25,
    )


def test_a_refit_may_not_be_worse_on_the_rows_that_it_has_learned():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=ROW_COUNT).astype(float)
    examples = ScoredExamples(labels, labels + rng.normal(size=ROW_COUNT), np.ones(ROW_COUNT))
    for scores, expected in [(examples.scores + labels / 4, True), (examples.scores - labels / 4, False)]:
        assert [check.passed for check in check_refit(BINARY, examples, scores)] == [expected]

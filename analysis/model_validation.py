"""Model validation (the gate): statistical tests of whether a candidate may be pushed. Imports no framework.

The candidate is compared with chance, which is the best constant prediction or in retrieval popularity, and with the
baseline, the last pushed model.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fmzoo.analysis.metrics import ScoredExamples, compute_metric_with_influence
from fmzoo.core.config import GateConfig
from fmzoo.core.errors import format_option
from fmzoo.core.tasks import MIN_PROBABILITY, RETRIEVAL, Task, get_metric
from fmzoo.serving.validation_result import Check, MetricEstimate, ValidationResult

MIN_CLASS_COUNT = 10  # The validation rows of each class that a check needs, within the task's `min_validation_rows`.
MIN_COMPARISON_FRACTION = 0.25  # The fraction of those minimums that suffices to compare the main metric.
MAX_LIFT_DROP = 0.25  # The fraction of the baseline's lift over chance that harder validation data may cost.

# These are in standard errors.
SIGNIFICANT_Z_SCORE = 2
TOLERANCE_Z_SCORE = 3  # A smaller difference between two models is sampling noise.
# The hyperparameter search selects on the same rows, which on pure noise gains about one standard error.
MIN_CHANCE_MARGIN = SIGNIFICANT_Z_SCORE + 1
MAX_CHANCE_MARGIN = 4


class BaselineModel(NamedTuple):
    """The last pushed model, as scored on the current run's validation rows.

    Attributes:
        version: Its version number.
        scores: Its score for each validation row.
        unseen_mask: Marks the validation rows that it was not trained on.
        stored_metric: Its main metric on the validation rows of the run that trained it.
        is_warm_start: Whether the candidate was initialized from it, and so has seen its training rows too.
        is_stored_metric_comparable: False if the split or the columns have changed since `stored_metric` was measured.
    """

    version: int
    scores: np.ndarray
    unseen_mask: np.ndarray
    stored_metric: MetricEstimate
    is_warm_start: bool = False
    is_stored_metric_comparable: bool = True


def select_unseen_examples(examples: ScoredExamples, baseline: BaselineModel | None) -> ScoredExamples:
    """Returns the `examples` that the candidate has not seen: all, unless it was warm-started from `baseline`."""
    return examples.take(baseline.unseen_mask) if baseline and baseline.is_warm_start else examples


def select_reported_examples(task: Task, examples: ScoredExamples, baseline: BaselineModel | None) -> ScoredExamples:
    """Returns the unseen `examples`, or all if the main metric is undefined on those, as when there are none."""
    unseen_examples = select_unseen_examples(examples, baseline)
    return (
        examples if math.isnan(compute_metric_with_influence(task.main_metric, unseen_examples)[0]) else unseen_examples
    )


def validate_model(
    task: Task,
    examples: ScoredExamples,
    baseline: BaselineModel | None,
    thresholds: GateConfig,
    force: bool = False,
    data_checks: Sequence[Check] = (),
) -> ValidationResult:
    """Checks a candidate against the user's threshold, the baseline and chance, and decides whether it is pushed.

    Args:
        task: Selects the metrics.
        examples: The validation rows, with the candidate's scores.
        baseline: The last pushed model, or None if there is none to compare with.
        thresholds: The user's limit on the main metric, if any.
        force: Whether to pass the candidate even if a check fails.
        data_checks: Further checks that must pass, such as those for label leakage.

    Returns:
        The decision, the checks, the candidate's metric to store, and remarks on the checks that were skipped.
    """
    metric, unseen_examples = task.main_metric, select_unseen_examples(examples, baseline)
    has_enough_unseen = _has_enough_examples(task, unseen_examples)
    estimate = _estimate_metric(metric, unseen_examples) if has_enough_unseen else MetricEstimate()
    stored_metric = baseline.stored_metric if baseline else MetricEstimate()
    checks, remarks = _check_against_baseline(task, examples, estimate, baseline) if baseline else ([], [])
    if (threshold := getattr(thresholds, task.threshold_option)) is not None:
        value, _ = compute_metric_with_influence(metric, unseen_examples)
        if math.isnan(value) and baseline and baseline.is_warm_start:  # Seen rows would inflate it.
            value = stored_metric.value
        checks.insert(0, Check("the threshold", metric, value, threshold))

    if has_enough_unseen:
        # The best of many fits to noise can pass the minimum margin, and must not replace a model far above it.
        margin = float(np.clip(stored_metric.z_score / 2, MIN_CHANCE_MARGIN, MAX_CHANCE_MARGIN))
        checks.append(_check_against_chance(f"better than {task.chance_name}", metric, unseen_examples, margin))
    elif _has_enough_examples(task, examples):
        estimate = stored_metric
        remarks.append(
            f"the baseline was trained on all but {len(unseen_examples.labels)} validation rows; validate on newer ones"
        )
    elif baseline and stored_metric.z_score:
        checks.append(_check_example_count(task, examples, baseline.version))
    else:
        remarks.append("the validation split is too small to validate the model, so its metrics are unreliable")

    checks += data_checks
    has_passed = all(check.passed for check in checks)
    if force and not has_passed:
        remarks.append(f"pushed by {format_option('force', True)}")
    return ValidationResult(has_passed or force, estimate, checks, remarks)


def check_refit(task: Task, examples: ScoredExamples, refitted_scores: np.ndarray) -> list[Check]:
    """Requires a refitted model, which has learned `examples`, to be no worse on them than before it had."""
    if not _has_enough_examples(task, examples):
        return []
    refitted_examples = examples._replace(scores=refitted_scores)
    return [_check_non_inferiority(task.main_metric, refitted_examples, examples, "before the refit")]


def _check_against_baseline(
    task: Task, examples: ScoredExamples, estimate: MetricEstimate, baseline: BaselineModel
) -> tuple[list[Check], list[str]]:
    """Returns the checks against the baseline's scores and stored metric, and a remark if the former are skipped."""
    metric, version = task.main_metric, baseline.version
    stored_metric_checks = []
    if baseline.is_stored_metric_comparable and baseline.stored_metric.z_score and math.isfinite(estimate.value):
        stored_metric_checks.append(_check_against_stored_metric(metric, estimate, baseline))

    candidate_examples = examples.take(baseline.unseen_mask)
    baseline_examples = examples._replace(scores=baseline.scores)
    if baseline.is_warm_start and not _has_enough_examples(task, candidate_examples):
        candidate_examples = examples  # Rows that both models were trained on bias both metrics equally.
    else:
        baseline_examples = baseline_examples.take(baseline.unseen_mask)

    is_metric_defined = math.isfinite(compute_metric_with_influence(metric, candidate_examples)[0])
    has_too_few_unseen = _has_enough_examples(task, examples) and not _has_enough_examples(
        task, candidate_examples, MIN_COMPARISON_FRACTION
    )
    if not is_metric_defined or has_too_few_unseen:
        remark = f"version {version} was trained on these validation rows, so the two models were not compared"
        return stored_metric_checks, [remark]

    has_enough_examples = _has_enough_examples(task, candidate_examples)
    checks = [
        _check_non_inferiority(name, candidate_examples, baseline_examples, f"version {version}")
        for name in (task.gated_metrics if has_enough_examples else [metric])
    ]
    has_failed = not all(check.passed for check in checks)
    if has_failed and _is_leakage_suspected(metric, estimate, baseline_examples, baseline):
        remark = f"version {version} seems to have been trained on these rows, so only its stored metric was compared"
        return stored_metric_checks, [remark]

    if task.is_binary and has_enough_examples:
        rule = f"labels not inverted for version {version}"
        inversion_check = _check_against_chance(rule, metric, baseline_examples, -MAX_CHANCE_MARGIN)
        if not inversion_check.passed:
            checks.append(inversion_check)
    return checks + stored_metric_checks, []


def _is_leakage_suspected(
    metric: str, estimate: MetricEstimate, baseline_examples: ScoredExamples, baseline: BaselineModel
) -> bool:
    """Whether the baseline significantly beats its stored metric, while the candidate's `estimate` matches it.

    A changed feature value changes a row's split hash, so the baseline's training rows can leak into validation.
    """
    baseline_z_score = _estimate_metric(metric, baseline_examples).compute_z_score(baseline.stored_metric)
    return (
        baseline.is_stored_metric_comparable
        and baseline_z_score * get_metric(metric).direction > TOLERANCE_Z_SCORE
        and abs(estimate.compute_z_score(baseline.stored_metric)) < SIGNIFICANT_Z_SCORE
    )


def _check_against_stored_metric(metric: str, estimate: MetricEstimate, baseline: BaselineModel) -> Check:
    """Detects corrupt data, such as an empty column, which degrades both models alike and so passes a paired test."""
    stored_metric = baseline.stored_metric
    # Labels of higher variance make every model's error larger.
    scale = estimate.chance / stored_metric.chance if get_metric(metric).direction < 0 else 1
    expected = stored_metric.value * scale
    sampling_tolerance = TOLERANCE_Z_SCORE * math.hypot(estimate.error, stored_metric.error * scale)
    tolerance = max(sampling_tolerance, MAX_LIFT_DROP * abs(expected - estimate.chance))
    rule = f"near the stored metric of version {baseline.version} ({stored_metric.value:.4f})"
    return Check(rule, metric, estimate.value, expected - get_metric(metric).direction * tolerance)


def _check_non_inferiority(
    metric: str, candidate_examples: ScoredExamples, baseline_examples: ScoredExamples, baseline_name: str
) -> Check:
    """Requires the candidate to match the baseline, within the paired sampling error or the noise between seeds."""
    value, baseline_value, standard_error = _compare_paired(metric, candidate_examples, baseline_examples)
    tolerance = max(TOLERANCE_Z_SCORE * standard_error, get_metric(metric).seed_noise * baseline_value)
    rule = f"no worse than {baseline_name} ({baseline_value:.4f})"
    return Check(rule, metric, value, baseline_value - get_metric(metric).direction * tolerance)


def _check_against_chance(rule: str, metric: str, examples: ScoredExamples, margin: float) -> Check:
    """Requires `metric` to beat that of chance by `margin` standard errors, which may be negative."""
    value, chance_value, signed_error = _compare_with_chance(metric, examples)
    return Check(rule, metric, value, chance_value + margin * signed_error)


def _check_example_count(task: Task, examples: ScoredExamples, version: int) -> Check:
    """Requires the task's minimum of rows or, if there are that many, `MIN_CLASS_COUNT` rows of each class."""
    if len(examples.labels) < task.min_validation_rows:
        return Check(
            f"enough rows to replace version {version}", "rows", len(examples.labels), task.min_validation_rows
        )
    rule = f"enough rows of each class to replace version {version}"
    return Check(rule, "rows", _count_minority_class(examples), MIN_CLASS_COUNT)


def _has_enough_examples(task: Task, examples: ScoredExamples, fraction: float = 1) -> bool:
    """Whether `examples` reach `fraction` of the task's minimum and, if there are classes, of `MIN_CLASS_COUNT`."""
    return len(examples.labels) >= fraction * task.min_validation_rows and (
        not task.is_binary or _count_minority_class(examples) >= fraction * MIN_CLASS_COUNT
    )


def _count_minority_class(examples: ScoredExamples) -> int:
    return int(min(examples.labels.sum(), (1 - examples.labels).sum()))


def _estimate_metric(metric: str, examples: ScoredExamples) -> MetricEstimate:
    """Returns `metric` with its standard error, and the z-score of its lift over chance if that is significant."""
    value, chance_value, signed_error = _compare_with_chance(metric, examples)
    z_score = (value - chance_value) / signed_error
    standard_error = float(np.linalg.norm(compute_metric_with_influence(metric, examples)[1]))
    return MetricEstimate(value, standard_error, chance_value, z_score if z_score >= SIGNIFICANT_Z_SCORE else 0)


def _compare_with_chance(metric: str, examples: ScoredExamples) -> tuple[float, float, float]:
    """Returns `metric`, that of chance, and their paired standard error times the metric's direction."""
    chance_scores = np.full(len(examples.labels), np.average(examples.labels, weights=examples.weights))
    if examples.scores.ndim == 2:  # The logit of a class is the log of its frequency.
        class_weights = np.bincount(examples.labels.astype(int), examples.weights, examples.scores.shape[1])
        chance_scores = np.broadcast_to(
            np.log(class_weights / class_weights.sum() + MIN_PROBABILITY), examples.scores.shape
        )
    if metric in RETRIEVAL.metrics and examples.baseline_scores is not None:
        chance_scores = examples.baseline_scores
    value, chance_value, standard_error = _compare_paired(metric, examples, examples._replace(scores=chance_scores))
    # A constant model has a standard error of 0, and must still fail to beat the constant.
    standard_error = max(standard_error, 1e-6 * chance_value) or 1e-6
    return value, chance_value, get_metric(metric).direction * standard_error


def _compare_paired(metric: str, examples: ScoredExamples, reference: ScoredExamples) -> tuple[float, float, float]:
    """Returns `metric` for two models' scores on the same rows, and the standard error of the difference."""
    value, influences = compute_metric_with_influence(metric, examples)
    reference_value, reference_influences = compute_metric_with_influence(metric, reference)
    return value, reference_value, float(np.linalg.norm(influences - reference_influences))

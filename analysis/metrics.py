"""Exact weighted metrics, with the influence functions that give their standard errors."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fmzoo.analysis.group_metrics import compute_group_metrics
from fmzoo.core.ranking import compute_query_metric
from fmzoo.core.schema import FeatureSchema
from fmzoo.core.tasks import DEFAULT_TOP, Task
from fmzoo.tables.batching import get_labels, get_weights

NUMPY_OPS = SimpleNamespace(sigmoid=lambda logits: np.exp(-np.logaddexp(0, -logits)))  # For `Task`'s link function.


class ScoredExamples(NamedTuple):
    """The label, score and sample weight of each example, as arrays of shape `(rows,)`.

    A score is the logit in a binary task, the served prediction in a regression, and the item's rank in retrieval.
    In a multiclass task, a label is the index of a class, and the scores are the logits `(rows, classes)`.

    Attributes:
        groups: The group within which each example is ranked, or -1 for none. In retrieval it is the query.
        baseline_scores: Those of the item's mean label, or in retrieval of popularity.
    """

    labels: np.ndarray
    scores: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None
    baseline_scores: np.ndarray | None = None

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, scores: np.ndarray, schema: FeatureSchema) -> "ScoredExamples":
        """Combines `scores` with the label and weight columns of `batch`, which `schema` names."""
        return cls(get_labels(batch, schema), scores, get_weights(batch, schema))

    @classmethod
    def concatenate(cls, batches: list["ScoredExamples"]) -> "ScoredExamples":
        """Joins `batches`, which may be empty, into float64 arrays of their labels, scores and weights."""
        batches = [batch for batch in batches if len(batch.labels)] or [cls(np.empty(0), np.empty(0), np.empty(0))]
        return cls(*(np.concatenate(arrays).astype(float) for arrays in list(zip(*batches, strict=True))[:3]))

    def take(self, selection: np.ndarray | slice) -> "ScoredExamples":
        """Returns the examples in `selection`: a boolean mask, an array of indices or a slice."""
        return ScoredExamples._make(None if array is None else array[selection] for array in self)

    def merge_duplicates(self, row_ids: np.ndarray) -> "ScoredExamples":
        """Moves the total weight of examples with equal `row_ids` to the first of them.

        The metrics do not change, but duplicates no longer count as independent samples in the standard errors.
        """
        _, first_indices, inverse = np.unique(row_ids, return_index=True, return_inverse=True)
        return self._replace(weights=np.bincount(first_indices[inverse], self.weights, len(row_ids)))


def compute_metrics(
    task: Task,
    labels: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    baseline_scores: np.ndarray | None = None,
    *,
    top: int = DEFAULT_TOP,
) -> dict[str, Any]:
    """Returns the metrics of `task` by name, the main one first, and the number of examples as "rows".

    The arrays are as in `ScoredExamples`. Without `weights`, every example has weight 1. With `groups`, the result
    has the ranking metrics at the cutoff `top`, and with `baseline_scores` those of the baseline as "baseline".
    """
    weights = np.ones(len(labels)) if weights is None else weights
    examples = ScoredExamples(labels.astype(float), scores.astype(float), weights, groups)

    def compute_task_metrics(examples: ScoredExamples) -> dict[str, float]:
        names = [name.replace(f"@{DEFAULT_TOP}", f"@{top}") for name in task.metrics]
        return {name: compute_metric_with_influence(name, examples)[0] for name in names}

    def compute_ranking_metrics(scores: np.ndarray) -> dict[str, float]:
        if not task.has_labels:
            return compute_task_metrics(examples._replace(scores=scores))
        return {} if groups is None else compute_group_metrics(task, examples.labels, scores, weights, groups, top)

    metrics: dict[str, Any] = compute_task_metrics(examples) if task.has_labels else {}
    metrics |= compute_ranking_metrics(examples.scores) | {"rows": len(labels)}
    if groups is not None and baseline_scores is not None:
        metrics["baseline"] = compute_ranking_metrics(baseline_scores)
    return metrics


def combine_label_metrics(metrics_by_label: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Returns the first label's metrics, with those of each as "labels" if there are several."""
    first, *others = metrics_by_label.values()
    return first | ({"labels": dict(metrics_by_label)} if others else {})


def compute_metric_with_influence(metric: str, examples: ScoredExamples) -> tuple[float, np.ndarray]:
    """Returns the value of `metric` (one of a task's `metrics`) on `examples`, and each example's influence on it.

    The value is NaN if it is undefined: without any weight, or for the AUC of one class.

    The norm of the influences is the standard error. For two models on the same examples, the norm of the difference
    of their influences is the standard error of the paired difference. For the AUC, that is DeLong's test.
    """
    labels, scores, weights, *_ = examples
    if not weights.sum():
        return math.nan, np.zeros(len(labels))
    if metric.partition("@")[0] in ("ndcg", "recall", "mrr"):
        return _compute_ranking_metric_with_influence(metric, examples)
    if metric == "auc":
        return _compute_auc_with_influence(examples)
    if metric == "accuracy":
        losses = scores.argmax(axis=1) == labels
    elif scores.ndim == 2:
        losses = np.logaddexp.reduce(scores, axis=1) - scores[np.arange(len(labels)), labels.astype(int)]
    elif metric == "log_loss":
        losses = np.logaddexp(0, scores) - labels * scores
    else:
        losses = np.abs(scores - labels) ** (2 if metric == "rmse" else 1)
    mean_loss = float(np.average(losses, weights=weights))
    influences = (losses - mean_loss) * weights / weights.sum()
    if metric == "rmse":
        rmse = math.sqrt(mean_loss)
        return rmse, influences / (2 * rmse or 1)  # The delta method.
    return mean_loss, influences


def _compute_ranking_metric_with_influence(metric: str, examples: ScoredExamples) -> tuple[float, np.ndarray]:
    """Returns the mean over the queries, weighted by their events' mean weight. A first event has the influence."""
    assert examples.groups is not None
    _, first_events, queries = np.unique(examples.groups, return_index=True, return_inverse=True)
    values = compute_query_metric(metric, examples.scores, queries)
    weights = np.bincount(queries, examples.weights) / np.bincount(queries)
    mean, influences = float(np.average(values, weights=weights)), np.zeros(len(queries))
    influences[first_events] = (values - mean) * weights / weights.sum()
    return mean, influences


def _compute_auc_with_influence(examples: ScoredExamples) -> tuple[float, np.ndarray]:
    """Returns the probability that a positive outscores a negative (a tie counts half), and DeLong's influences."""
    labels, scores, weights, *_ = examples
    _, score_ranks = np.unique(scores, return_inverse=True)
    positive_weights = np.bincount(score_ranks, labels * weights)
    negative_weights = np.bincount(score_ranks, (1 - labels) * weights)
    positive_total, negative_total = positive_weights.sum(), negative_weights.sum()
    if not positive_total * negative_total:
        return math.nan, np.zeros(len(labels))
    # DeLong's placement values: for each distinct score, these fractions of each class's weight.
    negatives_below = (np.cumsum(negative_weights) - negative_weights / 2) / negative_total
    positives_above = 1 - (np.cumsum(positive_weights) - positive_weights / 2) / positive_total
    auc = float(positive_weights @ negatives_below / positive_total)
    unit_influences = np.where(
        labels == 1,
        (negatives_below[score_ranks] - auc) / positive_total,
        (positives_above[score_ranks] - auc) / negative_total,
    )
    return auc, unit_influences * weights

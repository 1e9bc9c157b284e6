"""The ROC curve, the calibration curve and the sliced metrics of the training report."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fmzoo.analysis.metrics import NUMPY_OPS, ScoredExamples, compute_metrics
from fmzoo.core.schema import FeatureSchema
from fmzoo.core.tasks import BINARY, Task, get_task

MAX_ROC_POINTS = 200
CALIBRATION_BIN_COUNT = 10
MAX_SLICED_COLUMNS, MAX_SLICES_PER_COLUMN = 8, 12


def compute_roc_curve(examples: ScoredExamples) -> list[list[float]]:
    """Returns the weighted false and true positive rates of `examples`, at up to `MAX_ROC_POINTS` thresholds.

    The rate of an absent class is 0 at every threshold.
    """
    # scikit-learn is slow to import, and prediction does not need it.
    from sklearn.exceptions import UndefinedMetricWarning
    from sklearn.metrics import roc_curve

    labels, scores, weights, *_ = examples
    if not weights.any():
        return [[0.0], [0.0]]
    scores = np.nan_to_num(scores)  # Only the candidate's scores are known to be finite, not the baseline's.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UndefinedMetricWarning)  # An absent class, whose rates are NaN.
        *curve, thresholds = roc_curve(labels, scores, pos_label=1, sample_weight=weights, drop_intermediate=False)
    point_indices = np.unique(np.linspace(0, len(thresholds) - 1, MAX_ROC_POINTS).astype(int))
    return [np.nan_to_num(rates[point_indices]).tolist() for rates in curve]


def compute_calibration_curve(task: Task, examples: ScoredExamples) -> list[list[float]]:
    """Returns the weighted mean prediction and mean label of `examples`, in each decile of the prediction of `task`.

    With several classes they are the most probable one's probability, and whether it is the label.
    """
    if task.is_multiclass:
        logits = examples.scores
        top_logits, other_logits = logits.max(axis=1), np.logaddexp.reduce(np.sort(logits)[:, :-1], axis=1)
        task, examples = (
            BINARY,
            ScoredExamples(logits.argmax(axis=1) == examples.labels, top_logits - other_logits, examples.weights),
        )
    # scikit-learn's `calibration_curve` supports neither weights nor regression, and pandas has no weighted mean.
    predictions = task.compute_predictions(examples.scores, NUMPY_OPS)
    bins = [indices for indices in np.array_split(np.argsort(predictions), CALIBRATION_BIN_COUNT) if len(indices)]
    return [
        [float(np.average(values[indices], weights=examples.weights[indices])) for indices in bins]
        for values in (predictions, examples.labels)
    ]


def compute_sliced_metrics(
    frame: pd.DataFrame, examples: ScoredExamples, schema: FeatureSchema
) -> dict[str, list[dict[str, Any]]]:
    """Computes the metrics for each value of the low-cardinality categorical and integer columns.

    Args:
        frame: The raw columns of the first `len(frame)` of `examples`.
        examples: The scored validation rows.
        schema: Gives the task and the feature types.

    Returns:
        For each of up to `MAX_SLICED_COLUMNS` columns, its slices, each with its "value" and its metrics.
    """
    task = get_task(schema.task)
    names = [column.name for column in schema.columns if column.feature_type in ("categorical", "whole")]
    sliced_names = [name for name in names if 1 < frame[name].nunique(dropna=False) <= MAX_SLICES_PER_COLUMN]
    slices: dict[str, list[dict[str, Any]]] = {}
    for name in sliced_names[:MAX_SLICED_COLUMNS]:
        codes, values = pd.factorize(frame[name], sort=True, use_na_sentinel=False)
        slices[name] = [
            {"value": _format_value(value), **compute_metrics(task, *examples.take(np.flatnonzero(codes == code)))}
            for code, value in enumerate(values)
        ]
    return slices


def compute_novelty_slices(
    task: Task, examples: ScoredExamples, is_known: Mapping[str, np.ndarray]
) -> list[dict[str, Any]]:
    """Returns slices as `compute_sliced_metrics` does, for the known and the new values of each key in `is_known`."""
    return [
        {"value": f"{title} {key}", **compute_metrics(task, *examples.take(np.flatnonzero(mask)))}
        for key, known_mask in is_known.items()
        for title, mask in {"known": known_mask, "new": ~known_mask}.items()
        if mask.any()
    ]


def _format_value(value: Any) -> str:
    if pd.isna(value):
        return "(missing)"
    return value if isinstance(value, str) else f"{value:.16g}"

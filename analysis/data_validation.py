"""Data validation: detects drift since the last pushed version, and columns that leak the label."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fmzoo.core.errors import format_option, quote_value
from fmzoo.core.schema import LIST_SEPARATOR, SPARSE_TYPES, TIME_PARTS, FeatureSchema
from fmzoo.core.tasks import get_task
from fmzoo.serving.validation_result import Check

DRIFT_THRESHOLD = 0.2  # A fraction of the rows, in addition to the sampling error.
COMPARED_VALUE_COUNT = 20  # A text column's drift is measured on this many of its most frequent values.
MIN_UNEXPLAINED_VARIANCE = 0.02  # A column that leaves a smaller fraction of the label's variance leaks the label.
MIN_LEAKAGE_ROW_COUNT = 50

Profile = dict[str, Any]  # The content of `profile.json`, or one column's entry in it.


def summarize_statistics(statistics: Any) -> Profile:
    """Reduces `statistics`, a `DatasetFeatureStatistics` message, to the profile that a version stores.

    Returns:
        The row count as "rows", and under "columns", for each column: "filled", the number of non-missing values;
        "blank", the fraction of missing ones; "quantiles", if it is numeric; and "values", the relative frequency of
        each of its most frequent strings that occurs more than once.
    """
    columns = {}
    for feature in statistics.features:
        typed_statistics = feature.num_stats if feature.HasField("num_stats") else feature.string_stats
        value_count = typed_statistics.common_stats.num_non_missing
        column: Profile = {"filled": value_count, "blank": 1 - value_count / max(statistics.num_examples, 1)}
        for histogram in feature.num_stats.histograms:
            if histogram.type == histogram.QUANTILES:
                column["quantiles"] = [bucket.low_value for bucket in histogram.buckets[1:]]
        column["values"] = {
            bucket.label: bucket.sample_count / value_count
            for bucket in feature.string_stats.rank_histogram.buckets
            if bucket.sample_count > 1
        }
        columns[feature.path.step[0]] = column
    return {"rows": statistics.num_examples, "columns": columns}


def detect_drift(baseline_profile: Profile, profile: Profile, schema: FeatureSchema) -> Iterator[str]:
    """Yields a warning for each column whose missing rate or distribution differs from that in `baseline_profile`.

    The distribution is not compared for the sparse columns of `schema`, nor for times, which advance in every run.
    """
    for name, previous in baseline_profile["columns"].items():
        if (current := profile["columns"].get(name)) is None:
            continue
        missing_rate, previous_missing_rate = current["blank"], previous["blank"]
        missing_rate_threshold = _compute_drift_threshold(baseline_profile["rows"], profile["rows"])
        if previous["filled"] and not current["filled"]:
            yield f"{quote_value(name)} became empty"
        elif abs(missing_rate - previous_missing_rate) > missing_rate_threshold:
            yield (
                f"{quote_value(name)} is missing in {missing_rate:.0%} of the rows, "
                f"against {previous_missing_rate:.0%} before"
            )
        elif schema.features.get(name) not in (*TIME_PARTS, *SPARSE_TYPES) and previous["filled"]:
            distance = _compute_distribution_distance(previous, current)
            if distance > _compute_drift_threshold(previous["filled"], current["filled"]):
                yield f"{quote_value(name)} drifted: {distance:.0%} of its probability mass moved"


def detect_label_leakage(rows: pd.DataFrame, schema: FeatureSchema) -> dict[str, float]:
    """Finds the input columns of `schema` that alone explain nearly all of the label's variance.

    Each column groups `rows` by value, and also by quantile if it is numeric or by one item if it is a list. The best
    grouping counts. `rows` must have no duplicates.

    Returns:
        For each leaking column, the fraction of the label's variance that it explains.
    """
    leaks: dict[str, float] = {}
    rows = rows.dropna(subset=schema.label)
    if len(rows) < MIN_LEAKAGE_ROW_COUNT or not (labels := rows[schema.label].to_numpy()).var():
        return leaks
    is_binary = get_task(schema.task).is_binary
    for column in schema.table_columns:
        values = rows[column.name]
        groupings = [_group_by_value(values)]
        if column.serving_dtype != "string":
            groupings.append(_group_by_class_quantile(values, labels) if is_binary else _group_by_quantile(values))
        if column.feature_type in ("multi", "sequence", "text", *SPARSE_TYPES):
            separator = schema.separators.get(column.name, LIST_SEPARATOR if column.feature_type == "multi" else " ")
            groupings.append(_group_by_most_predictive_item(values, labels, separator))
        unexplained_variance = min(_compute_unexplained_variance(labels, group_ids) for group_ids in groupings)
        if unexplained_variance < MIN_UNEXPLAINED_VARIANCE:
            leaks[column.name] = 1 - unexplained_variance
    return leaks


def build_leak_check(name: str, explained_variance: float) -> Check:
    """Returns the gate's check that the label's `explained_variance` by the column `name` is below the limit."""
    rule = f"{quote_value(name)} does not leak the label"
    return Check(rule, "explained_variance", explained_variance, 1 - MIN_UNEXPLAINED_VARIANCE)


def describe_leak(name: str, *, is_accepted: bool) -> str:
    """Returns the warning that the column `name` leaks the label, with the fix unless it `is_accepted`."""
    force = format_option("force", True)
    if is_accepted:
        hint = f"{force} has accepted that"
    else:
        hint = f"add it to {format_option('ignore')}, or give {force} if it is known before the label is"
    return f"{quote_value(name)} leaks the label; {hint}"


def _compute_drift_threshold(*sample_sizes: int) -> float:
    """Returns `DRIFT_THRESHOLD` plus a bound on the sampling error of the smallest sample."""
    return DRIFT_THRESHOLD + 2 / math.sqrt(max(min(sample_sizes), 1))


def _compute_distribution_distance(previous: Profile, current: Profile) -> float:
    """Returns the Kolmogorov-Smirnov distance for numbers, and for text the mass that the frequent values lost."""
    if previous.get("quantiles") and current.get("quantiles"):
        points = previous["quantiles"] + current["quantiles"]
        previous_cdf, current_cdf = (
            np.searchsorted(column["quantiles"], points, "right") / len(column["quantiles"])
            for column in (previous, current)
        )
        return float(np.abs(previous_cdf - current_cdf).max())
    return max(
        _compute_lost_mass(previous["values"], current["values"]),
        _compute_lost_mass(current["values"], previous["values"]),
    )


def _compute_lost_mass(source: Mapping[str, float], target: Mapping[str, float]) -> float:
    """Returns the probability mass that the most frequent values of `source` lose in `target`."""
    most_frequent = list(source.items())[:COMPARED_VALUE_COUNT]
    return sum(max(frequency - target.get(value, 0), 0) for value, frequency in most_frequent)


def _group_by_value(values: pd.Series) -> np.ndarray:
    """Returns a group id for each value. Singletons share group 0, or any unique id would explain all variance."""
    codes = pd.factorize(values, use_na_sentinel=False)[0]
    return np.where(np.bincount(codes)[codes] > 1, codes + 1, 0)


def _group_by_class_quantile(numbers: pd.Series, labels: np.ndarray) -> np.ndarray:
    """Returns group ids that split `numbers` at the two quantiles where a threshold could separate the classes."""
    percentile_ranks, positive_rate = numbers.rank(pct=True, na_option="top").to_numpy(), labels.mean()
    return np.searchsorted(sorted([positive_rate, 1 - positive_rate]), percentile_ranks)


def _group_by_quantile(numbers: pd.Series) -> np.ndarray:
    """Returns each number's equal-frequency bin, with about 5 rows or more in a bin."""
    bin_count = min(len(numbers) // 5, 1000)
    return (numbers.rank(pct=True, na_option="top").to_numpy() * bin_count).astype(int)


def _group_by_most_predictive_item(lists: pd.Series, labels: np.ndarray, separator: str) -> np.ndarray:
    """Returns 1 for the lists that contain the item whose presence explains the most label variance, and else 0."""
    items = pc.split_pattern(pa.array(lists.fillna(""), pa.large_string()), separator)
    row_indices = pc.list_parent_indices(items).to_numpy()
    item_codes = items.flatten().dictionary_encode().indices.to_numpy()
    counts, residual_sums = np.bincount(item_codes), np.bincount(item_codes, labels[row_indices] - labels.mean())
    best_code = np.argmax(residual_sums**2 / (counts * np.maximum(len(labels) - counts, 1)))
    return np.bincount(row_indices[item_codes == best_code], minlength=len(labels)).clip(max=1)


def _compute_unexplained_variance(labels: np.ndarray, group_ids: np.ndarray) -> float:
    """Returns the within-group variance of `labels` over their total variance, which is 1 - adjusted R squared."""
    group_sizes = np.bincount(group_ids)
    residuals = labels - np.bincount(group_ids, labels)[group_ids] / group_sizes[group_ids]
    degrees_of_freedom = max(len(labels) - np.count_nonzero(group_sizes), 1)
    return float((residuals**2).sum() / degrees_of_freedom / labels.var(ddof=1))

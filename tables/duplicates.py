"""Distinguishes copies of rows, as from overlapping exports, from independent events that are identical by chance.

A copy in both splits inflates the validation metrics. But identical rows that are independent events must be split
independently, or a log with few distinct rows would be validated on combinations that training never saw.

A *group* is the set of rows with equal features. It is *mixed* if their labels differ.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

MAX_COPIES = 100  # More identical rows than this are several events, whatever their labels.
MAX_MEAN_COPIES = 10  # Above this mean, the log may inherently have few distinct rows.
MAX_MIXED_RATIO = 0.25  # The number of mixed groups, relative to that expected of independent events.
MIN_DISTINCT_ROWS = 100  # Below this, equal multiplicities may be a balanced design.
MIN_EXPECTED_GROUPS, MIN_Z_SCORE = 10, 4
MAX_SAMPLE_ROWS = 1_000_000


def count_copies(
    feature_hashes: np.ndarray, row_hashes: np.ndarray, labels: np.ndarray, count_combinations: Callable[[], float]
) -> np.ndarray:
    """Returns, for each row, the number of identical rows that count as one event: 1 if it has no copies.

    Args:
        feature_hashes: The hash of each row's features.
        row_hashes: The hash of each row's features and label.
        labels: Each row's label.
        count_combinations: Returns the number of feature combinations that the columns' values could form.
    """
    _, first_indices, multiplicities = np.unique(row_hashes, return_index=True, return_counts=True)
    if len(multiplicities) == len(row_hashes):
        return np.ones(len(row_hashes), np.uint64)
    _, group_indices, group_sizes = np.unique(feature_hashes, return_inverse=True, return_counts=True)
    is_mixed = np.bincount(group_indices[first_indices]) > 1
    # If an entire file is repeated, the multiplicities have a common factor, however many chance repeats there are.
    common_factor = np.gcd.reduce(multiplicities) if len(multiplicities) >= MIN_DISTINCT_ROWS else 1
    is_file_repeated = common_factor > 1 and is_mixed.sum() >= MIN_EXPECTED_GROUPS
    if not is_file_repeated and (copy_count := _detect_copy_count(group_sizes, is_mixed, labels, count_combinations)):
        return np.where(is_mixed[group_indices], copy_count, MAX_COPIES).astype(np.uint64)
    return np.full(len(row_hashes), common_factor, np.uint64)


def _detect_copy_count(
    group_sizes: np.ndarray, is_mixed: np.ndarray, labels: np.ndarray, count_combinations: Callable[[], float]
) -> int | None:
    """Returns the smallest frequent group size if the groups of that size are copies, and otherwise None.

    Independent events with equal features often differ in their labels, and copies never do. `group_sizes` and
    `is_mixed` have one element for each group.
    """
    label_frequencies = np.sort(_count_values(labels))[-MAX_COPIES:] / len(labels)
    mixed_probabilities = 1 - (label_frequencies ** np.arange(MAX_COPIES + 1)[:, None]).sum(axis=1)
    expected_mixed = np.where(group_sizes > 1, mixed_probabilities[group_sizes.clip(max=MAX_COPIES)], 0)
    size_counts = np.bincount(group_sizes)[2:]
    copy_count = 2 + int(np.argmax(size_counts >= size_counts.max() / 2))
    is_typical = group_sizes == copy_count
    mixed_ratio, other_mixed_ratio = (
        is_mixed[mask].sum() / (expected_mixed[mask].sum() or 1) for mask in (is_typical, ~is_typical)
    )
    if mixed_ratio >= MAX_MIXED_RATIO:
        return None
    # The labels may also agree because the features determine them, but then they do so in groups of all sizes.
    if (
        3 * mixed_ratio < other_mixed_ratio
        and min(expected_mixed[is_typical].sum(), is_mixed.sum()) >= MIN_EXPECTED_GROUPS
    ):
        return copy_count
    # If they agree everywhere, the groups are copies only where most combinations of values never occur.
    has_many_groups = len(labels) <= MAX_MEAN_COPIES * len(group_sizes) or (
        len(group_sizes) >= MIN_DISTINCT_ROWS and not is_mixed.any()
    )
    return copy_count if has_many_groups and 2 * len(group_sizes) < count_combinations() else None


def find_leaked_rows(validation_hashes: np.ndarray, training_hashes: Iterable[np.ndarray]) -> np.ndarray:
    """Returns a mask of the validation rows that occur in training. It is all False if chance explains their number.

    By the Good-Turing estimate, a new row repeats a training row as often as the training rows repeat each other.

    Args:
        validation_hashes: The hash of each validation row's features and label, in [0, 1).
        training_hashes: Batches of the training rows' hashes, without the rows that are known to be copies.
    """
    distinct_hashes, inverse = np.unique(validation_hashes, return_inverse=True)
    is_in_training, samples, sample_fraction = np.zeros(len(distinct_hashes), bool), [np.empty(0)], 1.0
    for hashes in training_hashes:
        indices = np.searchsorted(distinct_hashes, hashes).clip(max=len(distinct_hashes) - 1)
        is_in_training[indices[distinct_hashes[indices] == hashes]] = True
        samples.append(hashes[hashes < sample_fraction])
        if sum(map(len, samples)) > MAX_SAMPLE_ROWS:  # Sampling by hash keeps or drops all repeats of a row together.
            sample_fraction /= 2
            samples = [sample[sample < sample_fraction] for sample in samples]
    multiplicities, is_repeat = _count_values(np.concatenate(samples)), is_in_training[inverse]
    row_count = multiplicities.sum() + 2
    chance_rate = 1 - (np.sum(multiplicities == 1) + 1) / row_count
    excess_rate = is_repeat.mean() - chance_rate
    standard_error = math.sqrt(chance_rate * (1 - chance_rate) * (1 / len(is_repeat) + 2 / row_count))
    # Removing chance repeats biases the metrics too, so copies must be at least as frequent as they are.
    has_leakage = excess_rate > MIN_Z_SCORE * standard_error and excess_rate / (1 - chance_rate) >= chance_rate
    return is_repeat & has_leakage


def _count_values(values: np.ndarray) -> np.ndarray:
    """Returns the multiplicity of each distinct value."""
    return np.unique(values, return_counts=True)[1]

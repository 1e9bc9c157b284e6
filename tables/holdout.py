"""Selects the validation rows when there is no validation file, in one pass with bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fmzoo.tables.split_hash import SPLIT_HASH

VALIDATION_FRACTION = 0.1
MAX_ROWS = 100_000  # In the validation split.
# A random holdout needs no more than it takes to reach all three: rows, rows of each class, and fraction of all rows.
SUFFICIENT_ROWS, SUFFICIENT_CLASS_ROWS, SUFFICIENT_FRACTION = 5000, 2000, 0.02


class BottomKSampler:
    """Retains, in input order, the rows with the smallest values in a column, and the smallest row of each class.

    The split hash breaks ties, so that a row and its copies are retained or evicted together.

    Args:
        column: The column to sort by.
        size: The number of rows to retain.
        labels: The columns of binary labels, if each class of each must be represented.

    Attributes:
        batches: The retained rows, which may exceed `size` until `trim_rows` is called.
        threshold: The value of `column` above which a row cannot be among the `size` smallest.
    """

    def __init__(self, column: str, size: int, labels: Sequence[str] = ()) -> None:
        self.column, self.size, self.labels = column, size, labels
        self.batches: list[pa.RecordBatch] = []
        self.threshold = np.inf

    def add_batch(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        """Adds `batch`, and yields the rows that are rejected or evicted. The caller must exhaust the iterator."""
        keys = build_sort_keys(batch, self.column)
        is_candidate = (keys.real <= self.threshold) | _mark_class_minima(keys, self.get_classes(batch))
        self.batches.append(batch.filter(is_candidate))
        yield batch.filter(~is_candidate)
        if sum(map(len, self.batches)) > 1.3 * self.size:
            yield from self.trim_rows()

    def trim_rows(self) -> list[pa.RecordBatch]:
        """Evicts and returns all rows but the `size` smallest, their copies, and the smallest of each class."""
        rows = pa.Table.from_batches(self.batches)
        if len(rows) <= self.size:
            return []
        keys = build_sort_keys(rows, self.column)
        max_key = np.partition(keys, self.size - 1)[self.size - 1]
        is_retained = (keys <= max_key) | _mark_class_minima(keys, self.get_classes(rows))
        self.threshold = max_key.real
        self.batches = rows.filter(is_retained).to_batches()
        return rows.filter(~is_retained).combine_chunks().to_batches()

    def get_classes(self, rows: pa.RecordBatch | pa.Table) -> np.ndarray:
        """Returns `(rows, labels)`."""
        return np.reshape([np.asarray(rows[name]) for name in self.labels], (len(self.labels), len(rows))).T


def build_sort_keys(rows: pa.RecordBatch | pa.Table, column: str) -> np.ndarray:
    """Returns complex numbers, which NumPy orders lexicographically: by `column`, and then by the split hash."""
    return np.asarray(rows[column]) + 1j * np.asarray(rows[SPLIT_HASH])


class CandidateSummary(NamedTuple):
    """What `build_holdout_rule` needs to know of the rows that `BottomKSampler` retained. Its size is bounded.

    Attributes:
        row_count: The number of input rows, including those that are not candidates.
        candidate_count: The number of candidates.
        smallest_keys: Their first `MAX_ROWS + 1` sort keys, in ascending order.
        class_counts: The number of candidates of each class of each binary label.
        class_minima: The smallest key of each class; infinite for an empty one.
        class_maxima: The largest, likewise.
    """

    row_count: int
    candidate_count: int
    smallest_keys: np.ndarray
    class_counts: np.ndarray
    class_minima: np.ndarray
    class_maxima: np.ndarray


class HoldoutRule(NamedTuple):
    """The validation rows have a sort key up to `max_key` or in `included_keys`, and not in `excluded_keys`."""

    max_key: complex
    included_keys: np.ndarray
    excluded_keys: np.ndarray

    def mark_validation_rows(self, keys: np.ndarray) -> np.ndarray:
        """Returns a mask of the validation rows. Rows with equal `keys` are copies, and stay in one split."""
        return ((keys <= self.max_key) | np.isin(keys, self.included_keys)) & ~np.isin(keys, self.excluded_keys)


def summarize_candidates(keys: np.ndarray, classes: np.ndarray, row_count: int) -> CandidateSummary:
    """Returns the summary of one shard's candidates.

    Args:
        keys: Their sort keys, from `build_sort_keys`.
        classes: Their binary labels, `(rows, labels)`, with NaN for a missing one.
        row_count: The number of rows in the shard.
    """
    return CandidateSummary(
        row_count,
        len(keys),
        np.sort(keys)[: MAX_ROWS + 1],
        np.array([len(class_keys) for class_keys in _group_by_class(keys, classes)]),
        _compute_class_minima(keys, classes),
        -_compute_class_minima(-keys, classes),
    )


def merge_summaries(summaries: Iterable[CandidateSummary]) -> CandidateSummary:
    """Returns the summary of the candidates of all `summaries`, whatever their order and grouping."""

    def merge_pair(first: CandidateSummary, second: CandidateSummary) -> CandidateSummary:
        return CandidateSummary(
            first.row_count + second.row_count,
            first.candidate_count + second.candidate_count,
            np.sort(np.append(first.smallest_keys, second.smallest_keys), kind="stable")[: MAX_ROWS + 1],
            first.class_counts + second.class_counts,
            np.minimum(first.class_minima, second.class_minima),
            np.maximum(first.class_maxima, second.class_maxima),
        )

    return reduce(merge_pair, summaries)


def build_holdout_rule(summary: CandidateSummary, *, is_time_split: bool) -> HoldoutRule:
    """Returns the rule that selects the validation rows, and gives each split at least one row of each class.

    Args:
        summary: That of all shards.
        is_time_split: Whether the keys sort by the negated timestamp, rather than by the split hash.
    """
    keys = summary.smallest_keys
    count = (
        round(VALIDATION_FRACTION * summary.row_count)
        if is_time_split
        else min(np.count_nonzero(keys.real < VALIDATION_FRACTION), _compute_sufficient_size(summary))
    )
    count = int(np.clip(count, 1, min(MAX_ROWS, len(keys))))
    if is_time_split:
        # Rows with one timestamp stay together, unless that would make validation far too small or too large.
        boundaries = np.flatnonzero(np.diff(keys.real)) + 1
        boundaries = boundaries[(boundaries >= count / 4) & (boundaries <= min(4 * count, MAX_ROWS))]
        count = boundaries[np.abs(boundaries - count).argmin()] if len(boundaries) else count
    has_only_candidates = summary.candidate_count == summary.row_count
    return HoldoutRule(keys[count - 1], summary.class_minima, summary.class_maxima if has_only_candidates else keys[:0])


def _compute_sufficient_size(summary: CandidateSummary) -> float:
    """Returns the validation size beyond which further rows are better used for training."""
    minority_fraction = max(np.min(summary.class_counts / summary.candidate_count, initial=1), 1 / summary.row_count)
    return max(SUFFICIENT_ROWS, SUFFICIENT_CLASS_ROWS / minority_fraction, SUFFICIENT_FRACTION * summary.row_count)


def _group_by_class(keys: np.ndarray, classes: np.ndarray) -> list[np.ndarray]:
    return [keys[labels == value] for labels in classes.T for value in (0, 1)]


def _compute_class_minima(keys: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return np.array([class_keys.min(initial=np.inf) for class_keys in _group_by_class(keys, classes)])


def _mark_class_minima(keys: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Returns a mask of the rows that have the smallest key of either class of a label."""
    return np.isin(keys, _compute_class_minima(keys, classes))

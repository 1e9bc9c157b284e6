"""Counts the labels for each cross, one cross at a time and in bounded memory.

A training row never gets its own label. It gets the statistics of the other folds or, under a time split, those of
the earlier folds, which are then periods. Every other row gets those of all training rows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fmzoo.core.objective import Objective
from fmzoo.core.tasks import LabelledTask
from fmzoo.models.layers.statistics import Cross, FeatureSelection, TargetStatistics, compute_features, hash_cross
from fmzoo.models.statistics.store import LABEL, ROW_HASH, TIME, WEIGHT, CodeStore

MAX_KEYS = 2**22  # Over all crosses. Each key takes 12 bytes of the model.
MAX_CROSS_KEYS = 2**19
FOLD_COUNT, PERIOD_COUNT, PERIOD_SAMPLE_ROWS = 10, 20, 20_000
FOLD = "fold"


class LabelMoments(NamedTuple):
    """The mean weight of the training rows that have the label, and its weighted mean and variance."""

    mean_weight: float
    mean: float
    variance: float

    @classmethod
    def from_store(cls, store: CodeStore) -> "LabelMoments":
        """Computes them in two passes."""

        def sum_powers(exponent: int, center: float = 0) -> float:
            chunks = store.iterate_chunks(LABEL, WEIGHT)
            return sum(weights @ (labels.astype(float) - center) ** exponent for labels, weights in chunks)

        total_weight = sum_powers(0) or 1.0
        row_count = sum(np.count_nonzero(weights) for [weights] in store.iterate_chunks(WEIGHT))
        mean = sum_powers(1) / total_weight
        return cls(total_weight / (row_count or 1), mean, sum_powers(2, mean) / total_weight)


class OutOfFoldStatistics(NamedTuple):
    """A fitted `layer`, and the `store` that has each row's features until the next `count_labels` on it."""

    layer: TargetStatistics
    store: CodeStore

    def read_features(self, start: int, row_count: int) -> np.ndarray:
        """Returns the centered features `(row_count, crosses, FEATURE_COUNT)` of the rows from `start`."""
        names = map(_get_feature_column, range(len(self.layer.crosses)))
        features = np.stack([self.store.read_rows(name, start, row_count) for name in names], axis=1)
        return np.asarray(self.layer.normalize_features(features))


def count_labels(
    store: CodeStore,
    training_row_count: int,
    selection: FeatureSelection,
    objective: Objective,
    previous: TargetStatistics | None = None,
    *,
    adds_previous_counts: bool = True,
) -> OutOfFoldStatistics:
    """Fits the statistics of `selection` to the first `training_row_count` rows, and computes all rows' features.

    With `previous`, a layer of the same crosses, its feature means and label scaling are reused. If
    `adds_previous_counts`, every row also gets its counts.
    """
    crosses, targets = selection.crosses, selection.targets or [0] * len(selection.crosses)
    fold_count, counters = _assign_folds(store, training_row_count), {}
    label_scaling = previous.label_scaling.numpy() if previous else np.zeros((objective.output_count, 3), np.float32)
    for target in set(targets):
        task, train = objective.tasks[target], store.select_target(target).take_first(training_row_count)
        moments = LabelMoments.from_store(train)
        if not previous:
            center, scale = task.compute_label_scaling(moments.mean, moments.variance)
            label_scaling[target] = (moments.mean - center) / scale, center, scale
        counters[target] = _CrossCounter(
            store,
            train,
            fold_count,
            moments.mean_weight,
            label_scaling[target],
            task,
            previous if adds_previous_counts else None,
        )
    max_keys = min(MAX_KEYS // len(crosses), MAX_CROSS_KEYS)
    keys, totals, means = zip(
        *(counters[target].count_cross(crosses[index], index, max_keys) for index, target in enumerate(targets)),
        strict=True,
    )
    layer = selection.build_layer(sum(map(len, keys)), objective)
    feature_means = previous.feature_means.numpy() if previous else np.array(means)
    layer.set_weights([np.concatenate(keys), np.concatenate(totals), feature_means, label_scaling])
    return OutOfFoldStatistics(layer, store)


def _get_feature_column(cross_index: int) -> str:
    return f"features_{cross_index}"


def _assign_folds(store: CodeStore, training_row_count: int) -> int:
    """Writes the column `FOLD`, and returns the number of folds, which is also the fold of a validation row.

    Copies of a row share their split hash and their time, and so their fold.
    """
    if store.has_times:
        train = store.take_first(training_row_count)
        times = train.take_rows(TIME, np.linspace(0, training_row_count - 1, PERIOD_SAMPLE_ROWS, dtype=int))
        period_ends = np.unique(np.quantile(times, np.arange(1, PERIOD_COUNT) / PERIOD_COUNT, method="lower"))
        fold_count = len(period_ends) + 1
        chunks = (np.searchsorted(period_ends, times) for [times] in store.iterate_chunks(TIME))
    else:  # The hash's low bits are independent of the split.
        fold_count = FOLD_COUNT
        chunks = ((hashes * 2**30).astype(int) % FOLD_COUNT for [hashes] in store.iterate_chunks(ROW_HASH))

    def mark_validation_rows() -> Iterator[np.ndarray]:
        start = 0
        for folds in chunks:
            folds[max(training_row_count - start, 0) :] = fold_count
            start += len(folds)
            yield folds.astype(np.int8)

    store.write_column(FOLD, mark_validation_rows())
    return fold_count


class _CrossCounter(NamedTuple):
    """What the counting of all crosses shares. `train` is a view of the first rows of `store`."""

    store: CodeStore
    train: CodeStore
    fold_count: int
    mean_weight: float
    label_scaling: np.ndarray
    task: LabelledTask
    previous: TargetStatistics | None

    def count_cross(self, cross: Cross, index: int, max_keys: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Writes the features of the cross at `index`. Returns its keys, their totals and the features' means."""
        previous_keys, previous_totals = self._read_previous_totals(index)
        keys = self._select_keys(cross, index, max_keys, previous_keys, previous_totals[:, 0])
        # By key and fold. The last row is for any other key, and the last fold for the validation rows.
        totals = np.zeros((2, len(keys) + 1, self.fold_count + 1), np.float32)
        label_mean, center, scale = self.label_scaling
        for *codes, folds, labels, weights in self.train.iterate_chunks(*cross, FOLD, LABEL, WEIGHT):
            flat_indices = _find_keys(keys, hash_cross(codes, index)) * totals.shape[2] + folds
            weights = weights / self.mean_weight
            for table, values in zip(
                totals, (weights, weights * ((labels - center) / scale - label_mean)), strict=True
            ):
                table += np.bincount(flat_indices, values, table.size).reshape(table.shape)
        # Sums that leave a fold out are added up, and not subtracted, so that no rounding error depends on it.
        visible_totals = np.zeros_like(totals)
        np.cumsum(totals[..., :-1], axis=-1, out=visible_totals[..., 1:])
        if not self.store.has_times:
            visible_totals[..., :-1] += np.cumsum(totals[..., :0:-1], axis=-1)[..., ::-1]
        visible_totals[:, _find_keys(keys, previous_keys)] += previous_totals.T[..., None]
        visible_totals[:, -1] = 0
        feature_sums = []

        def compute_chunks() -> Iterator[np.ndarray]:
            for *codes, folds in self.store.iterate_chunks(*cross, FOLD):
                counts, sums = visible_totals[:, _find_keys(keys, hash_cross(codes, index)), folds]
                features = np.asarray(compute_features(counts, sums, label_mean, self.task.name))
                feature_sums.append((folds < self.fold_count).astype(float) @ features)
                yield features

        self.store.write_column(_get_feature_column(index), compute_chunks())
        return keys, visible_totals[:, :-1, -1].T.copy(), np.sum(feature_sums, axis=0) / self.train.row_count

    def _read_previous_totals(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the keys and the totals that `previous` has for the cross at `index`."""
        if not self.previous:
            return np.empty(0, np.int32), np.empty((0, 2), np.float32)
        key_range = self.previous.find_key_range(index)
        return self.previous.keys[key_range].numpy(), self.previous.totals[key_range].numpy()

    def _select_keys(self, cross: Cross, index: int, max_keys: int, keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Returns, sorted, about the `max_keys` most frequent among the training rows' and `keys` with `counts`."""
        for codes in self.train.iterate_chunks(*cross):
            unique_keys, positions = map(np.asarray, tf.unique(np.append(keys, hash_cross(codes, index))))
            keys, counts = unique_keys, np.bincount(positions, np.append(counts, np.ones(len(codes[0]))))
            if len(keys) > max_keys:
                frequent_indices = np.argpartition(-counts, max_keys)[:max_keys]
                keys, counts = keys[frequent_indices], counts[frequent_indices]
        return np.sort(keys)


def _find_keys(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Returns the index of each of `keys` in `sorted_keys`, or the latter's length for one that it lacks."""
    # One pass through a hash table is several times as fast as a binary search for each.
    positions = tf.unique(np.append(sorted_keys, keys)).idx.numpy()
    return np.minimum(positions[len(sorted_keys) :], len(sorted_keys)).astype(np.int64)
